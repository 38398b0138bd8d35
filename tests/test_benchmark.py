"""The benchmarks' own checks: a lost token or a missed target must not pass."""

import pytest

from benchmarks import captured, overhead
from benchmarks.client import Reply
from benchmarks.peers import LITELLM, ROUTER
from benchmarks.processes import BrokenRun
from benchmarks.routes import TAILGATE
from tests.support.events import DONE, token

A, B, C = map(token, captured.TEXTS[:3])


@pytest.mark.parametrize("pieces", [[A, C, DONE], [A, C, B, DONE], [A, B, C, C, DONE], [A, B, C]])
def test_only_a_whole_stream_counts(pieces):
    Reply(0, 3, status=200, pieces=[A, B, C, DONE]).verify()
    with pytest.raises(BrokenRun):
        Reply(0, 3, status=200, pieces=pieces).verify()


@pytest.mark.parametrize(
    ("key", "target", "meets", "misses"),
    [
        ("cpu_us_per_token", "cpu_us_per_token", 13, 13.1),
        ("cpu_us_per_token", "cpu_us_per_token_litellm", 50, 50.1),
        ("cpu_us_per_request", "cpu_us_per_request", 40, 40.1),
        ("cpu_us_per_request", "cpu_us_per_request_litellm", 50, 50.1),
        ("added_ttft_ms", "added_ttft_ms", 1.99, 2),
        ("resident_mb", "resident_mb", 199, 200),
    ],
)
def test_a_target_is_judged_on_the_median(key, target, meets, misses):
    for middle, met in ((meets, True), (misses, False)):
        runs = {TAILGATE: [0, middle, 1000], ROUTER: [1, 10, 100], LITELLM: [1, 500, 9000]}
        assert overhead.judge({key: runs})[target]["met"] is met
