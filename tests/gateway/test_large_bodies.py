"""A large body is read between other streams' tokens, and arrives whole."""

import asyncio
import json
import tracemalloc

import pytest

from tailgate.gateway import request
from tests.support.events import chat_body, chat_stream
from tests.support.tls import Authority
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually

MESSAGES = [{"role": role, "content": f"{role}, " * 90_000} for role in ("system", "user") * 3]
LARGE = chat_body(messages=MESSAGES, max_tokens=7)


async def test_its_record_is_that_of_a_body_read_at_once(harness, monkeypatch):
    _, gateway = await harness.pair()
    await gateway.send(LARGE)
    monkeypatch.setattr(request, "LARGE_BODY_BYTES", 1 << 30)
    await gateway.send(LARGE)
    first, second = await gateway.record(), await gateway.record()
    assert (first.prefix, first.template, first.max_tokens) == (second.prefix, second.template, 7)
    assert first.prefix


@pytest.mark.parametrize("secure", [False, True])
async def test_it_arrives_whole_and_is_let_go_while_its_stream_lasts(harness, secure):
    authority, go_on = Authority(harness.folder), asyncio.Event()
    first, *rest = chat_stream()
    upstream = await harness.upstream(
        streams(first, go_on, *rest), tls=authority.server() if secure else None
    )
    pool = {"inject_usage": "on"} | ({"tls": {"ca": authority.ca}} if secure else {})
    gateway = await harness.gateway(upstream, pool=pool)
    body = json.dumps(LARGE).encode()
    tracemalloc.start()
    harness.callback(tracemalloc.stop)
    reader, writer = await gateway.open(body)
    await reader.readuntil(b"data: ")
    (call,) = upstream.calls
    assert call.json() == LARGE | {"stream_options": {"include_usage": True}}
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/src/tailgate/*")])
    assert sum(trace.size for trace in ours.traces) < len(body) / 4
    go_on.set()
    writer.close()


async def test_a_fallback_gets_it_under_its_own_model(harness):
    failing = await harness.upstream(replies({}, 503))
    spare = await harness.upstream(engine="vllm", models=["other"])
    fallback = {"pool": "spare", "model": "other"}
    pools = [
        {"name": "main", "models": "m", "replicas": failing.url, "fallback": fallback},
        {"name": "spare", "models": "other", "replicas": spare.url, "engine": "vllm"},
    ]
    gateway = await harness.gateway(pools=pools)
    assert (await gateway.send(LARGE)).status == 200
    usage = {"stream_options": {"include_usage": True}}
    changes = {"model": "other", "stream_options": {"include_usage": True}}
    assert spare.calls[0].json() == LARGE | changes | usage
    assert (await gateway.record()).prefix


async def test_a_client_that_leaves_while_it_is_read_leaves_nothing(harness):
    upstream, gateway = await harness.pair()
    async with gateway.services.large_bodies._by_size[7]:
        _, writer = await gateway.open(LARGE)
        await eventually(lambda: any(e.request.is_large for e in gateway.relay.exchanges))
        writer.close()
        assert ((await gateway.record()).outcome, upstream.calls) == ("cancelled", [])
    await gateway.assert_nothing_left()
    assert (await gateway.send(LARGE)).status == 200
