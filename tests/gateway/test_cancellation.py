"""A client leaves in each phase: no upstream connection, slot or task is left, and one record."""

import socket

import pytest

from tests.support.events import DONE, chat_body, chunk, token
from tests.support.tls import Authority
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually


async def half_a_body(call):
    await call.start(200, [("content-length", 100)], chunked=False)
    await call.raw(b'{"id":')
    await call.hang()


# What the upstream does, whether the call is streamed, and what the client reads before leaving.
PHASES = {
    "awaiting headers": (lambda call: call.hang(), True, None),
    "awaiting the first byte": (streams(then="hang"), True, None),
    "awaiting the first token": (streams(chunk(role="assistant"), then="hang"), True, b"role"),
    "mid-stream": (streams(token(), then="hang"), True, token()),
    "mid-event": (streams(token() + b"data: {", then="hang"), True, token()),
    "awaiting a whole answer": (lambda call: call.hang(), False, None),
    "mid-body": (half_a_body, False, b'{"id":'),
}


async def assert_one_clean_cancel(gateway, *upstreams, outcome="cancelled"):
    record = await gateway.record()
    await eventually(lambda: not any(upstream.open for upstream in upstreams))
    await gateway.assert_nothing_left()
    assert gateway.records == [record]
    assert record.outcome == outcome
    return record


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("how", ["close", "abort"])
@pytest.mark.parametrize("phase", PHASES)
async def test_at_the_upstream(harness, phase, how, secure):
    handler, stream, awaited = PHASES[phase]
    authority = Authority(harness.folder)
    upstream = await harness.upstream(handler, tls=authority.server() if secure else None)
    gateway = await harness.gateway(upstream, pool={"tls": {"ca": authority.ca}})
    reader, writer = await gateway.open(chat_body(stream))
    await (reader.readuntil(awaited) if awaited else eventually(lambda: upstream.calls))
    getattr(writer.transport, how)()
    await assert_one_clean_cancel(gateway, upstream)


async def test_while_uploading(harness):
    upstream, gateway = await harness.pair()
    _, writer = await gateway.open(b'{"model":', length=1000)
    await eventually(lambda: gateway.services.body_memory.used)
    writer.close()
    record = await assert_one_clean_cancel(gateway, upstream)
    assert (record.attempts, record.upload_ms, upstream.calls) == (0, None, [])


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_while_connecting(harness, scheme):
    # Once its backlog is full, a listener leaves further connections unanswered.
    listener = harness.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    harness.enter_context(socket.create_connection(listener.getsockname()))
    url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
    gateway = await harness.gateway(url, pool={"engine": "provider"}, timeouts={"connect": 60})
    _, writer = await gateway.open()
    await eventually(lambda: gateway.inflight)
    writer.close()
    assert (await assert_one_clean_cancel(gateway)).connect_ms is None


@pytest.mark.usefixtures("both_ways")
async def test_during_a_retry(harness):
    async def busy_then_silent(call):
        first_call = len(first.calls) + len(second.calls) == 1
        await (replies({}, 503)(call) if first_call else call.hang())
        call.ended = False

    first, second = [await harness.upstream(busy_then_silent) for _ in range(2)]
    gateway = await harness.gateway(first, second)
    _, writer = await gateway.open()
    await eventually(lambda: first.calls and second.calls)
    writer.close()
    assert (await assert_one_clean_cancel(gateway, first, second)).attempts == 2


@pytest.mark.usefixtures("both_ways")
async def test_while_blocked(harness):
    async def endless(call):
        await call.start()
        for _ in range(5000):
            await call.send(token("x" * 20_000))

    upstream, gateway = await harness.pair(endless)
    _, writer = await gateway.open(small_window=True)
    await eventually(gateway.is_blocked)
    writer.transport.abort()
    assert (await assert_one_clean_cancel(gateway, upstream)).client_blocked_ms >= 40


@pytest.mark.usefixtures("both_ways")
async def test_after_the_terminal_event_is_no_cancel(harness):
    upstream, gateway = await harness.pair(streams(token(), chunk("stop"), DONE, then="hang"))
    reader, writer = await gateway.open()
    await reader.readuntil(DONE)
    writer.close()
    await assert_one_clean_cancel(gateway, upstream, outcome="ok")
