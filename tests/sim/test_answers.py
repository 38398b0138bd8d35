from random import Random
from statistics import median

import pytest
from pytest import approx

from tailgate.sim import EngineConfig
from tailgate.sim.request import Answer, draw_answer

FIXED = EngineConfig(answer_tokens=20, reasoning_tokens=100, length_spread=0)


@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        ({}, Answer(20, 0, "stop")),
        ({"max_tokens": 5}, Answer(5, 0, "length")),
        ({"min_tokens": 50}, Answer(50, 0, "stop")),
        ({"ignore_eos": True}, Answer(1000, 0, "length")),
        ({"effort": "medium"}, Answer(120, 100, "stop")),
        ({"effort": "high"}, Answer(320, 300, "stop")),
        ({"effort": "high", "thinking_budget": 7}, Answer(27, 7, "stop")),
        ({"effort": "high", "max_tokens": 50}, Answer(50, 50, "length")),
    ],
)
def test_length_rules(asked, answer):
    assert draw_answer(FIXED, Random(0), **{"max_tokens": 1000} | asked) == answer


def test_drawn_lengths_have_the_set_median_and_a_long_tail():
    config, random = EngineConfig(), Random(0)
    lengths = sorted(draw_answer(config, random, max_tokens=10**5).tokens for _ in range(2000))
    assert median(lengths) == approx(200, rel=0.1)
    assert lengths[1980] > 5 * 200
