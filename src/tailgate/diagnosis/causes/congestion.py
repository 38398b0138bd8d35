"""Waits for a slot or for memory, and steps that a large batch made longer.

All of that is first claimed as `load`. A busy period comes from more arrivals or from less service,
so a fault that took service away gets its part. The rest is named by the limit that was reached.
"""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.case import Account, Case, Cause, Felt
from tailgate.diagnosis.causes.service import UNPROVEN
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
from tailgate.diagnosis.words import counted, duration, times

_OF_ONE_REPLICA = ("slow_replica", "stall", "cold_start")
_LESS_SERVICE = (
    *(*_OF_ONE_REPLICA, "fleet_slowdown", "provider_slow", UNPROVEN),
    *("cache_miss", "prefill_interference", "lockstep", "slow_client"),
)
_CONGESTED = 0.25  # of its healthy time
_THE_LIMITS_OWN_PART = 0.15  # of a queue's blame, beside lost service and more arrivals
_OVERTAKEN = 0.6  # of later arrivals; about half pass where a log hides several replicas
_MODE_LIMIT = 4  # of routing.mode: latency
_IDLE_GPU, _BUSY_GPU = 0.3, 0.8
_MORE_MEMORY = "raise --gpu-memory-utilization, use --kv-cache-dtype fp8, or add replicas"


class _Ceiling:
    """The level at which something stood while requests waited, and how closely."""

    def __init__(self, ledger: Ledger, level: Coverage, waiters: Rows, on_time: Rows) -> None:
        features, admitted = ledger.features, ledger.baseline.load.admitted
        self.level, self.spread, self.holds = np.nan, np.inf, False
        if len(waiters) < 3:
            return
        during = level.mean(features.replica[waiters], features.sent[waiters], admitted[waiters])
        waits = (admitted - features.sent)[waiters].clip(1)
        self.level = weighted_quantile(during, waits, 0.5)
        self.spread = weighted_quantile(np.abs(during / max(self.level, 1e-9) - 1), waits, 0.65)
        met = level.at(features.replica[on_time], features.sent[on_time])
        # Those that found it as full had to wait too. In a mere delay, half of them don't.
        self.holds = self.spread <= 0.3 and not mostly(met >= 0.97 * self.level, 0.35)


def _waiters(ledger: Ledger, late_ms: Floats) -> tuple[Rows, Rows]:
    """The streams that began late, and those that began on time."""
    features = ledger.features
    usual = np.maximum(ledger.expected_ttft_ms, policy.NOTICED_MS)
    on_time = features.answered & (features.start_ms < 2 * usual)
    return np.flatnonzero(features.streamed & (late_ms > 2 * usual)), np.flatnonzero(on_time)


def claim_memory_waits(ledger: Ledger) -> None:
    """The prompts that are computed during such a wait only pass the time."""
    features = ledger.features
    waiting = features.short_of_memory & (features.ms("engine_waiting_max") > 0)
    queue_ms = known(features.number("queue_ms"), ledger.unclaimed(Stage.START))
    ledger.claim(Stage.START, load=queue_ms * waiting)


def claim_batches(ledger: Ledger) -> None:
    baseline = ledger.baseline
    ledger.claim(Stage.START, load=baseline.behind_ordinary_ms * ledger.features.has("replica"))
    ledger.claim(Stage.DECODE, load=baseline.load_ms)


def claim_queues(ledger: Ledger) -> None:
    """A queue serves in order of arrival, and only forms at a ceiling."""
    features, load = ledger.features, ledger.baseline.load
    late_ms, gauge = ledger.unclaimed(Stage.START), features.ms("engine_waiting_max") > 0
    waiters, on_time = _waiters(ledger, late_ms)
    in_order = ~_overtaken(features)
    at_ceiling = any(
        _Ceiling(ledger, level, waiters[in_order[waiters]], on_time).holds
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


def _overtaken(features: Features) -> Flags:
    """Most requests that came during its wait were served before it."""
    rows, overtaken = np.flatnonzero(features.streamed), np.zeros(features.count, bool)
    wait = features.replica[rows], features.sent[rows], (features.sent + features.start_ms)[rows]
    replica, sent, first = wait
    ahead = Coverage(*wait).at(replica, sent)
    served, came = (Moments(replica, moments).between(*wait) for moments in (first, sent))
    overtaken[rows] = served - ahead > _OVERTAKEN * np.maximum(came, 1)
    return overtaken


def _offered(ledger: Ledger, group: Rows) -> Coverage:
    """The requests that would be open if none were slow. Slowness itself doesn't raise it."""
    began = ledger.features.began
    return Coverage(group, began, began + ledger.expected_ms)


class _BusyPeriods:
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

    def surge(self) -> Floats:
        """For each period, the work that arrived, over that of calm times."""
        features, ledger = self._ledger.features, self._ledger
        offered = _offered(ledger, self._group)
        then = offered.mean(self.group, *self.filling)
        calm = np.delete(np.arange(features.count), self.rows)
        usual = _offered(ledger, features.fleet).at(features.fleet[calm], features.began[calm])
        groups = 1 if self._group is features.fleet else features.replicas
        usual_each = usual.mean() / groups if len(calm) >= policy.FEWEST_TO_FIT else 0.0
        return np.where(usual_each > 0, ratio(then, usual_each), 1)


def trace_roots(ledger: Ledger) -> None:
    features = ledger.features
    _share_with_lost_service(ledger, features.replica, _LESS_SERVICE, True)
    # A replica in trouble also pushes its work to the others.
    spared = ledger.claimed(*_OF_ONE_REPLICA) == 0
    _share_with_lost_service(ledger, features.fleet, _OF_ONE_REPLICA, spared)
    ledger.close(UNPROVEN, "unexplained")


def _share_with_lost_service(
    ledger: Ledger, group: Rows, causes: tuple[str, ...], which: Flags | bool
) -> None:
    if not ledger.claimed(*causes).any():
        return
    periods = _BusyPeriods(ledger, group)
    # Time that a request lost before it began kept no other from running.
    running_ms = {
        c: ledger.claims[c] - ledger.before_first_token[c] for c in causes if c in ledger.claims
    }
    lost = {
        c: periods.summed(ms) * _goes_with_load(ledger, group, ms) for c, ms in running_ms.items()
    }
    served = periods.summed(ledger.expected_ms) + sum(lost.values())
    arrivals = np.maximum(0, 1 - 1 / periods.surge())
    blame = sum(lost.values()) + served * (arrivals + _THE_LIMITS_OWN_PART)
    shares = {c: which * periods.spread_over_requests(ms / blame) for c, ms in lost.items()}
    ledger.transfer("load", **shares)


def _goes_with_load(ledger: Ledger, group: Rows, lost_ms: Floats) -> float:
    """From 0 to 1. Two faults that are both frequent overlap by chance, and are still two."""
    features = ledger.features
    at_work = Coverage(group, features.began, features.ended, ratio(lost_ms, features.total))
    met = at_work.mean(group, features.began, features.began + median(ledger.expected_ms))
    load = ledger.claimed("load") / ledger.expected_ms
    calm = (load < _CONGESTED) & (lost_ms < _CONGESTED * ledger.expected_ms)
    by_chance = met[calm].mean() if calm.any() else 0
    return float(np.clip(1 - ratio(by_chance * load.sum(), (met * load).sum()), 0, 1) ** 2)


def leave_surges_to_load(ledger: Ledger) -> None:
    """When more of everything arrives, more long prompts do too, and they aren't the cause."""
    features = ledger.features
    periods, ordinary = _BusyPeriods(ledger, features.fleet), ~ledger.baseline.long_prompt
    began = features.began[ordinary]
    came = Moments(features.fleet[ordinary], began).between(periods.group, *periods.filling)
    length_ms = np.minimum(periods.filling[1], features.began[-1]) - periods.filling[0]
    # By the usual spacing, which the surge and a pause in the records both leave alone.
    spacing = np.diff(began)
    if len(spacing) < policy.FEWEST_TO_FIT:
        return
    usual = length_ms / spacing[spacing <= 5 * quantile(spacing, 0.9)].mean()
    usual *= (len(began) - came) / (len(began) - usual).clip(1)
    surged = (came >= policy.MORE_WORK * usual) & (came - usual >= 4 * np.sqrt(usual + 1))
    ledger.transfer("prefill_interference", load=periods.spread_over_requests(1.0 * surged))


def name_limits(ledger: Ledger) -> None:
    features, load = ledger.features, ledger.baseline.load
    if "load" not in ledger.claims:
        return
    load_ms, here_ms = ledger.claims["load"], features.ms("wait_ms")
    early_ms = np.where(features.streamed, ledger.before_first_token["load"], load_ms)
    waiters, on_time = _waiters(ledger, early_ms - here_ms)
    slots, memory = (
        _Ceiling(ledger, c, waiters, on_time) for c in (load.running, load.held_tokens)
    )
    gauge = features.ms("engine_waiting_max") > 0
    waited = (early_ms >= load_ms / 3) & (
        features.streamed | gauge | (here_ms > 0) | (features.ms("queue_ms") >= load_ms / 3)
    )
    waited_here = here_ms >= load_ms / 2

    # Slots are a whole number, so the count stays within a fraction of a request.
    exact = slots.holds and slots.spread * slots.level <= max(0.5, 0.02 * slots.level)
    exact &= (
        quantile(load.running.at(features.replica, load.first_token), 0.99) <= 1.1 * slots.level + 1
    )
    no_slot = exact or bool(_slots_by_gauges(features))
    if features.has("kv_usage_max") or features.has("kv_usage"):
        no_memory = features.short_of_memory
    else:
        no_memory = ~waited_here & (memory.holds and memory.spread < slots.spread and not no_slot)
        ledger.inferred |= {"kv_pressure", "slot_limit"}
    lopsided = _lopsided(ledger)

    remaining, periods = np.ones(features.count, bool), _BusyPeriods(ledger, features.replica)
    for cause, sign in (
        ("kv_pressure", waited & no_memory),
        ("replica_overload", lopsided),
        ("slot_limit", waited_here & _limit_is_the_engines(features, waited_here & (here_ms > 0))),
        ("gateway_queue", waited_here),
        ("slot_limit", waited & no_slot),
        ("replica_overload", _alone_in_trouble(ledger, periods, load_ms)),
    ):
        # A limit that most of a busy period's time was lost to names all of that period.
        shared = 2 * periods.summed(load_ms * sign) > periods.summed(load_ms)
        which = sign | (periods.spread_over_requests(1.0 * shared) > 0)
        ledger.transfer("load", **{cause: remaining & which})
        remaining = remaining & ~which
    ledger.close("load", "fleet_overload")
    # Evictions and waits for memory are one shortage, named by what it does to running requests.
    evicted_ms, waited_ms = ledger.claimed("preemption"), ledger.claimed("kv_pressure")
    if evicted_ms.sum() >= 0.1 * waited_ms.sum() > 0:
        ledger.close("kv_pressure", "preemption")


def _slots_by_gauges(features: Features) -> float | None:
    """The number that the engine shows running whenever others wait, if there is one."""
    running, waiting = features.number("engine_running"), features.ms("engine_waiting") > 0
    most = np.zeros(features.replicas + 1)
    np.maximum.at(most, features.replica, known(running))
    at_most = (running == most[features.replica])[waiting] & (running[waiting] > 0)
    return (
        median(running[waiting][at_most]) if waiting.sum() >= 3 and mostly(at_most, 0.6) else None
    )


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
    here = _offered(ledger, features.replica).mean(replica, since, until)
    everywhere = _offered(ledger, features.fleet).mean(fleet, since, until)
    unrecorded = [
        features.unrecorded.mean(fleet + number, since, until)
        for number in range(features.replicas)
    ]
    unrecorded_here = features.unrecorded.mean(replica, since, until)
    elsewhere = everywhere - here + np.sum(unrecorded, axis=0) - unrecorded_here
    return here + unrecorded_here, elsewhere / max(1, features.replicas - 1)


def _lopsided(ledger: Ledger) -> Flags:
    """Its replica had far more work than the others, for longer than chance would have it."""
    features = ledger.features
    if features.replicas == 1:
        return np.zeros(features.count, bool)
    periods = _BusyPeriods(ledger, features.replica)
    here, elsewhere = _work_here_and_elsewhere(ledger, periods.group, *periods.filling)
    lives = (periods.filling[1] - periods.filling[0]) / periods.life_ms
    surprise = (here - elsewhere) * np.sqrt(lives / np.maximum(1, here + elsewhere))
    found = (here >= policy.MORE_WORK * elsewhere) & (surprise >= policy.SURE_SIGMAS)
    return periods.spread_over_requests(1.0 * found) > 0


def _alone_in_trouble(ledger: Ledger, periods: _BusyPeriods, load_ms: Floats) -> Flags:
    """Most of what the whole fleet lost to load at that time was lost on its replica."""
    features = ledger.features
    losing = features.began, features.ended, ratio(load_ms, features.total)
    here = Coverage(features.replica, *losing).during(periods.group, *periods.filling)
    everywhere = Coverage(features.fleet, *losing).during(0 * periods.group, *periods.filling)
    alone = (here >= policy.MOST_OF_IT * everywhere) & (features.replicas > 1)
    return periods.spread_over_requests(1.0 * alone) > 0


def _replica_overload(case: Case) -> Account:
    features, rows = case.features, case.rows
    lives = (
        features.replica[rows],
        features.began[rows],
        features.began[rows] + case.ledger.expected_ms[rows],
    )
    here, elsewhere = map(median, _work_here_and_elsewhere(case.ledger, *lives))
    unrecorded = median(features.unrecorded.mean(*lives))
    what = "was overloaded while the others had room"
    why = f"It had work for {here:.1f} requests at once, against {elsewhere:.1f} on each other."
    fix = (
        "Set routing.policy: prefix or least_load, and observe: false, so that requests avoid a "
        "busy replica. Check for clients that pin it with x-tailgate-replica or one session ID."
    )
    if unrecorded >= max(1, (here - elsewhere) / 2):
        why += f" About {unrecorded:.0f} of them have no record here."
        fix = (
            "Find who else calls that pod: another gateway, or a caller that bypasses tailgate. "
            "routing.policy: least_load steers round them meanwhile."
        )
    elif here < 1.2 * elsewhere:
        what = "made requests wait, though it had no more work than the others"
        fix = (
            f"It may have less room: compare its {case.slots_flag} and KV memory with the others'."
        )
    return Account(
        f"{case.replica or 'one replica at a time'} {what}",
        [why, *case.stages()],
        fix,
    )


def _fleet_overload(case: Case) -> Account:
    features = case.features
    offered = _offered(case.ledger, features.fleet).at(features.fleet, features.began)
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
    return Account(
        "the whole fleet had more work than it could keep up with",
        [
            f"{times(surge).capitalize()} the usual work was arriving." if surge >= 1.1 else None,
            case.compared("Other requests on the replica:", "inflight", ".0f"),
            *case.stages(),
        ],
        fix,
    )


def _waited(case: Case) -> str:
    return f"{case.many} waited {duration(case.median(case.lost_ms))}"


def _gateway_queue(case: Case) -> Account:
    limit, mode = case.median("limit"), case.commonest("mode")[0]
    refused = int(case.features.failed[case.rows].sum())
    setting = mode and f"routing.mode was {mode}"
    if setting and not np.isnan(limit):
        setting += f", with a limit of {limit:.0f} on each replica"
    raise_it = "Raise routing.max_concurrency"
    if mode in ("latency", "hybrid") and limit <= _MODE_LIMIT:
        raise_it = f"Set routing.mode: {'hybrid' if mode == 'latency' else 'throughput'}"
    return Account(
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


def _slot_limit(case: Case) -> Account:
    features, load = case.features, case.baseline.load
    running = load.running.mean(features.replica, features.began, load.admitted)
    slots = _slots_by_gauges(features) or case.median(running)
    return Account(
        f"requests waited for a slot in the engine{case.on_replica}",
        [
            f"{_waited(case)} while {slots:.0f} ran"
            + " on their replica." * features.has("replica")
            + "." * (not features.has("replica")),
            case.compared("KV use peaked at", "kv_usage_max", ".0%"),
            "The slots are inferred from the requests' times, and KV use is unknown."
            if case.inferred
            else None,
        ],
        f"Raise the engine's {case.slots_flag}, and routing.max_concurrency if it is set, as far "
        "as memory allows. Otherwise add replicas.",
    )


def _deferred(case: Case) -> Account:
    return Account(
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
    where, order = case.callers_with(held, share=0.5), np.argsort(-held)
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


def _kv_pressure(case: Case) -> Account:
    where, holders = _holders(case)
    of_app = f" of app {where['app']}" if "app" in where else ""
    return Account(
        f"requests waited for KV memory{case.on_replica}",
        [f"{_waited(case)} to begin.", *_memory_evidence(case)],
        f"Shorten the largest requests{of_app} (keep the last turns only) or give them a pool of "
        f"their own. Otherwise {_MORE_MEMORY}.",
        where,
        holders,
    )


def _preemption(case: Case) -> Account:
    running = case.usual("engine_running")
    cap = "" if np.isnan(running) else f" (about {max(1, round(running))} ran without trouble)"
    return Account(
        f"the engine ran out of KV memory and paused running requests{case.on_replica}",
        [
            case.took(),
            case.compared("The longest gap between tokens was", "max_gap_ms"),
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
    Cause("preemption", "decode", _preemption, felt=Felt.AS_A_SILENCE),
)
