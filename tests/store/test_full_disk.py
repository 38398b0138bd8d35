"""The store on a real disk that has no byte left."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from secrets import token_hex

import pytest

from benchmarks.soak.stage import Disk
from tailgate.errors import StoreError
from tailgate.store.forwarder import Forwarder
from tailgate.store.location import fingerprint_key_beside
from tailgate.store.records import RecordStore
from tailgate.store.schema import RECORDS
from tailgate.store.sqlite import Retention, StoreWriter, mark_of
from tests.real import netns
from tests.store.test_forwarding import held, named, stop
from tests.store.test_store import query
from tests.support.records import record
from tests.support.waiting import eventually

pytestmark = pytest.mark.real


@pytest.fixture
def disk(tmp_path):
    netns.require("mount")
    with Disk(tmp_path / "disk") as mounted:
        yield mounted


async def test_a_spool_is_forwarded_whole_and_notes_that_once_there_is_room(disk, postgres):
    url, path = postgres.new_database(), disk.folder / "spool.db"
    names = [f"r{number}" for number in range(500)]
    with closing(StoreWriter(path)) as writer, closing(sqlite3.connect(path)) as spool:
        writer.write(named(*names))
        disk.fill()
        (forwarder := Forwarder(url, path, Retention("g", None))).start()
        try:
            await eventually(lambda: held(url) == set(names))
            await eventually(lambda: forwarder.count_backlog() or forwarder.backlog == 0)
            assert mark_of(spool, RECORDS).id is None
            disk.free()
            await eventually(lambda: mark_of(spool, RECORDS).id == names[-1])
        finally:
            stop(forwarder)


def large(count, size=3000):
    def one():
        ids = {name: token_hex(16) for name in ("request_id", "upstream_request_id", "trace_id")}
        return record(started_at=datetime.now(UTC), app="a" * size, **ids)

    return [one() for _ in range(count)]


def ids_of(records):
    return [one.record_id for one in records]


def own_ids(path):
    own = "SELECT record_id FROM records WHERE imported_from IS NULL ORDER BY rowid"
    return [record_id for (record_id,) in query(path, own)]


@pytest.mark.parametrize(("size", "record_size"), [("16m", 3000), ("140m", 30_000)])
def test_on_a_full_disk_the_oldest_make_room_but_imports_stay(disk, size, record_size, caplog):
    disk.resize(size)
    RecordStore(str(path := disk.folder / "t.db")).add(imported := large(10), "a file")
    sent = []
    with closing(StoreWriter(path)) as writer:
        for _ in range(12):
            writer.write(batch := large(256, record_size))
            sent += ids_of(batch)
        kept = own_ids(path)
        assert 1000 < len(kept) < len(sent) and kept == sent[-len(kept) :]
        assert writer.expired_unforwarded == len(sent) - len(kept)
        assert writer.expire(datetime.now(UTC)) > 0  # there is still room for deleting
    assert RecordStore(str(path)).by_id(imported[0].record_id)
    assert caplog.text.count("the oldest make room") == 1


def test_another_programs_files_cost_no_more_records_than_arrive(disk):
    disk.resize("24m")
    with closing(StoreWriter(path := disk.folder / "t.db")) as writer:
        for _ in range(14):
            writer.write(large(256))
        before = len(own_ids(path))
        query(path, "PRAGMA wal_checkpoint")  # as happens once a store has stopped growing
        disk.fill()
        for _ in range(60):
            writer.write(batch := large(20))
        kept = own_ids(path)
    assert len(kept) > before - 256 and kept[-20:] == ids_of(batch)


def test_where_deleting_cannot_help_the_records_stay(disk):
    with closing(StoreWriter(path := disk.folder / "t.db")) as writer:
        writer.write(large(500))  # all still in the log, which has no room to be moved to the file
        disk.fill()
        for _ in range(20):
            with pytest.raises(StoreError, match="disk is full"):
                writer.write(large(5))
        disk.free()
    assert len(own_ids(path)) == 500


async def test_a_gateway_starts_on_a_full_disk_and_stores_once_there_is_room(disk, harness, caplog):
    StoreWriter(path := disk.folder / "t.db").close()
    fingerprint_key_beside(path)
    disk.fill()
    with pytest.raises(StoreError):
        StoreWriter(path)
    _, gateway = await harness.pair(records={"url": str(path)})
    assert (await gateway.send(headers={"x-request-id": "r"})).status == 200
    await eventually(lambda: "disk is full" in caplog.text)
    disk.free()
    await gateway.stored("r")
