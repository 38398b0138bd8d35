"""A PostgreSQL store that reaches its `tailgate.max_size`."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from secrets import token_hex

import pytest

from tailgate.store import forwarder as forwarding
from tailgate.store import postgres as room
from tailgate.store.forwarder import Forwarder
from tailgate.store.postgres import Database
from tailgate.store.records import RecordStore
from tailgate.store.sqlite import Retention, StoreWriter
from tests.real.postgres import sql
from tests.store.test_forwarding import held, stop
from tests.support.records import record
from tests.support.waiting import eventually

pytestmark = pytest.mark.real

START = datetime.now(UTC) - timedelta(days=1)
MB = 1 << 20


def numbered(numbers):
    """Of about 2 kB each, with their indexes."""
    return [
        record(record_id=f"{n:06}", started_at=START + timedelta(seconds=n), app=token_hex(600))
        for n in numbers
    ]


def bounded(postgres, size):
    url = postgres.new_database()
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET tailgate.max_size = '{size}'")
    return url


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarding, "_INTERVAL_S", 0.02)
    monkeypatch.setattr("tailgate.store.query._APPLY_EVERY_S", 0.0)
    with closing(StoreWriter(tmp_path / "spool.db")) as writer:
        yield writer


async def forward(url, spool, records):
    spool.write(records)
    (forwarder := Forwarder(url, spool._path, Retention("g", None))).start()
    try:
        await eventually(lambda: records[-1].record_id in (held(url) or ()), 60)
    finally:
        stop(forwarder)


async def test_the_oldest_make_room_and_the_files_stop_growing(postgres, spool, caplog):
    url = bounded(postgres, "2MB")
    RecordStore(url).add([record(record_id="imported", started_at=START)], "a file")
    for first in range(0, 4000, 400):
        await forward(url, spool, numbered(range(first, first + 400)))
        sql(url, "VACUUM records")  # as the server does by itself, within a minute
    *own, imported = sorted(held(url))
    assert imported == "imported" and 800 < len(own) < 1400
    assert own == [f"{n:06}" for n in range(4000 - len(own), 4000)]
    assert sql(url, "SELECT pg_total_relation_size('records')")[0][0] < 4 * MB
    assert "has reached its tailgate.max_size" in caplog.text


async def test_room_is_made_while_a_backlog_is_still_being_sent(postgres, spool, monkeypatch):
    url, counts, insert = bounded(postgres, "1MB"), [], room.insert

    def counting(*given):
        counts.append(len(held(url)))
        return insert(*given)

    monkeypatch.setattr(room, "insert", counting)
    await forward(url, spool, numbered(range(2000)))
    assert 400 < max(counts) < 800


def test_a_sample_of_a_large_store_finds_about_the_same_time(postgres, monkeypatch):
    url = bounded(postgres, "3MB")
    RecordStore(url).add(numbered(range(3000)))
    with Database(url).connected() as db:
        db.execute("SET work_mem = '1MB'; SET temp_file_limit = 0")  # the disk may be nearly full
        exact = room.fits_since(db)
        monkeypatch.setattr(room, "_SAMPLED_PAGES", 200)
        assert abs(room.fits_since(db) - exact) < timedelta(seconds=300)


async def test_a_size_without_its_unit_deletes_nothing(postgres, spool, caplog, monkeypatch):
    monkeypatch.setattr("tailgate.store.query._APPLY_EVERY_S", 60.0)
    await forward(url := bounded(postgres, "50"), spool, numbered(range(300)))
    assert len(held(url)) == 300 and "write a size such as 25GB" in caplog.text
