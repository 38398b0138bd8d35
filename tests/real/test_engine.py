"""Official SDKs, through a `tailgate serve` process, to a real engine."""

import asyncio
import itertools
import json
import re

import anthropic
import openai
import pytest

from tests.real.engines import CONTEXT_TOKENS, MODEL, LlamaCpp, Vllm
from tests.real.sdks import DIALECTS, PROMPT, Answer, Sdks
from tests.support.collector import attributes
from tests.support.process import run
from tests.support.waiting import eventually

# A test's time may include the engine's start.
pytestmark = [pytest.mark.real, pytest.mark.timeout(Vllm.ready_within_s + 120)]

# Half a minute of work at the least: the tests that ask for it end it early.
ENDLESS = {"tokens": CONTEXT_TOKENS - 100, "ignore_eos": True}
CHAPTERS = itertools.count(1)


@pytest.fixture
async def gateway(harness, engine):
    return await harness.process("--upstream", engine.url)


@pytest.fixture
async def client(gateway):
    async with Sdks(gateway.url) as sdks:
        yield sdks


@pytest.fixture
async def direct(engine):
    # llama.cpp closes a connection after a stream without a word, and these SDKs don't retry.
    async with Sdks(engine.url, default_headers={"connection": "close"}) as sdks:
        yield sdks


def unseen_prompt(sentences):
    return f"Chapter {next(CHAPTERS)}. {'The sea was calm that night. ' * sentences}{PROMPT}"


async def record_of(gateway, answer):
    (record,) = await gateway.stored(answer.request_id)
    return record


def counts(record):
    return record["input_tokens"], record["cached_tokens"], record["output_tokens"]


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_answer_is_the_engines_own_and_the_record_has_its_counts(
    engine, gateway, client, direct, dialect
):
    await direct.ask(dialect, tokens=1)  # so that all calls find the same cache
    for stream in (True, False):
        expected = await direct.ask(dialect, stream)
        answer = await client.ask(dialect, stream)
        assert answer == expected
        assert answer.text
        assert answer.output_tokens == 8
        record = await record_of(gateway, answer)
        assert counts(record) == (answer.input_tokens, answer.cached_tokens, answer.output_tokens)
        assert (record["outcome"], record["status"], record["stream"]) == ("ok", 200, stream)
        assert (record["replica"], record["model"]) == (engine.name, MODEL)
        assert record["finish_reason"]
        assert record["chunks"] == (len(answer.arrivals_ms) if stream else None)
        assert (record["ttft_ms"] is not None) == stream


@pytest.mark.quiet
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_clients_own_timing_agrees_with_the_record(gateway, client, dialect):
    await client.ask(dialect, tokens=1)  # an SDK's first call is slow on its own side
    # A busy machine can delay the client at any moment, but a wrong clock is wrong every time.
    misses = []
    for _ in range(6):
        answer = await client.ask(dialect, prompt=unseen_prompt(10), tokens=12)
        record = await record_of(gateway, answer)
        first, last = answer.arrivals_ms[0], answer.arrivals_ms[-1]
        assert record["ttft_ms"] <= first + 1  # the event loop's clock counts whole milliseconds
        seen = {"ttft_ms": first, "decode_ms": last - first}
        seen["tpot_ms"] = seen["decode_ms"] / max(1, answer.output_tokens - 1)
        measured = {name: record[name] for name in seen}
        if measured == pytest.approx(seen, rel=0.1):
            return
        misses.append((seen, measured))
    pytest.fail(f"client and record never agreed within 10%: {misses}")


@pytest.mark.parametrize("dialect", ["chat", "completions"])
async def test_injected_usage_is_recorded_and_never_reaches_the_client(
    gateway, client, direct, dialect
):
    async def chunks(sdks, request_id):
        api = sdks.openai.chat.completions if dialect == "chat" else sdks.openai.completions
        question = {"messages": [{"role": "user", "content": PROMPT}]}
        stream = await api.create(
            **(question if dialect == "chat" else {"prompt": "Once upon a"}),
            model=MODEL,
            max_tokens=8,
            temperature=0,
            stream=True,
            extra_headers={"x-request-id": request_id},
        )
        return [(chunk.choices, chunk.usage is not None) async for chunk in stream]

    assert await chunks(client, "relayed") == await chunks(direct, "direct")
    (record,) = await gateway.stored("relayed")
    assert record["output_tokens"] == 8
    assert record["input_tokens"] > 0


async def test_a_repeated_prompt_is_a_miss_and_then_a_hit(gateway, client):
    prompt = unseen_prompt(25)  # vLLM caches whole blocks of 128 tokens
    for cache in ("miss", "hit"):
        answer = await client.ask("chat", prompt=prompt, tokens=2)
        record = await record_of(gateway, answer)
        assert (record["cache"], record["cached_tokens"]) == (cache, answer.cached_tokens)
        ttft_count = "gen_ai_server_time_to_first_token_seconds_count"
        assert await gateway.metric(ttft_count, cache=cache, model=MODEL) == 1


@pytest.mark.only_on(LlamaCpp.kind)
async def test_embeddings_are_the_engines_own(harness, tmp_path):
    request = {"model": MODEL, "input": ["a lighthouse", "the calm sea at night"]}
    with LlamaCpp(tmp_path, slots=1, embeddings=True) as engine:
        gateway = await harness.process("--upstream", engine.url)
        async with Sdks(gateway.url) as client, Sdks(engine.url) as direct:
            expected = await direct.openai.embeddings.create(**request)
            reply = await client.openai.embeddings.create(
                **request, extra_headers={"x-request-id": "vectors"}
            )
    assert len(reply.data) == 2
    for vector, wanted in zip(reply.data, expected.data, strict=True):
        assert vector.embedding == pytest.approx(wanted.embedding, abs=1e-5)
    (record,) = await gateway.stored("vectors")
    assert (record["outcome"], record["operation"]) == ("ok", "embeddings")
    assert record["input_tokens"] == reply.usage.prompt_tokens > 0


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_frees_the_engine(engine, gateway, client, stream):
    answer = Answer()
    asking = asyncio.create_task(client.ask("chat", stream, into=answer, **ENDLESS))
    await eventually(lambda: answer.text if stream else engine.running_requests(), 60)
    assert await engine.running_requests() == 1
    asking.cancel()
    assert (await record_of(gateway, answer))["outcome"] == "cancelled"

    async def freed():
        await asyncio.sleep(2.5)  # llama.cpp looks for lost clients only while nobody asks
        return await engine.running_requests() == 0

    await eventually(freed, 10)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_engines_refusal_reaches_the_client_as_it_is(gateway, client, direct, dialect):
    async def refusal(sdks, stream, answer):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
            await sdks.ask(dialect, stream, prompt="sea " * (CONTEXT_TOKENS + 50), into=answer)
        return raised.value.body

    for stream in (True, False):
        answer = Answer()
        assert await refusal(client, stream, answer) == await refusal(direct, stream, Answer())
        record = await record_of(gateway, answer)
        assert (record["outcome"], record["status"], record["attempts"]) == ("client_error", 400, 1)


async def test_check_names_the_engine_and_what_it_reports(engine, tmp_path):
    done = await run(tmp_path, "check", "--upstream", engine.url)
    assert done.code == 0, done
    assert f"Replica {engine.name} in pool default: {engine.kind}" in done.out
    measured = re.search(r"measured +(.*)", done.out)[1].split(", ")
    assert {"time to first token", "cached tokens", "prefill time", "engine metrics"} <= {*measured}
    assert ("queue time" in measured) == (engine.kind == Vllm.kind)


async def test_explain_shows_a_real_requests_stages(gateway, client, tmp_path):
    answer = await client.ask("chat")
    record = await record_of(gateway, answer)
    done = await run(tmp_path, "explain", answer.request_id)
    assert done.code == 0, done
    assert f"Request {answer.request_id}: ok" in done.out
    for expected in ("wait for first token", "prefill", "decode", f"{answer.input_tokens} in"):
        assert expected in done.out
    by_engines_id = await run(tmp_path, "explain", record["upstream_request_id"], "--json")
    assert json.loads(by_engines_id.out)["records"] == [record]


@pytest.mark.only_on(Vllm.kind)
async def test_time_in_vllms_queue_is_told_from_prefill(engine, gateway, client):
    holders = [Answer(), Answer()]
    holding = [asyncio.create_task(client.ask("chat", into=a, **ENDLESS)) for a in holders]
    await eventually(lambda: all(holder.text for holder in holders), 60)
    asking = asyncio.create_task(client.ask("chat"))
    await asyncio.sleep(3)
    for task in holding:
        task.cancel()
    record = await record_of(gateway, await asking)
    assert record["queue_ms"] > 1500
    assert record["prefill_ms"] > 0
    assert record["queue_ms"] + record["prefill_ms"] <= record["upstream_ttft_ms"]


@pytest.mark.only_on(Vllm.kind)
async def test_vllms_span_is_a_child_of_our_attempts_span(harness, engine, collector):
    gateway = await harness.process("--upstream", engine.url, env=collector.env)
    async with Sdks(gateway.url) as client:
        record = await record_of(gateway, await client.ask("chat"))

    def whole_trace():
        spans = {s.name: s for s in collector.spans if s.trace_id.hex() == record["trace_id"]}
        return {f"chat {MODEL}", "POST", "llm_request"} <= spans.keys() and spans

    spans = await eventually(whole_trace, 30)
    assert spans["llm_request"].parent_span_id == spans["POST"].span_id
    assert spans["POST"].parent_span_id == spans[f"chat {MODEL}"].span_id
    queue_s = attributes(spans["llm_request"])["gen_ai.latency.time_in_queue"]
    assert record["queue_ms"] == pytest.approx(queue_s * 1000, abs=1)


async def test_an_engine_killed_mid_stream_makes_every_sdk_raise(engine, gateway, client):
    answers = {"chat": Answer(), "messages": Answer()}
    asking = [asyncio.create_task(client.ask(d, into=a, **ENDLESS)) for d, a in answers.items()]
    await eventually(lambda: all(answer.text for answer in answers.values()), 60)
    engine.kill()
    from_openai, from_anthropic = await asyncio.gather(*asking, return_exceptions=True)
    engine.stop()
    assert isinstance(from_openai, openai.APIError)
    assert isinstance(from_anthropic, anthropic.APIError)
    # vLLM's server lives to send an error event; llama.cpp's stream is cut.
    outcome = "upstream_error" if engine.kind == Vllm.kind else "truncated"
    for answer in answers.values():
        record = await record_of(gateway, answer)
        assert (record["outcome"], record["attempts"]) == (outcome, 1)
        assert record["chunks"] == len(answer.arrivals_ms)
