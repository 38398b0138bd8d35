"""When the slow requests came, and what changed."""

import numpy as np
import polars as pl
import pytest

from tailgate.report.trends import change, timeline
from tests.report.tables import LINE, START, table, traffic

DAY = 86400


def pattern(seconds, odds, rng):
    return timeline(table(len(seconds), seconds, slow=rng.random(len(seconds)) < odds), [], 1)


def daily_traffic(rng):
    seconds = np.sort(rng.uniform(0, 3 * DAY, 30_000))
    load = 0.55 + 0.45 * np.sin(2 * np.pi * seconds / DAY)
    kept = rng.random(len(seconds)) < load
    return seconds[kept], load[kept]


@pytest.mark.parametrize("requests", [300, 20_000])
def test_chance_is_random(requests):
    for seed in range(10):
        assert pattern(np.arange(requests), 0.12, np.random.default_rng(seed)).pattern == "random"


def test_a_bad_stretch_is_a_cluster_and_is_placed():
    seconds = np.arange(3000)
    found = pattern(seconds, np.where(seconds // 120 == 9, 0.8, 0.07), np.random.default_rng(0))
    assert found.pattern == "clusters"
    assert 1080 <= (found.worst.at - START).total_seconds() < 1200
    assert sum(bucket.requests for bucket in found.buckets) == 3000


def test_clusters_far_shorter_than_a_bucket_are_seen():
    seconds = np.arange(60_000)
    odds = np.where(seconds % 300 < 20, 0.9, 0.05)
    assert pattern(seconds, odds, np.random.default_rng(0)).pattern == "clusters"


def test_peak_hours_need_slowness_that_follows_the_traffic():
    rng = np.random.default_rng(0)
    seconds, load = daily_traffic(rng)
    found = pattern(seconds, 0.25 * load**3, rng)
    assert found.pattern == "peak_hours"
    assert found.busy_share > 5 * found.quiet_share
    assert pattern(seconds, 0.1, rng).pattern == "random"
    assert pattern(seconds, np.where(load < 0.2, 0.8, 0.05), rng).pattern == "clusters"


def test_a_few_slow_requests_have_no_pattern():
    assert timeline(table(200, slow=np.arange(200) < 4), [], 1).pattern == "unknown"


@pytest.mark.parametrize("requests", [150, 3000])
def test_noise_is_no_change(requests):
    for seed in range(8):
        assert (
            change(traffic(np.random.default_rng(seed), requests), None, LINE, 1).what == "nothing"
        )


def test_a_speed_that_wanders_is_no_change():
    """Neighbours share their speed, so there are far fewer samples than requests."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        wandering = traffic(rng, 8000, tpot_ms=np.repeat(20 * rng.lognormal(0, 0.4, 32), 250))
        assert change(wandering, None, LINE, 1).what == "nothing"


@pytest.mark.parametrize(
    ("difference", "what", "measure"),
    [
        ({"tokens": 300}, "workload", "output_tokens"),
        ({"rate": 10}, "workload", "requests_per_s"),
        ({"tpot_ms": 27}, "speed", "tpot_ms"),
        ({"tpot_ms": 30, "rate": 15}, "both", "slowdown"),
        ({"outcome": ["ok"] * 900 + ["truncated"] * 100}, "speed", "failed_share"),
    ],
)
def test_workload_is_told_from_speed(difference, what, measure):
    rng = np.random.default_rng(0)
    found = change(traffic(rng, 1000, 500, **difference), traffic(rng, 1000), LINE, 1)
    assert (found.against, found.what) == ("previous_period", what)
    assert any(s.changed and s.after > s.before for s in found.shifts if s.measure == measure)


@pytest.mark.parametrize(
    ("difference", "unknown", "what"),
    [
        ({"tokens": 300}, [], "workload"),
        ({"tpot_ms": 40}, [], "speed"),
        ({"tpot_ms": 40}, ["output_tokens"], "time"),
    ],
)
def test_a_bare_log_says_what_it_can(difference, unknown, what):
    rng = np.random.default_rng(0)
    lacking = dict.fromkeys(["ttft_ms", "tpot_ms", "input_tokens", *unknown])
    halves = pl.concat([traffic(rng, 1000), traffic(rng, 1000, 200, **difference)])
    bare = halves.sort("started_at").with_columns(pl.col(lacking).shift(2000))
    found = change(bare, bare.clear(), LINE, 1)
    assert (found.against, found.what) == ("earlier_half", what)


@pytest.mark.parametrize(("start", "end"), [(150, 2000), (1700, 2000), (1300, 1500)])
@pytest.mark.parametrize("what", ["speed", "workload"])
def test_a_change_is_placed_at_its_own_moment(start, end, what):
    changed = np.where((np.arange(2000) >= start) & (np.arange(2000) < end), 1, 0)
    difference = {"tpot_ms": 20 + 10 * changed} if what == "speed" else {"tokens": 150 * 5**changed}
    rows = traffic(np.random.default_rng(start), 2000, **difference)
    found, times = change(rows, None, LINE, 1), rows["started_at"]
    assert found.what == what
    assert abs(found.at - times[start]).total_seconds() < 2
    if end == 2000:
        assert found.ended is None
    else:
        assert abs(found.ended - times[end]).total_seconds() < 2


def test_a_change_in_the_tail_alone_is_placed_too():
    struck = (np.arange(2000) >= 600) & (np.arange(2000) % 15 == 0)
    rows = traffic(np.random.default_rng(0), 2000, tpot_ms=np.where(struck, 80, 20))
    found = change(rows, None, LINE, 1)
    assert found.what == "speed"
    assert abs(found.at - rows["started_at"][600]).total_seconds() < 10
