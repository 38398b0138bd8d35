"""The benchmark's own checks: a lost token or a missed target must not pass."""

import pytest

from benchmarks.client import BrokenRun, Reply
from benchmarks.overhead import judge
from benchmarks.stack import ROUTER, TAILGATE
from tailgate.sim.answers import word
from tests.support.events import DONE, token

A, B, C = (token(word(position)) for position in range(3))


@pytest.mark.parametrize("pieces", [[A, C, DONE], [A, C, B, DONE], [A, B, C, C, DONE], [A, B, C]])
def test_only_a_whole_stream_counts(pieces):
    Reply(3, status=200, pieces=[A, B, C, DONE]).verify()
    with pytest.raises(BrokenRun):
        Reply(3, status=200, pieces=pieces).verify()


@pytest.mark.parametrize(
    ("key", "meets", "misses"),
    [("cpu_us_per_token", 17, 17.1), ("added_ttft_ms", 1.99, 2), ("resident_mb", 199, 200)],
)
def test_a_target_is_judged_on_the_median(key, meets, misses):
    for middle, met in ((meets, True), (misses, False)):
        targets = judge({key: {TAILGATE: [0, middle, 1000], ROUTER: [1, 10, 100]}})
        assert targets[key]["met"] is met
