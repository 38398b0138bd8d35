"""A broken stream must make each official SDK raise; a whole one must not."""

import json

import anthropic
import openai
import pytest
from google import genai
from google.genai import errors as genai_errors

from tests.support import events
from tests.support.events import chat_body, sse, token, typed
from tests.support.upstream import streams

MESSAGES = [{"role": "user", "content": "hi"}]


async def chat(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as sdk:
        stream = await sdk.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        return [event async for event in stream]


async def completions(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as sdk:
        return [e async for e in await sdk.completions.create(model="m", prompt="a", stream=True)]


async def responses(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as sdk:
        return [e async for e in await sdk.responses.create(model="m", input="a", stream=True)]


async def messages(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0) as sdk:
        stream = await sdk.messages.create(model="m", messages=MESSAGES, max_tokens=9, stream=True)
        return [event async for event in stream]


async def gemini(url):
    client = genai.Client(api_key="k", vertexai=False, http_options={"base_url": url})
    async with client.aio as sdk:
        return [e async for e in await sdk.models.generate_content_stream(model="m", contents="a")]


def text_chunk(finish=None):
    return sse({"id": "c", "choices": [{"index": 0, "text": "a", "finish_reason": finish}]})


# The client, a stream's start and end, and what the SDK raises for an error event.
DIALECTS = {
    "chat": (chat, token(), events.chunk("stop") + events.DONE, openai.APIError),
    "completions": (completions, text_chunk(), text_chunk("stop"), openai.APIError),
    "responses": (
        responses,
        typed("response.output_text.delta", delta="a"),
        typed("response.completed", response={"status": "completed"}),
        openai.APIError,
    ),
    "anthropic": (
        messages,
        events.anthropic_start() + events.anthropic_delta(text="a"),
        events.anthropic_end(),
        anthropic.APIStatusError,
    ),
    "gemini": (
        gemini,
        sse(events.gemini({"text": "a"})),
        sse(events.gemini({"text": "b"}, finish="STOP")),
        genai_errors.ServerError,
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("then", "unfinished", "outcome"),
    [
        ("end", b"", "truncated"),
        ("close", b'data: {"a', "truncated"),
        ("hang", b"", "idle_timeout"),
    ],
)
@pytest.mark.usefixtures("both_ways")
async def test_the_sdk_raises_our_error(harness, dialect, then, unfinished, outcome):
    client, start, _, error = DIALECTS[dialect]
    timeouts = {"idle": "100ms"} if then == "hang" else {}
    _, gateway = await harness.pair(streams(start, unfinished, then=then), timeouts=timeouts)
    with pytest.raises(error, match="tailgate: the upstream") as raised:
        await client(gateway.url)
    record = await gateway.record()
    assert (record.outcome, record.dialect, record.model) == (outcome, dialect, "m")
    assert record.request_id in str(raised.value)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.usefixtures("both_ways")
async def test_a_whole_stream_is_what_the_sdk_gets_directly(harness, dialect):
    client, start, end, _ = DIALECTS[dialect]
    upstream, gateway = await harness.pair(streams(start, end))

    def dumped(stream):
        return [event.model_dump(exclude={"sdk_http_response"}, warnings=False) for event in stream]

    assert dumped(await client(gateway.url)) == dumped(await client(upstream.url))
    assert (await gateway.record()).outcome == "ok"


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_our_own_errors_are_in_the_callers_dialect(harness, dialect):
    client, *_, error = DIALECTS[dialect]
    _, gateway = await harness.pair(lambda call: call.hang(), timeouts={"first_token": "50ms"})
    with pytest.raises(error, match=r"504.*timeouts\.first_token"):
        await client(gateway.url)
    record = await gateway.record()
    assert (record.outcome, record.status) == ("first_token_timeout", 504)


async def test_one_finished_choice_of_two_is_not_a_whole_answer(harness):
    _, gateway = await harness.pair(streams(token(), events.chunk("stop")))
    assert (await gateway.send(chat_body(n=2))).broken
    assert (await gateway.record()).outcome == "truncated"


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.usefixtures("both_ways")
async def test_geminis_array_form(harness, whole):
    first = json.dumps(events.gemini({"text": 'a}"]'})).encode()
    counts = {"promptTokenCount": 4, "candidatesTokenCount": 6}
    last = json.dumps(events.gemini({"text": "b"}, finish="STOP", **counts)).encode()
    steps = [b"[" + first, b",\r\n" + last[:9], *([last[9:], b"]\n"] if whole else [])]
    _, gateway = await harness.pair(streams(*steps, headers=[("content-type", "application/json")]))
    received = await gateway.send({}, "/v1beta/models/g:streamGenerateContent")
    record = await gateway.record()
    if whole:
        assert (received.body, record.chunks, record.output_tokens) == (b"".join(steps), 2, 6)
    else:
        assert (received.broken, record.outcome) == (True, "truncated")
        assert json.loads(received.body + b"]")[1]["error"]["code"] == 502


@pytest.mark.usefixtures("both_ways")
async def test_a_body_cut_short_is_broken_for_the_client_too(harness):
    async def cut(call):
        await call.start(200, [("content-type", "application/json")])
        await call.send(b'{"id":')

    _, gateway = await harness.pair(cut)
    received = await gateway.send(chat_body(False))
    assert (received.body, received.broken) == (b'{"id":', True)
    assert (await gateway.record()).outcome == "truncated"


async def test_one_finished_prompt_of_a_list_does_not_end_the_stream(harness):
    second = sse({"choices": [{"index": 1, "text": "b", "finish_reason": "stop"}]})
    _, gateway = await harness.pair(streams(text_chunk("stop"), 2.3, second, events.DONE))
    body = {"model": "m", "stream": True, "prompt": ["a", "b"]}
    assert (await gateway.send(body, "/v1/completions")).body.endswith(second + events.DONE)
    assert (await gateway.record()).choices == 2
