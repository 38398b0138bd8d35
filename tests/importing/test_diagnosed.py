"""Output tokens and total time are enough to tell workload from system."""

import json
from random import Random

import pytest

from tests.support.commands import tailgate


@pytest.mark.parametrize(("factor", "verdict"), [(1, "workload"), (5, "system")])
def test_a_log_of_two_columns_gets_a_verdict(desk, factor, verdict):
    rng, log = Random(1), "Output tokens;Total time (s)\n"
    for _ in range(600):
        tokens = 2 + int(rng.lognormvariate(5.3, 0.8))
        seconds = (0.1 + tokens * 0.02) * rng.lognormvariate(0, 0.08)
        log += f"{tokens};{seconds * (factor if rng.random() < 0.1 else 1):.2f}\n".replace(".", ",")
    assert desk.take(log).code == 0
    report = json.loads(tailgate("report", "--json").text)
    assert (report["requests"], report["verdict"]) == (600, verdict)
