"""Requests that are on the line for their tokens, and simply have many."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.arrays import Floats, Rows, known, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause
from tailgate.diagnosis.requests import ENDS_IN_TOOL_CALL
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.words import duration

_THINKS = pl.col("thinking").is_not_null() & ~pl.col("thinking").is_in(("off", "none"))
_CUT_OFF = pl.col("finish_reason").str.to_lowercase().str.contains("length|max_")


def causes(scene: Scene, rows: Rows) -> NDArray[np.int8]:
    """By what adds most to a median request's time."""
    expected, requests = scene.expected, scene.requests
    output = expected.decode[rows] - typical(expected.decode)
    prompt = expected.prefill[rows] - typical(expected.prefill)
    reasoning = _reasoning_tokens(scene)
    thought = (reasoning[rows] - typical(reasoning, 0.2)) * expected.pace[rows]
    mostly_thought = reasoning[rows] >= 0.6 * requests.output[rows]
    is_reasoning = (thought >= 0.5 * output) | mostly_thought
    answer = np.where(is_reasoning & (reasoning[rows] > 0), Cause.REASONING, Cause.LONG_OUTPUT)
    return np.where(prompt > np.maximum(output, 0), Cause.LONG_PROMPT, answer).astype(np.int8)


def _reasoning_tokens(scene: Scene) -> Floats:
    """Counted; else by when the answer began; else what a thinking request wrote beyond others."""
    requests, pace = scene.requests, np.maximum(scene.expected.pace, 1e-9)
    shown = known(requests.number("first_answer_ms") - requests.ttft) / pace
    waited = known(requests.start - scene.expected.start) / pace
    is_tool_call = requests.flags(ENDS_IN_TOOL_CALL)
    hidden = np.where(is_tool_call, 0, np.minimum(requests.unseen_tokens, waited).clip(0))
    timed = np.where(shown + hidden >= 0.2 * requests.output, shown + hidden, 0)
    thinks = requests.flags(_THINKS)
    beyond = known(requests.output - typical(requests.output[~thinks])).clip(0)
    unseen = np.where(thinks & (timed == 0), beyond, timed)
    return known(requests.number("reasoning_tokens"), unseen)


def _on_the_line(case: Case) -> str:
    requests, expected = case.scene.requests, case.scene.delays.expected_total
    return (
        f"That took {duration(case.median(requests.total))}, and "
        f"{duration(case.median(expected))} is normal for so many tokens."
    )


def _streaming(case: Case) -> str:
    unstreamed = case.scene.requests.flags(~pl.col("stream"))[case.rows]
    return (
        " Stream these calls, so that people see the start at once." if mostly(unstreamed) else ""
    )


def long_output(case: Case) -> Account:
    requests = case.scene.requests
    cut_off = requests.flags(_CUT_OFF)
    cut = cut_off[case.rows].mean()
    enough = typical(requests.output[requests.ok & ~cut_off], 0.99)
    cap = "" if np.isnan(enough) else f": {enough:,.0f} covers 99% of those that end by themselves"
    return Account(
        f"the answers{case.of_app} are long",
        [
            f"{case.many} wrote {case.median(requests.output):,.0f} tokens, against "
            f"{typical(requests.output):,.0f} for a median request.",
            _on_the_line(case),
            f"{cut:.0%} ran into max_tokens." if cut >= 0.1 else None,
        ],
        f"Ask for shorter answers, and set a realistic max_tokens{cap}."
        + (" Check those that run into it for loops or a missing stop." if cut >= 0.3 else "")
        + _streaming(case),
    )


def reasoning(case: Case) -> Account:
    requests = case.scene.requests
    setting, share = requests.commonest("thinking", case.rows)
    about = "about " if np.isnan(case.median("reasoning_tokens")) else ""
    return Account(
        f"the model thinks at length on requests{case.of_app}",
        [
            f"{case.many} spent {about}{case.median(_reasoning_tokens(case.scene)):,.0f} of "
            f"{case.median(requests.output):,.0f} output tokens on reasoning; a median request "
            f"writes {typical(requests.output):,.0f} in all.",
            _on_the_line(case),
            f"Thinking was {setting} for {share:.0%} of them." if setting else None,
        ],
        "Turn thinking off where the task doesn't need it (chat_template_kwargs: {enable_thinking: "
        "false}), lower reasoning_effort, or set thinking_token_budget." + _streaming(case),
    )


def long_prompt(case: Case) -> Account:
    requests = case.scene.requests
    uncached = requests.input - np.where(case.scene.cache.presumed, 0, case.scene.cache.cached)
    turns = requests.frame.select("session", "input_tokens").drop_nulls()
    theirs = requests.frame["session"].gather(case.rows).drop_nulls().unique().implode()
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
            f"{typical(uncached):,.0f} for a median request.",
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
