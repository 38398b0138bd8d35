"""Several replicas: least load, and one retry while the client has received nothing."""

import asyncio

import pytest

from tests.support.events import chat_body, chat_stream, token
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually

LEAST_LOAD = {"routing": {"policy": "least_load"}}


async def fleet(harness, *turns, replicas=2, pool=None, **settings):
    """Replicas that take the handlers in turn, whichever of them is asked."""
    waiting, asked = list(turns), []

    async def next_turn(call):
        asked.append(call.headers["host"])
        await (waiting.pop(0) if waiting else healthy)(call)

    upstreams = [await harness.upstream(next_turn) for _ in range(replicas)]
    return asked, await harness.gateway(*upstreams, pool=LEAST_LOAD | (pool or {}), **settings)


async def resets(call):
    call.reset()


async def garbage(call):
    await call.raw(b"SSH-2.0\r\n")


async def test_requests_go_to_the_least_loaded_replica(harness):
    asked, gateway = await fleet(harness, streams(token(), then="hang"))
    _, writer = await gateway.open()
    await eventually(lambda: asked)
    for _ in range(4):
        await gateway.send()
    assert asked[0] not in asked[1:]
    writer.close()


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        *((replies({}, status), f"status_{status}") for status in (429, 502, 503, 529)),
        (resets, "reset"),
        (streams(then="close"), "reset"),
        (streams(b'data: {"cho', then="end"), "reset"),
        (garbage, "bad_response"),
        (streams(then="hang"), "first_token_timeout"),
    ],
)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(harness, first, reason):
    asked, gateway = await fleet(harness, first, timeouts={"first_token": "700ms"})
    received = await gateway.send()
    assert (received.status, received.body) == (200, b"".join(chat_stream()))
    r = await gateway.record()
    (failed,) = r.failed_attempts
    assert (failed.replica, failed.reason, r.replica) == (asked[0], reason, asked[1])
    assert asked[0] != asked[1]
    assert r.retry_ms == failed.ms
    early = r.upload_ms + r.gateway_ms + r.wait_ms + r.retry_ms + r.connect_ms
    assert r.ttft_ms == pytest.approx(early + r.upstream_ttft_ms, abs=0.01)
    assert await gateway.metric("tailgate_retries_total", reason=reason, replica=asked[0]) == 1


@pytest.mark.parametrize(("code", "kept"), [(429, {"status": 429}), (500, {})])
async def test_a_rate_limit_inside_a_stream_is_known_after_the_retry(harness, code, kept):
    _, gateway = await fleet(harness, streams(b'data: {"error": {"code": %d}}\n\n' % code))
    assert (await gateway.send()).body == b"".join(chat_stream())
    (failed,) = (await gateway.record()).to_json()["failed_attempts"]
    del failed["replica"], failed["ms"]
    assert failed == {"reason": "error_event"} | kept
    assert await gateway.metric("tailgate_rate_limited_total") == len(kept)


@pytest.mark.parametrize("status", [400, 404, 500, 504])
async def test_other_errors_are_passed_on(harness, status):
    asked, gateway = await fleet(harness, replies({"error": "no"}, status))
    received = await gateway.send()
    assert (received.status, received.json(), len(asked)) == (status, {"error": "no"}, 1)


async def test_only_one_retry_and_then_the_upstreams_own_answer(harness):
    last = replies({"error": "second"}, 429, [("retry-after", "7")])
    asked, gateway = await fleet(harness, replies({}, 503), last, replicas=3)
    received = await gateway.send()
    assert (received.status, received.json(), len(asked)) == (429, {"error": "second"}, 2)
    assert received.headers["retry-after"] == "7"
    assert (await gateway.record()).outcome == "upstream_error"


async def test_an_earlier_answer_is_kept_when_the_retry_gives_none(harness):
    asked, gateway = await fleet(harness, replies({"error": "first"}, 503), resets)
    received = await gateway.send()
    assert (received.status, received.json()) == (503, {"error": "first"})
    record = await gateway.record()
    assert (record.replica, record.attempts, len(record.failed_attempts)) == (asked[0], 2, 2)


async def test_failed_connects_do_not_use_up_the_retry(harness):
    *dead, alive = [await harness.upstream() for _ in range(4)]
    gateway = await harness.gateway(*dead, alive, pool=LEAST_LOAD)
    for upstream in dead:
        await upstream.stop()
    assert [(await gateway.send()).status for _ in range(4)] == [200] * 4


async def test_no_connection_at_all_is_a_502_that_says_so(harness):
    upstream, gateway = await harness.pair()
    await upstream.stop()
    received = await gateway.send()
    assert (received.status, received.json()["error"]["code"]) == (502, "connect_failed")
    record = await gateway.record()
    assert (record.outcome, record.connect_ms) == ("upstream_error", None)


async def test_retries_can_be_turned_off(harness):
    asked, gateway = await fleet(harness, replies({}, 503), pool={"retries": 0})
    assert ((await gateway.send()).status, len(asked)) == (503, 1)


async def test_a_call_that_may_have_had_an_effect_is_not_repeated(harness):
    asked, gateway = await fleet(harness, resets)
    assert ((await gateway.send({}, "/v1/batches")).status, len(asked)) == (502, 1)


async def test_a_replica_is_avoided_for_its_retry_after(harness):
    asked, gateway = await fleet(harness, replies({}, 429, [("retry-after", "60")]))
    for _ in range(4):
        assert (await gateway.send()).status == 200
    assert asked.count(asked[0]) == 1


async def test_the_budget_stops_a_retry_storm(harness):
    asked, gateway = await fleet(harness, *[replies({}, 503)] * 400, replicas=2)
    await asyncio.gather(*(gateway.send(chat_body(False)) for _ in range(100)))
    assert len(asked) == 130


async def test_a_connection_closed_as_it_is_reused_is_replaced_once(harness):
    async def closes_on_reuse(call):
        if not call.reused:
            await healthy(call)

    _, gateway = await harness.pair(closes_on_reuse)
    assert [(await gateway.send()).status for _ in range(2)] == [200, 200]
    _, second = [await gateway.record() for _ in range(2)]
    assert [failed.reason for failed in second.failed_attempts] == ["stale_connection"]


async def test_a_pool_that_never_retries_does_not_resend_either(harness):
    async def closes_on_reuse(call):
        if not call.reused:
            await healthy(call)

    upstream, gateway = await harness.pair(closes_on_reuse, pool={"engine": "provider"})
    assert [(await gateway.send()).status for _ in range(2)] == [200, 502]
    assert len(upstream.calls) == 2
