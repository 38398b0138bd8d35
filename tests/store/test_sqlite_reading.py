"""Reading files as they are found: old, copied, read-only, changed by hand, or in use."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tailgate.errors import StoreError
from tailgate.frame import SCHEMA
from tailgate.store import frames, schema, sqlite
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.store.sqlite import StoreWriter
from tests.store.test_store import query, written
from tests.support.records import record

ALL = Selection()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.db"


def test_a_store_of_format_1_is_read_as_it_is_and_migrated_by_a_writer(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((Path(__file__).parent / "format_1.sql").read_text())
    store = RecordStore(str(path))

    def contents():
        first, last = store.period(ALL)
        open_then = store.overlapping(first, last, ALL, ["request_id", "outcome"]).rows()
        return open_then, store.by_id("streamed"), store.events(None, None)

    requests, (streamed,), events = before = contents()
    assert requests == [("streamed", "ok"), ("whole", "ok"), ("refused", "rejected")]
    assert (streamed.output_tokens, streamed.app, streamed.stream) == (5, "loans", True)
    assert "joined" in [event.kind for event in events]
    assert query(path, "PRAGMA user_version") == [(1,)]
    written(path)
    assert query(path, "PRAGMA user_version") == [(len(schema.SQLITE_MIGRATIONS),)]
    assert contents() == before


@pytest.mark.parametrize("exact_up_to", [0, 1000])
@pytest.mark.parametrize("rows", ["rowid = 2", "rowid % 2 = 0", "true"])
def test_odd_values_become_null_and_types_hold(path, monkeypatch, exact_up_to, rows):
    monkeypatch.setattr(frames, "_EXACT_UP_TO", exact_up_to)
    written(path, *(record(record_id=str(n), output_tokens=7) for n in range(1, 200)))
    query(
        path,
        "UPDATE records SET total_ms = 'n/a', ttft_ms = 9e999, cost = -9e999, output_tokens = 1.5, "
        "input_tokens = 'a,''b', stream = 'maybe', has_tools = 2, app = CAST(x'61ff' AS TEXT), "
        "queue_ms = -9e999, kv_usage = 'full', replica_age_s = x'00', "
        f"run = x'62', gaps = '[', outcome = 'fine', source = NULL WHERE {rows}",
    )
    store = RecordStore(str(path))
    frame = store.frame(ALL)
    assert dict(frame.schema) == SCHEMA and frame.height == 199
    odd = frame.row(1, named=True)
    for name in ("total_ms", "ttft_ms", "cost", "output_tokens", "input_tokens", "stream"):
        assert odd[name] is None
    assert odd["queue_ms"] is odd["kv_usage"] is odd["replica_age_s"] is None
    assert (odd["has_tools"], odd["app"], odd["run"], odd["model"]) == (True, "a\ufffd", "b", "m")
    assert frame["output_tokens"][0] == (None if rows == "true" else 7)
    (found,) = store.by_id("2")
    assert (found.model, found.total_ms, found.gaps) == ("m", None, None)


def test_times_in_other_spellings_are_read_and_one_that_is_no_time_is_named(path, caplog):
    written(path)
    spellings = ("2026-03-01 12:00:02", "2026-03-01T13:00:01+01:00", "2026-03-01T12:00:00Z", "soon")
    for text in spellings:
        query(path, f"INSERT INTO records (record_id, started_at) VALUES ('{text}', '{text}')")
    found = RecordStore(str(path)).frame(ALL)["started_at"].to_list()
    assert found == [datetime(2026, 3, 1, 12, 0, second, tzinfo=UTC) for second in range(3)]
    assert "left out 1 records whose started_at is no time" in caplog.text


def test_lookups_use_indexes(path, monkeypatch):
    written(path, one := record())
    statements, connect = [], sqlite._connect

    def traced(path):
        (db := connect(path)).set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite, "_connect", traced)
    store, now = RecordStore(str(path)), one.started_at
    store.overlapping(now, now, ALL)
    store.period(Selection(model="m"))
    store.frame(Selection(model="m", until=now + timedelta(1)), latest=5)
    store.frame(Selection(user="u"))
    list(store.batches(Selection(since=now)))
    store.count_by_hour(None, None)
    store.by_id("x")
    store.by_traces(["x"])
    asked = [text for text in statements if " records " in text]
    steps = [row[3] for text in asked for row in query(path, f"EXPLAIN QUERY PLAN {text}")]
    assert not [step for step in steps if step.startswith("SCAN records")]
    for index in ("long_records", "by_model", "by_trace", "by_request", "by_user"):
        assert any(index in step for step in steps)


def test_a_slow_reader_does_not_keep_the_log_from_being_emptied(path, monkeypatch):
    monkeypatch.setattr(frames, "_CHUNK", 2)
    with closing(StoreWriter(path)) as writer:
        writer.write([record() for _ in range(6)])
        batches = RecordStore(str(path)).batches(ALL)
        next(batches)
        writer.write([record()])
        assert query(path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
        assert [batch.height for batch in batches] == [2, 2]


def test_a_copy_without_its_log_has_the_older_records_or_says_what_is_missing(path, tmp_path):
    with closing(StoreWriter(path)) as writer:
        writer.write([record()])
        with pytest.raises(StoreError, match=r"is empty.*needs early\.db-wal"):
            RecordStore(str(shutil.copy(path, tmp_path / "early.db"))).frame(ALL)
        writer._db.execute("PRAGMA wal_checkpoint")
        writer.write([record()])
        assert RecordStore(str(shutil.copy(path, tmp_path / "late.db"))).frame(ALL).height == 1


def test_a_cut_off_file_and_a_folder_get_a_message(path, tmp_path):
    written(path, *(record() for _ in range(500)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(StoreError, match=r"cannot be read as a tailgate store: .* malformed"):
        RecordStore(str(path)).frame(ALL)
    with pytest.raises(StoreError, match="no such store"):
        RecordStore(str(tmp_path)).frame(ALL)
    with pytest.raises(StoreError, match="name too long"):
        RecordStore("a" * 300).frame(ALL)


def test_a_store_in_a_read_only_folder_is_read_and_left_alone(path, monkeypatch):
    written(path, record())
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # root may write anywhere
    assert RecordStore(str(path)).frame(ALL).height == 1
    assert list(path.parent.iterdir()) == [path]


def test_psycopg_is_loaded_only_for_postgresql():
    code = (
        "import sys, tailgate.runtime.process, tailgate.store.records as r; r.RecordStore('t.db');"
        "sys.exit('psycopg' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
