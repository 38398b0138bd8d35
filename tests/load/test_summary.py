import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgate.load.results import Result, caveats, percentile, summarise, tell_hits


def result(ms, error=None, cached=0, **fields):
    known = {"ttft_ms": ms, "input_tokens": 100, "cached_tokens": cached} if not error else {}
    return Result(0, 0, error, total_ms=ms, due_at=0, **known | fields)


def summary(results, hit_rate=None, steps=10):
    for index, each in enumerate(results):
        each.index = index
    return summarise(results, tell_hits(results), hit_rate, steps)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300), st.sampled_from([50, 95, 99]))
def test_a_percentile_is_the_nearest_rank(values, percent):
    assert percentile(values, percent) == sorted(values)[math.ceil(percent * len(values) / 100) - 1]


def test_hits_and_misses_apart_and_what_follows_from_them():
    hits = [result(ms, cached=80) for ms in range(1, 101)]
    found = summary(hits + [result(ms) for ms in range(1001, 1101)], hit_rate=0.9)
    assert found["hits"]["ttft_ms"] == {"p50": 50, "p95": 95, "p99": 99, "at_least": []}
    assert found["misses"]["ttft_ms"]["p99"] == 1099
    assert (found["hit_rate"], found["hit_share"]) == (0.4, 0.5)
    assert found["blend"]["ttft_ms"] == {"p50": 56, "p95": 1050, "p99": 1090, "at_least": []}
    assert found["chain"]["cold_call_odds"] == 0.6513
    assert found["suggested_timeout"] == {"ttft_ms": 2198, "total_ms": 2198}
    assert caveats(found) == []


def test_no_blend_is_made_up_without_hits():
    assert summary([result(5)], hit_rate=0.9)["blend"] is None
    assert summary([result(5)], hit_rate=0)["blend"]["ttft_ms"]["p50"] == 5


def test_fast_failures_count_as_the_slowest():
    refused = [result(0.1, "status", status=429) for _ in range(10)]
    found = summary([result(ms) for ms in range(1, 91)] + refused)
    assert found["all"]["total_ms"] == {"p50": 50, "p95": 90, "p99": 90, "at_least": ["p95", "p99"]}
    assert (found["ok"], found["errors"]) == (90, {"status_429": 10})
    assert "10 of 100 requests failed" in caveats(found)[0]


def test_a_timeout_is_a_lower_bound():
    found = summary([result(10)] + [result(10) for _ in range(48)] + [result(5000, "timeout")])
    assert found["misses"]["ttft_ms"] == {"p50": 10, "p95": 10, "p99": 5000, "at_least": ["p99"]}


def test_requests_cut_off_by_an_interrupt_neither_flatter_nor_count_as_failed():
    done = [result(ms) for ms in range(11, 21)]
    just_sent = summary(done + [result(1, "cancelled") for _ in range(20)])
    assert just_sent["all"]["total_ms"] == {"p50": 15, "p95": 20, "p99": 20, "at_least": []}
    stuck = summary([*done, result(900, "cancelled")])
    assert stuck["all"]["total_ms"]["p99"] == 900
    assert (stuck["errors"], stuck["cancelled"]) == ({}, 1)


@given(st.lists(st.floats(1, 1e4), min_size=1, max_size=40), st.data())
def test_no_percentile_improves_when_a_request_fails(times, data):
    before = summary([result(ms) for ms in times])["all"]["total_ms"]
    failures = data.draw(st.lists(st.floats(0, 1e4), min_size=1, max_size=10))
    failed = [result(ms, "truncated") for ms in failures]
    after = summary([result(ms) for ms in times] + failed)["all"]["total_ms"]
    assert all(after[name] >= before[name] for name in ("p50", "p95", "p99"))


@pytest.mark.parametrize(
    ("cached", "told_by", "hits"),
    [((None, None, None), "design", 2), ((None, 90, None), "cached_tokens", 1)],
)
def test_how_hits_are_told(cached, told_by, hits):
    found = summary([result(1, cached=count, repeats=n > 0) for n, count in enumerate(cached)])
    assert (found["hits_told_by"], found["hits"]["requests"]) == (told_by, hits)
    assert (found["hit_rate"] is None) == (told_by == "design")
    assert any("told by design" in words for words in caveats(found)) == (told_by == "design")
    assert "Too few requests for a P99" in caveats(found)[0]


def test_no_timeout_is_suggested_from_a_few_requests():
    found = summary([result(ms) for ms in range(1001, 1100)])
    assert found["suggested_timeout"] == {"ttft_ms": None, "total_ms": None}
