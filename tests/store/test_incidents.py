"""What `watch` and large reports keep beside the records: incidents, a lease and digests."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from tailgate.errors import StoreError
from tailgate.record import Incident
from tailgate.store.query import Retention
from tailgate.store.records import RecordStore
from tests.store.test_released import restore
from tests.store.test_retention import FIRST_RELEASE, run
from tests.support.records import record

NOW = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)


def hours(count):
    return NOW + timedelta(hours=count)


def incident(name, began, ended=None, **fields):
    end = None if ended is None else hours(ended)
    times = {"began": hours(began), "opened_at": hours(began), "ended": end, "closed_at": end}
    texts = {"cause": "slow_replica", "summary": "it's :slow, 100%", "fix": "exclude it"}
    return Incident(incident_id=name, **times | texts | fields)


def names(incidents):
    return [one.incident_id for one in incidents]


@pytest.fixture
def store(store_url):
    return RecordStore(store_url)


def test_an_incident_comes_back_whole_and_can_be_queried(store, store_url):
    first = incident("a", -2, replica="zürich-1", place={"node": "n"}, counted_until=hours(-1))
    later = msgspec.structs.replace(first, lost_s=0.1 + 0.2, gain={"p99": {"now": 9.7}})
    for version in (first, later):
        store.save_incidents([version])
        assert store.incidents() == [version] == [store.incident("a")]
    assert store.incident("\0\udc80") is None
    asked = "SELECT replica, details -> 'place' ->> 'node' FROM tailgate_incidents"
    assert run(store_url, f"{asked} WHERE closed_at IS NULL") == [("zürich-1", "n")]


def test_a_period_has_the_incidents_that_overlap_it_and_the_open_ones(store):
    spans = {"before": (-9, -7), "into": (-8, -5), "after": (-3, -2), "open": (-1, None)}
    store.save_incidents([incident(name, *span) for name, span in spans.items()])
    assert names(store.incidents()) == ["open", "after", "into", "before"]
    assert names(store.incidents(hours(-6), hours(-3))) == ["open", "into"]


def test_incidents_and_the_progress_are_saved_together_or_not_at_all(store):
    store.save_incidents([])
    assert store.watched() is None
    store.save_incidents([], hours(-2))
    with pytest.raises(StoreError):
        store.save_incidents([incident("a", -1), incident("b", -1, fix=None)], hours(-1))
    until, saved_at = store.watched()
    assert (store.incidents(), until) == ([], hours(-2)) and saved_at >= NOW


def test_one_holds_the_lease_and_one_that_lost_it_saves_nothing(store, store_url):
    with ThreadPoolExecutor(4) as threads:
        took = dict(zip("abcd", threads.map(store.take_lease, "abcd", [60] * 4), strict=True))
    (holder,) = [name for name in took if took[name]]
    assert store.take_lease(holder, 60) and not store.take_lease("next", 0)
    store.save_incidents([incident("a", -1)], holder=holder)
    run(store_url, "UPDATE tailgate_leases SET held_until = '2020-01-01T00:00:00.000000Z'")
    assert store.take_lease("next", 60) and not store.take_lease(holder, 60)
    with pytest.raises(StoreError, match="another `tailgate watch`"):
        store.save_incidents([incident("b", -1)], holder=holder)
    assert store.take_lease("next", 0) and store.take_lease(holder, 60)
    assert names(store.incidents()) == ["a"]


def test_hours_are_counted_whole_however_far_apart(store):
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    starts = [epoch, hours(-3), hours(-2.5), hours(-2) - timedelta(microseconds=1), hours(-1.1)]
    store.add([record(started_at=start) for start in starts])
    assert store.count_by_hour(None, None) == {epoch: 1, hours(-3): 3, hours(-2): 1}
    assert store.count_by_hour(hours(-2.1), hours(-1.9)) == {hours(-3): 3, hours(-2): 1}
    assert store.count_by_hour(hours(-9), hours(-2)) == {hours(-3): 3}


def test_a_digest_goes_when_its_records_change_or_go(store):
    ages = {"expires": -40, "imported": -50, "removed": -4, "filled": -3, "kept": -2}
    for name, age in ages.items():
        file = name if name in ("imported", "removed") else None
        store.add([record(record_id=name, started_at=hours(age + 0.5))], file)
        store.save_digest(hours(age), b"stale")
        store.save_digest(hours(age), b"\0\xff" + name.encode())
    store.save_digest(hours(-1), b"of no record")
    assert [hour for hour, _ in store.digests(hours(-3.5), hours(-2))] == [hours(-4), hours(-3)]
    store.remove_import("removed")
    store.fill_engine_times([("filled", 1.0, 2.0)])
    store.expire(Retention("g", 86400))
    left = {hours(-50): b"\0\xffimported", hours(-2): b"\0\xffkept"}
    assert dict(store.digests(None, None)) == left


def test_only_closed_incidents_expire(store):
    store.save_incidents(
        [incident("old", -50, -40), incident("open", -50), incident("new", -50, -1)]
    )
    store.expire(Retention("g", 86400))
    assert set(names(store.incidents())) == {"open", "new"}


def test_a_released_store_has_none_and_a_report_does_not_migrate_it(store, store_url, tmp_path):
    restore(FIRST_RELEASE, store_url)
    (hour,) = store.count_by_hour(None, None)
    store.save_digest(hour, b"x")
    assert store.incidents() == list(store.digests(None, None)) == [] and store.watched() is None
    store.save_incidents([incident("a", -1)])
    store.save_digest(hour, b"x")
    assert list(store.digests(None, None)) == [(hour, b"x")]
    RecordStore(other := str(tmp_path / "other.db")).add([])
    assert list(RecordStore(store_url, other).digests(None, None)) == []
    assert names(RecordStore(other, store_url).incidents()) == ["a"]
