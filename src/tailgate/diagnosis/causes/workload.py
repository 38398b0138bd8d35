"""Requests that are on the line for their tokens, and simply have many."""

import numpy as np
import polars as pl

from tailgate.diagnosis.causes.case import CALLERS, Account, Case, Cause
from tailgate.diagnosis.features import ENDS_IN_TOOL_CALL
from tailgate.diagnosis.ledger import Ledger
from tailgate.diagnosis.statistics import Flags, Floats, known, median, mostly, quantile
from tailgate.diagnosis.words import duration

_THINKS = pl.col("thinking").is_not_null() & ~pl.col("thinking").is_in(("off", "none"))
_CUT_OFF = pl.col("finish_reason").str.to_lowercase().str.contains("length|max_")


def largest_part(ledger: Ledger) -> dict[str, Flags]:
    """Each request, under what it has most of beyond a median request."""
    features, baseline = ledger.features, ledger.baseline
    answer_ms = known(baseline.steps) * baseline.step_ms
    output, prompt = (
        answer_ms - median(answer_ms),
        baseline.prefill_ms - median(baseline.prefill_ms),
    )
    reasoning = _reasoning_tokens(ledger)
    thought = (reasoning - quantile(reasoning, 0.2)) * baseline.step_ms
    reads = prompt > np.maximum(output, 0)
    thinks = (reasoning > 0) & ((thought >= output / 2) | (reasoning >= 0.6 * features.output))
    return {"long_prompt": reads, "reasoning": thinks & ~reads, "long_output": ~thinks & ~reads}


def _reasoning_tokens(ledger: Ledger) -> Floats:
    """Counted; else by when the answer began; else what a thinking request wrote beyond others."""
    features, baseline = ledger.features, ledger.baseline
    step_ms = np.maximum(baseline.step_ms, 1e-9)
    shown = known(features.number("first_answer_ms") - features.ttft) / step_ms
    waited = known(features.start_ms - baseline.prefill_ms) / step_ms
    is_tool_call = features.flags(ENDS_IN_TOOL_CALL)
    hidden = np.where(is_tool_call, 0, np.minimum(features.unseen_tokens, waited).clip(0))
    timed = np.where(shown + hidden >= 0.2 * features.output, shown + hidden, 0)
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


def _long_output(case: Case) -> Account:
    features = case.features
    cut_off = features.flags(_CUT_OFF)
    cut = cut_off[case.rows].mean()
    enough = quantile(features.output[features.ok & ~cut_off], 0.99)
    cap = "" if np.isnan(enough) else f": {enough:,.0f} covers 99% of those that end by themselves"
    return Account(
        f"the answers{case.of_app} are long",
        [
            f"{case.many} wrote {case.median(features.output):,.0f} tokens, against "
            f"{median(features.output):,.0f} for a median request.",
            _on_the_line(case),
            f"{cut:.0%} ran into max_tokens." if cut >= 0.1 else None,
        ],
        f"Ask for shorter answers, and set a realistic max_tokens{cap}."
        + (" Check those that run into it for loops or a missing stop." if cut >= 0.3 else "")
        + _streaming(case),
    )


def _reasoning(case: Case) -> Account:
    features = case.features
    setting, share = case.commonest("thinking")
    about = "about " if np.isnan(case.median("reasoning_tokens")) else ""
    return Account(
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


def _long_prompt(case: Case) -> Account:
    features = case.features
    uncached = case.baseline.fresh
    turns = features.frame.select("session", "input_tokens").drop_nulls()
    theirs = features.frame["session"].gather(case.rows).drop_nulls().unique().implode()
    growth = (
        turns.filter(pl.col("session").is_in(theirs))
        .select(pl.col("input_tokens").diff().over("session").drop_nulls())["input_tokens"]
        .to_numpy()
    )
    grows = len(growth) >= 3 and mostly(growth > 0, 0.8)
    return Account(
        f"the prompts{case.of_app} are long",
        [
            f"{case.many} had {case.median(uncached):,.0f} prompt tokens to compute, against "
            f"{median(uncached):,.0f} for a median request.",
            _on_the_line(case),
            f"Their conversations grow by {np.median(growth):,.0f} tokens a turn."
            if grows
            else None,
        ],
        (
            "Keep only the last turns of a conversation, or a summary of the earlier ones."
            if grows
            else "Send less: fewer or shorter documents, and only the last turns."
        )
        + " Put what stays the same first, so that it is cached.",
    )


CAUSES = (
    Cause("long_output", "workload", _long_output, CALLERS),
    Cause("reasoning", "workload", _reasoning, CALLERS),
    Cause("long_prompt", "workload", _long_prompt, CALLERS),
)
