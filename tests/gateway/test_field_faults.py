"""Faults that other gateways, routers and clients have shipped."""

import asyncio
import json
import time

import pytest

from tailgate.telemetry.series import MOST_VALUES
from tests.support.events import CHAT, DONE, chat_body, chat_stream, chunk, sse, token, usage
from tests.support.harness import samples, write_settings
from tests.support.upstream import streams
from tests.support.waiting import eventually

COMMENT = b": keep-alive\n\n"


async def test_01_each_event_reaches_the_client_before_the_next_is_sent(harness):
    received = [asyncio.Event() for _ in range(20)]
    steps = [step for n, seen in enumerate(received) for step in (token(f"t{n}."), seen)]
    _, gateway = await harness.pair(streams(*steps, chunk("stop"), DONE))
    reader, writer = await gateway.open(headers=["accept-encoding: gzip, br"])
    head = await reader.readuntil(b"\r\n\r\n")
    for n, seen in enumerate(received):
        await asyncio.wait_for(reader.readuntil(token(f"t{n}.")), 10)
        seen.set()
    assert b"x-accel-buffering: no" in head
    assert b"content-encoding" not in head
    assert (await gateway.record()).reads == 20
    writer.close()


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("field", [b"data: ", b"data:"])
async def test_02_a_stream_cut_at_every_byte_reads_the_same(harness, line_end, field):
    whole = b"".join([token("é世"), token("\u2028"), chunk("stop"), usage(7, 5), DONE])
    whole = whole.replace(b"\n", line_end).replace(b"data: ", field)
    steps = [step for at in range(len(whole)) for step in (whole[at : at + 1], 0, 0)]
    _, gateway = await harness.pair(streams(*steps))
    assert (await gateway.send()).body == whole
    record = await gateway.record()
    assert (record.outcome, record.chunks, record.input_tokens, record.output_tokens) == (
        *("ok", 2, 7, 5),
    )


async def test_03_the_last_usage_wins_and_an_absent_cached_count_is_unknown_at_first(harness):
    finish = chunk("stop", usage={"prompt_tokens": 10, "completion_tokens": 1})
    later = usage(10, 1, prompt_tokens_details={"cached_tokens": 8})
    upstream, gateway = await harness.pair()
    seen = []
    for steps in ([finish], [finish, 0.02, later], [finish]):
        upstream.handler = streams(token(), *steps, DONE)
        await gateway.send()
        record = await gateway.record()
        seen.append((record.cached_tokens, record.cache))
    assert seen == [(None, "unknown"), (8, "hit"), (0, "miss")]


@pytest.mark.parametrize("stream", [True, False])
async def test_04_a_client_that_leaves_closes_the_upstream_and_is_not_its_fault(harness, stream):
    upstream, gateway = await harness.pair(lambda call: call.hang())
    _, writer = await gateway.open(chat_body(stream))
    await eventually(lambda: upstream.calls)
    writer.close()
    await eventually(lambda: not upstream.open)
    record = await gateway.record()
    assert (record.outcome, record.status, record.failed_attempts) == ("cancelled", None, [])
    assert await gateway.metric("tailgate_requests_total", outcome="cancelled") == 1
    assert await gateway.metric("tailgate_retries_total") == 0


async def test_05_two_hundred_clients_leave_before_the_headers(harness):
    upstream, gateway = await harness.pair(lambda call: call.hang())
    clients = [await gateway.open() for _ in range(200)]
    await eventually(lambda: len(upstream.calls) == 200)
    assert await gateway.metric("tailgate_inflight_requests") == 200
    for _, writer in clients:
        writer.close()
    await eventually(lambda: not upstream.open)
    await gateway.assert_nothing_left()
    assert await gateway.metric("tailgate_inflight_requests") == 0
    assert [record.outcome for record in gateway.records] == ["cancelled"] * 200


@pytest.mark.parametrize("then", ["reset", "close", "end"])
async def test_06_a_stream_that_just_stops_is_an_error(harness, then):
    _, gateway = await harness.pair(streams(token(), token(), token(), then=then))
    received = await gateway.send()
    assert received.broken
    error = json.loads(received.body.removeprefix(token() * 3).removeprefix(b"data: "))["error"]
    assert error["request_id"] == received.headers["x-request-id"]
    record = await gateway.record()
    assert (record.outcome, record.finish_reason, record.chunks) == ("truncated", None, 3)


async def test_07_an_error_inside_a_200_is_a_failure_without_a_first_token(harness):
    error = sse({"error": {"message": "busy", "code": 429}})
    _, gateway = await harness.pair(streams(error, DONE))
    received = await gateway.send()
    assert (received.status, received.body, received.broken) == (200, error + DONE, False)
    record = await gateway.record()
    assert (record.outcome, record.error_status, record.ttft_ms) == ("upstream_error", 429, None)
    assert await gateway.metric("tailgate_requests_total", outcome="upstream_error") == 1
    assert await gateway.metric("gen_ai_server_time_to_first_token_seconds_count") == 0


async def test_08_no_retry_once_the_client_has_a_token(harness):
    dies = streams(token(), token(), then="reset")
    first, second = await harness.upstream(dies), await harness.upstream(dies)
    gateway = await harness.gateway(first, second)
    assert (await gateway.send()).broken
    assert len(first.calls) + len(second.calls) == 1
    assert (await gateway.record()).attempts == 1


async def test_10_made_up_models_and_paths_neither_grow_series_nor_crowd_out_real_ones(harness):
    _, gateway = await harness.pair()  # like llama.cpp, it answers to any name

    async def flood(numbers):
        for n in numbers:
            path = f"/v1/made-up-{n}" if n % 5 == 0 else CHAT
            await gateway.send(chat_body(False, model=f"made-up-{n}"), path)

    # That is more names than the metrics remember as candidates for a label.
    await asyncio.gather(*(flood(range(start, 1600, 10)) for start in range(10)))
    for model in ("m", "unlisted", "unlisted"):
        await gateway.send(chat_body(model=model))
    await gateway.assert_nothing_left()
    counted = samples(await gateway.metrics(), "tailgate_requests_total")
    assert {"m", "unlisted"} <= {sample.labels["model"] for sample in counted}
    assert len(counted) <= MOST_VALUES + 2


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "tool_calls"])
async def test_11_the_first_token_is_the_first_event_that_carries_one(harness, field):
    value = [{"function": {"arguments": "{"}}] if field == "tool_calls" else "hm"
    steps = (chunk(role="assistant", content=""), 0.3, chunk(**{field: value}), 0.3, token())
    _, gateway = await harness.pair(streams(*steps, chunk("stop"), DONE))
    await gateway.send()
    record = await gateway.record()
    assert record.chunks == 2
    assert 295 <= record.ttft_ms <= record.total_ms - 200
    answer_after = record.first_answer_ms - record.ttft_ms
    assert answer_after == 0 if field == "tool_calls" else answer_after > 200


async def test_12_time_per_token_is_not_the_gap_between_chunks(harness):
    steps = [step for _ in range(25) for step in (token("a b c d"), 0.04)]
    _, gateway = await harness.pair(streams(*steps, chunk("stop"), usage(output=100), DONE))
    await gateway.send()
    record = await gateway.record()
    assert record.tpot_ms == pytest.approx(record.decode_ms / 99, abs=0.001)
    assert record.tpot_ms > 9
    assert record.median_gap_ms > 38
    assert await gateway.metric("tailgate_chunk_gap_seconds_count") == 24
    assert await gateway.metric("gen_ai_server_time_per_output_token_seconds_count") == 1


async def test_15_sigterm_fails_readiness_finishes_the_stream_and_exits_0(harness):
    go_on = asyncio.Event()
    upstream = await harness.upstream(streams(token(), go_on, *chat_stream()))
    gateway = await harness.process("--config", write_settings(harness.folder, [upstream]))
    request = asyncio.create_task(gateway.send())
    await eventually(lambda: upstream.calls)
    gateway.process.terminate()

    async def not_ready():
        return (await gateway.admin("/readyz")).status_code == 503

    await eventually(not_ready)
    assert (await gateway.admin("/healthz")).status_code == 200
    go_on.set()
    received = await request
    assert (received.body, received.broken) == (token() + b"".join(chat_stream()), False)
    assert await gateway.exit_code() == 0


def comments_after(*events):
    async def handler(call):
        await call.stream(*events, end=False)
        while not call.reader.at_eof():
            await call.send(COMMENT)
            await asyncio.sleep(0.02)

    return handler


async def test_16a_comments_are_not_progress(harness):
    timeouts = {"stall": "100ms", "idle": "1500ms"}
    _, gateway = await harness.pair(comments_after(token(), token()), timeouts=timeouts)
    request = asyncio.create_task(gateway.send())
    await eventually(lambda: gateway.metric("tailgate_stalled_streams"))
    received = await request
    assert received.broken
    assert COMMENT in received.body
    record = await gateway.record()
    assert (record.outcome, record.stalls) == ("idle_timeout", 1)
    assert record.max_gap_ms >= 1500
    assert await gateway.metric("tailgate_stalls_total") == 1
    assert await gateway.metric("tailgate_stalled_streams") == 0


async def test_16b_a_finished_stream_that_never_closes_ends_as_complete(harness):
    handler = comments_after(token(), token(), chunk("stop"))
    upstream, gateway = await harness.pair(handler, timeouts={"stall": "1s"})
    received = await gateway.send()
    assert not received.broken
    assert received.body.replace(COMMENT, b"") == token() * 2 + chunk("stop")
    record = await gateway.record()
    assert (record.outcome, record.finish_reason, record.stalls) == ("ok", "stop", 0)
    await eventually(lambda: not upstream.open)


async def test_17_three_hundred_streams_wait_in_no_hidden_pool(harness):
    all_open = asyncio.Event()
    upstream, gateway = await harness.pair(
        streams(token(), all_open, *chat_stream()), timeouts={"connect": "30s"}
    )
    began = time.monotonic()
    requests = asyncio.gather(*(gateway.send() for _ in range(300)))
    await eventually(lambda: len(upstream.calls) == 300, 60)
    all_open.set()
    assert not any(received.broken for received in await requests)
    await gateway.assert_nothing_left()
    for record in gateway.records:
        ours = record.upload_ms + record.gateway_ms + record.wait_ms + record.retry_ms
        total = ours + record.connect_ms + record.upstream_ttft_ms
        assert record.ttft_ms == pytest.approx(total, abs=0.01)
        assert record.ttft_ms < (time.monotonic() - began) * 1000
        assert record.wait_ms == 0
