"""What engines and SDKs do by their source, where no capture shows it."""

import json

import pytest
from google import genai

from tailgate.fleet import monitor
from tests.support import events
from tests.support.events import CHAT, DONE, chat_body, chunk, token, typed, usage
from tests.support.process import run
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROLE = chunk(role="assistant", content="")
NO_STOP_REASON = typed("message_delta", delta={"stop_reason": None}, usage={"output_tokens": 1})
ABORTED = {
    "chat": (CHAT, [token(), chunk("abort"), DONE]),
    "messages": (
        MESSAGES,
        [events.anthropic_delta(text="hi"), NO_STOP_REASON, typed("message_stop")],
    ),
    "responses": (
        RESPONSES,
        [
            typed("response.output_text.delta", delta="hi"),
            typed("response.completed", response={"status": "cancelled"}),
        ],
    ),
}


@pytest.fixture
def brisk(monkeypatch):
    for module, name in (
        (monitor, "HEALTH_EVERY_S"),
        (monitor, "SCRAPE_EVERY_S"),
        (monitor, "_LOOK_EVERY_S"),
    ):
        monkeypatch.setattr(module, name, 0.02)


def asked(upstream, path):
    return sum(call.target == path for call in upstream.probes)


@pytest.mark.parametrize(("path", "stream"), ABORTED.values(), ids=ABORTED)
async def test_an_answer_that_the_engine_aborted_is_not_ok(harness, path, stream):
    _, gateway = await harness.pair(streams(*stream), engine="vllm")
    received = await gateway.send(path=path)
    record = await gateway.record()
    assert received.body == b"".join(stream)
    assert (record.outcome, record.error_status) == ("upstream_error", 503)


@pytest.mark.parametrize("ending", [chunk("abort"), b""], ids=["0.35", "0.32"])
async def test_a_request_aborted_in_the_engines_queue_is_retried(harness, ending):
    stopping = await harness.upstream(streams(ROLE + ending + usage(output=0) + DONE))
    gateway = await harness.gateway(
        stopping, other := await harness.upstream(), pool={"routing": {"policy": "round_robin"}}
    )
    received = await gateway.send()
    record = await gateway.record()
    assert (record.outcome, record.replica) == ("ok", other.name)
    assert [(a.replica, a.reason) for a in record.failed_attempts] == [
        (stopping.name, "error_event")
    ]
    assert received.body == b"".join(events.chat_stream())


async def test_a_gemini_stream_with_numbered_enums_is_whole(harness):
    body = json.dumps([events.gemini({"text": "hi"}, finish=1, promptTokenCount=3)]).encode()
    _, gateway = await harness.pair(streams(body, headers=[("content-type", "application/json")]))
    path = "/v1beta/models/m:streamGenerateContent?%24alt=json%3Benum-encoding%3Dint"
    received = await gateway.send({"contents": []}, path)
    record = await gateway.record()
    assert (received.body, received.broken) == (body, False)
    assert (record.outcome, record.finish_reason) == ("ok", "STOP")


async def test_googles_sdk_reads_the_merged_model_list(harness):
    _, gateway = await harness.pair(pool={"models": ["gemini-3-pro"]})
    options = {"base_url": gateway.url, "api_version": "v1"}
    async with genai.Client(api_key="k", vertexai=False, http_options=options).aio as client:
        assert [model.name async for model in await client.models.list()] == ["models/gemini-3-pro"]


async def test_sglang_is_asked_ready_since_its_health_generates(harness, brisk):
    upstream = await harness.upstream(engine="sglang")
    upstream.pages |= {"/ready": b"", "/health": lambda call: call.hang()}
    gateway = await harness.gateway(upstream, pool={"engine": "sglang"})
    await gateway.until_replicas("state", {upstream.name: "healthy"})
    assert asked(upstream, "/health") == 0

    async def heal(call):
        upstream.pages["/ready"] = b""
        await call.reply(b"")

    upstream.pages |= {"/ready": replies(b"", 503), "/health": heal}
    await eventually(lambda: gateway.happened("readmitted"))
    assert gateway.happened("ejected") == [("ejected", upstream.name, "status_503")]


async def test_an_sglang_without_ready_is_asked_for_it_once(harness, brisk):
    upstream, gateway = await harness.pair(engine="sglang")
    await eventually(lambda: asked(upstream, "/health") >= 4)
    assert asked(upstream, "/ready") == 1
    await gateway.until_replicas("state", {upstream.name: "healthy"})


async def test_check_names_the_flag_that_hides_vllms_signals(harness):
    upstream = await harness.upstream(engine="vllm")
    upstream.pages["/metrics"] = b"vllm:websocket_connections_active 0\n"
    upstream.pages[CHAT] = streams(*events.chat_stream())
    ports = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0")
    done = await run(harness.folder, "check", "--upstream", upstream.url, *ports)
    assert "engine metrics: start the engine without --disable-log-stats" in done.out


async def data_parallel(harness, version, labels, rank_count):
    """Like vLLM, it counts ranks in the header from 0, whatever its metrics call them."""

    async def generate(call):
        if int(call.headers["x-data-parallel-rank"]) < rank_count:
            await call.reply({"choices": []})
        else:
            await call.reply({"error": {"message": "data_parallel_rank is out of range"}}, 400)

    async def respond(call):
        await call.reply({"id": f"resp_{len(upstream.calls)}", "status": "completed"})

    upstream = await harness.upstream(respond, engine="vllm")
    page = "".join(f'vllm:num_requests_running{{engine="{label}"}} 0\n' for label in labels)
    upstream.pages |= {"/metrics": page.encode(), "/version": {"version": version}}
    upstream.pages |= {CHAT: generate, "/v1/completions": generate}
    return upstream, await harness.gateway(upstream)


@pytest.mark.parametrize(("version", "stay_apart"), [("0.32.0+cpu", False), ("0.33.0", True)])
async def test_ranks_are_joined_where_responses_cannot_be_pinned(
    harness, brisk, version, stay_apart
):
    upstream, gateway = await data_parallel(harness, version, range(2), 2)
    apart = {f"{upstream.name}/{rank}": "healthy" for rank in range(2)}
    await gateway.until_replicas("state", apart)
    for calls, expected in ((9, apart), (1, apart if stay_apart else {upstream.name: "healthy"})):
        for _ in range(calls):
            await gateway.send(chat_body(stream=False), RESPONSES)
        scrapes = asked(upstream, "/metrics")
        await eventually(lambda scrapes=scrapes: asked(upstream, "/metrics") > scrapes + 4)
        await gateway.until_replicas("state", expected)
    _, maker = gateway.services.fleet.maker_of("resp_1")
    assert maker.name in expected


async def test_a_later_node_of_a_data_parallel_group_is_one_replica(harness, brisk):
    upstream, gateway = await data_parallel(harness, "0.35.0", range(2, 12), 10)
    await eventually(lambda: asked(upstream, "/v1/completions"))
    scrapes = asked(upstream, "/metrics")
    await eventually(lambda: asked(upstream, "/metrics") > scrapes + 4)
    assert list(await gateway.replicas()) == [upstream.name]
