"""Requests that stood still with no prompt to account for it: frozen, or thrown out of memory."""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.ledger import CALLERS, TRAITS, Case, Cause, Ledger, Stage, Symptom, Wording
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Moments,
    Spans,
    known,
    median,
    merged,
    mostly,
    ratio,
    scatter,
)
from tailgate.record import Reason
from tailgate.text import counted, duration

_GAVE_UP = (Reason.REPLICA_FROZEN.value, Reason.IDLE_TIMEOUT.value)
_ALL_OF_A_GAP = 0.9
_PROBES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of a wait, at which to look for a silence
_FROZEN_SHARE = (0.4, 1.6)  # of a silence, that those who waited through it lost
_RELEASED_TOGETHER = 0.45  # of the silence that they endured, they may still wait after it
_BEYOND_THE_FIT = 0.15  # of a whole answer's time, which the fit can't be off by
_SHORTEST_STEPS = 2 * policy.LONG_GAP_STEPS  # less is within the error of the prompts' times
_FULL_OF_PROMPTS = 0.25  # of a silence
_A_CROWD = 8
_FEWEST_EVICTIONS = 5  # to infer them without the engine's counter
_GAP_MARGIN = 0.1  # at each end, where batch-mates' tokens still arrive
_NOT_ALONE = 1.5  # requests at once, itself included
_OFTEN_COUNTED = 0.3  # of the lone gaps, for which the engine counted an eviction
_FULLER = 1.05  # times the usual KV use
_NEARLY_ALWAYS = 0.8
_LOOK_AROUND = 3  # times the length of a silence, or of a request


def claim_silences(ledger: Ledger) -> None:
    """Gaps that no prompt covers, and the time of all who waited on a silent replica."""
    features, gaps, load = ledger.features, ledger.features.gaps, ledger.baseline.load
    replica, timed = features.replica[gaps.row], ~np.isnan(gaps.start)
    since, until = known(gaps.start), known(gaps.start + gaps.length)
    stepping = features.fleet if "lockstep" in ledger.claims else features.replica
    covered = load.prefills(load.prefill_ms, stepping).during(stepping[gaps.row], since, until)
    slowed = np.ones(len(since))
    for slowdown in ledger.slowdowns:
        slowed *= np.where(slowdown.stretch(replica, since, until) > 1, slowdown.factor, 1)
    covered = covered * slowed + features.ms("loop_lag_ms")[gaps.row]
    bare = covered < gaps.length / 2
    life = _signs_of_life(ledger)
    margin = gaps.length * _GAP_MARGIN
    shared = timed & (life.between(replica, since + margin, until - margin) == 0)
    paused = Coverage(replica, since, until).mean(replica, since, until)
    decoding = _decoding(features, ~np.isnan(features.ttft)).mean(replica, since, until)
    shared &= paused >= decoding / 2

    evicted = _evicted(ledger, bare & ~shared)
    ledger.claim(Stage.DECODE, preemption=gaps.summed(gaps.length * (bare & evicted)))
    # A long prompt that has no record here would look just like a stall.
    sure = bare & ~evicted & ~features.incomplete[gaps.row]
    sure &= gaps.length >= _SHORTEST_STEPS * slowed * ledger.baseline.step_ms[gaps.row]
    sure &= _maybe_computing(ledger).mean(replica, since, until) < _ALL_OF_A_GAP
    sure &= features.unrecorded.mean(replica, since, until) < 1
    ledger.claim(Stage.DECODE, stall=gaps.summed(gaps.length * sure))
    ledger.claim_rest("stall", features.flags(pl.col("error_reason").is_in(_GAVE_UP)))
    ledger.claim_rest("stall", _hung(features, life), Stage.START)

    frozen = Coverage(*merged(*(each[sure & shared] for each in (replica, since, until))))
    waits = features.replica, features.sent, _waited_until(features)
    ledger.claim(Stage.START, stall=frozen.during(*waits))


def _hung(features: Features, life: Moments) -> Flags:
    """It was given up, like others with it, on a replica that served nobody all that time."""
    lives = features.replica, features.sent, features.ended
    nothing = (
        ~features.ok & np.isnan(features.ttft) & (features.engine_ms >= policy.SHORTEST_STALL_MS)
    )
    together = Coverage(*lives, 1.0 * nothing).mean(*lives) > _NOT_ALONE
    silent = Coverage(*lives, 1.0 * (nothing & together & (life.between(*lives) <= 1)))
    return np.asarray(nothing & (silent.during(*lives) > 0))


def _maybe_computing(ledger: Ledger) -> Coverage:
    """Without cached counts, a start that its whole prompt would explain may have been a miss."""
    features, baseline = ledger.features, ledger.baseline
    whole_ms = baseline.prefill_of(features.input, np.zeros(features.count))
    fits = baseline.cache.presumed & (
        features.start_ms <= baseline.start_ms + policy.FIT_ERROR * whole_ms
    )
    first_token = features.sent + features.start_ms
    return Coverage(*merged(features.replica[fits], features.sent[fits], first_token[fits]))


def _evicted(ledger: Ledger, alone: Flags) -> Flags:
    """For each gap. An evicted request stands still while its batch-mates go on."""
    features, gaps, load = ledger.features, ledger.features.gaps, ledger.baseline.load
    counted = features.number("replica_preemptions")[gaps.row]
    if features.has("replica_preemptions") or (counted > 0).any():
        # The counter is read once a second, so a short request can miss its own eviction.
        full = features.ms("kv_usage_max")[gaps.row] >= policy.FULL_KV
        return np.asarray(
            (counted > 0)
            | (alone & (full | np.isnan(counted)) & mostly(counted[alone] > 0, _OFTEN_COUNTED))
        )
    held = load.held_tokens.at(features.replica[gaps.row], known(gaps.start))
    usual = load.held_tokens.at(features.replica, (load.first_token + features.ended) / 2)
    fuller = held[alone] > _FULLER * median(usual)
    when_fullest = alone.sum() >= _FEWEST_EVICTIONS and mostly(fuller, _NEARLY_ALWAYS)
    if when_fullest:
        ledger.inferred.add("preemption")
    return alone & when_fullest


def claim_silent_waits(ledger: Ledger) -> None:
    """A stall that no recorded gap shows: nothing began or ended, and all who were there lost."""
    features, baseline = ledger.features, ledger.baseline
    watched = _watched(features)
    before = ledger.unclaimed(Stage.START) - baseline.behind_ordinary_ms
    after = ledger.unclaimed(Stage.DECODE) * features.streamed - baseline.load_ms
    lost = np.maximum(0, before + after * ~watched)
    fit_error = max(
        _BEYOND_THE_FIT, policy.SCATTER_SIGMAS * scatter(features.total / ledger.expected_ms)
    )
    least = np.maximum(policy.LONG_SILENCE_MS / 2, fit_error * ledger.expected_ms * ~watched)
    late = (lost >= least) & ~features.incomplete
    unseen_until = np.where(watched, _waited_until(features), features.ended)
    unseen = features.replica, features.sent, unseen_until
    silences = _silences_during(ledger, late, unseen_until)
    frozen_share = _frozen_share(features, silences, unseen, lost * late)
    frozen_share *= ~_full_of_prompts(ledger, silences) & (features.unrecorded.mean(*silences) < 1)
    frozen_ms = Coverage(*silences, frozen_share).during(*unseen)

    # A slowdown costs a call in proportion to its length, and a stall costs all the same.
    for slowdown in ledger.slowdowns:
        slowed_ms = (unseen_until - features.sent) * (1 - 1 / slowdown.stretch(*unseen))
        struck = slowed_ms > 0
        by_stall, by_slowdown = (np.abs(lost - ms)[struck].sum() for ms in (frozen_ms, slowed_ms))
        fits_better = frozen_ms[struck].any() and by_stall < by_slowdown
        window = slowdown.replicas, np.array([slowdown.since]), np.array([slowdown.until])
        silent = Coverage(*silences, np.sign(frozen_share)).mean(*window).mean()
        if not mostly(watched[struck]) and (fits_better or silent >= policy.MOST_OF_IT):
            ledger.slowdowns = [other for other in ledger.slowdowns if other is not slowdown]
        else:
            frozen_ms[struck] = 0
    before_ms = np.minimum(frozen_ms, ledger.unclaimed(Stage.START))
    ledger.claim(Stage.START, stall=before_ms)
    ledger.claim(Stage.DECODE, stall=frozen_ms - before_ms)


def _frozen_share(features: Features, silences: Spans, unseen: Spans, lost: Floats) -> Floats:
    """How much of each silence was a stall. `lost` is 0 for a request that wasn't late."""
    (replica, since, until), late = silences, lost > 0
    released, late_ones = (replica, until - 1), Coverage(*unseen, 1.0 * late)
    endured = late_ones.during(*silences)
    all_lost = endured >= policy.MOST_OF_IT * Coverage(*unseen).during(*silences)
    streams = _decoding(features, features.ms("max_gap_ms") > 0)
    no_tokens = streams.mean(replica, since + 1, until - 1) == 0

    # Where others around it were late too, a lull is a stall only if it caught many requests.
    # Where nearly all were, it is none.
    reach = _LOOK_AROUND * np.maximum(until - since, median(features.total))
    earlier = _share_late(features, late, features.ended, (replica, since - reach, since + 1))
    later = _share_late(features, late, features.sent, (replica, until, until + 2 * reach))
    needed = np.where((earlier < 0.5) & ~(later >= 0.5), 2, _A_CROWD)
    stands_out = late_ones.at(*released) >= needed
    stands_out &= ~(np.minimum(earlier, later) >= policy.MOST_OF_IT)

    # After a stall they start together. After a delay they start as far apart as they came.
    waits = features.replica, features.sent, _waited_until(features)
    still_to_wait = Coverage(*waits, features.streamed * waits[2]).at(*released)
    still_to_wait -= until * Coverage(*waits, 1.0 * features.streamed).at(*released)
    together = still_to_wait <= _RELEASED_TOGETHER * endured

    # Some of a silence is ordinary work. In a queue, the losses are far longer than any silence.
    share = ratio(Coverage(*unseen, lost).at(*released), endured)
    explains = (share > _FROZEN_SHARE[0]) & (share < _FROZEN_SHARE[1])
    return np.asarray(share.clip(0, 1) * (all_lost & no_tokens & stands_out & together & explains))


def _full_of_prompts(ledger: Ledger, silences: Spans) -> Flags:
    """Far more prompt work than usual came then. Its cost is rough, so it may fill the silence."""
    features, load = ledger.features, ledger.baseline.load
    computing = load.prefills(load.prefill_ms, features.replica)
    usual = median(computing.mean(features.replica, features.sent, features.ended))
    return np.asarray(
        computing.mean(*silences) >= max(_FULL_OF_PROMPTS, policy.TIMES_THE_REST * usual)
    )


def _share_late(features: Features, late: Flags, moments: Floats, spans: Spans) -> Floats:
    """Of the requests whose moment lies in each span. NaN if there is none."""
    everyone = Moments(features.replica, moments).between(*spans)
    return np.asarray(Moments(features.replica[late], moments[late]).between(*spans) / everyone)


def _watched(features: Features) -> Flags:
    """Its record would show a silence between its tokens."""
    return features.answered & ~np.isnan(features.number("max_gap_ms"))


def _silences_during(ledger: Ledger, late: Flags, unseen_until: Floats) -> Spans:
    """The long stretches without a first token or an end that take up a good part of a wait."""
    features = ledger.features
    starts, ends = features.sent[late], unseen_until[late]
    moments = np.concatenate([starts + part * (ends - starts) for part in _PROBES])
    replica = np.tile(features.replica[late], len(_PROBES))
    since, until = _signs_of_life(ledger).around(replica, moments)
    long = (until - since >= policy.LONG_SILENCE_MS) & (until <= features.ended.max())
    found = np.unique(np.column_stack((replica, since, until))[long], axis=0)
    return found[:, 0].astype(np.intp), found[:, 1].clip(0), found[:, 2]


def _waited_until(features: Features) -> Floats:
    return known(features.sent + features.start_ms, features.ended)


def _decoding(features: Features, seen: Flags) -> Coverage:
    first = features.began + features.ttft
    return Coverage(features.replica[seen], first[seen], features.ended[seen])


def _signs_of_life(ledger: Ledger) -> Moments:
    features = ledger.features
    first, last = ~np.isnan(features.ttft), features.ok
    return Moments(
        np.concatenate((features.replica[first], features.replica[last])),
        np.concatenate(((features.began + features.ttft)[first], features.ended[last])),
    )


def _stall(case: Case) -> Wording:
    features, gaps = case.features, case.features.gaps
    theirs = features.chosen(case.rows)[gaps.row] & (gaps.length >= case.lost_ms[gaps.row] / 4)
    since, length = known(gaps.start[theirs]), gaps.length[theirs]
    spells = len(merged(features.fleet[gaps.row[theirs]], since, since + length)[0])
    replicas = len(np.unique(features.replica[gaps.row[theirs]]))
    on = f" on {replicas} replicas" if replicas > 1 else ""
    preempted = features.number("replica_preemptions")[case.rows]
    return Wording(
        f"requests stood still{case.on_replica}",
        [
            case.took(),
            f"Tokens stopped for {duration(median(length))}{on}, in {counted(spells, 'spell')}, "
            f"where a gap is usually {duration(case.median(case.baseline.step_ms))}."
            if spells and case.baseline.fitted_on
            else f"The median request lost {duration(case.median(case.lost_ms))} to it.",
            "No recorded prompt accounts for those pauses." if spells else None,
            "Nothing was preempted." if mostly(preempted == 0, 1) else None,
        ],
        "Read the engine's log and the node's events at those times: CPU throttling, a GPU error "
        "(Xid), a grammar being compiled, or a pause for garbage collection. Lower timeouts.idle "
        "and timeouts.frozen to end such streams and eject the replica sooner.",
    )


CAUSES = (Cause("stall", "decode", _stall, ("replica", *CALLERS, *TRAITS), Symptom.SILENCE),)
