import json
from itertools import pairwise
from pathlib import Path

import pytest

from tailgate.sim import Engine, EngineConfig, Prompt, Request, VirtualClock

SHARED = Path(__file__).resolve().parents[3] / "shared"
VLLM_CAPTURES = Path(__file__).parents[1] / "captures" / "vllm"

# Round numbers, so that expected times can be worked out by hand: a step takes 10 ms, plus
# 0.1 ms for each prompt token in it.
PLAIN = {
    "ttft_ms": 10,
    "tpot_ms": 10,
    "batch_ms": 0,
    "context_ms": 0,
    "prefill_ms": 100,
    "attention_ms": 0,
    "block_size": 10,
}


def plain_engine(seed=0, **settings):
    return Engine(VirtualClock(), EngineConfig(**PLAIN | settings), seed)


def blocks(*ids):
    """A prompt of ten tokens per ID and one more, so that every block can be a hit."""
    return Prompt.from_ids(ids, 10 * len(ids) + 1, block_size=10, tokens_per_id=10)


def send(engine, prompt=10, output=10, at=None, **fields):
    request = Request(Prompt(prompt) if isinstance(prompt, int) else prompt, output, **fields)
    engine.clock.call_at(engine.clock.now if at is None else at, engine.submit, request)
    return request


def complete(engine, prompt=10, output=10, **fields):
    request = send(engine, prompt, output, **fields)
    engine.clock.run()
    return request


def watch(engine, prompt=10, output=10, **fields):
    """Send a request. Returns it and the list that will hold the time of each token."""
    times = []

    def on_tokens(request, count):
        times.extend([engine.clock.now] * count)

    return send(engine, prompt, output, on_tokens=on_tokens, **fields), times


def gaps(times):
    return [end - start for start, end in pairwise(times)]


def shared_file(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs shared/{name}")
    return path


def chat(text="Hello", tokens=3, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": "sim", "messages": messages, "max_tokens": tokens, "ignore_eos": True} | fields


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
