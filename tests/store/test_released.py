"""Stores that released gateways wrote open whole: every value is the one that the gateway had."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from tailgate.record import COLUMNS, FleetEvent, format_time
from tailgate.store import schema
from tailgate.store.forwarder import count_unsent
from tailgate.store.location import is_postgres
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.store.schema import POSTGRES_MIGRATIONS, RECORDS, from_row
from tailgate.store.sqlite import mark_of
from tests.real.postgres import sql
from tests.store.test_store import written
from tests.support.records import record

RELEASED = Path(__file__).parent / "released"
CURRENT = RELEASED / f"sqlite_{len(schema.SQLITE_MIGRATIONS)}_postgres_{len(POSTGRES_MIGRATIONS)}"
each_release = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda p: p.name)


def made(release, name):
    return [json.loads(line) for line in (release / f"{name}.jsonl").read_text().splitlines()]


def restore(release, url):
    if is_postgres(url):
        sql(url, (release / "postgres.sql").read_text())
    else:
        with closing(sqlite3.connect(url)) as db:
            db.executescript((release / "sqlite.sql").read_text())


def assert_same(found, expected):
    """Fields that came later are null."""
    for one, then in zip(found, expected, strict=True):
        assert json.loads(json.dumps(one)) == dict.fromkeys(one) | then


def assert_whole(store, release):
    records = made(release, "records")
    by_id = [found for one in records for found in store.by_id(one["record_id"])]
    assert_same([found.to_json() for found in by_id], records)
    exported = [row for batch in store.batches(Selection()) for row in batch.to_dicts()]
    assert_same([from_row(row).to_json() for row in exported[: len(records)]], records)
    events = [msgspec.structs.asdict(event) for event in store.events(None, None)]
    assert_same([e | {"at": format_time(e["at"])} for e in events], made(release, "events"))


@each_release
def test_it_is_read_as_it_is_and_again_once_written_to(release, store_url):
    restore(release, store_url)
    store = RecordStore(store_url)
    assert_whole(store, release)
    (last,) = store.by_id(made(release, "records")[-1]["record_id"])
    assert store.add([last, record(started_at=last.started_at.replace(year=2100))]) == 1
    assert_whole(store, release)


@each_release
def test_a_spool_still_knows_what_it_has_forwarded(release, tmp_path):
    restore(release, str(path := tmp_path / "spool.db"))
    written(path, record())
    with closing(sqlite3.connect(path)) as db:
        assert count_unsent(db, RECORDS, mark_of(db, RECORDS)) == 1


@pytest.mark.parametrize(
    ("name", "columns"), [("records", COLUMNS), ("events", FleetEvent.__struct_fields__)]
)
def test_todays_formats_have_a_fixture_that_fills_every_column(name, columns):
    rows = made(CURRENT, name)
    assert {key for row in rows for key, value in row.items() if value is not None} == set(columns)
