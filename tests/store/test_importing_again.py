"""A file that is imported again with other flags corrects its records."""

import gzip
import os
from pathlib import Path

import polars as pl
import pytest

from tailgate.importing.tables import Origin
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.support.commands import tailgate

HEADER = "ts,output_tokens,latency_ms,other\n"
ROWS = [f"2026-03-01 10:00:0{second},7,{100 + second},5\n" for second in range(4)]
PARIS = ("--tz", "Europe/Paris")


@pytest.fixture
def take(store_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def imported(rows, *flags, name="log.csv", saved=str.encode):
        (tmp_path / name).write_bytes(saved(HEADER + "".join(rows)))
        ran = tailgate("import", name, *flags, "--records", store_url)
        assert ran.code == 0, ran.text
        return ran.text

    return imported


def stored(url, column=pl.col("started_at").dt.hour()):  # noqa: B008
    return RecordStore(url).frame(Selection()).select(column).to_series().to_list()


@pytest.mark.parametrize(
    ("flags", "column", "value"),
    [
        (PARIS, pl.col("started_at").dt.hour(), 9),
        (("--set", "model=m"), "model", "m"),
        (("--map", "total_ms=other:s"), "total_ms", 5000),
        (("--map", "queue_ms=other:ms"), "queue_ms", 5),  # which leaves the IDs as they were
    ],
)
def test_corrected_flags_replace_the_records(store_url, take, flags, column, value):
    take(ROWS)
    assert "They replace 4 that were read from this file" in take(ROWS, *flags)
    assert "4 already there" in take(ROWS, *flags)
    assert stored(store_url, column) == [value] * 4


def test_the_file_may_have_grown_been_renamed_and_been_packed(store_url, take):
    take(ROWS[:2])
    take(ROWS[:3])
    take(ROWS, *PARIS, name="log.1.gz", saved=lambda text: gzip.compress(text.encode()))
    assert stored(store_url) == [9] * 4


def test_another_file_of_the_same_name_and_a_dry_run_replace_nothing(store_url, take):
    take(ROWS[:2])
    take(ROWS[:2], *PARIS, "--dry-run")
    take(ROWS[2:], *PARIS)
    assert stored(store_url) == [9, 9, 10, 10]


def test_a_pipe_and_parquet_are_known_again_too(store_url, take):
    def as_parquet(text):
        pl.read_csv(text.encode()).write_parquet("p")
        return Path("p").read_bytes()

    for flags in ((), PARIS):
        take(ROWS[:2], *flags, saved=as_parquet)
        reading, writing = os.pipe()
        with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
            pipe.write(HEADER + "".join(ROWS[2:]))
            pipe.close()
            assert (
                tailgate("import", f"/dev/fd/{reading}", *flags, "--records", store_url).code == 0
            )
    assert stored(store_url) == [9] * 4


@pytest.mark.parametrize("step", [1, 3, 100])
def test_a_files_beginning_is_known_however_it_arrives(step):
    def read(data, imports=()):
        origin = Origin(imports)
        for at in range(0, len(data), step):
            origin.see(data[at : at + step])
        return origin

    names = [read(data).name("") for data in (b"abcd", b"abcdefg", b"abXd", b"abcdefgh")]
    assert read(b"abcdefg", [*names, "by hand"]).read_otherwise("--tz") == names[:2]
