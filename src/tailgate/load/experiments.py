"""The four load tests: `cold`, `ttl`, `replay` and `sweep`.

An experiment plans all of its requests first, so that a run can state its volume before it starts.
Then it sends them, and draws its own findings from the results.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, pairwise, repeat, takewhile
from random import Random
from statistics import fmean, median
from time import perf_counter
from typing import Literal

import msgspec

from tailgate.load.results import (
    FEWEST_FOR_P99,
    Hits,
    Result,
    latencies,
    percentile,
    span_s,
    tell_hits,
    throughput,
)
from tailgate.load.sender import LoadRun
from tailgate.load.target import Target
from tailgate.load.workloads import Arrival, Lengths, Planned, Shape, Workload, random_times
from tailgate.wire.json_values import Json

_USUAL_HIT_RATE = 0.9
_HEADROOM = 1.5  # a request is expected to end within so many times what the last one took

# cold
_SHORTEST_INTERVAL_S = 0.05
_TOLERATED_OVERLAP = 0.1  # the share of requests that may leave while the one before is open

# ttl
_SETUP_S = 600.0  # for the first requests, which go one after another
_CLEARLY_FASTER = 0.75  # a warm first token against a cold one, if timing is to tell them apart
_FAST_COLD_PERCENT = 10  # a warm first token must also beat this percentile of the cold ones

# replay
_SLACK_S = 10.0  # a sender that is this late still sends the last requests, and says so
_REPLAY_TRIAL = Lengths(prefix=0, question=16, output=16)

# sweep
_FEWEST_REQUESTS = 10
_REQUESTS_PER_LEVEL = {"doubling": 8, "concurrency": 8, "rates": 10}
_WELL_PAST_THE_KNEE = 0.7  # of the best step's power
_TOLERATED_FAILURES = 0.01
_FAILURE_EXPONENT = 4
_PROMPT_TOKENS_PER_STEP = 100  # cost about as much as one token of an answer

# What a step's level is. "doubling": the requests that would be open if the target never slowed.
Mode = Literal["doubling", "rates", "concurrency"]


@dataclass
class Bench:
    """A target that works, and the means to load it."""

    run: LoadRun
    target: Target
    salt: str
    trial_s: float  # what the trial request took
    _numbers: "count[int]" = field(default_factory=count)
    _sessions: dict[tuple[str, int], int] = field(default_factory=dict)

    def arrival(self, planned: Planned, at_s: float = 0.0, lap: int = 0) -> Arrival:
        """Each `lap` through the same requests has new text and new sessions."""
        headers = {"x-request-id": f"load-{self.salt}-{next(self._numbers)}"}
        if planned.session is not None:
            number = self._sessions.setdefault((planned.session, lap), len(self._sessions))
            headers["x-session-id"] = f"load-{self.salt}-session-{number}"
        if planned.is_batch:
            headers["x-tailgate-class"] = "batch"
        salt = f"{self.salt}.{lap}" if lap else self.salt
        body = msgspec.json.encode(planned.body(self.target, salt))
        return Arrival(at_s, body, headers, 2 * planned.shared_tokens >= planned.input_tokens)


class Experiment(ABC):
    name: str
    description: str
    requests: Sequence[Planned]  # the most that it may send
    trial: Planned  # goes first, and is not measured
    duration_s: float  # nothing is sent after this
    usual_hit_rate: float | None = _USUAL_HIT_RATE  # for the blend; None takes the run's own

    @abstractmethod
    async def run(self, bench: Bench) -> None:
        """May be cancelled, and must keep what its findings need."""

    @abstractmethod
    def findings(self, results: Sequence[Result], hits: Hits) -> tuple[Json, list[str]]:
        """Its own keys of the document, and its warnings."""

    def hits(self, results: Sequence[Result]) -> Hits:
        return tell_hits(results)

    def volume(self) -> Json:
        everything = [*self.requests, self.trial]
        return {
            "requests": len(self.requests),
            "input_tokens": sum(request.input_tokens for request in everything),
            "output_tokens": sum(request.output_tokens for request in everything),
            "duration_s": round(self.duration_s, 3),
        }


class Cold(Experiment):
    """The uncached floor: each prefix once, made unique and spaced out."""

    name = "cold"

    def __init__(
        self,
        *,
        prefixes: int,
        lengths: Lengths,
        interval_s: float | None,
        warm: bool,
        duration_s: float,
    ) -> None:
        requests: list[Shape] = []
        for _ in range(prefixes):
            requests.append(first := lengths.request())
            requests += [lengths.request(after=first)] if warm else []
        self.requests = requests
        self.trial = lengths.request()
        self.duration_s = duration_s
        times = "twice, cold and then warm" if warm else "once"
        self.description = f"{prefixes:,} new prefixes of {lengths.prefix:,} tokens, each {times}"
        self._interval_s = interval_s

    async def run(self, bench: Bench) -> None:
        if self._interval_s is None:
            self._interval_s = round(max(_SHORTEST_INTERVAL_S, _HEADROOM * bench.trial_s), 3)
        interval_s = self._interval_s
        await bench.run.send(bench.arrival(r, n * interval_s) for n, r in enumerate(self.requests))

    def findings(self, results: Sequence[Result], hits: Hits) -> tuple[Json, list[str]]:
        warnings = []
        overlaps = sum(a.at_s + (a.total_ms or 0) / 1000 > b.at_s for a, b in pairwise(results))
        if overlaps > _TOLERATED_OVERLAP * len(results):
            warnings.append(
                f"{overlaps} requests left while the one before was open, so these times may be "
                "above the floor. Raise --interval."
            )
        if cached := sum(result in hits and not result.repeats for result in results):
            warnings.append(f"The target reported {cached} new prefixes as cached.")
        return {"interval_s": self._interval_s}, warnings


@dataclass
class _Probe:
    idle_s: float
    first: Shape
    again: Shape
    result: Result | None = None


class Ttl(Experiment):
    """How long an idle prefix stays cached.

    A hit renews the TTL, so every probe has a prefix of its own, and they all wait side by side.
    """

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
            if median(warm) < min(
                _CLEARLY_FASTER * usual_ms, percentile(cold, _FAST_COLD_PERCENT) or 0
            ):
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


class Replay(Experiment):
    """Open-loop traffic shaped like production."""

    name = "replay"
    usual_hit_rate = None

    def __init__(self, workload: Workload) -> None:
        self.requests = workload.requests
        self.trial = _REPLAY_TRIAL.request()
        self.duration_s = workload.requests[-1].at_s + _SLACK_S
        self.description = workload.source
        self._workload = workload

    async def run(self, bench: Bench) -> None:
        await bench.run.send(bench.arrival(request, request.at_s) for request in self.requests)

    def volume(self) -> Json:
        return super().volume() | {"duration_s": round(self.requests[-1].at_s, 3)}

    def findings(self, results: Sequence[Result], hits: Hits) -> tuple[Json, list[str]]:
        sent = self.requests[: len(results)]
        shared, total = sum(r.shared_tokens for r in sent), sum(r.input_tokens for r in sent)
        warnings = list(self._workload.warnings)
        if any(result.status in (400, 413) for result in results):
            warnings.append("If the refused prompts were too long, lower --input-scale.")
        findings = {
            "shared_prefix_rate": round(shared / total, 4) if total else None,
            "original": self._workload.original,
        }
        return findings, warnings


@dataclass
class _Step:
    level: float
    requests: Sequence[Planned]
    laps: Sequence[int]
    first_result: int | None = None  # None until it starts
    per_s: float | None = None  # None in a closed loop


def requests_at(mode: Mode, level: float) -> int:
    return max(_FEWEST_REQUESTS, round(level * _REQUESTS_PER_LEVEL[mode]))


class Sweep(Experiment):
    """Throughput against P99 as the load grows, and the knee."""

    name = "sweep"

    def __init__(
        self,
        *,
        mode: Mode,
        levels: Sequence[float],
        requests_per_step: int | None,
        prompts: Lengths | Workload,
        duration_s: float,
        seed: int,
    ) -> None:
        """A workload's requests are sent in their order, but at the sweep's own times."""
        self._mode = mode
        self._random = Random(seed)
        self._warnings: list[str] = []
        supply: Iterator[tuple[Planned, int]]
        if isinstance(prompts, Lengths):
            self.trial = trial = prompts.request()
            supply = ((prompts.request(trial), 0) for _ in count())
        else:
            self.trial, self._warnings = _REPLAY_TRIAL.request(), prompts.warnings
            supply = ((request, lap) for lap in count() for request in prompts.requests)
        self._steps = []
        for level in sorted(set(levels)):
            taken = islice(supply, requests_per_step or requests_at(mode, level))
            requests, laps = zip(*taken, strict=True)
            self._steps.append(_Step(level, requests, laps))
        self.requests = [request for step in self._steps for request in step.requests]
        self.duration_s = duration_s
        listed = ", ".join(f"{step.level:g}" for step in self._steps)
        self.description = {
            "doubling": f"open loop, doubling towards {max(levels):g} at once until past the knee",
            "rates": f"open loop at {listed} a second",
            "concurrency": f"closed loop with {listed} at once",
        }[mode]
        if isinstance(prompts, Workload):
            self.description += f", with the prompts of {prompts.source}"

    async def run(self, bench: Bench) -> None:
        run, deadline = bench.run, perf_counter() + self.duration_s
        for step in self._steps:
            if (left_s := deadline - perf_counter()) <= 0:
                break
            step.per_s = self._rate_of(step, run.results, bench.trial_s)
            step.first_result = len(run.results)
            if step.per_s is None:
                in_time = takewhile(lambda _: perf_counter() < deadline, step.requests)
                arrivals = map(bench.arrival, in_time, repeat(0.0), step.laps)
                await run.send_in_turn(arrivals, round(step.level))
            else:
                times = random_times(len(step.requests), step.per_s, self._random)
                due = [at_s for at_s in times if at_s < left_s]
                await run.send(map(bench.arrival, step.requests, due, step.laps))
            powers = [_power(*taken) for taken in self._taken(run.results)]
            if len(run.results) - step.first_result < len(step.requests):
                break
            if self._mode == "doubling" and powers[-1] <= _WELL_PAST_THE_KNEE * max(powers):
                return
        if len(run.results) < len(self.requests):
            run.stopped_by = "duration"

    def findings(self, results: Sequence[Result], hits: Hits) -> tuple[Json, list[str]]:
        taken = self._taken(results)
        rows = [_row(step, own) for step, own in taken]
        # A step that was cut short has too little throughput, and would seem past the knee.
        powers = [
            _power(step, own)
            for step, own in taken
            if len(own) == len(step.requests) and all(r.error != "cancelled" for r in own)
        ]
        best = powers.index(max(powers)) if any(powers) else None
        knee = None if best is None or best == len(powers) - 1 else rows[best]
        warnings = [*self._warnings]
        if best is not None and knee is None and len(self._steps) > 1:
            warnings.append("The knee lies at the last whole step or beyond it. Go higher.")
        if self._mode == "concurrency":
            warnings.append(
                "A closed loop sends less when the target slows, so its P99 is better than "
                "independent users would get at that throughput."
            )
        if any(row["requests"] < FEWEST_FOR_P99 for row in rows):
            warnings.append(
                f"In a step of under {FEWEST_FOR_P99} requests, P99 is just the slowest. "
                "--requests sets their number."
            )
        return {"steps": rows, "knee": knee}, warnings

    def _rate_of(self, step: _Step, results: Sequence[Result], trial_s: float) -> float | None:
        if self._mode == "rates":
            return step.level
        if self._mode == "concurrency" or step is self._steps[0]:
            return None
        first, own = self._taken(results)[0]
        alone = [
            result.total_ms / 1000 * _mean_size(step) / _size(request)
            for request, result in zip(first.requests, own, strict=False)
            if result.total_ms and not result.error
        ]
        return step.level / median(alone or [trial_s])  # Little's law

    def _taken(self, results: Sequence[Result]) -> list[tuple[_Step, Sequence[Result]]]:
        """The steps that have begun, each with its own results."""
        starts = [
            (step, step.first_result) for step in self._steps if step.first_result is not None
        ]
        steps = [(step, results[start : start + len(step.requests)]) for step, start in starts]
        return [(step, own) for step, own in steps if own]


def _size(request: Planned) -> float:
    """About how many steps it takes an engine."""
    fresh_tokens = request.input_tokens - request.shared_tokens
    return request.output_tokens + fresh_tokens / _PROMPT_TOKENS_PER_STEP


def _mean_size(step: _Step) -> float:
    return fmean(map(_size, step.requests))


def _power(step: _Step, results: Sequence[Result]) -> float:
    """Kleinrock's power: throughput over mean time. The knee is where it peaks.

    Both are taken by the size of the requests, or a step that drew short ones would win.
    """
    times = [result.total_ms or 0 for result in results if not result.error]
    if not times:
        return 0.0
    served = len(times) / len(results)
    # A target that sheds load stays fast, so failures must cost more than their share.
    penalty = 1 if served >= 1 - _TOLERATED_FAILURES else served**_FAILURE_EXPONENT
    return penalty * len(times) / span_s(results) / fmean(times) * _mean_size(step) ** 2


def _row(step: _Step, results: Sequence[Result]) -> Json:
    busy_s = sum(result.total_ms or 0 for result in results) / 1000
    mean_open = round(busy_s / span_s(results), 1)
    return {
        "concurrency": round(step.level) if step.per_s is None else mean_open,
        "offered_per_s": step.per_s and round(step.per_s, 3),
        **throughput(results),
        **latencies(results),
    }
