"""`compare` on two replays of the same traffic."""

import numpy as np
import polars as pl
import pytest

from tailgate.report.compare import compare
from tailgate.views.load import headline
from tailgate.views.terminal import print_comparison
from tests.support.compare_runs import Engine, Series

DAY_S = 86_400
OVERLOADED = Engine(rate=4, slots=8, requests=63, noise=0.02)
A = OVERLOADED.run(1)
TIMES = pl.col("total_ms", "ttft_ms")


def later(frame):
    return frame.with_columns(pl.col("started_at").dt.offset_by("1d"))


def numbered(frame, salt):
    return frame.with_columns(request_id=pl.format(f"load-{salt}-{{}}", pl.int_range(pl.len())))


def test_every_request_slower_is_worse_however_unevenly(capsys):
    b = later(A).with_columns(TIMES * pl.Series(np.geomspace(1.05, 16, 63)))
    result = compare(A, b)
    same = result.metric("total_same_request_ms")
    assert (result.verdict, result.same_traffic) == ("worse", True)
    assert (same.slower, same.pairs, same.change) == (63, 63, pytest.approx(3.1, abs=0.01))
    assert same.low < same.change < same.high
    assert compare(b, A).verdict == "better"
    print_comparison(result, ("a", "b"), None)
    assert "+310% for the same request (63 of 63 slower)" in " ".join(
        capsys.readouterr().out.split()
    )


def test_a_backlog_does_not_turn_a_negligible_change_into_a_verdict():
    steady = Engine(rate=4, slots=8, requests=63)
    result = compare(steady.run(1), steady.run(1, DAY_S, slowdown=1.03))
    assert result.metric("ttft_same_request_ms").change > 0.05
    assert result.verdict == "no_difference_shown"


def test_numbered_requests_are_paired_despite_losses_and_a_new_order():
    b = numbered(later(A), "b").with_columns(TIMES * 2, pl.col("started_at").shuffle(0))
    same = compare(numbered(A, "a"), b[5:]).metric("total_same_request_ms")
    assert (same.result, same.pairs, same.change) == ("worse", 58, pytest.approx(1))


@pytest.mark.parametrize("tokens", [pl.col("input_tokens"), pl.lit(500), pl.lit(None, int)])
def test_only_the_same_traffic_is_paired(tokens):
    a, other = (
        numbered(Series(requests=63).run(seed), seed).with_columns(input_tokens=tokens)
        for seed in (1, 2)
    )
    assert compare(a, later(a)).same_traffic
    assert not compare(a, later(other)).same_traffic


@pytest.mark.parametrize(
    ("errors", "start"),
    [({"status_503": 30, "timeout": 2}, "32 of 64 requests failed (50%). A "), ({}, "A ")],
)
def test_a_load_tests_headline_begins_with_its_failures(errors, start):
    document = {"test": "ttl", "requests": 64, "ok": 32, "ttl_between_s": (5, None)}
    assert headline(document | {"errors": errors}).startswith(start)
