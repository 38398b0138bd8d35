"""Faults as `watch` meets them: in one look after another, at the requests that have ended."""

from datetime import timedelta

import pytest

from benchmarks.watch import replay
from tailgate.store.records import RecordStore
from tailgate.watch import watcher as watching
from tailgate.watch.watcher import Watcher
from tests.diagnosis.formula import START, diagnosed, fail, fleet, freeze, slow_down, system_causes


def at(seconds):
    return START + timedelta(seconds=seconds)


def traffic(seconds, per_second=3, **fields):
    return fleet(round(seconds * per_second), replicas=3, every_s=1 / per_second, **fields)


def during(records, since, until, replica=None):
    chosen = (record for record in records if at(since) <= record.started_at < at(until))
    return [record for record in chosen if replica in (None, record.replica)]


def slowed(records, since, until, replica=None):
    for record in during(records, since, until, replica):
        slow_down(record, 3)
    return records


def watched(records, store, every_s=25):
    for _ in replay(records, store, every_s):
        pass
    return store.incidents()[::-1]


def near(moment, seconds, within=10):
    return abs((moment - at(seconds)).total_seconds()) <= within


@pytest.fixture
def store(tmp_path):
    return RecordStore(str(tmp_path / "t.db"))


def test_a_slow_replica_opens_an_incident_which_closes_after_it(store):
    records = slowed(traffic(340), 100, 200, "r1")
    (incident,) = watched(records, store)
    assert (incident.cause, incident.model, incident.replica) == ("slow_replica", "m", "r1")
    assert near(incident.began, 100) and near(incident.ended, 200)
    assert incident.opened_at <= at(160) and at(200) < incident.closed_at <= at(320)

    victims = during(records, 100, 200, "r1")
    lost_s = sum(record.total_ms - record.ttft_ms for record in victims) * 2 / 3 / 1000
    assert incident.requests == pytest.approx(len(victims), rel=0.1)
    assert incident.lost_s == pytest.approx(lost_s, rel=0.1)
    assert incident.worst_records[0] == max(victims, key=lambda each: each.total_ms).record_id
    assert "routing.exclude: [r1]" in incident.alert["fix"]
    assert incident.gain["p95"]["without_ms"] < 0.7 * incident.gain["p95"]["now_ms"]
    assert "replica R#" in incident.nameless.replace("Replica", "replica")
    assert "r1" not in incident.nameless


def test_a_freeze_of_seconds_stays_open_long_enough_for_an_alert(store):
    records = traffic(230)
    freeze(records, "r2", at(100), 12_000)
    (incident,) = watched(records, store)
    assert (incident.cause, incident.replica) == ("stall", "r2")
    assert near(incident.began, 100) and near(incident.ended, 112)
    assert incident.closed_at - incident.opened_at >= timedelta(seconds=60)


def test_healthy_traffic_and_a_few_failures_open_none(store):
    records = traffic(600)
    for record in records[900:903]:
        fail(record, "upstream_error", status=502)
    assert watched(records, store, every_s=60) == []


def test_a_fault_that_outlasts_the_window_keeps_its_healthy_past(store, monkeypatch):
    monkeypatch.setattr(watching, "WINDOW", timedelta(seconds=70))
    monkeypatch.setattr(watching, "_WINDOW_STEP_S", 10)
    monkeypatch.setattr(watching, "_OF_THE_PAST", 200)
    records = slowed(traffic(320), 100, 400)
    (incident,) = watched(records, store, every_s=30)
    assert (incident.cause, incident.ended, incident.closed_at) == ("fleet_slowdown", None, None)
    assert near(incident.began, 100)
    assert incident.requests == pytest.approx(len(during(records, 100, 400)), rel=0.1)


def test_a_fault_that_comes_back_is_the_same_incident_and_another_replicas_is_not(store):
    records = traffic(560)
    for since, replica in ((60, "r0"), (220, "r0"), (380, "r1")):
        freeze(records, replica, at(since), 12_000)
    first, second = watched(records, store, every_s=40)
    assert (first.replica, second.replica) == ("r0", "r1")
    assert near(first.began, 60) and near(first.ended, 232) and near(second.began, 380)


def test_an_incident_keeps_its_harm_when_one_inside_it_closes(store):
    records = slowed(traffic(400), 100, 300, "r1")
    freeze(records, "r2", at(160), 12_000)
    slow, stall = watched(records, store)
    assert stall.closed_at < at(300)
    assert slow.requests == pytest.approx(len(during(records, 100, 300, "r1")), rel=0.1)


def test_what_a_fault_brings_with_it_pages_nobody_again(store):
    records = slowed(traffic(340), 100, 200)
    freeze(records, "r2", at(130), 6000)
    assert "stall" in system_causes(diagnosed(records))
    assert [each.cause for each in watched(records, store)] == ["fleet_slowdown"]


def test_an_engine_is_blamed_only_once_the_neighbours_have_their_records(store):
    records = traffic(150)
    freeze(records, "r2", at(100), 30_000)
    store.add(records)
    watcher = Watcher(store)
    for now in (at(135), at(136)):
        catch_up(watcher, now)
    assert [each.finding.cause for each in watcher.sightings] == ["stall"]
    assert store.incidents() == []
    catch_up(watcher, at(170))
    assert [each.cause for each in store.incidents()] == ["stall"]


def catch_up(watcher, now):
    watcher.look(now)
    while watcher.is_behind:
        watcher.look(now)


def test_a_new_watch_carries_an_open_incident_on(store):
    records = slowed(traffic(340), 100, 200, "r1")
    for first, now in replay(records, store, every_s=30):
        if now >= at(160):
            first.stop()
            break
    (before,) = store.incidents()
    store.add(records)
    catch_up(Watcher(store), at(340))
    (after,) = store.incidents()
    assert (after.incident_id, after.alert) == (before.incident_id, before.alert)
    assert near(after.ended, 200) and after.closed_at


def test_a_fault_that_came_and_went_while_nobody_watched_is_found_once(store):
    records = slowed(traffic(1500, per_second=1), 200, 320, "r1")
    store.add(during(records, 0, 60))
    first = Watcher(store)
    first.look(at(70))
    # The database is back, but the gateways have yet to send what they kept.
    catch_up(first, at(1500))
    first.stop()
    store.add(records)
    for _ in range(2):
        catch_up(again := Watcher(store), at(1510))
        again.stop()
    (incident,) = store.incidents()
    assert incident.replica == "r1" and near(incident.began, 200) and incident.closed_at


def test_of_two_at_once_only_one_follows_and_both_know_the_incidents(store):
    store.add(slowed(traffic(200), 100, 200, "r1"))
    first, second = Watcher(store), Watcher(store)
    for now in (at(190), at(200)):
        for watcher in (first, second):
            watcher.look(now)
    assert first.has_lease and not second.has_lease
    assert len(second.incidents) == 1 and second.incidents == store.incidents()


def test_a_quiet_model_is_judged_beside_a_busy_one(store, monkeypatch):
    monkeypatch.setattr(watching, "MOST_IN_WINDOW", 300)
    quiet = slowed(traffic(400, per_second=0.5, model="small", seed=1), 200, 400, "r0")
    store.add(traffic(400, per_second=10) + quiet)
    watcher = Watcher(store)
    for now in (at(380), at(390)):
        catch_up(watcher, now)
    assert [(each.model, each.replica) for each in store.incidents()] == [("small", "r0")]


def test_a_load_test_beside_real_traffic_pages_nobody(store):
    tests = traffic(100, source="load", seed=1)
    for record in tests:
        fail(record, "upstream_error", status=502)
    assert watched(traffic(100) + tests, store, every_s=50) == []
