"""The SQL of deploy/bigquery. SQLGlot reads it as BigQuery's, and translates it for DuckDB."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import polars as pl
import pytest
import sqlglot
from polars.testing import assert_frame_equal
from sqlglot import exp

from tailgate.frame import to_frame
from tailgate.record import FailedAttempt
from tailgate.store.records import export_records
from tailgate.telemetry.exporters import FIELDS, access_line
from tests.support.records import record

FOLDER = Path(__file__).parents[2] / "deploy/bigquery"
START = datetime(2026, 3, 1, 10, tzinfo=UTC)


def fleet():
    """A request every 20 s for two hours. In the second hour, replica b is three times slower."""
    for n in range(360):
        tpot_ms = 30.0 if n >= 180 and n % 3 == 1 else 10.0
        yield record(
            request_id=f'it\'s "{n}" ü',
            started_at=START + timedelta(seconds=20 * n, microseconds=n),
            replica="abc"[n % 3],
            app="loans" if n % 4 else "faq",
            status=200,
            outcome="ok" if n else "cancelled",
            failed_attempts=[FailedAttempt("a", "reset", 1.5)],
            stream=True,
            limit=4,
            input_tokens=1000,
            cached_tokens=250 if n % 2 else None,
            output_tokens=100,
            tpot_ms=tpot_ms,
            total_ms=100 * tpot_ms,
        )


def run(db, name, **times):
    """The rows that each statement of the file gives."""

    def bind(node):
        if isinstance(node, exp.Parameter):
            return sqlglot.parse_one(f"TIMESTAMP '{times[node.name]}'", "bigquery")
        return node

    answers = []
    for statement in sqlglot.parse((FOLDER / name).read_text(), "bigquery"):
        assert not isinstance(statement, exp.Command)  # which is what SQLGlot can't read
        statement.set("properties", None)  # DuckDB has no partitions.
        answers.append(db.execute(statement.transform(bind).sql("duckdb")).fetchall())
    return answers


def rows(db, folder):
    db.execute(f"COPY (FROM tailgate.records ORDER BY started_at) TO '{folder}/rows.parquet'")
    return pl.read_parquet(folder / "rows.parquet")


def add_export(db, records, folder):
    export_records([to_frame(records)], path := folder / "records.parquet")
    db.execute(f"CREATE OR REPLACE TABLE tailgate.exported AS FROM '{path}'")
    run(db, "from_parquet.sql", since=START)


def add_log(db, records):
    """As Cloud Logging holds it: with floats for numbers, and among other programs' lines."""
    lines = [json.dumps(json.loads(access_line(one), parse_int=float)) for one in records]
    lines += [lines[0], None, '{"started_at": "soon", "status": "fine"}']
    db.execute(
        "CREATE OR REPLACE TABLE logs._AllLogs AS SELECT CAST($at AS TIMESTAMPTZ) AS timestamp, "
        "'stdout' AS log_id, CAST(unnest($lines) AS JSON) AS json_payload",
        {"at": str(START + timedelta(hours=2)), "lines": lines},
    )
    run(db, "from_access_log.sql", run_time=START + timedelta(hours=3))


@pytest.fixture
def db():
    offline = {"autoinstall_known_extensions": False, "threads": 1}
    with duckdb.connect(config=offline) as db:
        db.execute("SET timezone = 'UTC'; ATTACH ':memory:' AS tailgate; ATTACH ':memory:' AS logs")
        run(db, "records.sql")
        yield db


def test_overlapping_logs_and_exports_leave_each_request_once_and_whole(db, tmp_path):
    records = list(fleet())
    whole, logged = to_frame(records), ["started_at", *FIELDS]
    for some in (records[:200], records[100:]):
        add_log(db, some)
    assert_frame_equal(rows(db, tmp_path).select(logged), whole.select(logged))
    for some in (records[:200], records[100:]):
        add_export(db, some, tmp_path)
    add_log(db, records)
    assert_frame_equal(rows(db, tmp_path), whole)


def test_each_query_gives_its_answer_from_the_access_log_alone(db):
    add_log(db, list(fleet()))
    percentiles, slow_replicas, apps = run(db, "queries.sql", since=START)
    assert percentiles == [(START.date(), "m", 359, 1000, 3000)]
    assert slow_replicas == [(START + timedelta(hours=1), "m", "b", 60, 30, 10)]
    assert apps == [("loans", 270, 0, 270_000, 27_000, 25), ("faq", 90, 1, 90_000, 9000, None)]
