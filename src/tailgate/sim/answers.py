"""How long an answer is and what it says."""

import math
from dataclasses import dataclass
from random import Random
from typing import Literal

from tailgate.sim.config import EngineConfig

# Four bytes each, so an answer sent back in the next turn counts as the tokens it was made of.
_WORDS = (" the", " old", " fox", " ran", " far", " and", " saw", " one", " red", " sun", " set")
_SCALE_BY_EFFORT = {"minimal": 0.1, "low": 0.3, "high": 3.0, "xhigh": 6.0, "max": 10.0}


@dataclass(frozen=True, slots=True)
class Answer:
    """Reasoning comes first. As in vLLM, a `stop` is itself a token, one with no text."""

    tokens: int
    reasoning_tokens: int
    finish_reason: Literal["stop", "length"]

    @property
    def text_tokens(self) -> int:
        return self.tokens - (self.finish_reason == "stop")


def draw_answer(
    config: EngineConfig,
    random: Random,
    *,
    max_tokens: int,
    min_tokens: int = 0,
    ignore_eos: bool = False,
    effort: str | None = None,
    thinking_budget: int | None = None,
) -> Answer:
    """`effort` is None for an answer without reasoning."""

    def draw(median: float) -> int:
        return max(1, round(random.lognormvariate(math.log(median), config.length_spread)))

    reasoning = draw(config.reasoning_tokens * _SCALE_BY_EFFORT.get(effort, 1)) if effort else 0
    if thinking_budget is not None:
        reasoning = min(reasoning, thinking_budget)
    natural = max(reasoning + max(2, draw(config.answer_tokens)), min_tokens)
    if ignore_eos or natural > max_tokens:
        return Answer(max_tokens, min(reasoning, max_tokens), "length")
    return Answer(natural, reasoning, "stop")


def word(position: int) -> str:
    return _WORDS[position % len(_WORDS)]
