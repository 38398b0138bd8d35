"""How long an idle prefix stays cached.

A hit renews the TTL, so every probe has a prefix of its own, and they all wait side by side.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from tailgate.load.experiments.base import Bench, Experiment
from tailgate.load.hits import Hits, tell_hits
from tailgate.load.percentiles import percentile
from tailgate.load.result import Result
from tailgate.load.workloads.shape import Lengths, Shape
from tailgate.wire.values import Json

_SETUP_S = 600.0  # for the first requests, which go one after another
_HEADROOM = 1.5  # of the last cold request's time
_CLEARLY_FASTER = 0.75  # a warm first token against a cold one, if timing is to tell them apart


@dataclass
class _Probe:
    idle_s: float
    first: Shape
    again: Shape
    result: Result | None = None


class Ttl(Experiment):
    name = "ttl"

    def __init__(self, *, intervals_s: Sequence[float], repeats: int, lengths: Lengths) -> None:
        # The longest wait starts first. No wait at all shows what a hit looks like.
        self._intervals_s = sorted({0.0, *intervals_s})
        self._probes = [
            _Probe(idle_s, first := lengths.request(), lengths.request(after=first))
            for idle_s in (0.0, *self._intervals_s[:0:-1])
            for _ in range(repeats)
        ]
        self.requests = [shape for probe in self._probes for shape in (probe.first, probe.again)]
        self.trial = lengths.request()
        self.duration_s = max(intervals_s) + _SETUP_S
        self.description = (
            f"{len(self._probes)} prefixes of {lengths.prefix:,} tokens, each sent again after "
            f"up to {max(intervals_s):g} s"
        )

    async def run(self, bench: Bench) -> None:
        deadline, took_s = perf_counter() + self.duration_s, bench.trial_s
        waiting: dict[asyncio.Task[None], float] = {}  # with the time each is due

        async def send_again(probe: _Probe) -> None:
            (probe.result,) = await bench.run.send_in_turn(
                [bench.arrival(probe.again, probe.idle_s)]
            )

        async with asyncio.TaskGroup() as tasks:
            for probe in self._probes:
                # A probe that waited behind this prefix would look like a miss.
                while soon := [
                    task
                    for task, due in waiting.items()
                    if not task.done() and due < perf_counter() + _HEADROOM * took_s
                ]:
                    await asyncio.wait(soon)
                if perf_counter() + took_s + probe.idle_s > deadline:
                    bench.run.stopped_by = "duration"
                    continue
                (first,) = await bench.run.send_in_turn([bench.arrival(probe.first)])
                if first.error is None:
                    took_s = (first.total_ms or 0) / 1000
                    waiting[tasks.create_task(send_again(probe))] = perf_counter() + probe.idle_s

    def hits(self, results: Sequence[Result]) -> Hits:
        if (told := tell_hits(results)).told_by == "cached_tokens":
            return told
        cold = [_wait_ms(result) for result in results if not result.repeats and not result.error]
        warm = [_wait_ms(result) for result in self._answered(0)]
        threshold_ms = -math.inf
        if cold and warm:
            usual_ms = median(cold)
            if median(warm) < min(_CLEARLY_FASTER * usual_ms, percentile(cold, 10) or 0):
                threshold_ms = (median(warm) + usual_ms) / 2
        fast = (r for r in results if r.repeats and not r.error and _wait_ms(r) < threshold_ms)
        return Hits("timing", frozenset(result.index for result in fast))

    def findings(self, results: Sequence[Result], hits: Hits) -> tuple[Json, list[str]]:
        rows: list[Json] = []
        kept, lost = [], []
        for idle_s in self._intervals_s:
            answered = self._answered(idle_s)
            found = sum(result in hits for result in answered)
            times = [round(_wait_ms(result), 3) for result in answered]
            rows.append({"idle_s": idle_s, "probes": len(times), "hits": found, "ttft_ms": times})
            # One counted hit proves that the cache lasts so long. One fast answer may be luck.
            if found > (0 if hits.told_by == "cached_tokens" else len(answered) // 2):
                kept.append(idle_s)
            elif answered:
                lost.append(idle_s)
        low = max(kept, default=None)
        high = None if low is None else min((s for s in lost if s > low), default=None)

        warnings = []
        if low is None and lost:
            warnings.append(
                "No repeat was a hit. The target may not cache, may need a longer prefix (raise "
                "--prefix-tokens), or may spread requests over replicas at random."
            )
        elif low is not None and any(r["hits"] < r["probes"] for r in rows if r["idle_s"] <= low):
            warnings.append(
                "Some probes missed within the TTL: the target evicts, or spreads a prefix over "
                "machines. The upper end may be such a miss too; raise --repeats."
            )
        if blind := [f"{row['idle_s']:g} s" for row in rows if not row["probes"]]:
            warnings.append(f"No probe was answered after {', '.join(blind)}.")
        return {"ttl_between_s": [low, high], "intervals": rows}, warnings

    def _answered(self, idle_s: float) -> list[Result]:
        results = (probe.result for probe in self._probes if probe.idle_s == idle_s)
        return [result for result in results if result and not result.error]


def _wait_ms(result: Result) -> float:
    """A model that only reasons out of sight gives no first token."""
    return result.ttft_ms or result.total_ms or 0
