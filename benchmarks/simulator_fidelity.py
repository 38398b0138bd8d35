"""Set the simulator's curves beside a real engine's under the same load.

    python benchmarks/simulator_fidelity.py http://127.0.0.1:8000 --slots 8 --block-size 128

The load goes to the real engine first. The simulator's six speed settings are solved from six of
the measurements, marked "fitted"; then the simulator gets the same load, and every other row is
a prediction. Works with vLLM and llama.cpp on loopback, with a context of 1,100 tokens or more.
"""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import mean, median
from urllib.parse import urlsplit

import httpx2

from tailgate.sim import EngineConfig
from tailgate.sim.http import running_fleet

PROMPT_LENGTHS = (16, 128, 256, 512, 768, 1024)
FITTED_LENGTHS = (16, 256, 768)
SHORT, LONG = FITTED_LENGTHS[0], FITTED_LENGTHS[-1]
ANSWER_TOKENS = 24
TIME_LIMIT_S = 900

Results = dict[str, float]


@dataclass
class Stream:
    """Milliseconds from sending to each chunk of text."""

    times: list[float]
    tokens: int

    @property
    def ttft(self) -> float:
        return self.times[0]

    @property
    def tpot(self) -> float:
        return (self.times[-1] - self.times[0]) / (self.tokens - 1)

    @property
    def gaps(self) -> list[float]:
        return [end - start for start, end in pairwise(self.times)]


class Load:
    """Prompts are token IDs, so their lengths and shared prefixes are the same on any engine."""

    def __init__(self, client: httpx2.AsyncClient, model: str, slots: int) -> None:
        self._client = client
        self._model = model
        self._slots = slots
        self._random = Random()  # Unseeded, so that no run finds the last one's prompts cached.

    async def run_once(self) -> Results:
        return (
            await self._prompt_lengths()
            | await self._cache()
            | await self._concurrency()
            | await self._interference()
        )

    async def warm_up(self) -> None:
        await asyncio.gather(*(self._stream(self._prompt(SHORT), 4) for _ in range(self._slots)))

    async def _prompt_lengths(self) -> Results:
        results = {}
        for length in PROMPT_LENGTHS:
            stream = await self._stream(self._prompt(length), ANSWER_TOKENS // 2)
            results[ttft_at(length)] = stream.ttft
            if length in (LONG, PROMPT_LENGTHS[-1]):
                results[tpot_after(length)] = stream.tpot
        return results

    async def _cache(self) -> Results:
        prompt = self._prompt(528)
        half_new = prompt[:256] + self._prompt(272)
        return {
            f"TTFT ms, 528 tokens, {name}": (await self._stream(tokens, 2)).ttft
            for name, tokens in (("miss", prompt), ("repeated", prompt), ("256 shared", half_new))
        }

    async def _concurrency(self) -> Results:
        results = {}
        slots = self._slots
        for clients in sorted({1, 2, slots // 2, slots, slots + slots // 2, 3 * slots}):
            started = time.perf_counter()
            streams = await asyncio.gather(
                *(self._stream(self._prompt(SHORT), ANSWER_TOKENS) for _ in range(clients))
            )
            seconds = time.perf_counter() - started
            # The median gap is the pure decode step, without the others' prefill.
            results[gap_at(clients)] = median(gap for each in streams for gap in each.gaps)
            results[f"Tokens/s, {clients} at once"] = clients * ANSWER_TOKENS / seconds
            if clients >= slots:
                results[f"Mean TTFT ms, {clients} at once"] = mean(each.ttft for each in streams)
        return results

    async def _interference(self) -> Results:
        decoding = asyncio.Event()
        victim = asyncio.create_task(self._stream(self._prompt(SHORT), ANSWER_TOKENS, decoding))
        await decoding.wait()
        await self._stream(self._prompt(512), 2)
        return {"Worst gap ms, beside a 512-token prefill": max((await victim).gaps)}

    def _prompt(self, tokens: int) -> list[int]:
        return [self._random.randrange(1000, 20_000) for _ in range(tokens)]

    async def _stream(
        self, prompt: list[int], tokens: int, started: asyncio.Event | None = None
    ) -> Stream:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
        }
        times = []
        sent = time.perf_counter()
        async with self._client.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {") and _carries_text(json.loads(line[6:])):
                    times.append((time.perf_counter() - sent) * 1e3)
                    if started:
                        started.set()
        if not times:
            raise RuntimeError("the engine answered without any text")
        return Stream(times, tokens)


def _carries_text(event: dict) -> bool:
    if "error" in event:
        raise RuntimeError(f"the engine failed: {event['error']}")
    return any(choice["text"] for choice in event["choices"])


def ttft_at(length: int) -> str:
    return f"TTFT ms, {length}-token prompt"


def tpot_after(length: int) -> str:
    return f"TPOT ms, after {length} tokens"


def gap_at(clients: int) -> str:
    return f"Token gap ms, {clients} at once"


async def measure(url: str, slots: int, rounds: int) -> dict[str, list[float]]:
    """Whole rounds, one after another, so that a noisy moment touches each row at most once."""
    samples = defaultdict(list)
    # No keep-alive: engines close idle connections after 5 s, which races with their reuse.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with (
        asyncio.timeout(TIME_LIMIT_S),
        httpx2.AsyncClient(base_url=url, timeout=120, limits=limits, trust_env=False) as client,
    ):
        models = (await client.get("/v1/models")).raise_for_status().json()
        load = Load(client, models["data"][0]["id"], slots)
        await load.warm_up()
        for _ in range(rounds):
            for name, value in (await load.run_once()).items():
                samples[name].append(value)
    return samples


def best_rounds(samples: dict[str, list[float]]) -> Results:
    """Other work on the machine only ever slows an engine, so its best round is its truest."""
    return {
        name: max(values) if name.startswith("Tokens/s") else min(values)
        for name, values in samples.items()
    }


def calibrate(real: Results, slots: int) -> dict[str, float]:
    """Solve the step-time formula for its settings. Lengths are in thousands of tokens."""
    x0, x1, x2 = (length / 1e3 for length in FITTED_LENGTHS)
    y0, y1, y2 = (real[ttft_at(length)] for length in FITTED_LENGTHS)
    curvature = max(0.0, ((y2 - y1) / (x2 - x1) - (y1 - y0) / (x1 - x0)) / (x2 - x0))
    prefill_ms = max(0.0, (y2 - y0) / (x2 - x0) - curvature * (x2 + x0))

    alone = real[gap_at(1)]
    short_context = (SHORT + ANSWER_TOKENS / 2) / 1e3
    context_ms = max(0.0, (real[tpot_after(LONG)] - alone) / (x2 - short_context))
    per_sequence_ms = (real[gap_at(slots)] - alone) / (slots - 1)
    return {
        "ttft_ms": max(0.0, y0 - prefill_ms * x0 - curvature * x0**2),
        "tpot_ms": max(0.0, alone - context_ms * short_context),
        "batch_ms": max(0.0, per_sequence_ms - context_ms * short_context),
        "context_ms": context_ms,
        "prefill_ms": prefill_ms,
        "attention_ms": 2 * curvature,
    }


def print_comparison(real: dict[str, list[float]], simulated: Results, slots: int) -> None:
    fitted = {*map(ttft_at, FITTED_LENGTHS), tpot_after(LONG), gap_at(1), gap_at(slots)}
    best = best_rounds(real)
    errors = []
    print("| measure | real, best (range) | simulated | difference |\n|---|---|---|---|")
    for name in sorted(real, key=lambda name: name.partition(",")[0]):
        values = real[name]
        error = simulated[name] / best[name] - 1
        if name not in fitted:
            errors.append(abs(error))
        print(
            f"| {name} | {best[name]:.0f} ({min(values):.0f}-{max(values):.0f}) "
            f"| {simulated[name]:.0f} | {'fitted' if name in fitted else f'{error:+.0%}'} |"
        )
    print(
        f"\n{len(errors)} predictions: median error {median(errors):.0%}, worst {max(errors):.0%}"
    )


async def compare(args: argparse.Namespace) -> None:
    real = await measure(args.url, args.slots, args.rounds)
    speed = calibrate(best_rounds(real), args.slots)
    shape = {"slots": args.slots, "block_size": args.block_size, "chunk_tokens": args.chunk_tokens}
    settings = {name: round(value, 1) for name, value in speed.items()} | shape
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    print(f"tailgate simulate {flags}\n", flush=True)
    async with running_fleet(1, EngineConfig(**settings)) as (replica,):
        simulated = await measure(replica.url, args.slots, rounds=1)
    print_comparison(real, best_rounds(simulated), args.slots)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the real engine, on loopback, without /v1")
    parser.add_argument("--slots", type=int, required=True, help="its --max-num-seqs or -np")
    parser.add_argument("--block-size", type=int, required=True, help="1 for llama.cpp")
    parser.add_argument("--chunk-tokens", type=int, default=2048, help="its tokens per step")
    parser.add_argument("--rounds", type=int, default=3, help="of the load on the real engine")
    args = parser.parse_args()
    if urlsplit(args.url).hostname not in ("127.0.0.1", "localhost", "::1"):
        parser.error("the URL must be on loopback, such as http://127.0.0.1:8000")
    if not (2 <= args.slots <= 64 and 1 <= args.rounds <= 20):
        parser.error("--slots must be from 2 to 64 and --rounds from 1 to 20")
    if args.block_size < 1 or args.chunk_tokens < args.slots:
        parser.error("--block-size must be 1 or more and --chunk-tokens at least --slots")
    try:
        asyncio.run(compare(args))
    except (httpx2.HTTPError, RuntimeError, TimeoutError) as error:
        parser.exit(1, f"{args.url}: {error!r}\n")


if __name__ == "__main__":
    main()
