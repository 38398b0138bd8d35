"""Pools too large for every replica to be weighed."""

import pytest

from tailgate.fleet.routing import LoadCost
from tests.fleet.pools import Bench
from tests.fleet.test_routing import call, converse, fleet_of, spread, stayed, text

REPLICAS = 100


@pytest.mark.parametrize("policy", ["prefix", "sticky", "least_load"])
def test_few_are_weighed_and_all_are_used_evenly(policy, monkeypatch):
    weighed, weigh = [], LoadCost.weigh
    monkeypatch.setattr(LoadCost, "weigh", lambda *at: weighed.append(len(at[1])) or weigh(*at))
    fleet = fleet_of(policy, replicas=REPLICAS)
    for number in range(500):
        fleet.send(call(text(400, number), answer=20, session=f"{number:x}"), number / 10_000)
    counts = spread(fleet.run())
    assert max(weighed) <= 13
    assert len(counts) >= 95  # sessions go by their hash, which may miss one
    assert max(counts.values()) <= 12


@pytest.mark.parametrize("policy", ["prefix", "sticky"])
def test_conversations_stay_where_they_began(policy):
    fleet = fleet_of(policy, replicas=REPLICAS)
    conversations = [converse(fleet, n, at=n / 20, session=f"{n:x}") for n in range(60)]
    fleet.run()
    assert stayed(conversations) == 1


def test_a_document_is_found_on_the_one_replica_that_has_it():
    fleet, document = fleet_of(replicas=REPLICAS), text(3000, "document")
    for number in range(20):
        fleet.send(call(document + text(200, number), answer=5), number * 10)
    assert len(spread(fleet.run())) == 1


def test_the_last_free_slot_is_found_before_anyone_waits():
    bench = Bench(REPLICAS, routing={"max_concurrency": 1})
    assert [bench.ask(number) for number in range(REPLICAS)] == [None] * REPLICAS
    assert len({lease.replica for lease in bench.granted.values()}) == REPLICAS
    assert bench.ask("one more") is not None


def test_replicas_that_said_they_are_busy_are_passed_over():
    bench = Bench(REPLICAS)
    for replica in bench.replicas[1:]:
        replica.avoid_until = 10
    for number in range(20):
        bench.ask(number)
    assert {lease.replica for lease in bench.granted.values()} == {bench.replicas[0]}
