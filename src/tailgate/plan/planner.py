"""From a question to a plan: which replays answer it."""

import difflib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from tailgate.config import ConfigError, Routing, Settings, Slos
from tailgate.diagnosis import policy
from tailgate.frame import SYNTHETIC
from tailgate.plan.calibration import USUAL_SLOTS, Engine, calibrate
from tailgate.plan.doubts import Doubts, is_beyond_seen
from tailgate.plan.period import Served, models_in, read_period
from tailgate.plan.replay import Fleet, Replay, as_recorded, peak_of, replay
from tailgate.plan.traffic import Stretch, Traffic
from tailgate.report.measures import TIMES, Spread, limits_of
from tailgate.report.plan import (
    LEAST_TRAFFIC,
    MOST_REPLICAS,
    MOST_TRAFFIC,
    PERCENTILES,
    AsItWas,
    Copies,
    Fact,
    Knee,
    ModelPlan,
    Plan,
    Point,
    Question,
    Times,
)
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted, duration

_SAMPLED_REQUESTS = 8000  # for the plan itself, and for the fleet as it was
_BUSIEST_REQUESTS = 2000  # for the many replays of the curve and of the search for replicas
_CURVE_STEP = math.sqrt(2)
_WELL_PAST, _WELL_BEFORE = 0.8, 0.7  # the knee, in shares of the highest power
_MOST_TIMES_THE_REPLICAS = 8
_OVERLOADED_S = 1.0  # in a queue, for the median request
_ROUTING = "routing."


@np.errstate(all="ignore")  # Unknown is NaN, and stays so through any arithmetic.
def make_plan(
    store: RecordStore,
    selection: Selection,
    question: Question,
    settings: Settings,
    longest_s: float = math.inf,
) -> Plan:
    """Raises ConfigError if nothing can be planned within `longest_s`, and StoreError."""
    deadline = time.monotonic() + longest_s
    notes: list[str] = []
    frame = read_period(store, selection, notes)
    _check_apps(frame, question.without)
    models = []
    for served in models_in(frame, selection.model, notes):
        planner = _Planner(served, store, question, settings, deadline)
        if (left := int(planner.counts.sum())) >= policy.FEWEST_REQUESTS:
            models.append(planner.plan())
        else:
            notes.append(
                f"{served.model or 'The model'} has {counted(left, 'request')} left without those "
                f"apps, and a plan takes {policy.FEWEST_REQUESTS}."
            )
    if not models:
        raise ConfigError(" ".join(notes) or f"{store.name} has no calls to a model")
    since, until = frame["started_at"].gather([0, -1])
    return Plan(
        store=store.name, since=since, until=until, question=question, models=models, notes=notes
    )


def _check_apps(frame: pl.DataFrame, names: tuple[str, ...]) -> None:
    apps = frame["app"].drop_nulls().unique().to_list()
    for name in names:
        if name not in apps:
            near = "".join(f"; try {app!r}" for app in difflib.get_close_matches(name, apps, 1))
            raise ConfigError(f"no request of this period is of the app {name!r}{near}")


class _Planner:
    def __init__(
        self,
        served: Served,
        store: RecordStore,
        question: Question,
        settings: Settings,
        deadline: float,
    ) -> None:
        self._deadline = deadline
        self._model, self._question, self._settings = served.model, question, settings
        self._slos = Slos(interactive=question.slo) if question.slo else settings.slos
        # An engine's slots may have been found long before the period.
        events = store.events(None, served.frame["started_at"][-1])
        self._traffic = traffic = Traffic(served.frame, events, question.had_replicas)
        features = traffic.features
        self._own = features.flags(pl.col("model").eq_missing(served.model))
        tests = features.flags(SYNTHETIC)
        # As in the report, load tests count only in place of real traffic.
        self._tests = tests & ((self._own & ~tests).sum() >= policy.FEWEST_REQUESTS)
        self._kept = ~self._tests & ~features.flags(pl.col("app").is_in(question.without))
        self.counts = self._own & self._kept

    def plan(self) -> ModelPlan:
        traffic, slos = self._traffic, self._slos
        # Before and after are of the same requests, or leaving out a slow app would seem a gain.
        engine, sample = calibrate(traffic), traffic.sample(self.counts, _SAMPLED_REQUESTS)
        recorded, tries = as_recorded(traffic, sample), []
        for routing in self._routings():
            was = Fleet(engine=engine, replicas=traffic.replicas, routing=routing)
            replayed = self._replay(sample, was)
            tries.append((was, replayed, self._as_it_was(was, recorded, replayed)))
        was, replayed, as_it_was = min(tries, key=lambda each: each[2].worst_error)
        fleet = self._changed(was)
        if fleet != was or not self._kept.all():
            replayed = self._replay(sample.among(self._kept), fleet)

        busiest = traffic.busiest(self.counts, _BUSIEST_REQUESTS).among(self._kept)
        is_whole = len(busiest.rows) == self._kept.sum()

        done = [(fleet, replayed)] if is_whole else []

        def at_busiest(**changes: Any) -> Replay:
            other = replace(fleet, **changes)
            if all(other != earlier for earlier, _ in done):
                done.append((other, self._replay(busiest, other)))
            return next(found for earlier, found in done if earlier == other)

        usual = at_busiest()
        doubts = Doubts(traffic, self._question, fleet.engine, as_it_was, usual.busy_batch)
        likely = _anchored(replayed.times(slos), as_it_was, self._strain(was, fleet))
        low, high = (
            _end_of_range(likely, replayed, usual, at_busiest(engine=engine), slos, as_it_was, side)
            for engine, side in ((doubts.fastest(), -1), (doubts.slowest(), 1))
        )
        curve, knee = self._curve(lambda factor: at_busiest(traffic=factor), fleet.traffic, usual)
        notes = [doubt.note for doubt in doubts] + [*self._notes(sample, is_whole, usual)]
        return ModelPlan(
            **vars(likely),
            model=self._model,
            replicas=fleet.replicas,
            requests_per_s=replayed.requests_per_s,
            low=low,
            high=high,
            rough=doubts.are_large,
            overloaded=usual.median_wait_s > _OVERLOADED_S,
            beyond_seen=self._is_beyond_seen(usual),
            knee=knee,
            curve=curve,
            slos={
                name: {f"{key}_ms": ms for key, ms in limits.items()}
                | {"target": slos.by_class()[name].target}
                for name, limits in limits_of(slos).items()
            },
            replicas_for_slo=self._copies(at_busiest, fleet, doubts, usual),
            as_it_was=as_it_was,
            notes=notes,
        )

    def _replay(self, stretch: Stretch, fleet: Fleet) -> Replay:
        if time.monotonic() > self._deadline:
            raise ConfigError(
                "this plan takes too long here; ask about a smaller change, or run `tailgate plan`"
            )
        return replay(self._traffic, stretch, fleet)

    def _routings(self) -> list[dict[str, Any]]:
        """What it may have been. Our records name the mode, and the settings the rest."""
        frame = self._traffic.features.frame
        if not self._traffic.was_routed:
            can_tell = self._traffic.names_replicas and self._traffic.replicas > 1
            policies = ["round_robin", *["least_load"] * can_tell]
            return [{"policy": name, "mode": "throughput"} for name in policies]
        pools = (pool for pool in self._settings.pools if pool.name in frame["pool"])
        routing = next((pool.routing for pool in pools), Routing())
        mode = frame["mode"].drop_nulls().mode().min()
        return [routing.model_dump(exclude={"exclude"}) | {"mode": mode}]

    def _changed(self, was: Fleet) -> Fleet:
        question, routing, limits = self._question, dict(was.routing), dict[str, Any]()
        for name, value in question.settings.items():
            (routing if name.startswith(_ROUTING) else limits)[name.removeprefix(_ROUTING)] = value
        return Fleet(
            engine=was.engine.knowing("given", **limits),
            replicas=question.replicas or was.replicas,
            routing=routing,
            traffic=question.traffic,
        )

    def _strain(self, was: Fleet, fleet: Fleet) -> int:
        """1 if the change only adds load to each replica, -1 if it only takes some, or else 0."""
        loads = (fleet.traffic - 1, was.replicas - fleet.replicas, -int(not self._kept.all()))
        return 0 if self._question.settings else (max(loads) > 0) - (min(loads) < 0)

    def _as_it_was(self, was: Fleet, recorded: Replay, replayed: Replay) -> AsItWas:
        real, ours = recorded.times(self._slos), replayed.times(self._slos)
        error = {
            name: {
                at: getattr(theirs, at) / getattr(truth, at) - 1
                for at in PERCENTILES
                if getattr(truth, at)
            }
            for name in TIMES
            if (truth := getattr(real, name)) and (theirs := getattr(ours, name))
        }
        facts = [*self._facts(was)]
        return AsItWas(
            replicas=was.replicas, recorded=real, replayed=ours, error=error, facts=facts
        )

    def _facts(self, was: Fleet) -> Iterator[Fact]:
        engine, costs = was.engine, was.engine.costs
        yield Fact(name="step_ms", value=costs.step, source="fitted")
        yield Fact(name="prefill_ms_per_1000_tokens", value=costs.prefill, source="fitted")
        for name, value in (
            ("max_num_seqs", engine.max_num_seqs or USUAL_SLOTS),
            ("max_num_batched_tokens", engine.max_num_batched_tokens),
            ("kv_cache_tokens", engine.kv_cache_tokens),
            ("enable_prefix_caching", engine.enable_prefix_caching),
        ):
            # Without fingerprints, a cache that is off can't be told from one that never hits.
            if name != "enable_prefix_caching" or self._traffic.has_prefixes:
                yield Fact(name=name, value=value, source=engine.sources.get(name, "assumed"))
        routed = self._traffic.was_routed
        source = "settings" if routed and self._settings.pools else "assumed"
        yield Fact(name="routing.policy", value=was.routing["policy"], source=source)
        if routed:
            yield Fact(name="routing.mode", value=was.routing["mode"], source="records")
            yield Fact(name="gateways", value=self._traffic.gateways, source="records")

    def _is_beyond_seen(self, replayed: Replay) -> bool:
        return is_beyond_seen(self._traffic, replayed.busy_batch)

    def _curve(
        self, at: Callable[[float], Replay], asked: float, usual: Replay
    ) -> tuple[list[Point], Knee | None]:
        """Up and down from the traffic that was asked about, until well clear of the knee."""
        replays = {asked: usual}
        powers = {asked: usual.power}

        def add(factor: float) -> None:
            replays[factor] = at(factor)
            powers[factor] = replays[factor].power

        for step, enough in ((_CURVE_STEP, _WELL_PAST), (1 / _CURVE_STEP, _WELL_BEFORE)):
            factor = asked
            while LEAST_TRAFFIC <= (factor := round(factor * step, 4)) <= MOST_TRAFFIC:
                add(factor)
                if powers[factor] < enough * max(powers.values()):
                    break
        if rough := peak_of(list(powers), list(powers.values())):
            best = max(powers, key=powers.__getitem__)
            for step in (_CURVE_STEP**0.5, _CURVE_STEP**-0.5):
                add(round(best * step, 4))
        curve = [
            Point(
                **vars(replays[factor].times(self._slos)),
                traffic=factor,
                requests_per_s=replays[factor].requests_per_s,
                beyond_seen=self._is_beyond_seen(replays[factor]),
            )
            for factor in sorted(replays)
        ]
        if not (peak := rough and peak_of(list(powers), list(powers.values()))):
            return curve, None
        nearest = min(curve, key=lambda point: abs(math.log(point.traffic / peak)))
        per_s = usual.requests_per_s * peak / asked
        return curve, Knee(traffic=peak, requests_per_s=per_s, beyond_seen=nearest.beyond_seen)

    def _copies(
        self, at: Callable[..., Replay], fleet: Fleet, doubts: Doubts, usual: Replay
    ) -> Copies | None:
        if usual.times(self._slos).holds_slo is None:
            return None
        needed = max(fleet.replicas, doubts.as_it_was.replicas * max(1, fleet.traffic))
        most = min(MOST_REPLICAS, math.ceil(_MOST_TIMES_THE_REPLICAS * needed))
        too_few = self._known_to_miss(doubts.as_it_was)
        most = max(most, fleet.replicas, too_few + 1)

        def fewest(engine: Engine, factors: dict[str, float], least: int, guess: int) -> int | None:
            def holds(replicas: int) -> bool:
                return bool(
                    at(replicas=replicas, engine=engine).times(self._slos, factors).holds_slo
                )

            return first_true(holds, least, guess, most)

        likely = fewest(fleet.engine, {}, too_few + 1, max(too_few + 1, fleet.replicas))
        # Fewer replicas would run larger batches than the ones that the doubts were drawn for.
        worst = likely and replace(doubts, batch=at(replicas=likely).busy_batch).slowest()
        late = _error_factors(doubts.as_it_was, "p95")
        at_worst = fewest(worst, late, likely, likely) if likely and worst else None
        return Copies(replicas=likely, at_worst=at_worst, most_tried=most)

    def _known_to_miss(self, was: AsItWas) -> int:
        """The replicas that really were too slow for the SLO, whatever a replay says. Else 0."""
        question = self._question
        is_no_easier = question.traffic >= 1 and self._kept.all() and not question.settings
        was_slow = was.recorded.holds_slo is False and not was.recorded.failed
        return was.replicas if is_no_easier and was_slow else 0

    def _notes(self, sample: Stretch, is_whole: bool, busiest: Replay) -> Iterator[str]:
        if sample.weight > 1:
            yield (
                f"The percentiles are of {int(sample.counts.sum()):,} of the requests, in "
                "stretches from all over the period."
            )
        if not is_whole:
            span_ms = 1e3 * busiest.span_s * self._question.traffic
            yield (
                f"The curve, the knee and the replicas for an SLO are for the busiest "
                f"{duration(span_ms)} of the period."
            )
        if paused_ms := self._traffic.paused_ms:
            yield f"Requests a second are counted without {duration(paused_ms)} in which none came."
        if busiest.median_wait_s > _OVERLOADED_S:
            yield "Most requests would wait in a queue. It may grow for as long as the load lasts."
        if tests := int(self._tests.sum()):
            yield f"The plan leaves out {counted(tests, 'request')} of load tests."
        if others := int((self._kept & ~self._own).sum()):
            yield f"Its replicas also serve {counted(others, 'request')} for other models."


def _anchored(planned: Times, was: AsItWas, strain: int) -> Times:
    """Keeps the recorded figure where a change is too small to show through error and chance.

    Otherwise a replay that is 20% too fast would make 10% more traffic look like a gain.
    """

    def keeps(own: float, ours: float, real: float, expected_side: int) -> bool:
        return min(ours, real) <= own <= max(ours, real) or (own - real) * expected_side < 0

    kept: dict[str, Any] = {}
    for name in TIMES:
        spreads = [getattr(each, name) for each in (planned, was.replayed, was.recorded)]
        if all(spreads):
            trios = ([getattr(each, at) for each in spreads] for at in PERCENTILES)
            times = (real if keeps(own, ours, real, strain) else own for own, ours, real in trios)
            kept[name] = Spread(spreads[0].requests, *accumulate(times, max))
    own, ours, real = (each.slo_attainment for each in (planned, was.replayed, was.recorded))
    # A replay serves the requests that failed, so then the two shares can't be compared.
    if not was.recorded.failed and real is not None and keeps(own or 0, ours or 0, real, -strain):
        kept |= {"slo_attainment": real, "holds_slo": was.recorded.holds_slo}
    return replace(planned, **kept)


def _error_factors(as_it_was: AsItWas, at: str) -> dict[str, float]:
    """By how much the replay of the fleet as it was is off, in either direction."""
    errors = {name: 1 + each.get(at, 0) for name, each in as_it_was.error.items()}
    return {name: max(ratio, 1 / ratio) for name, ratio in errors.items() if ratio > 0}


def _end_of_range(
    likely: Times,
    whole: Replay,
    usual: Replay,
    varied: Replay,
    slos: Slos,
    as_it_was: AsItWas,
    side: int,
) -> Times:
    """Moves the plan's times as another engine moves them, and then by error or by chance.

    `side` is -1 for the fast end, and 1 for the slow one.
    """
    planned, before, after = (each.times(slos) for each in (whole, usual, varied))
    further, nearer = (max, min) if side > 0 else (min, max)

    def moved(name: str) -> Spread | None:
        own, old, new = (getattr(each, name) for each in (planned, before, after))
        if not (own and old and new):
            return own if isinstance(own, Spread) else None
        ends = [
            getattr(own, at)
            * further(1, getattr(new, at) / (getattr(old, at) or math.inf))
            * further(
                _error_factors(as_it_was, at).get(name, 1) ** side, whole.luck(name, at, side)
            )
            for at in PERCENTILES
        ]
        # Each percentile has an error of its own, which must not put them out of order.
        middles = (getattr(getattr(likely, name), at) for at in PERCENTILES)
        return Spread(own.requests, *accumulate(map(further, ends, middles), max))

    late = {name: by**side for name, by in _error_factors(as_it_was, "p95").items()}
    ends = (planned, likely, varied.times(slos, late))
    kept = [each for each in ends if each.slo_attainment is not None]
    of_slo = nearer(kept, key=lambda each: each.slo_attainment or 0, default=planned)
    return Times(
        requests=planned.requests,
        failed=further(planned.failed, round(after.failed * planned.requests / after.requests)),
        slo_attainment=of_slo.slo_attainment,
        holds_slo=of_slo.holds_slo,
        **{name: moved(name) for name in TIMES},
    )


def first_true(holds: Callable[[int], bool], least: int, guess: int, most: int) -> int | None:
    """Of a test that holds from some number on. It looks near the guess first."""
    fails, reach = least - 1, 1
    while not holds(guess):
        if guess >= most:
            return None
        fails, guess, reach = guess, min(most, guess + reach), 3 * reach
    while guess - fails > 1:
        middle = (guess + fails + 1) // 2
        fails, guess = (fails, middle) if holds(middle) else (middle, guess)
    return guess
