"""What is left when no part of the fleet is at fault: the requests themselves.

Some are slow only because they have many tokens. Others lost time with no measured sign, and then
only what they have in common may tell where to look.
"""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.features import ENDS_IN_TOOL_CALL
from tailgate.diagnosis.ledger import CALLERS, TRAITS, Case, Cause, Ledger, Stage, Wording
from tailgate.diagnosis.statistics import Coverage, Flags, Floats, known, median, mostly, quantile
from tailgate.text import duration

_THINKS = pl.col("thinking").is_not_null() & ~pl.col("thinking").is_in(("off", "none"))
_CUT_OFF = pl.col("finish_reason").str.to_lowercase().str.contains("length|max_")
_LITTLE_REASONING = 0.2  # a quantile
_MOSTLY_REASONING = 0.6  # of the output tokens
_SOME_CUT_OFF, _MANY_CUT_OFF = 0.1, 0.3
_FEW_NEIGHBOURS = 1 / 3  # of a replica's fair share
_FEWEST_TURNS = 3
_NEARLY_ALWAYS = 0.8
_FIRST_TO_MEASURE = {"ttft_ms": "the time to the first token", "replica": "the replica"}


def largest_part(ledger: Ledger) -> dict[str, Flags]:
    """Each request, under what it has most of beyond a median request."""
    features, baseline = ledger.features, ledger.baseline
    answer_ms = known(baseline.steps) * baseline.step_ms
    output, prompt = (
        answer_ms - median(answer_ms),
        baseline.prefill_ms - median(baseline.prefill_ms),
    )
    reasoning = _reasoning_tokens(ledger)
    thought = (reasoning - quantile(reasoning, _LITTLE_REASONING)) * baseline.step_ms
    reads = prompt > np.maximum(output, 0)
    thinks = (reasoning > 0) & (
        (thought >= output / 2) | (reasoning >= _MOSTLY_REASONING * features.output)
    )
    return {"long_prompt": reads, "reasoning": thinks & ~reads, "long_output": ~thinks & ~reads}


def kept_apart(ledger: Ledger) -> Flags:
    """Long prompts that ran where few others did, if that spared enough to have been a fault."""
    features, baseline = ledger.features, ledger.baseline
    long = baseline.long_prompt & ~features.at_provider
    if features.replicas < 2 or not long.any():
        return np.zeros(features.count, bool)
    others = Coverage(features.replica, features.sent, features.ended, 1.0 * ~long)
    everywhere = Coverage(features.fleet, features.sent, features.ended, 1.0 * ~long)
    fair_share = everywhere.at(features.fleet, features.sent) / features.replicas
    apart = long & (others.at(features.replica, features.sent) < _FEW_NEIGHBOURS * fair_share)
    spared = apart * fair_share * np.minimum(1, baseline.prefill_ms / median(ledger.expected_ms))
    enough = max(policy.FAULT_HARM, policy.FAULT_HARM_PER_REQUEST * features.count)
    return np.asarray(apart & (spared.sum() >= enough and mostly(apart[long])))


def _reasoning_tokens(ledger: Ledger) -> Floats:
    """Counted; else by when the answer began; else what a thinking request wrote beyond others."""
    features, baseline = ledger.features, ledger.baseline
    step_ms = np.maximum(baseline.step_ms, 1e-9)
    shown = known(features.number("first_answer_ms") - features.ttft) / step_ms
    waited = known(features.start_ms - baseline.prefill_ms) / step_ms
    is_tool_call = features.flags(ENDS_IN_TOOL_CALL)
    hidden = np.where(is_tool_call, 0, np.minimum(features.unseen_tokens, waited).clip(0))
    timed = np.where(shown + hidden >= policy.MUCH_REASONING * features.output, shown + hidden, 0)
    thinks = features.flags(_THINKS)
    beyond = known(features.output - median(features.output[~thinks])).clip(0)
    unseen = np.where(thinks & (timed == 0), beyond, timed)
    return known(features.number("reasoning_tokens"), unseen)


def _on_the_line(case: Case) -> str:
    features, expected = case.features, case.ledger.expected_ms
    return (
        f"That took {duration(case.median(features.total))}, and "
        f"{duration(case.median(expected))} is normal for so many tokens."
    )


def _streaming(case: Case) -> str:
    unstreamed = case.features.flags(~pl.col("stream"))[case.rows]
    return (
        " Stream these calls, so that people see the start at once." if mostly(unstreamed) else ""
    )


def _long_output(case: Case) -> Wording:
    features = case.features
    cut_off = features.flags(_CUT_OFF)
    cut = cut_off[case.rows].mean()
    enough = quantile(features.output[features.ok & ~cut_off], 0.99)
    cap = "" if np.isnan(enough) else f": {enough:,.0f} covers 99% of those that end by themselves"
    return Wording(
        f"the answers{case.of_app} are long",
        [
            f"{case.many} wrote {case.median(features.output):,.0f} tokens, against "
            f"{median(features.output):,.0f} for a median request.",
            _on_the_line(case),
            f"{cut:.0%} ran into max_tokens." if cut >= _SOME_CUT_OFF else None,
        ],
        f"Ask for shorter answers, and set a realistic max_tokens{cap}."
        + (
            " Check those that run into it for loops or a missing stop."
            if cut >= _MANY_CUT_OFF
            else ""
        )
        + _streaming(case),
    )


def _reasoning(case: Case) -> Wording:
    features = case.features
    setting, share = case.commonest("thinking")
    about = "about " if np.isnan(case.median("reasoning_tokens")) else ""
    return Wording(
        f"the model thinks at length on requests{case.of_app}",
        [
            f"{case.many} spent {about}{case.median(_reasoning_tokens(case.ledger)):,.0f} of "
            f"{case.median(features.output):,.0f} output tokens on reasoning; a median request "
            f"writes {median(features.output):,.0f} in all.",
            _on_the_line(case),
            f"Thinking was {setting} for {share:.0%} of them." if setting else None,
        ],
        "Turn thinking off where the task doesn't need it (chat_template_kwargs: {enable_thinking: "
        "false}), lower reasoning_effort, or set thinking_token_budget." + _streaming(case),
    )


def _long_prompt(case: Case) -> Wording:
    features = case.features
    uncached = case.baseline.fresh
    turns = features.frame.select("session", "input_tokens").drop_nulls()
    theirs = features.frame["session"].gather(case.rows).drop_nulls().unique().implode()
    growth = (
        turns.filter(pl.col("session").is_in(theirs))
        .select(pl.col("input_tokens").diff().over("session").drop_nulls())["input_tokens"]
        .to_numpy()
    )
    grows = len(growth) >= _FEWEST_TURNS and mostly(growth > 0, _NEARLY_ALWAYS)
    is_apart = case.mostly(kept_apart(case.ledger))
    return Wording(
        f"the prompts{case.of_app} are long" + ", and routing keeps them apart" * is_apart,
        [
            f"{case.many} had {case.median(uncached):,.0f} prompt tokens to compute, against "
            f"{median(uncached):,.0f} for a median request.",
            _on_the_line(case),
            f"Their conversations grow by {np.median(growth):,.0f} tokens a turn."
            if grows
            else None,
            "They would stop the streams beside them, so other requests avoid their replica, and "
            "have that much less room."
            if is_apart
            else None,
        ],
        (
            "Keep only the last turns of a conversation, or a summary of the earlier ones."
            if grows
            else "Send less: fewer or shorter documents, and only the last turns."
        )
        + " Put what stays the same first, so that it is cached.",
    )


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


def claim_the_rest(ledger: Ledger) -> None:
    features = ledger.features
    ledger.claim_rest("provider_slow", features.at_provider, Stage.START, Stage.DECODE)
    ledger.claim_rest("unexplained", True)


def _structured_output(case: Case) -> Wording:
    return Wording(
        f"requests{case.of_app} that ask for structured output started late",
        [case.took(), case.compared("The first token came after", case.features.ttft)],
        "The engine compiles a grammar for each schema that is new to it. Reuse a few fixed "
        "schemas, keep changing values out of them, and give the API server more CPU.",
    )


def _unexplained(case: Case) -> Wording:
    features, trait = case.features, case.where.trait
    early_ms = case.ledger.before_first_token.get("unexplained", 0 * case.lost_ms)
    early = 2 * early_ms[case.rows].sum() > case.lost_ms[case.rows].sum()
    stage = f"{'before' if early else 'after'} the first token"
    missing = [words for name, words in _FIRST_TO_MEASURE.items() if not features.has(name)]
    if case.mostly(features.incomplete):
        fix = (
            "The replicas had many requests that aren't in these records, and their prompts may "
            "be the cause. Read every gateway's records together, and look for other callers."
        )
    elif missing:
        fix = f"Add {' and '.join(missing)} to the log, or stream the calls through tailgate."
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
    return Wording(
        f"requests{f' with {trait}' if trait else ''}{case.of_app}{case.on_replica} were slower "
        "than their tokens explain, and no measured sign says why",
        [*case.stages(), lost if case.mostly(features.streamed) else None],
        fix,
    )


CAUSES = (
    Cause("long_output", "workload", _long_output, CALLERS),
    Cause("reasoning", "workload", _reasoning, CALLERS),
    Cause("long_prompt", "workload", _long_prompt, CALLERS),
    Cause("structured_output", "prefill", _structured_output, locate_by=CALLERS),
    Cause("unexplained", "unknown", _unexplained, ("replica", *CALLERS, *TRAITS)),
)
