"""Too much work: waits for a slot or for memory, and steps that a large batch made longer.

All of that is first claimed as `load`. A busy period comes from more arrivals or from less service,
so a fault that took service away then gets its part. The rest is named by the limit that it ran
into: memory, slots, one replica, the whole fleet, or tailgate's own queue.
"""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.slowness import UNPROVEN
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.ledger import Case, Cause, Ledger, Stage, Symptom, Wording
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Moments,
    Rows,
    episodes,
    known,
    median,
    merged,
    mostly,
    quantile,
    ratio,
    weighted_quantile,
)
from tailgate.text import counted, times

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
_MODE_LIMIT = 4  # of routing.mode: latency
_IDLE_GPU, _BUSY_GPU = 0.3, 0.8
_EVICTIONS_NAME_IT = 0.1  # of the time that was lost waiting for memory
_MORE_MEMORY = "raise --gpu-memory-utilization, use --kv-cache-dtype fp8, or add replicas"
_AT_THE_CEILING = 0.97  # of its level
_CLEARLY_ABOVE = 1.1
_VISIBLY_MORE = 1.2  # times the other replicas' work
_SLOTS_ERROR = 0.02  # of their number
_FULL_WHILE_WAITING = 0.6  # of the readings
_MAINLY_A_WAIT = 1 / 3  # of the time that a request lost to load
_ALWAYS_HOLDS = 0.4  # of the memory, before the trouble began
_LONGER_SPACINGS, _BUSIEST = 0.9, 0.99  # quantiles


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
        roomier = not mostly(met >= _AT_THE_CEILING * self.level, _ON_TIME_AT_THE_CEILING)
        roomier = (
            roomier
            and len(met) >= policy.FEWEST_TO_FIT
            and _CLEARLY_ABOVE * met.mean() <= self.level
        )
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


class BusyPeriods:
    """Chains of overlapping requests that lost time, on each replica or over the fleet."""

    def __init__(self, ledger: Ledger, group: Rows) -> None:
        features, self.lost_ms = ledger.features, ledger.claimed("load", *_LESS_SERVICE)
        self.rows = np.flatnonzero(self.lost_ms >= _CONGESTED * ledger.expected_ms)
        self._ledger, self._group = ledger, group
        lives = group[self.rows], features.began[self.rows], features.ended[self.rows]
        self.number = episodes(*lives)
        self.group, self.since, self.until = merged(*lives)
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
        is_fleet = self._group is features.fleet
        offered = ledger.offered_to_fleet if is_fleet else ledger.offered_work
        then = offered.mean(self.group, *self.filling)
        calm = np.delete(np.arange(features.count), self.rows)
        usual = ledger.offered_to_fleet.at(features.fleet[calm], features.began[calm])
        groups = 1 if is_fleet else features.replicas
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
    usual = length_ms / spacing[spacing <= _PAUSE * quantile(spacing, _LONGER_SPACINGS)].mean()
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
    # A full replica meets everyday losses by chance, but seldom an engine's fault, so that
    # gets more of the blame.
    lost = {root: ms * (_FAULT_WEIGHT if root in _OF_ENGINES else 1) for root, ms in lost.items()}
    blame = sum(lost.values()) + served * (arrivals + _THE_LIMITS_OWN_PART)
    shares = {root: which * periods.spread_over_requests(ms / blame) for root, ms in lost.items()}
    ledger.transfer(effect, **shares)


def _goes_with(ledger: Ledger, effect: str, group: Rows, lost_ms: Floats) -> float:
    """From 0 to 1: how much more often than by chance the effect comes with that loss."""
    features = ledger.features
    at_work = Coverage(group, features.began, features.ended, ratio(lost_ms, features.total))
    met = at_work.mean(group, features.began, features.began + median(ledger.expected_ms))
    load = ledger.claimed(effect) / ledger.expected_ms
    calm = (load < _CONGESTED) & (lost_ms < _CONGESTED * ledger.expected_ms)
    by_chance = met[calm].mean() if calm.any() else 0
    return float(np.clip(1 - ratio(by_chance * load.sum(), (met * load).sum()), 0, 1) ** 2)


def name_limits(ledger: Ledger) -> None:
    if "load" not in ledger.claims:
        return
    features, load_ms = ledger.features, ledger.claims["load"]
    here_ms = features.ms("wait_ms")
    # A call that isn't streamed shows a wait only in the engine's own figures, or in ours.
    gauge = features.ms("engine_waiting_max") > 0
    measured_ms = np.where(gauge, load_ms, here_ms + features.ms("queue_ms"))
    wait_ms = np.where(features.streamed, ledger.before_first_token["load"], measured_ms)
    waited, waited_here = (
        wait_ms >= load_ms * _MAINLY_A_WAIT,
        (here_ms > 0) & (here_ms >= load_ms / 2),
    )
    no_slot, no_memory = _what_ran_out(ledger, wait_ms - here_ms, waited_here)

    remaining, periods = np.ones(features.count, bool), BusyPeriods(ledger, features.replica)
    for cause, sign in (
        ("kv_pressure", waited & no_memory),
        ("replica_overload", _lopsided(ledger, periods)),
        ("slot_limit", waited_here & _limit_is_the_engines(features, waited_here)),
        ("gateway_queue", waited_here),
        ("slot_limit", waited & no_slot),
        ("replica_overload", _alone_in_trouble(ledger, periods, load_ms)),
        ("replica_overload", _one_was_bypassed(ledger, periods)),
    ):
        # A limit that most of a busy period's time was lost to names all of that period.
        named = periods.members_of(2 * periods.summed(load_ms * sign) > periods.summed(load_ms))
        ledger.transfer("load", **{cause: remaining & (sign | named)})
        remaining = remaining & ~(sign | named)
    ledger.close("load", "fleet_overload")
    # Evictions and waits for memory are one shortage, named by what it does to running requests.
    evicted_ms, waited_ms = ledger.claimed("preemption"), ledger.claimed("kv_pressure")
    if evicted_ms.sum() >= _EVICTIONS_NAME_IT * waited_ms.sum() > 0:
        ledger.close("kv_pressure", "preemption")


def _what_ran_out(ledger: Ledger, queue_ms: Floats, waited_here: Flags) -> tuple[bool, Flags]:
    """Whether slots did, and for which requests memory did."""
    features, load = ledger.features, ledger.baseline.load
    requests = waiters_of(ledger, queue_ms)
    slots, memory = (Ceiling(ledger, each, *requests) for each in (load.running, load.held_tokens))
    # Slots are a whole number that is never passed, so the count stays close under it.
    steady = slots.spread * slots.level <= max(1 / 2, _SLOTS_ERROR * slots.level)
    most = quantile(load.running.at(features.replica, load.first_token), _BUSIEST)
    no_slot = slots.holds and steady and most <= _CLEARLY_ABOVE * slots.level + 1
    no_slot = bool(no_slot or _slots_by_gauges(features))
    if features.has("kv_usage_max") or features.has("kv_usage"):
        return no_slot, features.short_of_memory
    ledger.inferred |= {"kv_pressure", "slot_limit"}
    return no_slot, ~waited_here & (memory.holds and memory.spread < slots.spread and not no_slot)


def _slots_by_gauges(features: Features) -> float | None:
    """The number that the engine shows running whenever others wait, if there is one."""
    running, waiting = features.number("engine_running"), features.ms("engine_waiting") > 0
    most = np.zeros(features.replicas + 1)
    np.maximum.at(most, features.replica, known(running))
    at_most = (running == most[features.replica])[waiting] & (running[waiting] > 0)
    shown = waiting.sum() >= _FEWEST_WAITERS and mostly(at_most, _FULL_WHILE_WAITING)
    return median(running[waiting][at_most]) if shown else None


def _limit_is_the_engines(features: Features, waited: Flags) -> bool:
    """The gateway takes over an engine's fixed slots as its limit, so that their queue shows."""
    limit = median(features.number("limit")[waited])
    if limit == _MODE_LIMIT and mostly(features.flags(pl.col("mode") != "throughput")[waited]):
        return False
    found = {event.reason for event in features.events if event.kind == "slots_detected"}
    stated = mostly(features.on_llama_cpp[waited])
    return stated or f"{limit:.0f}" in found or _slots_by_gauges(features) == limit


def _work_here_and_elsewhere(
    ledger: Ledger, replica: Rows, since: Floats, until: Floats
) -> tuple[Floats, Floats]:
    """In requests at once: on this replica, and on each of the others."""
    features, fleet = ledger.features, np.zeros(len(replica), np.intp)
    here = ledger.offered_work.mean(replica, since, until)
    everywhere = ledger.offered_to_fleet.mean(fleet, since, until)
    unrecorded_here = features.unrecorded.mean(replica, since, until)
    unrecorded = _unrecorded_on_each(features, since, until).sum(axis=0)
    elsewhere = everywhere - here + unrecorded - unrecorded_here
    return here + unrecorded_here, elsewhere / max(1, features.replicas - 1)


def _unrecorded_on_each(features: Features, since: Floats, until: Floats) -> Floats:
    """A row for each replica, and a column for each stretch of time."""
    replicas = (np.full(len(since), number) for number in range(features.replicas))
    return np.array([features.unrecorded.mean(each, since, until) for each in replicas])


def _one_stands_out(unrecorded: Floats, least: Floats | float) -> Flags:
    ranked = np.sort(unrecorded, axis=0)
    others = ranked[:-1].max(axis=0, initial=0)
    return np.asarray(ranked[-1] >= np.maximum(least, policy.TIMES_THE_REST * others))


def _lopsided(ledger: Ledger, periods: BusyPeriods) -> Flags:
    """Its replica had far more work than the others, for longer than chance would have it."""
    features = ledger.features
    if features.replicas == 1:
        return np.zeros(features.count, bool)
    here, elsewhere = _work_here_and_elsewhere(ledger, periods.group, *periods.filling)
    lives = (periods.filling[1] - periods.filling[0]) / periods.life_ms
    surprise = (here - elsewhere) * np.sqrt(lives / np.maximum(1, here + elsewhere))
    found = (here >= policy.MORE_WORK * elsewhere) & (surprise >= policy.SURE_SIGMAS)
    return periods.members_of(found)


def _alone_in_trouble(ledger: Ledger, periods: BusyPeriods, load_ms: Floats) -> Flags:
    """Most of what the whole fleet lost to load at that time was lost on its replica."""
    features = ledger.features
    losing = features.began, features.ended, ratio(load_ms, features.total)
    here = Coverage(features.replica, *losing).during(periods.group, *periods.filling)
    everywhere = Coverage(features.fleet, *losing).during(0 * periods.group, *periods.filling)
    alone = (here >= policy.MOST_OF_IT * everywhere) & (features.replicas > 1)
    return periods.members_of(alone)


def _one_was_bypassed(ledger: Ledger, periods: BusyPeriods) -> Flags:
    """Requests that have no record filled one replica. Routing sends its share to the others."""
    features = ledger.features
    here = ledger.offered_work.mean(periods.group, periods.since, periods.until)
    unrecorded = _unrecorded_on_each(features, periods.since, periods.until)
    found = _one_stands_out(unrecorded, least=np.maximum(1, here / 2))
    return periods.members_of(found & (features.replicas > 1))


def _are_still_running(features: Features, among: Flags) -> bool:
    """A request has no record until it ends. But the gateway counts it, and none lacks a span."""
    there = features.ms("engine_running") + features.ms("engine_waiting")
    counted_here = features.ms("inflight")[among].sum() >= there[among].sum() > 0
    return bool(counted_here or features.from_spans)


def _bypassed(case: Case) -> Wording | None:
    features = case.features
    since, until = features.began[case.rows], features.ended[case.rows]
    unrecorded = _unrecorded_on_each(features, since, until).mean(axis=1)
    replica = int(unrecorded.argmax())
    most, name = unrecorded[replica], features.replica_names[replica]
    then = (features.began >= since.min()) & (features.began <= until.max())
    is_ours = _are_still_running(features, then & (features.replica == replica))
    if name is None or is_ours or not _one_stands_out(unrecorded, least=1):
        return None
    return Wording(
        f"replica {name} was overloaded by requests that have no record here",
        [f"Its engine counted about {most:.0f} more at once than these records.", *case.stages()],
        "Find who else calls that pod: another gateway, or a caller that bypasses tailgate. "
        "routing.policy: least_load steers round them meanwhile.",
        {"replica": name},
    )


def _replica_overload(case: Case) -> Wording:
    if bypassed := _bypassed(case):
        return bypassed
    features, rows = case.features, case.rows
    lives = (
        features.replica[rows],
        features.began[rows],
        features.began[rows] + case.ledger.expected_ms[rows],
    )
    here, elsewhere = map(median, _work_here_and_elsewhere(case.ledger, *lives))
    what = "was overloaded while the others had room"
    why = f"It had work for {here:.1f} requests at once, against {elsewhere:.1f} on each other."
    fix = (
        "Set routing.policy: prefix or least_load, and observe: false, so that requests avoid a "
        "busy replica. Check for clients that pin it with x-tailgate-replica or one session ID."
    )
    if here < _VISIBLY_MORE * elsewhere:
        what = "made requests wait, though it had no more work than the others"
        fix = (
            f"It may have less room: compare its {case.slots_flag} and KV memory with the others'."
        )
    return Wording(
        f"{case.replica or 'one replica at a time'} {what}",
        [why, *case.stages()],
        fix,
    )


def _fleet_overload(case: Case) -> Wording:
    features = case.features
    offered = case.ledger.offered_to_fleet.at(features.fleet, features.began)
    surge = (case.median(offered) + 1) / (case.usual(offered) + 1)
    gpu = case.median("gpu_usage")
    fix = (f"The GPU was {gpu:.0%} busy. " if gpu >= _BUSY_GPU else "") + (
        "Add replicas for the peak, or serve a smaller or quantised model. Send work that can "
        "wait with x-tailgate-class: batch and set routing.max_concurrency."
    )
    if gpu <= _IDLE_GPU:
        fix = (
            f"The GPU was only {gpu:.0%} busy, so more GPUs won't help: raise {case.slots_flag}, "
            "and check the pod's CPU limit and its node."
        )
    return Wording(
        "the whole fleet had more work than it could keep up with"
        if features.replicas > 1
        else "more work arrived than could be served in time",
        [
            f"{times(surge).capitalize()} the usual work was arriving."
            if surge >= policy.MORE_WORK
            else None,
            case.compared("Other requests on the replica:", "inflight", ".0f"),
            *case.stages(),
        ],
        fix,
    )


def _waited(case: Case) -> str:
    return f"{case.many} waited {case.a_median_of(case.lost_ms)}"


def _gateway_queue(case: Case) -> Wording:
    limit, mode = case.median("limit"), case.commonest("mode")[0]
    refused = int(case.features.failed[case.rows].sum())
    setting = mode and f"routing.mode was {mode}"
    if setting and not np.isnan(limit):
        setting += f", with a limit of {limit:.0f} on each replica"
    raise_it = "Raise routing.max_concurrency"
    if mode in ("latency", "hybrid") and limit <= _MODE_LIMIT:
        raise_it = f"Set routing.mode: {'hybrid' if mode == 'latency' else 'throughput'}"
    return Wording(
        "requests waited in tailgate's own queue",
        [
            f"{_waited(case)} for a slot.",
            setting and f"{setting}.",
            f"{refused:,} were turned away." if refused else None,
            case.compared("KV use on the replica was", "kv_usage", ".0%"),
        ],
        f"{raise_it}, so that more requests run at once, each a little slower. If the engines are "
        "full, add replicas. Send work that can wait with x-tailgate-class: batch.",
    )


def _slot_limit(case: Case) -> Wording:
    features, load = case.features, case.baseline.load
    running = load.running.mean(features.replica, features.began, load.admitted)
    slots = _slots_by_gauges(features) or case.median(running)
    return Wording(
        f"requests waited for a slot in the engine{case.on_replica}",
        [
            f"{_waited(case)} while {slots:.0f} others were running.",
            case.compared("KV use peaked at", "kv_usage_max", ".0%"),
            "The slots are inferred from the requests' times, and KV use is unknown."
            if case.inferred
            else None,
        ],
        f"Raise the engine's {case.slots_flag}, and routing.max_concurrency if it is set, as far "
        "as memory allows. Otherwise add replicas.",
    )


def _deferred(case: Case) -> Wording:
    return Wording(
        f"the engine had room, but put requests off{case.on_replica}",
        [
            f"{_waited(case)} to begin.",
            case.compared("Requests that it had deferred meanwhile:", "engine_deferred_max", ".0f"),
        ],
        "They wait for a LoRA adapter or for KV blocks from another server, not for a slot. Raise "
        "--max-loras, or check the KV connector. The fleet event requests_deferred says which.",
    )


def _holders(case: Case) -> tuple[dict[str, str], tuple[str, int] | None]:
    """The requests that held the most memory while these waited."""
    features, rows, admitted = case.features, case.rows, case.baseline.load.admitted
    waiting = Coverage(features.replica[rows], features.began[rows], features.ended[rows])
    tokens = features.input + known(features.output)
    held = tokens * waiting.during(features.replica, admitted, features.ended)
    if not held.any():
        return {}, None
    where, order = case.callers_with(held), np.argsort(-held)
    # One that holds half of it is named too, unless it always does.
    earlier = features.ended < features.began[rows].min()
    always = case.callers_with(tokens * features.total * earlier, share=_ALWAYS_HOLDS)
    where |= {k: name for k, name in case.callers_with(held, 0.5).items() if always.get(k) != name}
    half = order[: 1 + np.searchsorted(np.cumsum(held[order]), held.sum() / 2)]
    blame = (
        f"Half of the memory in use was held by {counted(len(half), 'request')} of about "
        f"{median(tokens[half]):,.0f} tokens, against {median(tokens):,.0f} for a median one."
    )
    if "app" in where:
        blame += f" App {where['app']} held {case.commonest('app', held)[1]:.0%} of it."
    return where, (blame, len(half))


def _memory_evidence(case: Case) -> list[str | None]:
    return [
        case.compared("KV use peaked at", "kv_usage_max", ".0%"),
        "KV use is inferred from the token counts." if case.inferred else None,
    ]


def _kv_pressure(case: Case) -> Wording:
    where, holders = _holders(case)
    of_app = f" of app {where['app']}" if "app" in where else ""
    return Wording(
        f"requests waited for KV memory{case.on_replica}",
        [f"{_waited(case)} to begin.", *_memory_evidence(case)],
        f"Shorten the largest requests{of_app} (keep the last turns only) or give them a pool of "
        f"their own. Otherwise {_MORE_MEMORY}.",
        where,
        holders,
    )


def _preemption(case: Case) -> Wording:
    running = case.usual("engine_running")
    cap = "" if np.isnan(running) else f" (about {max(1, round(running))} ran without trouble)"
    return Wording(
        f"the engine ran out of KV memory and paused running requests{case.on_replica}",
        [
            case.took(),
            case.if_doubled("The longest gap between tokens was", "max_gap_ms"),
            case.compared("Preemptions on the replica meanwhile:", "replica_preemptions", ".0f"),
            *_memory_evidence(case),
        ],
        f"Let fewer in with {case.slots_flag} or routing.max_concurrency{cap}, and set a "
        f"realistic max_tokens. For more memory, {_MORE_MEMORY}.",
        *_holders(case),
    )


CAUSES = (
    Cause("gateway_queue", "gateway", _gateway_queue, locate_by=()),
    Cause("replica_overload", "queue", _replica_overload, everyday=True),
    Cause("fleet_overload", "queue", _fleet_overload, locate_by=(), everyday=True),
    Cause("slot_limit", "queue", _slot_limit),
    Cause("deferred", "queue", _deferred),
    Cause("kv_pressure", "queue", _kv_pressure),
    Cause("preemption", "decode", _preemption, symptom=Symptom.SILENCE),
)
