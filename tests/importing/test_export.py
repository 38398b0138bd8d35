import csv
import json
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.errors import StoreError
from tailgate.frame import SCHEMA, to_frame
from tailgate.importing.importer import Hints, read_log
from tailgate.record import COLUMNS, FailedAttempt
from tailgate.store.records import RecordStore, export_records
from tests.support.commands import tailgate
from tests.support.records import record

START = datetime(2026, 3, 1, 10, 0, 0, 123456, UTC)
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =cmd|' /C calc'!A0"]
NAMES = [*FORMULAS, "", None, "null", "N/A", "'", "'=1", ' a,"b";\r\nc ', "é\u2028", "007", "Total"]
FULL = {
    "replica_labels": {"zone": "=a", "app": "b"},
    "failed_attempts": [FailedAttempt("r0", "reset", 1.5)],
    "prefix": [(16, "ab"), (32, "cd")],
    "gaps": [(1.0, 2.5)],
    "stream": False,
    "user": "3f2a",
    "source": "load",
    "outcome": "cancelled",
    "status": 200,
    "cache": "hit",
    "thinking": "auto",
    "cost": 1.2345678901234e-7,
    "ttft_ms": 1.234,
    "replica_age_s": 86400.001,
    "output_tokens": 0,
}


@pytest.fixture
def kept(desk):
    empty = {"failed_attempts": [], "replica_labels": {}}
    records = [
        record(started_at=START + timedelta(seconds=n), app=app, **(FULL if n % 2 else empty))
        for n, app in enumerate(NAMES)
    ]
    RecordStore("tailgate.db").add(records)
    return json.loads(json.dumps([one.to_json() for one in records]))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "A.CSV.GZ", "a[1].parquet"])
def test_an_export_imports_as_the_same_records(desk, kept, name):
    assert f"Exported {len(kept)} records" in tailgate("export", name).text
    assert tailgate("import", name, "--records", "new.db").code == 0
    assert desk.stored("new.db") == kept
    assert "Added 0 records" in tailgate("import", name).text


@settings(max_examples=25)
@given(st.lists(st.tuples(st.none() | st.text(), st.floats(0, 1e12)), min_size=1, max_size=5))
def test_any_text_and_number_survive_csv(values):
    frame = to_frame(record(app=app, run=app, total_ms=ms) for app, ms in values)
    with tempfile.TemporaryDirectory() as folder:
        export_records([frame], path := Path(folder, "a.csv"))
        assert pl.concat(read_log(path, Hints()).frames).rows() == frame.rows()


def test_each_format_has_the_records_fields(desk, kept):
    assert [list(row.items()) for row in desk.stored()] == [list(row.items()) for row in kept]
    tailgate("export", "a.parquet")
    assert pl.read_parquet("a.parquet").schema == SCHEMA


def test_a_formula_stays_text_in_csv(desk, kept):
    tailgate("export", "a.csv")
    with Path("a.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert tuple(rows[0]) == COLUMNS
    assert [row["app"] for row in rows[: len(FORMULAS)]] == ["'" + text for text in FORMULAS]


def test_filters_apply_and_an_empty_export_says_so(desk, kept):
    tailgate("export", "a.parquet", "--app", "007")
    assert pl.read_parquet("a.parquet")["app"].to_list() == ["007"]
    assert "none that match" in tailgate("export", "a.parquet", "--model", "other").text
    assert pl.read_parquet("a.parquet").shape == (0, len(COLUMNS))
    assert "Read 0" in tailgate("import", "a.parquet").text


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_failed_export_leaves_the_earlier_file(desk, name):
    def failing():
        yield to_frame([record()])
        raise StoreError("gone")

    desk.write("good", name)
    with pytest.raises(StoreError):
        export_records(failing(), Path(name))
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "good"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("link.csv", "is a store"), ("a.xlsx", "use .parquet"), ("no/a.csv", "cannot be written")],
)
def test_a_wrong_target_is_refused(desk, kept, name, cause):
    Path("link.csv").symlink_to("tailgate.db")
    ran = tailgate("export", name)
    assert (ran.code, cause in ran.text) == (2, True)
    assert desk.stored() == kept
