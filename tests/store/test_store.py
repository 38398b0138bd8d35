import sqlite3
import stat
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from tailgate.errors import StoreError
from tailgate.record import COLUMNS, FailedAttempt, FleetEvent
from tailgate.store import schema, sqlite
from tailgate.store.location import fingerprint_key_beside, store_path
from tailgate.store.sqlite import StoreWriter, find_by_id
from tests.support.records import record
from tests.support.waiting import eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name" / "t.db"


def query(path, sql):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql).fetchall()


def written(path, *items):
    with closing(StoreWriter(path)) as store:
        store.write(items)


def test_the_table_has_the_records_columns_and_is_in_wal_mode(path):
    written(path)
    columns = tuple(row[1] for row in query(path, "PRAGMA table_info(records)"))
    assert columns == (*COLUMNS, "imported_from")
    assert query(path, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("most_values", [100, 32_766])
def test_batches_of_any_size_keep_a_column_that_is_first_filled_late(path, most_values):
    with closing(StoreWriter(path)) as store:
        store._db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, most_values)
        assert store.write([record() for _ in range(85)]) == 85
        assert store.write([*(record() for _ in range(150)), record(images=2)]) == 151
    assert query(path, "SELECT count(*), sum(images), count(images) FROM records") == [(236, 2, 1)]


def test_a_record_comes_back_whole_by_any_of_its_ids(path):
    original = record(
        request_id="'; DROP TABLE records; --",
        upstream_request_id="u",
        trace_id="t",
        stream=False,
        has_tools=True,
        app="0012",
        limit=4,
        replica_labels={"zone": "ü"},
        failed_attempts=[FailedAttempt("a", "reset", 1.5)],
        prefix=[(64, "ab")],
        gaps=[(1.0, 2.5)],
    )
    written(path, original, original, record())
    for any_id in (original.request_id, "u", "t", original.record_id):
        (found,) = find_by_id(path, any_id)
        assert msgspec.json.encode(found) == msgspec.json.encode(original)
    assert find_by_id(path, "%") == []


def test_retention_removes_old_records_and_events_only(path):
    now = datetime.now(UTC)
    old, new = (record(request_id="r", started_at=now - timedelta(days=d)) for d in (8, 6))
    written(path, old, new, FleetEvent(event_id="e", at=old.started_at, gateway="g", kind="left"))
    with closing(StoreWriter(path)) as store:
        assert store.expire(now - timedelta(days=7)) == 2
    assert find_by_id(path, "r") == [new]


async def test_a_running_gateway_applies_retention(harness):
    path = harness.folder / "t.db"
    written(path, record(request_id="old", started_at=datetime.now(UTC) - timedelta(hours=2)))
    _, gateway = await harness.pair(records={"url": str(path), "retention": "1h"})
    await gateway.send(headers={"x-request-id": "new"})
    await eventually(lambda: find_by_id(path, "new") and not find_by_id(path, "old"))


async def test_a_full_disk_slows_no_request_and_its_records_arrive_afterwards(
    harness, caplog, monkeypatch
):
    _, gateway = await harness.pair()
    outputs = gateway.wiring.outputs
    monkeypatch.setattr(sqlite, "_lacks_pages", lambda *_: False)  # as if no record could make room
    outputs._writer._db.execute("PRAGMA max_page_count = 1")  # as small as the file is now
    for _ in range(40):
        assert (await gateway.send(headers={"x-request-id": "r"})).status == 200
    await eventually(lambda: "disk is full" in caplog.text)
    outputs._writer._db.execute("PRAGMA max_page_count = 100000")
    assert len(await gateway.stored("r", 40)) == 40


async def test_a_fleet_event_that_finds_no_room_is_no_dropped_record(harness):
    _, gateway = await harness.pair()
    gateway.wiring.outputs._records._capacity = 0
    gateway.wiring.reload()
    await gateway.send()
    await gateway.record()
    assert await gateway.metric("tailgate_dropped_total", kind="records") == 1


def test_an_older_store_is_migrated_with_its_records(path, monkeypatch):
    written(path, kept := record(request_id="r"))
    steps = (*schema.SQLITE_MIGRATIONS, "ALTER TABLE records ADD x")
    monkeypatch.setattr(sqlite, "SQLITE_MIGRATIONS", steps)
    written(path)
    assert query(path, "SELECT x, user_version FROM records, pragma_user_version") == [
        (None, len(steps))
    ]
    assert find_by_id(path, "r") == [kept]


def newer(path):
    written(path)
    query(path, "PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "newer tailgate"),
        (lambda path: query(path, "CREATE TABLE theirs (a)"), "another program's database"),
        (lambda path: path.write_text("a,b\n1,2\n" * 100), "not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_refused_untouched(tmp_path, make, message):
    make(path := tmp_path / "t.db")
    before = path.read_bytes()
    for use in (StoreWriter, lambda path: find_by_id(path, "x")):
        with pytest.raises(StoreError, match=message):
            use(path)
    assert path.read_bytes() == before


def test_another_kind_of_database_is_named_without_its_password():
    with pytest.raises(StoreError, match=r"^records: mysql:// is not supported") as raised:
        store_path("mysql://ann:SECRET@db/x")
    assert "SECRET" not in str(raised.value)


def test_the_fingerprint_key_is_private_and_lasts(tmp_path):
    store = tmp_path / "t.db"
    assert fingerprint_key_beside(store) == fingerprint_key_beside(store)
    assert fingerprint_key_beside(store) != fingerprint_key_beside(tmp_path / "other.db")
    assert stat.S_IMODE((tmp_path / "t.db.key").stat().st_mode) == 0o600


@pytest.mark.parametrize("url", [":memory:", "~no-such-user/t.db"])
def test_a_path_that_names_no_file_is_refused(url):
    with pytest.raises(StoreError, match=r"^records: "):
        store_path(url)
