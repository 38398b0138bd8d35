"""From a spool to a real PostgreSQL server."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from secrets import token_hex

import psycopg
import pytest

from tailgate.errors import StoreError
from tailgate.record import COLUMNS, FleetEvent
from tailgate.store import forwarder as forwarding
from tailgate.store import postgres as database
from tailgate.store.forwarder import Forwarder
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.store.sqlite import Retention, StoreWriter
from tests.real.postgres import PASSWORD, sql
from tests.support.records import record
from tests.support.waiting import eventually

pytestmark = pytest.mark.real

DAY = timedelta(days=1)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(forwarding, "_INTERVAL_S", 0.02)
    monkeypatch.setattr(forwarding, "_RETRY_AFTER_S", 0.05)


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def spool(tmp_path):
    with closing(StoreWriter(tmp_path / "spool.db")) as writer:
        yield writer


@pytest.fixture
def forward(spool):
    def start(url):
        forwarder = Forwarder(url, spool._path, Retention("g", 7 * DAY.total_seconds()))
        forwarder.start()
        running.callback(stop, forwarder)
        return forwarder

    with ExitStack() as running:
        yield start


def stop(forwarder):
    forwarder._closing.set()
    forwarder._thread.join(60)


def named(*names, **fields):
    return [record(record_id=name, **fields) for name in names]


def held(url):
    """The record IDs there, or None before there is a table."""
    if sql(url, "SELECT to_regclass('records')") != [(None,)]:
        return {name for (name,) in sql(url, "SELECT record_id FROM records")}
    return None


async def test_records_and_events_arrive_in_natural_types(url, spool, forward):
    one = record(stream=True, replica_labels={"zone": "a"}, prefix=[(64, "ab")], total_ms=0.1 + 0.2)
    event = FleetEvent(event_id="e", at=one.started_at, gateway="g", kind="joined")
    spool.write([one, event])
    stop(forward(url))
    assert RecordStore(url).by_id(one.record_id) == [one]
    assert RecordStore(url).events(None, None) == [event]
    columns = "SELECT column_name, udt_name FROM information_schema.columns WHERE table_name = %s"
    types = dict(sql(url, f"{columns} ORDER BY ordinal_position", ("records",)))
    assert tuple(types) == (*COLUMNS, "imported_from")
    assert (types["started_at"], types["gaps"], types["stream"]) == ("timestamptz", "jsonb", "bool")


async def test_row_numbers_used_again_after_retention_hide_nothing(url, spool, forward):
    spool.write(named("a", "b", "c"))
    stop(forward(url))
    assert spool.expire(datetime.now(UTC) + DAY) == 3
    spool.write(named("d", "e", "f", "g"))
    stop(forward(url))
    with spool.transaction() as db:
        db.execute("DELETE FROM records")  # not by tailgate, so the mark isn't moved
    spool.write(named("h", "i", "j", "k"))
    stop(forward(url))
    assert held(url) == set("abcdefghijk")
    assert spool.expired_unforwarded == 0


async def test_only_what_expires_unforwarded_is_counted_as_lost(url, spool, forward):
    now = datetime.now(UTC)
    spool.write([*named("long", started_at=now - DAY), *named("last", started_at=now - 2 * DAY)])
    stop(forwarder := forward(url))
    spool.write([*named("lost", started_at=now - DAY), *named("waits", "too")])
    assert [spool.expire(now - days * DAY) for days in (1.5, 0.5)] == [1, 2]
    forwarder.count_backlog()
    assert (spool.expired_unforwarded, forwarder.backlog) == (1, 2)


async def test_a_bad_row_blocks_no_other(url, spool, forward, caplog):
    RecordStore(url).add([])
    sql(url, "ALTER TABLE records ADD CHECK (app <> 'barred')")
    spool.write(
        [
            *named(*map(str, range(300))),
            record(record_id="nul", model="a\0b \\u0000", replica_labels={"k": "\0"}),
            record(record_id="long", upstream_request_id=token_hex(8000)),
            record(record_id="huge", max_tokens=10**30, output_tokens=2**63 - 1),
            record(record_id="barred", app="barred"),
            *named("no-json", "last"),
        ]
    )
    with spool.transaction() as db:
        db.execute("UPDATE records SET gaps = '[' WHERE record_id = 'no-json'")
    stop(forwarder := forward(url))
    assert held(url) == {*map(str, range(300)), "nul", "long", "huge", "last"}
    assert forwarder.refused == 2 and "violates check constraint" in caplog.text
    (nul,) = RecordStore(url).by_id("nul")
    assert (nul.model, nul.replica_labels) == ("a\ufffdb \\u0000", {"k": "\ufffd"})
    with pytest.raises(StoreError, match="refused a record"):
        RecordStore(url).add([record(), record(app="barred")])
    assert len(held(url)) == 304


async def test_another_database_gets_all_that_the_spool_has(postgres, url, spool, forward):
    spool.write(named("a"))
    stop(forward(url))
    spool.write(named("b"))
    stop(forward(other := postgres.new_database()))
    spool.write(named("c"))
    stop(forward(url))
    assert (held(url), held(other)) == (set("abc"), set("ab"))


async def test_tables_dropped_under_a_running_gateway_are_filled_again(url, spool, forward):
    spool.write(named("a"))
    forward(url)
    await eventually(lambda: held(url))
    sql(url, "DROP TABLE records, fleet_events, tailgate_schema")
    spool.write(named("b"))
    await eventually(lambda: held(url) == {"a", "b"})


async def test_retention_applies_to_all_gateways_records(url, forward):
    then = datetime.now(UTC) - 8 * DAY
    old = [record(started_at=then) for _ in range(2100)]
    event = FleetEvent(event_id="e", at=then, gateway="g", kind="left")
    RecordStore(url).add([*old, event, *named("kept", started_at=then + 2 * DAY)])
    forward(url)
    await eventually(lambda: held(url) == {"kept"})
    assert RecordStore(url).events(None, None) == []


async def test_a_user_who_may_only_read_and_insert_is_enough(postgres, url, spool, forward, caplog):
    RecordStore(url).add([])
    sql(url, f"CREATE USER modest PASSWORD '{PASSWORD}'")
    sql(url, "GRANT SELECT, INSERT ON records, fleet_events, tailgate_schema TO modest")
    forward(postgres.url(url.rpartition("/")[2], "modest"))
    await eventually(lambda: "retention is not applied: permission denied" in caplog.text)
    spool.write(named("a"))
    await eventually(lambda: held(url) == {"a"})


async def test_a_hung_server_is_given_up_on_and_holds_up_no_lookup_or_exit(
    postgres, url, spool, forward, monkeypatch, caplog
):
    RecordStore(url).add(named("theirs"))
    forwarder = forward(url)
    await eventually(lambda: forwarder.lookup("theirs"))
    monkeypatch.setattr(forwarding, "_ANSWER_WITHIN_S", 0.2)
    with postgres.frozen():
        spool.write(named("ours"))
        await eventually(lambda: "no answer within 0.2 s" in caplog.text, 60)
        assert [len(forwarder.lookup(name)) for name in ("ours", "theirs")] == [1, 0]
        await asyncio.to_thread(forwarder.close, time.monotonic() + 3600)
        assert f"1 wait in {spool._path} for the next start" in caplog.text


def test_gateways_that_start_together_make_the_tables_once(url):
    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(lambda _: RecordStore(url).add([record()]), range(6))) == 6
    assert sql(url, "SELECT version, steps FROM tailgate_schema") == [(1, 2)]


def test_an_older_schema_is_migrated_with_its_records(url, monkeypatch):
    RecordStore(url).add(named("kept"))
    steps = (*database.POSTGRES_MIGRATIONS, "ALTER TABLE records ADD x int")
    monkeypatch.setattr(database, "POSTGRES_MIGRATIONS", steps)
    RecordStore(url).add([])
    assert sql(url, "SELECT record_id, x FROM records") == [("kept", None)]
    assert sql(url, "SELECT steps FROM tailgate_schema") == [(len(steps),)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("INSERT INTO tailgate_schema VALUES (99)", "newer tailgate"),
        ("DROP TABLE tailgate_schema", "another program's table"),
    ],
)
async def test_tables_that_are_not_ours_to_write_are_refused_untouched(
    url, spool, forward, caplog, change, message
):
    store = RecordStore(url)
    store.add(named("old", started_at=datetime.now(UTC) - 30 * DAY))
    sql(url, change)
    spool.write(named("new"))
    stop(forward(url))
    assert message in caplog.text
    for use in (lambda: store.add(named("new")), lambda: store.frame(Selection())):
        with pytest.raises(StoreError, match=message):
            use()
    assert held(url) == {"old"}


def test_the_way_round_another_programs_table_works(url):
    sql(url, "CREATE TABLE records (theirs int); CREATE SCHEMA ours")
    store = RecordStore(f"{url}?options=-csearch_path%3Dours")
    assert store.add([record()]) == store.frame(Selection()).height == 1


def test_a_lock_is_waited_for_briefly_and_the_session_keeps_no_setting(url, spool, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_WAIT", "200ms")
    spool.write([record()])
    forwarder = Forwarder(url, spool._path, Retention("g", None))
    with (
        database.Database(url).connected() as db,
        closing(sqlite3.connect(spool._path, isolation_level=None)) as waiting,
        psycopg.connect(url) as other,
    ):
        forwarder._prepare(db, waiting)
        assert db.execute("SHOW lock_timeout").fetchone() == ("0",)
        other.execute("LOCK records")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            forwarder._forward(db, waiting, forwarding.RECORDS)
