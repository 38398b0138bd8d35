"""The store on a real disk that has no byte left."""

import sqlite3
from contextlib import closing

import pytest

from benchmarks.soak.disk import Disk
from tailgate.store.postgres.forwarder import Forwarder
from tailgate.store.rows import RECORDS
from tailgate.store.spool import mark_of
from tailgate.store.writer import StoreWriter
from tests.real import netns
from tests.store.test_forwarding import held, named, stop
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
