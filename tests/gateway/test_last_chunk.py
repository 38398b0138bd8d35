"""Engines put some fields on a stream's last chunk, which is our usage chunk once we ask for it."""

import asyncio
import json

import pytest

from tests.support.events import DONE, chunk, sse, token
from tests.support.upstream import streams

COUNTS = {"prompt_tokens": 10, "completion_tokens": 1}
LAST_FIELDS = [
    ("vllm", {"system_fingerprint": "vllm-0.32.0-a1b2"}),
    ("llamacpp", {"timings": {"prompt_ms": 28.024}}),
]


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize(("engine", "fields"), LAST_FIELDS)
async def test_the_client_gets_what_it_would_have_got_directly(harness, engine, fields, tokens):
    async def answer(call):
        await call.start()
        last = sse({"choices": [], "usage": COUNTS, "metrics": {}} | fields)
        for event in (token() * tokens, chunk("stop", content="!"), last, DONE):
            await call.send(event)
            await call.settle()
        await call.end()

    upstream, gateway = await harness.pair(answer, engine=engine)
    *start, finish, done, _ = (await gateway.send()).body.split(b"\n\n")
    assert upstream.calls[0].json()["stream_options"] == {"include_usage": True}
    assert (start, done) == ([token().strip()] * tokens, DONE.strip())
    assert json.loads(finish[6:]) == json.loads(chunk("stop", content="!")[6:]) | fields
    assert (await gateway.record()).output_tokens == 1


@pytest.mark.usefixtures("both_ways")
async def test_the_finishing_chunk_does_not_wait_for_late_usage(harness):
    seen = asyncio.Event()
    last = sse({"choices": [], "usage": COUNTS})
    _, gateway = await harness.pair(
        streams(token(), chunk("stop"), seen, last, DONE), engine="vllm"
    )
    reader, writer = await gateway.open()
    await reader.readuntil(chunk("stop"))
    seen.set()
    assert (await gateway.record()).output_tokens == 1
    writer.close()


@pytest.mark.parametrize("then", ["end", "close"])
@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.usefixtures("both_ways")
async def test_the_finishing_chunk_is_not_lost_if_nothing_follows(harness, then, tokens):
    sent = token() * tokens + chunk("stop", content="!")
    upstream, gateway = await harness.pair(streams(sent, then=then), engine="vllm")
    received = await gateway.send()
    assert (received.body, received.broken, len(upstream.calls)) == (sent, False, 1)
