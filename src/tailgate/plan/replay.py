"""One replay of recorded calls through the real routing code, and its figures."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from tailgate import sim
from tailgate.config import Slos
from tailgate.diagnosis.statistics import known
from tailgate.plan.calibration import Engine, warm_up
from tailgate.plan.traffic import Stretch, Traffic
from tailgate.plan.virtual_fleet import Outcome, VirtualFleet
from tailgate.report.measures import FAILED, TIMES, limits_of, met, spread
from tailgate.report.plan import Times

_LONGEST_IDLE_S = 1.0  # Nothing happens in an empty fleet, so the rest of a pause is left out.
_STEADY_FROM = 1200  # requests; fewer are replayed several times, as routing is partly luck
_MOST_REPEATS = 4
_NEARLY_IDLE = 0.15  # of a replica's recorded load
_TOLERATED_FAILURES = 0.01
_FAILURE_EXPONENT = 4
_NEAR_THE_PEAK = 0.85  # of the highest power
_SIGMAS = 2
_BUSY = 0.95  # a quantile
_OF_AN_SLO = ("request_class", "outcome", "status", "stream", "upload_ms", "client_blocked_ms")


@dataclass(frozen=True, kw_only=True)
class Fleet:
    engine: Engine
    replicas: int
    routing: Mapping[str, Any]  # the pool's settings of that name
    traffic: float = 1.0


@dataclass(frozen=True)
class Replay:
    """The requests that count, with their records' names for the columns, and a few more."""

    table: pl.DataFrame
    weight: float = 1.0  # how many real requests a row stands for

    def times(self, slos: Slos, factors: Mapping[str, float] | None = None) -> Times:
        """`factors` stretch each kind of time."""
        table = self.table.with_columns(pl.col(name) * by for name, by in (factors or {}).items())
        served, margins = table.filter(outcome="ok"), []
        is_batch = pl.col("request_class").eq_missing("batch")
        for name, limits in limits_of(slos).items():
            own = table.filter(is_batch if name == "batch" else ~is_batch)
            if (
                limits
                and served.height
                and all(served[f"{key}_ms"].is_null().all() for key in limits)
            ):
                continue  # Calls that aren't streamed would seem to meet any limit on TTFT.
            if (kept := own.select(met(limits).mean()).item()) is not None:
                margins.append((kept - slos.by_class()[name].target, kept))
        spreads = {name: spread(served[name], 1) for name in TIMES}
        return Times(
            requests=round(table.height * self.weight),
            failed=math.ceil(table.filter(FAILED).height * self.weight),
            slo_attainment=min(margins)[1] if margins else None,
            holds_slo=min(margins)[0] >= 0 if margins else None,
            **{
                name: found and replace(found, requests=round(found.requests * self.weight))
                for name, found in spreads.items()
            },
        )

    def luck(self, name: str, at: str, side: int) -> float:
        """The factor by which chance may move a percentile of so many requests, down or up."""
        times, level = self.table.filter(outcome="ok")[name].drop_nulls(), int(at[1:]) / 100
        reach = _SIGMAS * math.sqrt(level * (1 - level) / max(1, len(times) * self.weight))
        usual, other = np.quantile(times.to_numpy(), np.clip([level, level + side * reach], 0, 1))
        return float(other / usual) if usual > 0 else 1.0

    @property
    def requests_per_s(self) -> float:
        return self.table.height * self.weight / max(self.span_s, 1e-3)

    @property
    def span_s(self) -> float:
        """From the first arrival to the last."""
        return float(np.ptp(self.table["at_s"].to_numpy()))

    @property
    def median_wait_s(self) -> float:
        """In queues. One that is never served waits for ever."""
        return float(np.median(self.table["queued_s"].to_numpy()))

    @property
    def power(self) -> float:
        """Kleinrock's, as in a sweep: throughput over mean time. The knee is where it peaks."""
        served = self.table.filter(outcome="ok")
        if served.is_empty():
            return 0.0
        share = served.height / self.table.height
        # A fleet that sheds load stays fast, so failures must cost more than their share.
        penalty = 1 if share >= 1 - _TOLERATED_FAILURES else share**_FAILURE_EXPONENT
        at_s, took_s = served["at_s"].to_numpy(), served["total_ms"].to_numpy() / 1e3
        span_s = (at_s + took_s).max() - at_s.min()
        return float(penalty * served.height * self.weight / span_s / took_s.mean())

    @property
    def busy_batch(self) -> float:
        """How many a replica runs at once at busy times."""
        return 1 + (self.table["batch"].quantile(_BUSY, "linear") or 0)


def as_recorded(traffic: Traffic, stretch: Stretch) -> Replay:
    rows = stretch.rows[stretch.counts]
    table = traffic.features.frame.select(*_OF_AN_SLO, *TIMES)[rows]
    return Replay(table.with_columns(at_s=traffic.active_ms[rows] / 1e3), stretch.weight)


def replay(traffic: Traffic, stretch: Stretch, fleet: Fleet) -> Replay:
    repeats = min(_MOST_REPEATS, math.ceil(_STEADY_FROM / len(stretch.rows)))
    is_nearly_idle = fleet.traffic * traffic.replicas / fleet.replicas < _NEARLY_IDLE
    if is_nearly_idle or fleet.replicas == 1 or fleet.routing["policy"] == "round_robin":
        repeats = 1
    tables = [_table(traffic, stretch, fleet, seed) for seed in range(repeats)]
    return Replay(pl.concat(tables), stretch.weight / repeats)


def _table(traffic: Traffic, stretch: Stretch, fleet: Fleet, seed: int) -> pl.DataFrame:
    features, rows = traffic.features, stretch.rows
    outcomes = _play(traffic, stretch, fleet, seed)
    ttft_s, total_s, queued_s, batch = np.array(
        [(each.ttft_s, each.total_s, each.queued_s, each.batch) for each in outcomes]
    ).T
    served, steps = np.isfinite(total_s), traffic.output[rows] - 1
    # A time that the records lack, as for a call that isn't streamed, is not made up.
    lacks = {
        name: np.where(features.ok, np.isnan(features.number(name)), ~traffic.streams)[rows]
        for name in ("ttft_ms", "tpot_ms")
    }
    outside_ms = traffic.outside_ms[rows]
    with np.errstate(all="ignore"):
        tpot_ms = np.where(steps > 0, (total_s - ttft_s) * 1e3 / steps, np.nan)
        ttft_s = ttft_s + known(tpot_ms) * np.minimum(traffic.unseen_first[rows], steps) / 1e3
    table = features.frame.select(_OF_AN_SLO)[rows].with_columns(
        outcome=pl.when(~pl.Series(served))
        .then(pl.lit("upstream_error"))
        .when(pl.col("outcome") == "cancelled")
        .then("outcome")
        .otherwise(pl.lit("ok")),
        client_blocked_ms=0.0,
        ttft_ms=np.where(served & ~lacks["ttft_ms"], outside_ms + ttft_s * 1e3, np.nan),
        tpot_ms=np.where(served & ~lacks["tpot_ms"], tpot_ms, np.nan),
        total_ms=np.where(served, outside_ms + total_s * 1e3, np.nan),
        at_s=traffic.active_ms[rows] / 1e3 / fleet.traffic,
        queued_s=queued_s,
        batch=batch,
    )
    return table.fill_nan(None).filter(stretch.counts)


def _play(traffic: Traffic, stretch: Stretch, fleet: Fleet, seed: int) -> list[Outcome]:
    at_s = traffic.features.began[stretch.rows] / 1e3 / fleet.traffic
    virtual = VirtualFleet(
        fleet.routing["policy"],
        fleet.engine.simulated(traffic),
        fleet.replicas,
        traffic.gateways,
        seed,
        signals=traffic.features.has("engine_running"),
        routing=fleet.routing,
    )
    engines, clock = [*virtual.engines.values()], virtual.clock
    if fleet.engine.starts_warm:
        warm_up(engines, traffic)
    changes, skipped_s = _changes_of_pace(traffic, engines, fleet.traffic), at_s[0]
    for call, due_s in zip(stretch.calls, at_s.tolist(), strict=True):
        while (wait_s := due_s - skipped_s - clock.now) > _LONGEST_IDLE_S:
            if virtual.is_idle:
                skipped_s += wait_s - _LONGEST_IDLE_S
                break
            clock.run(clock.now + _LONGEST_IDLE_S)
        clock.run(due_s - skipped_s)
        while changes and changes[-1][0] <= due_s:
            _, change, fault = changes.pop()
            change(fault)
        virtual.send(call)
    return virtual.run()


def _changes_of_pace(
    traffic: Traffic, engines: list[sim.Engine], factor: float
) -> list[tuple[float, Callable[[sim.Fault], None], sim.Fault]]:
    """The recorded slowdowns' beginnings and ends, the latest first.

    A smaller fleet keeps the slow replicas, since nobody knows which one will be taken away.
    """
    changes, places = [], dict[int, int]()
    for slowdown in traffic.baseline.slowdowns:
        fault = sim.Fault("slow", factor=slowdown.factor)
        own = {places.setdefault(number, len(places)) for number in slowdown.replicas}
        everywhere = len(own) >= traffic.replicas
        for engine in (each for at, each in enumerate(engines) if everywhere or at in own):
            changes.append((slowdown.since / 1e3 / factor, engine.inject, fault))
            changes.append((slowdown.until / 1e3 / factor, engine.lift, fault))
    return sorted(changes, key=lambda change: -change[0])


def peak_of(factors: Sequence[float], powers: Sequence[float]) -> float | None:
    """The factor at which power peaks. None if that is at an end, or beyond it.

    The peak is flat, so a parabola through the points near it says more than the highest one.
    """
    order = np.argsort(factors)
    x, y = np.log(factors)[order], np.log(np.maximum(powers, 1e-12))[order]
    best = int(y.argmax())
    if best in (0, len(x) - 1):
        return None
    near = (y >= y[best] + math.log(_NEAR_THE_PEAK)) | (np.abs(np.arange(len(x)) - best) == 1)
    bend, slope, _ = np.polyfit(x[near], y[near], 2)
    peak = -slope / (2 * bend) if bend < 0 else x[best]
    return float(np.exp(np.clip(peak, x[best - 1], x[best + 1])))
