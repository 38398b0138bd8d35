"""`import` and `export` on a shared store."""

import json
from pathlib import Path

import pytest

from tests.importing.test_spans import document, served, span
from tests.real.postgres import PASSWORD, Postgres
from tests.support.complaints import stored, tailgate, twenty_minutes

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def server():
    with Postgres() as running:
        yield running


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(store):
    assert tailgate("export", "rows.jsonl", "--records", store).code == 0
    return [json.loads(line) for line in Path("rows.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_records_go_there_and_back_unchanged_and_once(server, name):
    shared, file = server.new_database(), stored("own.db", *twenty_minutes()[:50])
    tailgate("export", name, "--records", file)
    first, again = (tailgate("import", name, "--records", shared).out for _ in range(2))
    assert ("Added 50 records" in first, "Added 0 records" in again) == (True, True)
    assert PASSWORD not in first
    tailgate("export", f"back-{name}", "--records", shared)
    tailgate("import", f"back-{name}", "--records", "back.db")
    assert rows("back.db") == rows(shared) == rows(file)


def test_a_span_fills_its_record(server):
    shared = stored(server.new_database(), served("a"))
    Path("spans.json").write_text(document(span(5, "chatcmpl-a")))
    assert "of 1 stored record" in tailgate("import", "spans.json", "--records", shared).out
    assert [(row["queue_ms"], row["prefill_ms"]) for row in rows(shared)] == [(5, 100)]
