"""What a plan doesn't know, in words, and the fastest and slowest engines that this allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.statistics import median, mostly
from tailgate.plan.calibration import USUAL_SLOTS, Engine, most_held, most_running
from tailgate.plan.traffic import Traffic
from tailgate.report.plan import AsItWas, Question
from tailgate.text import counted, duration, percent, times

_BEYOND_SEEN = 1.2  # times the batch of the records' busy times, and a request more
_SHORT_PERIOD = 8  # lifetimes of a typical request
_ALWAYS = 0.05  # the margin on the costs where nothing is in doubt
_PER_DOUBLING = 0.1  # of the batch, beyond what was seen
_WIDEST = 0.75
_LARGE = 0.2  # a margin
_ENOUGH_REQUESTS = 200  # for a P95
_FEWEST_SLOTS = 8
_BUSY = 0.95  # a quantile
_STEADY_FLEET = 0.9  # of the requests met the usual number of replicas
_MOST_SLOWDOWNS_TOLD = 2


class Doubt(NamedTuple):
    note: str
    margin: float = 0.0  # by which the engine's costs may be off for it


@dataclass(frozen=True)
class Doubts:
    traffic: Traffic
    question: Question
    engine: Engine  # as planned
    as_it_was: AsItWas
    batch: float  # that a replica would run at busy times

    def __iter__(self) -> Iterator[Doubt]:
        yield from self._of_the_replay()
        yield from self._of_the_load()
        yield from self._of_the_fleet()
        yield from self._of_the_records()

    @property
    def are_large(self) -> bool:
        return self.as_it_was.is_far_off or any(doubt.margin >= _LARGE for doubt in self)

    def fastest(self) -> Engine:
        return self._scaled(self.engine, 1 / (1 + self._margin()))

    def slowest(self) -> Engine:
        engine = self.engine
        engine = replace(
            engine,
            max_num_seqs=engine.max_num_seqs or self._fewest_slots(),
            kv_cache_tokens=engine.kv_cache_tokens or math.ceil(most_held(self.traffic)),
        )
        return self._scaled(engine, 1 + self._margin())

    def _margin(self) -> float:
        return min(_WIDEST, _ALWAYS + math.hypot(*(doubt.margin for doubt in self)))

    @staticmethod
    def _scaled(engine: Engine, factor: float) -> Engine:
        """A plain step is the best known of the costs, so it moves least."""
        costs = engine.costs
        of_load = {
            name: getattr(costs, name) * factor
            for name in ("batch", "context", "prefill", "attention")
        }
        return replace(engine, costs=costs._replace(step=costs.step * factor**0.5, **of_load))

    def _fewest_slots(self) -> int:
        """People set powers of two, and this is the first that the records don't rule out."""
        return max(_FEWEST_SLOTS, 1 << round(most_running(self.traffic, 1)).bit_length())

    def _of_the_replay(self) -> Iterator[Doubt]:
        if self.as_it_was.is_far_off:
            worst = self.as_it_was.worst_error
            yield Doubt(
                f"The replay of the fleet as it was is up to {percent(worst)} off, so take this "
                "plan as a rough guide. If `tailgate report` finds a fault in the period, choose "
                "a healthy one.",
                min(worst, 1) / 4,
            )
        recorded = self.as_it_was.recorded
        if recorded.requests < _ENOUGH_REQUESTS:
            few = counted(recorded.requests, "request")
            yield Doubt(f"With only {few}, the P95 and P99 are partly luck.", 0.05)
        if recorded.failed > self.as_it_was.replayed.failed:
            yield Doubt(
                f"{percent(recorded.failed / recorded.requests)} of the recorded requests failed. "
                "The plan serves them, unless a queue or the KV cache has no room for them."
            )

    def _of_the_load(self) -> Iterator[Doubt]:
        seen, engine = _seen_batch(self.traffic), self.engine
        lasts_ms = self.traffic.active_ms[-1] / self.question.traffic
        baseline = self.traffic.baseline
        if lasts_ms < _SHORT_PERIOD * median(baseline.start_ms + baseline.decode_ms):
            yield Doubt(
                f"At this traffic the period lasts only {duration(lasts_ms)}, which is too short "
                "for queues to build up. Lasting traffic would fare worse, so plan from a longer "
                "period.",
                0.3,
            )
        if is_beyond_seen(self.traffic, self.batch):
            yield Doubt(
                f"This is more load than the records show: at busy times a replica would run "
                f"{self.batch:.0f} requests at once, and it ran {seen:.0f}. `tailgate load sweep` "
                "can measure that.",
                _PER_DOUBLING * math.log2(self.batch / seen),
            )
        if not engine.max_num_seqs and self.batch >= self._fewest_slots() - 1:
            yield Doubt(
                f"The records don't show max_num_seqs. The plan takes {USUAL_SLOTS}, and the slow "
                f"end of its range takes {self._fewest_slots()}. Give yours with "
                "`--set max_num_seqs=N`."
            )
        if not engine.kv_cache_tokens:
            yield Doubt(
                "The records don't show the size of the KV cache. The plan never runs out of it, "
                f"and the slow end of its range has the {most_held(self.traffic):,.0f} tokens "
                "that a replica was seen to hold. Give yours with `--set kv_cache_tokens=N`."
            )

    def _of_the_fleet(self) -> Iterator[Doubt]:
        traffic, features = self.traffic, self.traffic.features
        counts, stated = traffic.replica_counts, self.question.had_replicas
        if not traffic.names_replicas:
            how = "They are taken as one. If there were more, say so with `--had-replicas N`."
            if stated:
                how = f"They are taken to have gone to {counted(stated, 'replica')} in turn."
            yield Doubt(f"The records don't say which replica served a request. {how}", 0.1)
        elif not stated and not mostly(counts == traffic.replicas, _STEADY_FLEET):
            yield Doubt(
                f"The fleet had from {counts.min():.0f} to {counts.max():.0f} replicas, and is "
                f"replayed with {traffic.replicas}. A period in which it held still is better.",
                0.05,
            )
        if traffic.names_replicas and not traffic.was_routed:
            yield Doubt(
                "tailgate didn't route these requests. The plan takes round_robin or least_load, "
                "whichever replays them better. `--set routing.policy=NAME` tries another.",
                0.05,
            )
        for slowdown in traffic.baseline.slowdowns[:_MOST_SLOWDOWNS_TOLD]:
            names = ", ".join(str(features.replica_names[n]) for n in slowdown.replicas)
            who = "The fleet" if len(slowdown.replicas) >= traffic.replicas else names
            yield Doubt(
                f"{who} was {times(slowdown.factor)} slower for "
                f"{duration(slowdown.until - slowdown.since)} of the period, and the plan keeps "
                "that.",
                0.05,
            )
        if mostly(features.flags(pl.col("engine").is_in(("llamacpp", "sglang")))):
            yield Doubt("The simulator schedules as vLLM does, and this engine is another.", 0.1)

    def _of_the_records(self) -> Iterator[Doubt]:
        traffic, features = self.traffic, self.traffic.features
        share = features.unrecorded_share(np.ones(features.count, bool))
        if share > 2 * policy.MISSING_RECORDS:
            yield Doubt(
                f"About {percent(share)} of what the engines ran has no record here, and the plan "
                "lacks that load. Give every gateway's store to --records.",
                share,
            )
        if not traffic.has_prefixes:
            yield Doubt(
                "The records don't say what prompts share, so the cache serves each request as "
                "well as it did, whatever the change.",
                0.05,
            )
        if not mostly(features.staged, 0.1):
            yield Doubt(
                "Few records have the time of a first token, so the costs of a prompt and of an "
                "answer are hard to tell apart.",
                0.1,
            )


def is_beyond_seen(traffic: Traffic, batch: float) -> bool:
    return batch > _BEYOND_SEEN * _seen_batch(traffic) + 1


def _seen_batch(traffic: Traffic) -> float:
    """How many requests a replica ran at once at busy times."""
    return max(1, most_running(traffic, _BUSY))
