import json
import time

import openai
import pytest

from tailgate.sim import Fault
from tests.sim.helpers import VLLM_CAPTURES, chat, events

CHAT = "/v1/chat/completions"
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of completions.
async def test_the_openai_sdk_reads_all_four_kinds_of_answer(serve):
    replica, _ = await serve(answer_tokens=4, length_spread=0)
    async with openai.AsyncOpenAI(base_url=f"{replica.url}/v1", api_key="none") as sdk:
        (model,) = (await sdk.models.list()).data
        asked = {"model": model.id, "messages": [{"role": "user", "content": "Hi"}]}
        whole = await sdk.chat.completions.create(**asked)
        chunks = [each async for each in await sdk.chat.completions.create(**asked, stream=True)]
        asked = {"model": model.id, "prompt": "Hi"}
        plain = await sdk.completions.create(**asked)
        pieces = [each async for each in await sdk.completions.create(**asked, stream=True)]
    assert model.owned_by == "vllm"
    assert whole.choices[0].message.content == plain.choices[0].text == " the old fox"
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == " the old fox"
    assert "".join(each.choices[0].text for each in pieces) == " the old fox"
    assert (whole.usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (4, "stop")


def fields(value, path=""):
    """The path of every field that is not null."""
    if isinstance(value, list):
        return {found for item in value for found in fields(item, path)}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    return set() if value is None else {path}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("chat-stream-usage", {}),
        ("chat-stream-continuous-usage", {}),
        ("chat-stream-n2", {}),
        ("chat-nonstream", {}),
        ("chat-stream-reasoning", {"per_request_metrics": False, "prompt_tokens_details": False}),
        ("error-in-200-stream", {"ranks": 2}),
        ("error-unknown-model", {}),
        ("error-context-too-long", {"max_model_len": 100}),
    ],
)
async def test_answers_have_the_fields_of_real_vllms(serve, name, settings):
    capture = json.loads((VLLM_CAPTURES / f"{name}.json").read_text())
    asked, real = capture["request"], "".join(text for _, text in capture["reads"])
    _, client = await serve(model="smol", **settings)
    ours = await client.post(asked["path"], json=asked["body"], headers=asked["headers"])
    parse = events if real.startswith("data:") else json.loads
    assert ours.status_code == capture["status"]
    assert ours.headers["content-type"] == dict(capture["headers"])["content-type"]
    assert fields(parse(ours.text)) == fields(parse(real))


async def test_shared_text_is_a_hit_unless_tools_or_salt_differ(serve):
    _, client = await serve()

    async def cached(question, **extra):
        answer = await client.post(CHAT, json=chat("rule " * 128 + question, **extra))
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert await cached("one?") == 0
    assert await cached("another?", unknown_field={"added": "by a router"}) == 160
    assert await cached("one?", tools=[{"type": "function", "function": {"name": "f"}}]) == 0
    assert await cached("one?", cache_salt="tenant") == 0


async def test_token_ids_count_one_each(serve):
    _, client = await serve()
    answer = await client.post("/v1/completions", json={"prompt": [7] * 33, "ignore_eos": True})
    usage = answer.json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (33, 16)


async def test_the_truth_says_how_late_a_busy_process_wrote(serve):
    replica, client = await serve(ttft_ms=1, tpot_ms=1)
    replica.inject(freeze := Fault.parse("freeze"))
    body = chat("x", stream=True, max_tokens=2, ignore_eos=True)
    async with client.stream("POST", CHAT, json=body, headers={"x-request-id": "a"}) as answer:
        replica.lift(freeze)
        time.sleep(0.1)
        await answer.aread()
    truth = replica.requests["a"].truth
    assert truth.total_s + truth.last_token_late_s >= 0.1


async def test_stock_vllm_keeps_quiet_but_the_truth_route_does_not(serve):
    quiet = ("per_request_metrics", "prompt_tokens_details", "request_id_headers")
    _, client = await serve(**dict.fromkeys(quiet, False))
    answer = await client.post(CHAT, json=chat("x" * 999), headers={"x-request-id": "a/b c"})
    body = answer.json()
    assert body["id"] == "chatcmpl-a/b c"
    assert not {*body, *body["usage"], *answer.headers} & {"metrics", "x-request-id", *quiet}
    truth = (await client.get("/sim/requests/a%2Fb%20c")).json()
    assert (truth["outcome"], truth["miss_reason"]) == ("ok", "never_held")
    assert truth["prefill_s"] == pytest.approx(0.011, abs=0.001)
    assert (await client.get("/sim/requests/unknown")).status_code == 404


@pytest.mark.parametrize(
    ("asked", "shown", "counted"),
    [
        ({}, 0, 0),
        ({"reasoning_effort": "medium"}, 3, 3),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 3, 3),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, 0, 0),
        ({"reasoning_effort": "medium", "include_reasoning": False}, 0, 3),
    ],
)
async def test_reasoning(serve, asked, shown, counted):
    _, client = await serve(reasoning_tokens=3, length_spread=0)
    _, *chunks, last = events(
        (await client.post(CHAT, json=chat(tokens=5) | WITH_USAGE | asked)).text
    )
    kinds = [kind for chunk in chunks for kind in chunk["choices"][0]["delta"]]
    assert kinds == ["reasoning"] * shown + ["content"] * (5 - counted)
    assert last["usage"].get("completion_tokens_details", {}).get("reasoning_tokens", 0) == counted


async def test_several_choices_share_one_usage(serve):
    _, client = await serve()
    *chunks, last = events((await client.post(CHAT, json=chat(n=2, **WITH_USAGE))).text)
    ended = [each["choices"][0]["index"] for each in chunks if each["choices"][0]["finish_reason"]]
    assert (ended, last["usage"]["completion_tokens"]) == ([0, 1], 6)


async def test_a_rank_can_be_pinned_and_a_missing_one_fails_inside_the_stream(serve):
    replica, client = await serve(ranks=2)
    pinned = await client.post(CHAT, json=chat(), headers={"x-data-parallel-rank": "1"})
    assert replica.requests[pinned.headers["x-request-id"]].truth.rank == 1
    assert (
        'generation_tokens_total{engine="1",model_name="sim"} 3.0'
        in (await client.get("/metrics")).text
    )
    missing = {"x-data-parallel-rank": "3"}
    stream = await client.post(CHAT, json=chat(stream=True), headers=missing)
    (event,) = events(stream.text)
    assert stream.status_code == 200 and stream.text.endswith("data: [DONE]\n\n")
    assert event["error"]["message"] == "data_parallel_rank 3 is out of range [0, 2)."
    assert (await client.post(CHAT, json=chat(), headers=missing)).status_code == 400


async def test_bad_requests_get_vllms_statuses_and_leave_the_engine_serving(serve):
    replica, client = await serve(max_model_len=100)
    for body, status in (
        (chat(model="other"), 404),
        (chat("x" * 400), 400),
        (chat(tokens=100), 400),
        (chat(tokens=0), 400),
        (chat(messages=[]), 400),
        (chat(stream_options={"include_usage": True}), 400),
        ([], 400),
    ):
        answer = await client.post(CHAT, json=body)
        assert answer.status_code == answer.json()["error"]["code"] == status
    for content in (b'{"model": ', b'{"messages":[{"role":"\xff"}]}', b'{"tools":' + b"[" * 10**5):
        assert (await client.post(CHAT, content=content)).status_code == 400
    assert (await client.post("/v1/completions", json={"prompt": ["a", "b"]})).status_code == 400
    assert (await client.post("/v1/embeddings", json={})).json() == {"detail": "Not Found"}
    assert (await client.post(CHAT, json=chat())).status_code == 200
    assert replica.open_connections == 1


async def test_render_gives_the_tokens_that_a_chat_is_charged_for(serve):
    _, client = await serve()
    asked = {"messages": [{"role": "user", "content": "Hello there"}], "max_tokens": 1}
    tokens = (await client.post(f"{CHAT}/render", json=asked)).json()["token_ids"]
    assert len(tokens) == (await client.post(CHAT, json=asked)).json()["usage"]["prompt_tokens"]
    assert (await client.post(f"{CHAT}/render", json={"messages": []})).status_code == 400
