"""Every exchange captured from real vLLM and llama.cpp, replayed through the relay."""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import pytest

CAPTURES = Path(__file__).parents[1] / "captures"
NAMES = sorted(str(path.relative_to(CAPTURES))[:-5] for path in CAPTURES.glob("*/*.json"))
FRAMING = ("content-length", "transfer-encoding", "keep-alive", "connection")
NOT_OK = {
    "llamacpp/killed-mid-stream": "truncated",
    "llamacpp/terminated-mid-stream": "truncated",
    "vllm/killed-while-queued-responses": "truncated",
    "vllm/error-in-200-stream": "upstream_error",
    "vllm/killed-mid-stream": "upstream_error",
    "vllm/killed-mid-stream-messages": "upstream_error",
    "vllm/terminated-mid-stream": "upstream_error",
}
# Read off the captures: input, cached, output, token events.
COUNTS = {
    "vllm/chat-stream-usage": (37, 0, 8, 7),
    "vllm/chat-stream-usage-no-flags": (16, None, 12, 12),
    "vllm/chat-stream-continuous-usage": (37, 0, 3, 3),
    "vllm/chat-stream-tool-call": (143, None, 31, 8),
    "vllm/messages-stream-cache-hit": (474, 384, 4, 4),
    "vllm/responses-stream": (37, 0, 8, 7),
    "llamacpp/chat-stream-n2": (37, 36, 6, 6),
    "llamacpp/messages-stream-cache-hit": (474, 473, 4, 4),
    "llamacpp/messages-nonstream": (37, 36, 8, None),
    "llamacpp/responses-stream": (37, 24, 8, 7),
    "llamacpp/embeddings": (1, None, None, None),
}


def load(name):
    capture = json.loads((CAPTURES / f"{name}.json").read_text())
    capture["pieces"] = [text.encode() for _, text in capture["reads"]]
    return capture


def recut(whole, seed):
    cuts = random.Random(seed).sample(range(len(whole)), min(len(whole), 40))
    return [whole[low:high] for low, high in pairwise([0, *sorted(cuts), len(whole)])]


async def replay(upstream, gateway, capture, pieces, body=None):
    async def handler(call):
        headers = [pair for pair in capture["headers"] if pair[0].lower() not in FRAMING]
        await call.start(capture["status"], headers)
        for piece in pieces:
            await call.send(piece)
            await call.settle()
        if capture["ended"] == "complete":
            await call.end()

    upstream.handler = handler
    request = capture["request"]
    body = body or request["body"]
    sent = (body if isinstance(body, str) else json.dumps(body, indent=1)).encode()
    return sent, await gateway.send(sent, request["path"], method=request["method"])


def expected_outcome(name, status):
    return NOT_OK.get(name) or {2: "ok", 4: "client_error", 5: "upstream_error"}[status // 100]


def last_number(text, *keys):
    found = re.findall(rf'"(?:{"|".join(keys)})":(\d+)'.encode(), text)
    return int(found[-1]) if found else None


@pytest.mark.parametrize("name", [name for name in NAMES if "/health" not in name])
async def test_same_bytes_tokens_and_outcome_however_it_is_cut(harness, name):
    capture = load(name)
    whole = b"".join(capture["pieces"])
    upstream, gateway = await harness.pair(pool={"routes": ["/props", "/slots"]})
    readings = set()
    for pieces in (capture["pieces"], [whole], recut(whole, 1), recut(whole, 2)):
        sent, received = await replay(upstream, gateway, capture, pieces)
        record = await gateway.record()
        assert received.status == record.status == capture["status"]
        assert record.outcome == expected_outcome(name, capture["status"])
        assert received.broken == (capture["ended"] == "aborted")
        if received.broken:
            assert received.body.startswith(whole)
            assert b'"error":{' in received.body[len(whole) :]
        else:
            assert received.body == whole
        if capture["request"]["method"] == "POST":
            assert upstream.calls[-1].body == sent
        readings.add(
            (record.input_tokens, record.cached_tokens, record.output_tokens, record.chunks)
        )
    (reading,) = readings
    if name in COUNTS:
        assert reading == COUNTS[name]
    elif record.outcome == "ok":
        assert record.output_tokens == last_number(whole, "completion_tokens", "output_tokens")
        assert (record.input_tokens is None) == (b'"usage"' not in whole)


@pytest.mark.parametrize("name", [name for name in NAMES if "/health" in name])
async def test_health_is_the_gateways_own(harness, name):
    upstream, gateway = await harness.pair()
    capture = load(name)
    _, received = await replay(upstream, gateway, capture, capture["pieces"])
    assert (received.status, upstream.calls) == (200, [])


@pytest.mark.parametrize(
    "name",
    [
        f"{engine}/{kind}"
        for engine in ("vllm", "llamacpp")
        for kind in ("chat-stream-usage", "chat-stream-n2", "completions-stream")
    ],
)
async def test_injected_usage_is_recorded_and_the_client_sees_no_difference(harness, name):
    capture = load(name)
    whole = b"".join(capture["pieces"])
    events = whole.split(b"\n\n")[:-1]
    kept = [e for e in events if not (b'"choices":[]' in e and b"usage" in e)]
    # Unasked, the engine puts this field on the finishing chunk, which stands before [DONE].
    last_field = rb',"system_fingerprint":"[^"]+"' if "vllm" in name else rb',"timings":\{.*?\}'
    if moved := re.search(last_field, events[-2]):
        kept[-2] = kept[-2] if moved[0] in kept[-2] else kept[-2][:-1] + moved[0] + b"}"
    body = {key: v for key, v in capture["request"]["body"].items() if key != "stream_options"}
    upstream, gateway = await harness.pair(engine=name.partition("/")[0])
    _, received = await replay(upstream, gateway, capture, recut(whole, 3), body)
    assert upstream.calls[0].json() == capture["request"]["body"]
    assert received.body == b"".join(event + b"\n\n" for event in kept)
    assert (await gateway.record()).output_tokens > 0


async def test_engine_times_and_reasoning_are_read(harness):
    upstream, gateway = await harness.pair()

    async def record_of(name):
        capture = load(name)
        await replay(upstream, gateway, capture, capture["pieces"])
        return await gateway.record()

    for name, times in {
        "vllm/chat-stream-usage": (0.024, 131.437),
        "vllm/chat-nonstream": (0.029, 132.098),
        "vllm/responses-stream": (0.03, 231.31),
        "vllm/chat-stream-usage-no-flags": (None, None),
        "llamacpp/chat-stream-usage": (None, 28.024),
    }.items():
        record = await record_of(name)
        assert (record.queue_ms, record.prefill_ms) == times
    record = await record_of("vllm/chat-stream-reasoning")
    assert record.thinking == "on"
    assert 0 < record.reasoning_tokens < record.output_tokens
    assert record.first_answer_ms > record.ttft_ms
    assert (await record_of("vllm/chat-stream-n2")).tpot_ms is None
