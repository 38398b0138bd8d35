"""The store on a real disk that has no byte left."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from secrets import token_hex

import pytest

from benchmarks.soak.disk import Disk
from tailgate.store.errors import StoreError
from tailgate.store.location import fingerprint_key_beside
from tailgate.store.postgres.forwarder import Forwarder
from tailgate.store.rows import RECORDS
from tailgate.store.spool import mark_of
from tailgate.store.writer import StoreWriter
from tests.real import netns
from tests.store.test_forwarding import held, named, stop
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
        (forwarder := Forwarder(url, path, 3600)).start()
        try:
            await eventually(lambda: held(url) == set(names))
            await eventually(lambda: forwarder.count_backlog() or forwarder.backlog == 0)
            assert mark_of(spool, RECORDS).id is None
            disk.free()
            await eventually(lambda: mark_of(spool, RECORDS).id == names[-1])
        finally:
            stop(forwarder)


@pytest.mark.parametrize("size", ["16m", "150m"])
def test_a_store_that_has_filled_its_disk_is_emptied_by_retention_and_goes_on(disk, size):
    def batch():
        ids = ("request_id", "upstream_request_id", "trace_id")
        return [record(app="a" * 3000, **dict.fromkeys(ids, token_hex(16))) for _ in range(256)]

    disk.resize(size)
    with closing(StoreWriter(disk.folder / "t.db")) as writer:
        with pytest.raises(StoreError, match="disk is full"):
            while True:
                writer.write(batch())
        assert writer.expire(datetime.now(UTC)) > 1000
        writer.write(batch())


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
