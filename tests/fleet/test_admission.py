"""Modes, the queue and slots, on a clock that the test holds."""

import pytest

from tailgate.fleet.admission import RetryBudget
from tailgate.fleet.pool import QueueFull
from tailgate.fleet.signals import Signals
from tests.fleet.pools import Bench


@pytest.mark.parametrize(
    ("mode", "configured", "slots", "limit"),
    [
        ("latency", None, None, 4),
        ("latency", 16, None, 4),
        ("latency", 2, None, 2),
        ("throughput", None, None, None),
        ("throughput", 16, None, 16),
        ("throughput", 16, 3, 3),
        ("hybrid", None, 2, 2),
    ],
)
def test_a_replicas_limit(mode, configured, slots, limit):
    bench = Bench(routing={"mode": mode, "max_concurrency": configured})
    bench.replicas[0].server.stated_slots = slots
    bench.pool.refresh(0)
    for number in range(40):
        bench.ask(number)
    assert (bench.pool.effective_limit, len(bench.granted)) == (limit, limit or 40)


def test_hybrid_keeps_the_low_limit_raises_it_for_a_queue_and_sinks_back():
    bench = Bench(2, routing={"mode": "hybrid", "max_concurrency": 12})
    pool = bench.pool
    for number in range(9):
        bench.ask(number)
    assert (pool.effective_limit, len(pool.queue)) == (4, 1)
    pool.tick(1.5)
    assert (pool.effective_limit, len(pool.queue)) == (5, 0)
    for number in range(9, 40):
        bench.ask(number, now=2)
    assert (pool.effective_limit, len(pool.queue)) == (12, 16)
    for number in range(40):
        bench.end(number, now=3)
    for second in range(4, 10):
        pool.tick(second)
    assert pool.effective_limit == 4


def test_first_come_first_served_with_interactive_ahead_and_batch_not_starved():
    bench = Bench(routing={"max_concurrency": 1})
    for name in ("running", "B0", "B1", *(f"i{n}" for n in range(9))):
        bench.ask(name, batch=name.startswith("B"))
    while bench.pool.queue:
        bench.end(list(bench.granted)[-1])
    assert " ".join(bench.granted) == "running i0 i1 i2 i3 B0 i4 i5 i6 i7 B1 i8"


def test_a_request_for_one_busy_replica_holds_up_no_other():
    bench = Bench(2, routing={"max_concurrency": 1})
    first, second = bench.replicas
    for name, only in (("a", first), ("b", second), ("pinned", first), ("any", None)):
        bench.ask(name, only=only)
    bench.end("b")
    assert list(bench.granted) == ["a", "b", "any"]


def test_a_full_queue_refuses_new_requests_but_not_retries_or_light_calls():
    bench = Bench(2, routing={"max_concurrency": 1, "queue_size": 1})
    for name in "abc":
        bench.ask(name)
    with pytest.raises(QueueFull):
        bench.ask("d")
    assert bench.ask("retry", tried={bench.granted["b"].replica}) is not None
    bench.end("a")
    assert bench.ask("model list", generates=False) is None
    assert list(bench.granted) == ["a", "b", "retry", "model list"]


def scrape_for(bench, seconds, start=0, tokens_per_s=100, **signals):
    for second in range(start, start + seconds):
        reading = Signals(generated_tokens=second * tokens_per_s, preemptions=0, **signals)
        bench.pool.take_signals(bench.replicas[0], reading, second)
        bench.pool.tick(second)
    return bench.pool.effective_limit


@pytest.mark.parametrize(
    ("signals", "slots"),
    [
        ({"running": 8, "waiting": 3, "kv_usage": 0.2}, 8),
        ({"running": 8, "waiting": 0, "kv_usage": 0.2}, None),
        ({"running": 8, "waiting": 3, "kv_usage": 0.95}, None),
        ({"running": 8, "waiting": 3, "kv_usage": 0.2, "tokens_per_s": 8}, None),
    ],
    ids=["slots", "no queue", "memory is full", "long prompts"],
)
def test_slots_are_inferred_only_when_nothing_else_explains_the_queue(signals, slots):
    assert scrape_for(Bench(), 6, **signals) == slots


def test_an_inferred_limit_is_put_to_the_test_and_dropped_when_wrong():
    bench = Bench()
    assert scrape_for(bench, 6, running=2, waiting=1) == 2
    assert scrape_for(bench, 29, start=6, running=2, waiting=0) == 3
    assert scrape_for(bench, 1, start=35, running=3, waiting=0) is None


def test_the_retry_budget_is_a_fifth_of_ten_seconds_with_a_floor():
    budget = RetryBudget()
    for _ in range(1000):
        budget.count_request(0)
    assert sum(budget.spend(9) for _ in range(1000)) == 200
    assert sum(budget.spend(20) for _ in range(1000)) == 30


def test_a_retry_leaves_the_server_whose_rank_failed():
    bench = Bench(2)
    bench.members.set_ranks(server := bench.replicas[0].server, ("0", "1", "2"), 0)
    bench.ask("load", only=bench.replicas[1])
    bench.ask("retry", tried={bench.pool.replicas_of(server)[0]})
    assert bench.granted["retry"].replica.name == "r1"


def test_a_release_looks_at_few_waiters_however_many_wait(monkeypatch):
    bench = Bench(3, routing={"max_concurrency": 1})
    bench.pool.set_down(bench.replicas[0].server, "unreachable", 0)
    bench.replicas[1].avoid_until = 100
    for number in range(500):
        bench.ask(number)
    looks, eligible = [], bench.pool._eligible
    monkeypatch.setattr(bench.pool, "_eligible", lambda *a: looks.append(a) or eligible(*a))
    bench.end(0)
    assert (len(bench.granted), len(looks)) == (2, 2)


def test_a_limit_found_on_one_replica_is_believed_at_once_of_another_that_shows_it():
    bench = Bench(replicas=3)
    first, alike, larger = bench.replicas
    for second in range(5):
        full = Signals(running=16, waiting=4, generated_tokens=1000 * second)
        bench.pool.take_signals(first, full, second)
    bench.pool.take_signals(alike, Signals(running=16, waiting=1), 5)
    bench.pool.take_signals(larger, Signals(running=20, waiting=1), 5)
    bench.pool.tick(5)
    assert [replica.limit for replica in bench.replicas] == [16, 16, None]
