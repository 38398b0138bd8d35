"""What the engine's own cache counters say of the time around a request's start."""

import pytest

from tailgate.fleet.signals import Signals
from tests.fleet.pools import Bench


def scrape(bench, now, hits, queries):
    signals = Signals(prefix_hits=hits, prefix_queries=queries)
    bench.pool.take_signals(bench.replicas[0], signals, now)


def test_the_hit_rate_spans_the_wait_and_the_prefill_but_not_the_answer():
    bench = Bench()
    scrape(bench, 0, 5000, 5000)
    bench.ask("a", 0.5)
    lease = bench.granted["a"]
    assert lease.engine_hit_rate is None
    scrape(bench, 1, 5100, 5100)
    lease.first_token()
    scrape(bench, 2, 5250, 6000)
    scrape(bench, 3, 9250, 10_000)
    assert lease.engine_hit_rate == 0.25


@pytest.mark.parametrize(
    ("asked_at", "hits", "queries"),
    [(1, 50, 100), (1, 0, 10), (1, None, None), (60, 100, 200)],
    ids=["nothing looked up", "restarted", "no counters", "stale scrape"],
)
def test_the_hit_rate_is_unknown_without_two_scrapes_to_compare(asked_at, hits, queries):
    bench = Bench()
    scrape(bench, 0, 50, 100)
    bench.ask("a", asked_at)
    scrape(bench, asked_at + 1, hits, queries)
    assert bench.granted["a"].engine_hit_rate is None
