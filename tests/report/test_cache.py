import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from tailgate.config import Price
from tailgate.report.cache import cache, unread_writes
from tests.report.tables import LINE, START, table

PRICES = {"m": Price(input=3, cached=1, cache_write=4, output=10)}
PLACE = np.arange(1000)


def calls(missed, reason="prefix_changed", **columns):
    """A miss takes 400 ms more, and 9,000 more tokens at the full price."""
    defaults = {
        "template": "t-1",
        "replica": "r",
        "input_tokens": 10_000,
        "cached_tokens": np.where(missed, 0, 9000),
        "ttft_ms": np.where(missed, 500, 100),
        "miss_reason": [reason if miss else None for miss in missed],
        "changed_part": "system",
        "changed_offset": 120,
    }
    return table(len(missed), **(defaults | columns))


def of(rows, earlier=None):
    return cache(rows, earlier, [LINE], PRICES, 1)


def at(second):
    return START + timedelta(seconds=second)


def test_the_template_that_dropped_is_named_with_when_why_and_cost():
    steady = calls(PLACE % 3 == 0, "first_seen", template="t-busy", input_tokens=17_000)
    dropped, other = of(pl.concat([steady, calls(PLACE >= 613)]).sort("started_at")).templates
    assert (dropped.template, other.drop) == ("t-1", None)
    drop = dropped.drop
    assert (drop.since, drop.until, drop.baseline, drop.hit_rate) == (at(613), None, 0.9, 0)
    why = drop.why
    assert (why.pattern, why.changed_part, why.changed_offset) == ("every_call", "system", 120)
    assert drop.lost_s == pytest.approx(387 * 0.4)
    assert drop.lost_money == pytest.approx(387 * 9000 * 2 / 1e6)


def test_a_drop_that_recovered_has_an_end():
    drop = of(calls((PLACE >= 301) & (PLACE < 457), "evicted")).templates[0].drop
    assert (drop.since, drop.until, drop.why.reason) == (at(301), at(457), "evicted")


def test_the_period_before_is_the_baseline():
    rows = calls(PLACE >= 400)
    assert of(rows[500:]).templates[0].drop is None
    drop = of(rows[500:], rows[:500]).templates[0].drop
    assert (drop.since, drop.requests) == (at(400), 500)


def test_a_drop_that_ended_before_the_period_is_no_news():
    rows = calls((PLACE >= 200) & (PLACE < 450))
    assert of(rows[500:], rows[:500]).templates[0].drop is None


@pytest.mark.parametrize("odds", [0.02, 0.5])
def test_steady_misses_and_a_cold_start_are_no_drop(odds):
    for seed in range(5):
        missed = (np.random.default_rng(seed).random(1000) < odds) | (PLACE < 30)
        assert of(calls(missed)).templates[0].drop is None


@pytest.mark.parametrize(
    ("missed", "pattern"),
    [
        ((PLACE >= 500) & (PLACE < 504), "one_edit"),
        (np.isin(PLACE, range(500, 560, 2)) & (PLACE < 512), "one_edit"),
        (PLACE >= 0, "every_call"),
        (PLACE >= 993, "every_call"),
        (PLACE % 60 == 0, "recurring"),
        (PLACE % 300 == 0, "recurring"),
    ],
)
def test_an_edit_is_told_from_a_value_that_keeps_changing(missed, pattern):
    assert of(calls(missed)).templates[0].why.pattern == pattern


def test_a_template_that_never_hits_is_costed_by_its_prefill():
    [misses] = of(calls(PLACE >= 0)).misses
    assert misses.lost_s == pytest.approx(1000 * 10_000 * LINE.input_token_ms / 1000)


def test_hits_and_misses_are_timed_apart_and_unknown_counts_are_neither():
    found = of(pl.concat([calls(PLACE % 4 == 0), table(50)]))
    assert [(row.cache, row.requests, row.ttft_ms.p99) for row in found.latency] == [
        ("hit", 750, 100),
        ("miss", 250, 500),
    ]
    assert (found.hit_rate, found.hit_share, found.unknown_requests) == (0.675, 0.75, 50)
    assert of(table(50)) is None


def test_the_odds_of_a_cold_call_come_from_sessions():
    missed = (PLACE % 10 == 0) | (PLACE % 40 == 5)
    [chains] = of(calls(missed, session=PLACE // 10)).chains
    assert vars(chains) == {
        "least_calls": 10,
        "most_calls": 19,
        "sessions": 100,
        "any_cold": 1,
        "later_cold": 0.25,
    }


def test_a_write_is_read_only_by_a_later_hit_of_the_same_prefix():
    script = [
        ("a", "write"),  # read
        ("b", "write"),  # expired unread
        ("c", "write"),  # never sent again
        ("a", "read"),
        ("b", "write"),  # read
        ("b", "read"),
        ("d", "write"),  # too late to tell
    ]
    writes = np.array([action == "write" for _, action in script])
    prefixes = [
        json.dumps([[32, "all"], [20_000, p], [36_000, p * 2], [40_000, f"q{n}"]])
        for n, (p, _) in enumerate(script)
    ]
    rows = calls(writes, prefix=prefixes, cache_write_tokens=writes * 9000)
    found = unread_writes(rows, PRICES, 1)
    assert (found.writes, found.unread, found.unread_tokens, found.template) == (
        4,
        2,
        18_000,
        "t-1",
    )
    assert found.wasted_money == pytest.approx(0.018)


def conversations(changed, text):
    """Each prompt has the old or the new system prompt, then its own turns."""
    return [
        json.dumps([[32, "start"], [900, text(n) if n >= changed else "old"], [999, f"q{n}"]])
        for n in PLACE
    ]


def test_an_edit_that_costs_every_open_conversation_a_miss_is_still_one_edit():
    missed = (PLACE >= 500) & (PLACE < 600)
    edited = calls(missed, prefix=conversations(500, lambda n: "new"))
    stamped = calls(missed, prefix=conversations(500, lambda n: f"at {n}"))
    assert of(edited).templates[0].drop.why.pattern == "one_edit"
    assert of(stamped).templates[0].drop.why.pattern == "every_call"
    # Without fingerprints, sessions tell: each that was open missed once.
    assert of(calls(missed, session=PLACE % 100)).templates[0].drop.why.pattern == "one_edit"
    assert of(calls(missed, session=PLACE % 10)).templates[0].drop.why.pattern == "every_call"
