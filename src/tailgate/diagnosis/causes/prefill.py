"""Prompts that were computed again, and prompts that held other requests up."""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.ledger import Case, Cause, Ledger, Stage, Symptom, Wording
from tailgate.diagnosis.statistics import Coverage, Flags, Floats, median, mostly, ratio
from tailgate.text import counted, describe_change, duration

_FEWEST_WITNESSES = 3
_REALLY_LOST = 0.3  # of the prompts' time that requests met
_REALLY_LOST_EVERYWHERE = 0.7
_SHIFTS = (-6, -3, 3, 6)  # in lengths of a request, to see what chance gives
_BEYOND_CHANCE = 1.5
_CULPRITS_SHARE = 0.85  # of the blame
_CALLERS_SHARE = 0.6  # of the culprits' blame
_FIXES = {
    "prefix_changed": "Keep the start of the prompt the same byte for byte: move the changing "
    "value (a time, an ID, the order of tools) to the end of the last message.",
    "other_replica": "Set routing.policy: prefix, or sticky with x-session-id, so that a request "
    "goes where its prefix is warm.",
    "evicted": "Give the cache more room (--gpu-memory-utilization, --kv-cache-dtype fp8, more "
    "replicas), and set routing.policy: prefix so that each replica holds fewer prefixes.",
    "expired": "Reuse the prefix within the cache's lifetime, ask for a longer one, or keep it "
    "warm with `tailgate warm`.",
    "replica_restarted": "Set the pool's warmup, so that a new replica gets the prefix first.",
    "never_caches": "Turn prefix caching on there (vLLM: drop --no-enable-prefix-caching).",
    "no_breakpoint": "Put a cache_control breakpoint at the end of the part that stays the same.",
}
_ANY_FIX = (
    "Pin the prefix: keep the system prompt and tools the same byte for byte, with whatever "
    "changes at the end. Check the chat template for a date, and use routing.policy: prefix."
)


def claim_misses(ledger: Ledger) -> None:
    ledger.claim(Stage.START, cache_miss=policy.FIT_ERROR * ledger.baseline.lost_prefill_ms)


def claim_prompts(ledger: Ledger) -> None:
    """A missed prefix, like a long prompt, also costs each request that meets it."""
    features, baseline, load = ledger.features, ledger.baseline, ledger.baseline.load
    forgotten_ms = _forgotten_ms(ledger)
    ledger.claim(Stage.START, cache_miss=policy.FIT_ERROR * forgotten_ms)
    missed_ms = baseline.lost_prefill_ms + forgotten_ms
    # Routing gives some hits up to balance the load, which is no harm until the total shows it.
    by_routing = features.flags(pl.col("miss_reason") == "other_replica")
    ledger.penalize_late_starts("cache_miss", ~by_routing)
    if mostly(baseline.cache.presumed[missed_ms > 0]):
        ledger.inferred.add("cache_miss")

    # A provider spreads our requests over many machines, so they don't meet.
    missed_ms = missed_ms * ~features.at_provider
    long_ms = baseline.needed_prefill_ms * (baseline.long_prompt & ~features.at_provider)
    near = load.met(long_ms, features.replica)
    met = {"cache_miss": load.met(missed_ms, features.replica)}
    if features.replicas > 1 and _ranks_step_together(ledger, long_ms, np.add(*near) == 0):
        met["lockstep"] = load.met(long_ms, features.fleet)
    else:
        met["prefill_interference"] = near
    # Where prompts are computed on other servers, they hold nobody up.
    late_ms = ledger.unclaimed(Stage.START)
    lost_ms = late_ms + ledger.unclaimed(Stage.DECODE) * features.streamed
    met = {
        cause: ms for cause, ms in met.items() if _borne_out(np.add(*ms), lost_ms) >= _REALLY_LOST
    }

    # A request that waits far longer stands in a queue, and prompts only pass its time.
    # Without replicas' names, many of the prompts that it met were computed elsewhere.
    in_all = baseline.behind_ordinary_ms + sum(before for before, _ in met.values())
    enough = in_all >= late_ms * (1 / 2 if features.has("replica") else 1) / policy.FIT_ERROR
    enough |= ~features.streamed
    early = {cause: policy.FIT_ERROR * before * enough for cause, (before, _) in met.items()}
    ledger.claim(Stage.START, **early)
    ledger.claim(Stage.DECODE, **{c: policy.FIT_ERROR * after for c, (_, after) in met.items()})


def _forgotten_ms(ledger: Ledger) -> Floats:
    """Without cached counts: a start that is late by just what the repeated prefix costs."""
    features, baseline, cache = ledger.features, ledger.baseline, ledger.baseline.cache
    prefix_ms = baseline.prefill_of(cache.cached, np.zeros(features.count)) * cache.presumed
    behind = baseline.load.met_in_all[0]
    late_ms = ledger.unclaimed(Stage.START) - np.maximum(features.ms("queue_ms"), behind)
    long_enough = prefix_ms > policy.LONG_PROMPT_STEPS * baseline.step_ms
    late = features.staged & long_enough & (late_ms > prefix_ms / policy.FIT_ERROR)
    fits = late & (late_ms < policy.FIT_ERROR * prefix_ms)
    hits = features.number("engine_hit_rate")
    by_counters = median(hits[fits]) < median(hits) / policy.FIT_ERROR
    # Counters that are unknown or always low can't fall. But other waits seldom have that length.
    by_length = median(hits, 0) < 1 / 2 and mostly(fits[late])
    shown = fits.sum() >= _FEWEST_WITNESSES and (by_counters or by_length)
    return np.asarray(prefix_ms * fits * shown)


def _borne_out(met_ms: Floats, lost_ms: Floats) -> float:
    """The part of what requests met that they really lost."""
    return float(ratio(np.minimum(lost_ms, met_ms).sum(), met_ms.sum()))


def _ranks_step_together(ledger: Ledger, long_ms: Floats, none_near: Flags) -> bool:
    """Long prompts on other replicas predict what decoding lost, and wouldn't at another time."""
    features, baseline, load = ledger.features, ledger.baseline, ledger.baseline.load
    witness = none_near & (long_ms == 0) & (load.unrecorded < 1)
    lost_ms = np.maximum(0, ledger.unclaimed(Stage.DECODE) - baseline.load_ms)
    work = load.prefills(long_ms, features.fleet)

    def met_afar(shift_ms: float) -> Floats:
        met = work.during(features.fleet, load.first_token + shift_ms, features.ended + shift_ms)
        return np.asarray(met * witness)

    met = met_afar(0)
    if (met > policy.LONG_PROMPT_STEPS * baseline.step_ms).sum() < _FEWEST_WITNESSES:
        return False
    shifted = (met_afar(lives * median(features.total)) for lives in _SHIFTS)
    by_chance = float(np.mean([_borne_out(each, lost_ms) for each in shifted]))
    # In an overload everyone loses so much that any prompt is borne out, but it explains little.
    explains = _borne_out(lost_ms * (met > 0), policy.FIT_ERROR * met) >= _REALLY_LOST_EVERYWHERE
    least = max(_REALLY_LOST_EVERYWHERE, _BEYOND_CHANCE * by_chance)
    return explains and _borne_out(met, lost_ms) >= least


def _cache_miss(case: Case) -> Wording:
    features, baseline = case.features, case.baseline
    lost_ms = baseline.lost_prefill_ms
    since, until = features.began[case.rows].min(), features.ended[case.rows].max()
    missed = (lost_ms > 0) & (features.ended >= since) & (features.began <= until)
    missed &= np.isin(features.replica, features.replica[case.rows])
    if (len(case.rows) == 1 and missed[case.rows[0]]) or not missed.any():
        missed = features.chosen(case.rows)
    own = Case(case.ledger, case.cause, np.flatnonzero(missed), case.unharmed, case.where)
    reason, share = own.commonest("miss_reason")
    why = reason and f"The reason was {reason} for {share:.0%}"
    if reason == "prefix_changed" and (part := own.commonest("changed_part")[0]):
        offset = own.median("changed_offset")
        why = f"{why}: {describe_change(part, None if np.isnan(offset) else int(offset))}"
    tokens = np.where(baseline.cache.lost > 0, baseline.cache.lost, baseline.cache.cached)
    where = case.callers_with(missed * tokens)
    of_template = f" of template {where['template']}" if "template" in where else ""
    behind = int((~missed[case.rows]).sum())
    return Wording(
        f"requests{of_template} missed the prompt cache",
        [
            f"{own.many} computed about {own.median(tokens):,.0f} tokens that are usually cached.",
            why and f"{why}.",
            own.compared("The first token came after", features.ttft),
            own.compared("The engine's own hit rate was", "engine_hit_rate", ".0%"),
            f"They held up {counted(behind, 'other request')}." if behind else None,
            "The engine gives no cached count, so the tokens are inferred."
            if case.inferred
            else None,
        ],
        _FIXES.get(reason or "", _ANY_FIX),
        where,
    )


def _held_up(case: Case, summary: str, fix: str, everywhere: bool) -> Wording:
    features, load = case.features, case.baseline.load
    group = features.fleet if everywhere else features.replica
    hurt = features.chosen(case.rows) * case.lost_ms / features.total.clip(1)
    victims = Coverage(group, features.sent, features.ended, hurt)
    blame = victims.during(group, load.prefill_end - load.prefill_ms, load.prefill_end)
    blame = (blame - hurt * load.prefill_ms).clip(0) * case.baseline.long_prompt
    order = np.argsort(-blame)
    worst = order[: 1 + np.searchsorted(np.cumsum(blame[order]), _CULPRITS_SHARE * blame.sum())]
    where = case.callers_with(blame * features.chosen(worst), share=_CALLERS_SHARE)
    origin, share = case.commonest("replica", blame)
    source = f" from app {where['app']}" if "app" in where else ""
    theirs = features.flags(pl.col("app") == pl.lit(where.get("app")))
    culprits = (
        f"That time went to {counted(len(worst), 'prompt')}{source} of about "
        f"{median(features.input[worst]):,.0f} tokens, at "
        f"{duration(median(load.prefill_ms[worst]))} each"
        + (f", mostly on replica {origin}." if everywhere and share >= policy.MOST_OF_IT else ".")
    )
    return Wording(
        summary.format(source=source, place=case.on_replica),
        [case.took(), case.if_doubled("The longest gap between tokens was", "max_gap_ms")],
        fix,
        where,
        (culprits, len(worst)) if blame.any() else None,
        features.sent[theirs & (blame > 0)].min() if source and len(case.rows) > 1 else None,
    )


def _interference(case: Case) -> Wording:
    return _held_up(
        case,
        "long prompts{source} held up the other requests{place}",
        "Lower --max-num-batched-tokens (try 2048) and set --long-prefill-token-threshold, so "
        "that a long prompt shares each step. Or give long prompts a pool of their own.",
        everywhere=False,
    )


def _lockstep(case: Case) -> Wording:
    return _held_up(
        case,
        "a long prompt{source} on one replica paused all the others, which step together",
        "Data-parallel ranks of a mixture-of-experts model wait for each other at every step. "
        "Lower --max-num-batched-tokens, give long prompts a pool of their own, or run "
        "independent replicas in place of --data-parallel-size.",
        everywhere=True,
    )


CAUSES = (
    Cause("cache_miss", "prefill", _cache_miss, symptom=Symptom.TOTAL),
    Cause("prefill_interference", "decode", _interference, symptom=Symptom.TOTAL, everyday=True),
    Cause("lockstep", "decode", _lockstep, locate_by=(), symptom=Symptom.TOTAL, everyday=True),
)
