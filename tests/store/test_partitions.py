"""A PostgreSQL store that is large enough for partitions. Here, every table counts as large."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from secrets import token_hex

import psycopg
import pytest

from tailgate.store import postgres as pg
from tailgate.store.forwarder import Forwarder
from tailgate.store.query import Retention, Selection
from tailgate.store.records import RecordStore
from tailgate.store.sqlite import StoreWriter
from tests.real.postgres import PASSWORD, sql
from tests.store.test_forwarding import held, named, stop
from tests.store.test_max_size import MB, bounded
from tests.store.test_released import assert_whole, made, restore
from tests.store.test_retention import FIRST_RELEASE
from tests.support.records import record
from tests.support.waiting import eventually

pytestmark = pytest.mark.real

NOW = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
WEEK = timedelta(days=7)


def ago(days):
    return NOW - timedelta(days=days)


def table(days):
    return f"records_{ago(days):%Y%m%d_%H%M%S}"


@pytest.fixture
def url(postgres, monkeypatch):
    RecordStore(url := postgres.new_database()).add([])
    monkeypatch.setattr(pg, "_SMALL_BYTES", 1)
    return url


def rotate(url, *days):
    """As a gateway that keeps everything did, so many days ago."""
    with pg.Database(url).connected() as db:
        for age in days:
            RecordStore(url).add(named(f"of {age}", started_at=ago(age + 0.01)))
            pg.rotate(db, ago(age) - WEEK, ago(age))


def homes(url):
    return dict(sql(url, "SELECT record_id, tableoid::regclass::text FROM records"))


def partitions(url):
    listed = "SELECT inhrelid::regclass::text FROM pg_inherits ORDER BY 1"
    return [name for (name,) in sql(url, listed)]


def test_a_record_goes_where_its_time_belongs_and_only_once(url):
    store = RecordStore(url)
    store.add(early := named("early", started_at=ago(1)))
    rotate(url, 3, 2)
    times = {
        "1970": datetime(1970, 1, 1, tzinfo=UTC),
        "first": ago(3),
        "second": ago(1),
        "future": NOW.replace(year=2400),
    }
    records = [record(record_id=name, started_at=at) for name, at in times.items()]
    assert [store.add(records * 2), store.add([*records, *early])] == [4, 0]
    assert store.add([*records, *named("imported", started_at=ago(1))], "a file") == 1
    rotate(url, 1.5)  # "second" would now belong in another
    assert store.add(records) == 0
    outside = dict.fromkeys(("1970", "future", "early", "imported"), "records")
    assert homes(url).items() >= (outside | {"first": table(3), "second": table(2)}).items()
    assert [store.by_id(one.record_id) for one in records] == [[one] for one in records]
    assert store.period(Selection()) == (times["1970"], times["future"])


def test_retention_drops_whole_partitions_with_their_digests(url):
    rotate(url, 9, 8, 7.4, 6.9)
    store = RecordStore(url)
    store.add(named("imported", started_at=ago(8.5)), "a file")
    store.add(named("lingers", started_at=ago(7.3)))
    for hour in (hours := store.count_by_hour(None, None)):
        store.save_digest(hour, b"x")
    store.expire(Retention("g", WEEK.total_seconds()))
    assert partitions(url)[:-1] == [table(7.4)]
    assert held(url) == {"imported", "lingers", "of 6.9"}
    left = store.count_by_hour(None, None)
    assert len(hours) > len(left) and set(dict(store.digests(None, None))) == set(left)


def test_a_shorter_retention_does_not_wait_for_a_wide_partition(url):
    rotate(url, 6)
    RecordStore(url).add([*named("old", started_at=ago(2)), *named("new", started_at=ago(0.5))])
    RecordStore(url).expire(Retention("g", 86400))
    assert held(url) == {"new"}


def test_gateways_rotate_and_resend_at_once(url):
    records = [record(record_id=str(n), started_at=ago(n / 10)) for n in range(50)]

    def gateway(_):
        added = 0
        with pg.Database(url).connected() as db:
            for days in range(5, 0, -1):
                pg.rotate(db, ago(days) - WEEK, ago(days))
                added += RecordStore(url).add(records[10 * (days - 2) : 10 * days] or records[:10])
        return added

    RecordStore(url).add(named("first", started_at=ago(6)))
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(gateway, range(4))) == 50
    assert partitions(url) == [table(days) for days in range(5, 0, -1)]
    assert sql(url, "SELECT count(*) FROM records") == [(51,)]


def test_a_reader_postpones_a_drop_but_not_the_records(url, monkeypatch):
    monkeypatch.setattr(pg, "_PARTITION_LOCK_WAIT", "50ms")
    rotate(url, 10, 9)
    with psycopg.connect(url) as reader:
        reader.execute("SELECT count(*) FROM records")
        RecordStore(url).expire(Retention("g", WEEK.total_seconds()))
        assert table(10) in partitions(url) and held(url) == set()
    RecordStore(url).expire(Retention("g", WEEK.total_seconds()))
    assert len(partitions(url)) == 1


def test_max_size_bounds_the_files_without_a_vacuum(postgres, monkeypatch):
    store = RecordStore(url := bounded(postgres, "4MB"))
    store.add([])
    monkeypatch.setattr(pg, "_SMALL_BYTES", 200_000)
    sizes = (
        "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname ~ '^rec'"
    )
    with pg.Database(url).connected() as db:
        for step in range(24):
            start = ago(1) + timedelta(minutes=step)
            store.add([record(started_at=start, app=token_hex(600)) for _ in range(200)])
            cutoff = pg.fits_since(db) or start - WEEK
            pg.rotate(db, cutoff, start + timedelta(seconds=30))
            assert sql(url, sizes)[0][0] <= 4.2 * MB
    assert sql(url, sizes)[0][0] > 3 * MB and store.period(Selection())[1] == start
    store.expire(Retention("g", None))
    store.expire(Retention("g", None))
    assert sql(url, "SELECT pg_relation_size('records')") == [(0,)]  # its first rows have gone


def test_a_store_that_fills_half_its_max_size_stays_in_one_table(postgres, monkeypatch):
    store = RecordStore(url := bounded(postgres, "2MB"))
    store.add([record(app=token_hex(600)) for _ in range(700)])
    monkeypatch.setattr(pg, "_SMALL_BYTES", 1)
    store.expire(Retention("g", None))
    assert partitions(url) == [] and len(held(url)) == 700


async def test_a_large_released_store_keeps_its_file_its_views_and_its_users(
    postgres, monkeypatch, tmp_path
):
    monkeypatch.setattr(pg, "_SMALL_BYTES", 1)
    restore(FIRST_RELEASE, url := postgres.new_database())
    sql(url, f"CREATE USER analyst PASSWORD '{PASSWORD}'; CREATE VIEW ours AS TABLE records")
    sql(url, "GRANT SELECT, INSERT ON records, fleet_events, tailgate_schema TO analyst")
    file = sql(url, "SELECT pg_relation_filenode('records')")
    indexed = (
        "SELECT 1 FROM pg_index WHERE indexrelid = to_regclass('records_by_user') AND indisvalid"
    )
    RecordStore(url).add([])
    assert not sql(url, indexed)  # which would have kept the gateways waiting
    StoreWriter(path := tmp_path / "spool.db").close()
    (forwarder := Forwarder(url, path, Retention("g", 100 * 365 * 86400))).start()
    try:
        await eventually(lambda: sql(url, indexed))
    finally:
        stop(forwarder)
    RecordStore(url).expire(Retention("g", 100 * 365 * 86400))
    theirs = RecordStore(postgres.url(url.rpartition("/")[2], "analyst"))
    assert_whole(theirs, FIRST_RELEASE)
    assert RecordStore(url).add(named("owner's")) == theirs.add(named("theirs")) == 1
    assert (homes(url)["owner's"], homes(url)["theirs"]) == (*partitions(url), "records")
    assert sql(url, "SELECT count(*) FROM ours") == [(len(made(FIRST_RELEASE, "records")) + 2,)]
    assert theirs.incidents() == [] and sql(url, "SELECT pg_relation_filenode('records')") == file
    plan = "SET enable_seqscan = off; EXPLAIN SELECT * FROM records WHERE \"user\" = 'u'"
    with psycopg.connect(url) as db:
        steps = str(db.execute(plan).set_result(1).fetchall())
    assert "records_by_user" in steps and "_user_started_at_idx" in steps
