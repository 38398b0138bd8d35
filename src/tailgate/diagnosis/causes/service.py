"""Replicas that served less than they can: slow, standing still, or still cold."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.case import CALLERS, TRAITS, Account, Case, Cause, Felt
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.intervals import Coverage, Moments, merged
from tailgate.diagnosis.ledger import Ledger, Stage
from tailgate.diagnosis.slowdowns import Slowdown
from tailgate.diagnosis.statistics import (
    Flags,
    Floats,
    Rows,
    known,
    median,
    mostly,
    quantile,
    ratio,
    split_by,
)
from tailgate.diagnosis.words import counted, duration, times
from tailgate.reason import Reason

SLOWDOWNS = ("slow_replica", "fleet_slowdown", "provider_slow")
UNPROVEN = "unproven_slowdown"  # it fills a replica like any other, and ends up unexplained
_IN_ENGINE = (*SLOWDOWNS, UNPROVEN, "cache_miss", "stall", "load", "unexplained")
_GAVE_UP = (Reason.REPLICA_FROZEN.value, Reason.IDLE_TIMEOUT.value)
_BACK = ("restarted", "readmitted")
_IDLE_GPU = 0.4
_ALL_OF_A_GAP = 0.9
_BYPASSING = 0.25  # of a replica's requests, beyond the share that has no record elsewhere
_PROBES = (0.1, 0.3, 0.5, 0.7, 0.9)
_OPENING = 12  # requests for each replica, by which each has had one


def cause_of(features: Features, slowdown: Slowdown) -> str:
    struck = slowdown.stretch(features.replica, features.sent, features.ended) > 1
    middle = (features.sent + features.ended) / 2
    if _had_more_work(features, struck & (middle > slowdown.since) & (middle < slowdown.until)):
        return "load"
    # Unrecorded prompts would lengthen an answer just so, but not its median gap.
    unpaused_ms = features.decode_ms - features.gaps.summed(features.gaps.length)
    gap_ms = known(features.number("median_gap_ms"), unpaused_ms / (features.output - 1).clip(1))
    steps_longer = median(gap_ms[struck]) >= slowdown.factor**0.5 * median(gap_ms[~struck])
    if mostly(features.incomplete[struck], 0.25) and not steps_longer:
        return UNPROVEN
    if mostly(features.at_provider[struck]):
        return "provider_slow"
    # By its end, a rollout has reached every replica.
    latest = np.flatnonzero(features.sent < slowdown.until)[-_OPENING * len(slowdown.replicas) :]
    latest = latest[features.ok[latest]]
    everywhere = np.isin(features.replica[latest], slowdown.replicas).all()
    alone = len(np.unique(features.replica[struck])) == 1 and features.has("replica")
    return "fleet_slowdown" if everywhere and not alone else "slow_replica"


def _had_more_work(features: Features, struck: Flags) -> bool:
    """Then the fit knows nothing of such a load, and can't tell it from a slowdown."""
    if features.unrecorded_share(struck) - features.unrecorded_share(~struck) >= _BYPASSING:
        return True
    # Slowness fills a replica, but it brings no arrivals.
    middle, reach = (features.sent + features.ended) / 2, max(median(features.total), 1)
    nearby = Moments(features.replica, features.sent)
    arrivals = 1.0 + nearby.between(features.replica, middle - reach, middle + reach)
    return bool(median(arrivals[struck]) > policy.SLOWDOWN * quantile(arrivals[~struck], 0.9))


def claim_slowdowns(ledger: Ledger) -> None:
    features, baseline = ledger.features, ledger.baseline
    first = np.where(features.streamed, baseline.load.first_token, features.ended)
    start_ms = np.minimum(known(features.start_ms, np.inf), baseline.start_ms)
    for slowdown in baseline.slowdowns:
        cause = cause_of(features, slowdown)
        starting = slowdown.stretch(features.replica, features.sent, first)
        ledger.claim(Stage.START, **{cause: features.streamed * start_ms * (starting - 1)})
        since = np.where(features.streamed, first, features.sent)
        decoding = slowdown.stretch(features.replica, since, features.ended)
        ledger.claim(Stage.DECODE, **{cause: (features.ended - since) * (1 - 1 / decoding)})


def claim_silences(ledger: Ledger) -> None:
    """Gaps that no prompt covers, and the time of all who waited on a silent replica."""
    features, gaps, load = ledger.features, ledger.features.gaps, ledger.baseline.load
    replica, timed = features.replica[gaps.row], ~np.isnan(gaps.start)
    since, until = known(gaps.start), known(gaps.start + gaps.length)
    stepping = features.fleet if "lockstep" in ledger.claims else features.replica
    covered = load.prefills(load.prefill_ms, stepping).during(stepping[gaps.row], since, until)
    for slowdown in ledger.baseline.slowdowns:
        covered *= np.where(slowdown.stretch(replica, since, until) > 1, slowdown.factor, 1)
    covered += features.ms("loop_lag_ms")[gaps.row]
    bare = covered < gaps.length / 2
    life = _signs_of_life(ledger)
    margin = gaps.length / 10
    shared = timed & (life.between(replica, since + margin, until - margin) == 0)
    paused = Coverage(replica, since, until).mean(replica, since, until)
    shared &= paused >= _decoding(features).mean(replica, since, until) / 2

    evicted = _evicted(ledger, bare & ~shared)
    ledger.claim(Stage.DECODE, preemption=gaps.summed(gaps.length * (bare & evicted)))
    # A long prompt that has no record here would look just like a stall.
    sure = bare & ~evicted & ~features.incomplete[gaps.row]
    sure &= _maybe_computing(ledger).mean(replica, since, until) < _ALL_OF_A_GAP
    sure &= features.unrecorded.mean(replica, since, until) < 1
    ledger.claim(Stage.DECODE, stall=gaps.summed(gaps.length * sure))
    ledger.claim_rest("stall", features.flags(pl.col("error_reason").is_in(_GAVE_UP)))

    frozen = Coverage(*merged(*(each[sure & shared] for each in (replica, since, until))))
    waits = features.replica, features.sent, _waited_until(features)
    ledger.claim(Stage.START, stall=frozen.during(*waits))


def _maybe_computing(ledger: Ledger) -> Coverage:
    """Without cached counts, any start that is no longer than its whole prompt may have been so."""
    features, baseline = ledger.features, ledger.baseline
    whole_ms = baseline.prefill_of(features.input, np.zeros(features.count))
    fits = baseline.cache.presumed & (features.start_ms <= baseline.start_ms + 1.3 * whole_ms)
    first_token = features.sent + features.start_ms
    return Coverage(*merged(features.replica[fits], features.sent[fits], first_token[fits]))


def _waited_until(features: Features) -> Floats:
    return known(features.sent + features.start_ms, features.ended)


def _decoding(features: Features) -> Coverage:
    seen = ~np.isnan(features.ttft)
    first = features.began + features.ttft
    return Coverage(features.replica[seen], first[seen], features.ended[seen])


def _signs_of_life(ledger: Ledger) -> Moments:
    features = ledger.features
    first, last = ~np.isnan(features.ttft), features.ok
    return Moments(
        np.concatenate((features.replica[first], features.replica[last])),
        np.concatenate(((features.began + features.ttft)[first], features.ended[last])),
    )


def _evicted(ledger: Ledger, alone: Flags) -> Flags:
    """For each gap. An evicted request stands still while its batch-mates go on."""
    features, gaps, load = ledger.features, ledger.features.gaps, ledger.baseline.load
    counted = features.number("replica_preemptions")[gaps.row]
    if features.has("replica_preemptions") or (counted > 0).any():
        # The counter is read once a second, so a short request can miss its own eviction.
        full = features.ms("kv_usage_max")[gaps.row] >= policy.FULL_KV
        return np.asarray(
            (counted > 0) | (alone & (full | np.isnan(counted)) & mostly(counted[alone] > 0, 0.3))
        )
    held = load.held_tokens.at(features.replica[gaps.row], known(gaps.start))
    usual = load.held_tokens.at(features.replica, (load.first_token + features.ended) / 2)
    when_fullest = alone.sum() >= 5 and mostly(held[alone] > 1.05 * median(usual), 0.8)
    if when_fullest:
        ledger.inferred.add("preemption")
    return alone & when_fullest


def claim_silent_waits(ledger: Ledger) -> None:
    """A stall in which no stream was under way: nothing ended, and all who were there lost time."""
    features, baseline = ledger.features, ledger.baseline
    by_load = baseline.behind_ordinary_ms + baseline.load_ms * ~features.streamed
    lost = np.maximum(0, ledger.unclaimed(Stage.START) - by_load)
    waits = features.replica, features.sent, _waited_until(features)
    late = (lost >= policy.LONG_SILENCE_MS / 2) & ~features.incomplete
    replica, since, until = silences = _silences_during(ledger, late)
    waiting, late_ones = Coverage(*waits), Coverage(*waits, 1.0 * late)
    all_lost = late_ones.during(*silences) >= policy.MOST_OF_IT * waiting.during(*silences)
    released = replica, until - 1
    their_loss = Coverage(*waits, lost * late).at(*released)
    # Some of a silence is ordinary work. In a queue, the losses are far longer than any silence.
    frozen_share = ratio(their_loss, late_ones.during(*silences))
    stalled = (
        all_lost & (late_ones.at(*released) >= 2) & (frozen_share > 0.4) & (frozen_share < 1.6)
    )
    stalled &= _decoding(features).mean(replica, since + 1, until - 1) == 0
    frozen_ms = Coverage(*silences, stalled * frozen_share.clip(0, 1)).during(*waits)
    # A slowdown costs a call in proportion to its length, and a stall costs all the same.
    for slowdown in ledger.baseline.slowdowns:
        slowed_ms = (waits[2] - waits[1]) * (1 - 1 / slowdown.stretch(*waits))
        struck = slowed_ms > 0
        by_stall, by_slowdown = (np.abs(lost - ms)[struck].sum() for ms in (frozen_ms, slowed_ms))
        window = slowdown.replicas, np.array([slowdown.since]), np.array([slowdown.until])
        silent = Coverage(*silences, 1.0 * stalled).mean(*window).mean() >= policy.MOST_OF_IT
        if silent or by_stall < by_slowdown:
            baseline.slowdowns = [other for other in baseline.slowdowns if other is not slowdown]
        else:
            frozen_ms[struck] = 0
    ledger.claim(Stage.START, stall=frozen_ms)


def _silences_during(ledger: Ledger, late: Flags) -> tuple[Rows, Floats, Floats]:
    """The long stretches without a first token or an end that take up a good part of a wait."""
    features = ledger.features
    starts, ends = features.sent[late], _waited_until(features)[late]
    moments = np.concatenate([starts + part * (ends - starts) for part in _PROBES])
    replica = np.tile(features.replica[late], len(_PROBES))
    since, until = _signs_of_life(ledger).around(replica, moments)
    long = until - since >= policy.LONG_SILENCE_MS
    found = np.unique(np.column_stack((replica, since, until))[long], axis=0)
    last = features.ended.max()
    return found[:, 0].astype(np.intp), found[:, 1].clip(0), np.minimum(found[:, 2], last)


def claim_cold_starts(ledger: Ledger) -> None:
    """What a replica that joined lost on its first requests, if it then got over it."""
    features, baseline = ledger.features, ledger.baseline
    unwarmed = baseline.cache.first_use & (baseline.cache.lost > 0)
    slow = ledger.claimed(*_IN_ENGINE) >= ledger.expected_ms / 2
    cold = np.zeros(features.count, bool)
    for life in _lives_of_newcomers(features):
        sums = np.cumsum((slow | unwarmed)[life] - 0.45)
        length = int(sums.argmax()) + 1
        lasted_s = (features.sent[life[length - 1]] - features.sent[life[0]]) / 1000
        recovered = len(life) - length >= 5 or lasted_s < policy.WARM_AFTER_S
        cold[life[:length]] = sums.max() >= 1 and (slow | unwarmed)[life[:3]].any() and recovered
    age = features.number("replica_age_s")
    young = age <= policy.WARM_AFTER_S
    if median(age) > policy.LOADS_MODEL_S and mostly(slow[young]):
        cold |= young
    for cause in _IN_ENGINE:
        ledger.transfer(cause, cold_start=cold)


def _lives_of_newcomers(features: Features) -> Iterator[Rows]:
    """The requests of each replica since it joined older ones, or came back."""
    age = features.number("replica_age_s")
    opening = min(_OPENING * features.replicas, features.count // 4)
    oldest_born = np.nanmin(features.sent / 1000 - age, initial=np.inf)
    for rows in split_by(features.replica, np.argsort(features.sent, kind="stable")):
        name = features.replica_names[features.replica[rows[0]]]
        returns = [
            (event.at - features.epoch).total_seconds() * 1000
            for event in features.events
            if event.kind in _BACK and event.replica == name
        ]
        reborn = np.flatnonzero(age[rows][1:] < age[rows][:-1] / 2) + 1
        breaks = np.union1d(reborn, np.searchsorted(features.sent[rows], returns)).astype(np.intp)
        for number, life in enumerate(np.split(rows, breaks) if name else ()):
            if not len(life) or age[life[0]] > policy.LOADS_MODEL_S:
                continue
            fleet_age = features.sent[life[0]] / 1000 - oldest_born
            came_late = life[0] > opening and not age[life[0]] >= 0.8 * fleet_age
            if number or came_late or age[life[0]] + 5 < 0.2 * fleet_age:
                yield life


def _slowness(case: Case) -> tuple[float, list[str | None]]:
    """How many times as long the work took, and the sentences that show it."""
    features, baseline = case.features, case.baseline
    factors = np.ones(features.count)
    for slowdown in baseline.slowdowns:
        factors *= slowdown.stretch(features.replica, baseline.load.first_token, features.ended)
    factor = float(np.quantile(factors[case.rows], 0.75))
    token_ms = ratio(features.decode_ms, baseline.steps)
    return factor, [
        f"The same work took {times(factor)} as long, allowing for the load."
        if factor >= 1.05
        else None,
        case.compared("A token took", np.where(token_ms > 0, token_ms, np.nan)),
        case.took(),
        case.compared("GPU use was", "gpu_usage", ".0%"),
    ]


def _slow_replica(case: Case) -> Account:
    factor, evidence = _slowness(case)
    labels = [f"{name}={value}" for name, value in (case.where.labels or {}).items()]
    target = case.where.replica or next(iter(labels), "NAME")
    suspects = (
        "Its GPU is mostly idle, so look at the host: the pod's CPU limit, and its neighbours."
        if case.median("gpu_usage") <= _IDLE_GPU
        else "Check its GPU (clocks, temperature, a shared or weaker card), its CPU limit, and "
        "its engine's version and flags."
    )
    shield = f"Take it out with routing.exclude: [{target}], or move the pod. "
    slow = f"took {times(factor)} as long for each token" if factor >= 1.05 else "was slow"
    return Account(
        f"{case.replica or 'a replica'} {slow}",
        evidence,
        shield * (case.features.replicas > 1) + suspects,
    )


def _fleet_slowdown(case: Case) -> Account:
    factor, evidence = _slowness(case)
    slow = f"took {times(factor)} as long for the same work" if factor >= 1.05 else "were slow"
    return Account(
        f"{case.replica or 'all replicas'} {slow}",
        evidence,
        "Roll back the change that those labels mark, and compare the engine's version and flags."
        if case.where.labels
        else "Look for what changed on all replicas at that time: the engine's version or flags, "
        "the GPU driver, a power or CPU limit, or a sidecar. More replicas would only hide it.",
    )


def _provider_slow(case: Case) -> Account:
    return Account(
        "the provider was slow",
        [*case.stages(), case.compared("Our other calls to it numbered", "inflight", ".0f")],
        "Check the provider's status page, and send it the upstream_request_id of a slow request. "
        "Add a fallback pool with a tight timeouts.first_token, or buy reserved capacity.",
    )


def _stall(case: Case) -> Account:
    features, gaps = case.features, case.features.gaps
    theirs = features.chosen(case.rows)[gaps.row] & (gaps.length >= case.lost_ms[gaps.row] / 4)
    since, length = known(gaps.start[theirs]), gaps.length[theirs]
    spells = len(merged(features.replica[gaps.row[theirs]], since, since + length)[0])
    failed = int(features.failed[case.rows].sum())
    preempted = features.number("replica_preemptions")[case.rows]
    return Account(
        f"requests stood still{case.on_replica}",
        [
            case.took(),
            f"Tokens stopped for {duration(median(length))}, in {counted(spells, 'spell')}, where "
            f"a gap is usually {duration(case.median(case.baseline.step_ms))}."
            if spells and case.baseline.fitted_on
            else f"Each lost {duration(case.median(case.lost_ms))} to it.",
            f"{failed:,} timed out." if failed else None,
            "No recorded prompt accounts for that"
            + (", and nothing was preempted." if mostly(preempted == 0, 1) else "."),
        ],
        "Read the engine's log and the node's events at those times: CPU throttling, a GPU error "
        "(Xid), a grammar being compiled, or a pause for garbage collection. Lower timeouts.idle "
        "and timeouts.frozen to end such streams and eject the replica sooner.",
    )


def _cold_start(case: Case) -> Account:
    age_s = case.median("replica_age_s")
    missed = np.mean(case.baseline.cache.lost[case.rows] > 0)
    return Account(
        f"{case.replica or 'new replicas'} got traffic while still cold",
        [
            case.took(),
            "They were the replica's first."
            if np.isnan(age_s)
            else f"The replica was about {duration(1000 * age_s)} old.",
            f"{missed:.0%} found its cache empty." if missed else None,
        ],
        "Set the pool's warmup, or run `tailgate warm`, so that a new replica computes the common "
        "prefixes and compiles its kernels before it gets traffic. Replace one replica at a time.",
    )


def _unexplained(case: Case) -> Account:
    features, trait = case.features, case.where.trait
    early_ms = case.ledger.before_first_token.get("unexplained", 0 * case.lost_ms)
    early = 2 * early_ms[case.rows].sum() > case.lost_ms[case.rows].sum()
    stage = f"{'before' if early else 'after'} the first token"
    if case.mostly(features.incomplete):
        fix = (
            "The replicas had many requests that aren't in these records, and their prompts may "
            "be the cause. Read every gateway's records together, and look for other callers."
        )
    elif not (features.has("ttft_ms") and features.has("replica")):
        fix = (
            "Measure the time to the first token and the replica of each request: stream the "
            "calls, and put tailgate in front of the engines."
        )
    elif not early:
        fix = "Look at the engine's log and the node at those times, and at any sidecar."
    elif features.has("queue_ms") and 2 * case.median("queue_ms") < case.median(early_ms):
        fix = (
            "The engine's queue doesn't account for it, so look between tailgate and the "
            "scheduler: the network, a sidecar, and the API server's CPU (tokenising, images)."
        )
    else:
        fix = (
            "Find out what they waited for: run `tailgate check` for the engine's flags and "
            "metrics, or import vLLM's spans. Then look at the network and any sidecar."
        )
    lost = f"About {duration(case.median(case.lost_ms))} was lost {stage}."
    return Account(
        f"requests{f' with {trait}' if trait else ''}{case.of_app}{case.on_replica} were slower "
        "than their tokens explain, and no measured sign says why",
        [*case.stages(), lost if case.mostly(features.streamed) else None],
        fix,
    )


def _structured_output(case: Case) -> Account:
    return Account(
        f"requests{case.of_app} that ask for structured output started late",
        [*case.stages(), "Requests without it, at the same times, did not."],
        "The engine compiles a grammar for each schema that is new to it. Reuse a few fixed "
        "schemas, keep changing values out of them, and give the API server more CPU.",
    )


CAUSES = (
    Cause("slow_replica", "decode", _slow_replica, felt=Felt.IN_TOTAL),
    Cause("fleet_slowdown", "decode", _fleet_slowdown, felt=Felt.IN_TOTAL),
    Cause("provider_slow", "queue", _provider_slow, locate_by=TRAITS),
    Cause("stall", "decode", _stall, ("replica", *CALLERS, *TRAITS), Felt.AS_A_SILENCE),
    Cause("cold_start", "prefill", _cold_start),
    Cause("structured_output", "prefill", _structured_output, locate_by=CALLERS),
    Cause("unexplained", "unknown", _unexplained, ("replica", *CALLERS, *TRAITS)),
)


def claim_the_rest(ledger: Ledger) -> None:
    features = ledger.features
    ledger.claim_rest("provider_slow", features.at_provider, Stage.START, Stage.DECODE)
    ledger.claim_rest("unexplained", True)


def claim_grammars(ledger: Ledger) -> None:
    """Late starts that go with structured output, and spare the requests around them."""
    features, late_ms = ledger.features, ledger.unclaimed(Stage.START)
    asks = features.flags(pl.col("structured_output"))
    late = late_ms >= np.maximum(ledger.expected_ttft_ms, 2 * policy.NOTICED_MS) * 2
    late &= features.streamed | (late_ms >= ledger.expected_ms)
    theirs, others = (late & asks).sum(), (late & ~asks).sum()
    by_chance = asks.mean() * late.sum()
    surprise = (theirs - by_chance) / np.sqrt(by_chance * (1 - asks.mean()))
    if theirs >= policy.TIMES_THE_REST * others and surprise >= policy.SURE_SIGMAS:
        ledger.claim_rest("structured_output", asks, Stage.START)
        ledger.inferred.add("structured_output")
