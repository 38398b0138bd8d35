"""Fingerprints stand in for cached counts that the engine doesn't give."""

import pytest
from msgspec.structs import replace

from tailgate.config import Settings
from tailgate.report import find
from tailgate.report.find import frame_around
from tailgate.report.hours import Reader
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.report.command import run
from tests.report.stores import story, write_store


def counted_in(every):
    return [
        replace(
            record,
            cached_tokens=None if n % every else record.cached_tokens,
            prefix=[(8000, "5ec2e75ec2e75ec2"), (16000, f"5ec2e7{n:010x}")],
        )
        for n, record in enumerate(story()[:100])
    ]


@pytest.mark.parametrize(
    ("every", "most", "read"), [(10, 100, True), (2, 100, False), (10, 99, False)]
)
def test_they_are_read_where_most_counts_are_missing(tmp_path, monkeypatch, every, most, read):
    monkeypatch.setattr(find, "MOST_PREFIXES", most)
    records = counted_in(every)
    store = RecordStore(str(write_store(tmp_path, records)))
    assert Reader(store, Selection(), Settings()).whole().frame["prefix"].count() == 100
    assert ("prefix" in frame_around(store, records[-1])) == read


def test_they_reach_no_report_that_leaves_the_building(tmp_path):
    store, page = write_store(tmp_path, counted_in(10)), tmp_path / "r.html"
    forms = [run(store, "--aggregate-only", *flags) for flags in (("--html", page), ("--json",))]
    for form in (*forms, page.read_text()):
        assert "R#1" in form
        assert "5ec2e7" not in form
