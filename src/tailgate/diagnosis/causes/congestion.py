"""Waits for a slot or for memory, and steps that a large batch made longer.

All of that is claimed here as `load`. A busy period comes from more arrivals or from less service,
so a fault that took service away gets its part. `limits` names the rest.
"""

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.slowness import UNPROVEN
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.intervals import Coverage, Moments, episodes, merged
from tailgate.diagnosis.ledger import Ledger, Stage
from tailgate.diagnosis.statistics import (
    Flags,
    Floats,
    Rows,
    known,
    median,
    mostly,
    quantile,
    ratio,
    weighted_quantile,
)

_OF_ONE_REPLICA = ("slow_replica", "stall", "cold_start")
_OF_ENGINES = (*_OF_ONE_REPLICA, "fleet_slowdown", "provider_slow", UNPROVEN)
_LESS_SERVICE = (*_OF_ENGINES, "cache_miss", "prefill_interference", "lockstep", "slow_client")
_CONGESTED = 0.25  # of its healthy time
_THE_LIMITS_OWN_PART = 0.15  # of a queue's blame, beside lost service and more arrivals
_FAULT_WEIGHT = 2.5
_OVERTAKEN = 0.6  # of later arrivals; about half pass where a log hides several replicas
_FEWEST_WAITERS = 3
_FLAT = 0.15  # how far two thirds of the waits may lie from a ceiling
_DEAD_FLAT = 0.04  # which proves one by itself
_ON_TIME_AT_THE_CEILING = 0.35
_SURGE_SIGMAS = 4  # each busy period is a chance to see one
_PAUSE = 5  # times the longer spacings of arrivals


def claim_memory_waits(ledger: Ledger) -> None:
    """The prompts that are computed during such a wait only pass the time."""
    features = ledger.features
    waiting = features.short_of_memory & (features.ms("engine_waiting_max") > 0)
    queue_ms = known(features.number("queue_ms"), ledger.unclaimed(Stage.START))
    ledger.claim(Stage.START, load=queue_ms * waiting)


def claim_batches(ledger: Ledger) -> None:
    baseline = ledger.baseline
    covers = policy.FIT_ERROR * baseline.behind_ordinary_ms >= ledger.unclaimed(Stage.START)
    behind_ms = baseline.behind_ordinary_ms * (covers | ledger.features.has("replica"))
    ledger.claim(Stage.START, load=behind_ms * ~ledger.features.at_provider)
    ledger.claim(Stage.DECODE, load=baseline.load_ms)


def claim_queues(ledger: Ledger) -> None:
    """A queue serves in order of arrival, and only forms at a ceiling."""
    features, load = ledger.features, ledger.baseline.load
    late_ms, gauge = ledger.unclaimed(Stage.START), features.ms("engine_waiting_max") > 0
    waiters, on_time = waiters_of(ledger, late_ms)
    in_order = ~_overtaken(features)
    at_ceiling = any(
        Ceiling(ledger, level, waiters[in_order[waiters]], on_time).holds
        for level in (load.running, load.held_tokens)
    )
    ours = ~features.at_provider
    deferred = (features.ms("engine_deferred_max") > 0) & ~gauge
    ledger.claim(Stage.START, deferred=known(features.number("queue_ms"), late_ms) * deferred)
    ledger.claim(Stage.START, load=features.ms("queue_ms") * (in_order | gauge))
    unmeasured = np.isnan(features.number("queue_ms"))
    inferred = in_order & (gauge | (at_ceiling & features.streamed))
    ledger.claim_rest("load", ours & unmeasured & inferred, Stage.START)
    ledger.claim_rest("load", True, Stage.ADMISSION)


def waiters_of(ledger: Ledger, late_ms: Floats) -> tuple[Rows, Rows]:
    """The streams that began late, and those that began on time."""
    features = ledger.features
    usual = np.maximum(ledger.expected_ttft_ms, policy.NOTICED_MS)
    on_time = features.answered & (features.start_ms < 2 * usual)
    return np.flatnonzero(features.streamed & (late_ms > 2 * usual)), np.flatnonzero(on_time)


class Ceiling:
    """The level at which something stood while requests waited, and how closely."""

    def __init__(self, ledger: Ledger, level: Coverage, waiters: Rows, on_time: Rows) -> None:
        features, admitted = ledger.features, ledger.baseline.load.admitted
        self.level, self.spread, self.holds = np.nan, np.inf, False
        if len(waiters) < _FEWEST_WAITERS:
            return
        during = level.mean(features.replica[waiters], features.sent[waiters], admitted[waiters])
        waits = (admitted - features.sent)[waiters].clip(1)
        self.level = weighted_quantile(during, waits, 0.5)
        self.spread = weighted_quantile(np.abs(during / max(self.level, 1e-9) - 1), waits, 2 / 3)
        met = level.at(features.replica[on_time], features.sent[on_time])
        # Those that found it as full had to wait too. In a mere delay, half of them don't.
        roomier = not mostly(met >= 0.97 * self.level, _ON_TIME_AT_THE_CEILING)
        roomier = roomier and len(met) >= policy.FEWEST_TO_FIT and 1.1 * met.mean() <= self.level
        self.holds = self.spread <= (_FLAT if roomier else _DEAD_FLAT)


def _overtaken(features: Features) -> Flags:
    """Most requests that came during its wait were served before it."""
    rows, overtaken = np.flatnonzero(features.streamed), np.zeros(features.count, bool)
    wait = features.replica[rows], features.sent[rows], (features.sent + features.start_ms)[rows]
    replica, sent, first = wait
    ahead = Coverage(*wait).at(replica, sent + 1) - 1  # with those that came in the same moment
    served, came = (Moments(replica, moments).between(*wait) for moments in (first, sent))
    overtaken[rows] = served - ahead > _OVERTAKEN * np.maximum(came, 1)
    return overtaken


def offered_work(ledger: Ledger, group: Rows) -> Coverage:
    """The requests that would be open if none were slow. Slowness itself doesn't raise it."""
    began = ledger.features.began
    return Coverage(group, began, began + ledger.expected_ms)


class BusyPeriods:
    """Chains of overlapping requests that lost time, on each replica or over the fleet."""

    def __init__(self, ledger: Ledger, group: Rows) -> None:
        features, self.lost_ms = ledger.features, ledger.claimed("load", *_LESS_SERVICE)
        self.rows = np.flatnonzero(self.lost_ms >= _CONGESTED * ledger.expected_ms)
        self._ledger, self._group = ledger, group
        lives = group[self.rows], features.began[self.rows], features.ended[self.rows]
        self.number = episodes(*lives)
        self.group, self.since, _ = merged(*lives)
        # Arrivals count while it filled up, and not on its long fringes or while it drains.
        weight, began = self.lost_ms / ledger.expected_ms, features.began
        centre = self.summed(weight * began) / self.summed(weight)
        offset = began - self.spread_over_requests(centre)
        width = np.sqrt(self.summed(weight * offset**2) / self.summed(weight))
        self.life_ms = median(ledger.expected_ms)
        self.filling = np.maximum(self.since, centre - 2 * width), centre + width + self.life_ms

    def summed(self, values: Floats) -> Floats:
        return np.bincount(self.number, values[self.rows], len(self.since)).astype(float)

    def spread_over_requests(self, values: Floats) -> Floats:
        each = np.zeros(self._ledger.features.count)
        each[self.rows] = values[self.number]
        return each

    def members_of(self, which: Flags) -> Flags:
        return self.spread_over_requests(1.0 * which) > 0

    def surge(self) -> Floats:
        """For each period, the work that arrived, over that of calm times."""
        features, ledger = self._ledger.features, self._ledger
        offered = offered_work(ledger, self._group)
        then = offered.mean(self.group, *self.filling)
        calm = np.delete(np.arange(features.count), self.rows)
        usual = offered_work(ledger, features.fleet).at(features.fleet[calm], features.began[calm])
        groups = 1 if self._group is features.fleet else features.replicas
        usual_each = usual.mean() / groups if len(calm) >= policy.FEWEST_TO_FIT else 0.0
        return np.where(usual_each > 0, ratio(then, usual_each), 1)


def leave_surges_to_load(ledger: Ledger) -> None:
    """When more of everything arrives, more long prompts do too, and they aren't the cause."""
    features = ledger.features
    periods, ordinary = BusyPeriods(ledger, features.fleet), ~ledger.baseline.long_prompt
    began = features.began[ordinary]
    came = Moments(features.fleet[ordinary], began).between(periods.group, *periods.filling)
    length_ms = np.minimum(periods.filling[1], features.began[-1]) - periods.filling[0]
    # By the usual spacing, which the surge and a pause in the records both leave alone.
    spacing = np.diff(began)
    if len(spacing) < policy.FEWEST_TO_FIT:
        return
    usual = length_ms / spacing[spacing <= _PAUSE * quantile(spacing, 0.9)].mean()
    # That counted this period's own arrivals too, so leave them out.
    usual *= (len(began) - came) / (len(began) - usual).clip(1)
    surged = (came >= policy.MORE_WORK * usual) & (
        came - usual >= _SURGE_SIGMAS * np.sqrt(usual + 1)
    )
    ledger.transfer("prefill_interference", load=periods.members_of(surged))


def trace_roots(ledger: Ledger) -> None:
    features = ledger.features
    # The prompts that pile up behind a fault hold each other up only because of it.
    _share_with_lost_service(ledger, "prefill_interference", features.replica, _OF_ENGINES)
    _share_with_lost_service(ledger, "load", features.replica, _LESS_SERVICE)
    # A replica in trouble also pushes its work to the others.
    spared = ledger.claimed(*_OF_ONE_REPLICA) == 0
    _share_with_lost_service(ledger, "load", features.fleet, _OF_ONE_REPLICA, spared)
    ledger.close(UNPROVEN, "unexplained")


def _share_with_lost_service(
    ledger: Ledger, effect: str, group: Rows, roots: tuple[str, ...], which: Flags | bool = True
) -> None:
    if effect not in ledger.claims or not ledger.claimed(*roots).any():
        return
    periods, lost = BusyPeriods(ledger, group), {}
    for root in (root for root in roots if root in ledger.claims):
        # Time that a request lost before it began kept no other from running, but in a stall.
        ms = ledger.claims[root] - ledger.before_first_token[root] * (root != "stall")
        lost[root] = periods.summed(ms) * _goes_with(ledger, effect, group, ms)
    served = periods.summed(ledger.expected_ms) + sum(lost.values())
    arrivals = np.maximum(0, 1 - 1 / periods.surge())
    # A limit is reached now and then beside everyday losses, but hardly beside an engine's fault.
    lost = {root: ms * (_FAULT_WEIGHT if root in _OF_ENGINES else 1) for root, ms in lost.items()}
    blame = sum(lost.values()) + served * (arrivals + _THE_LIMITS_OWN_PART)
    shares = {root: which * periods.spread_over_requests(ms / blame) for root, ms in lost.items()}
    ledger.transfer(effect, **shares)


def _goes_with(ledger: Ledger, effect: str, group: Rows, lost_ms: Floats) -> float:
    """From 0 to 1. Two faults that are both frequent overlap by chance, and are still two."""
    features = ledger.features
    at_work = Coverage(group, features.began, features.ended, ratio(lost_ms, features.total))
    met = at_work.mean(group, features.began, features.began + median(ledger.expected_ms))
    load = ledger.claimed(effect) / ledger.expected_ms
    calm = (load < _CONGESTED) & (lost_ms < _CONGESTED * ledger.expected_ms)
    by_chance = met[calm].mean() if calm.any() else 0
    return float(np.clip(1 - ratio(by_chance * load.sum(), (met * load).sum()), 0, 1) ** 2)
