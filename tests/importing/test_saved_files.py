"""Logs as people save them read like clean ones, or the ambiguity is named."""

import gzip
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.config import ConfigError
from tailgate.importing.importer import Hints, read_log

CLEAN = "app,output_tokens,total_ms\nTotal,1200,2345.5\ncafé,30,410\nb,70,900\n"
READ = [("Total", 1200, 2345.5), ("café", 30, 410), ("b", 70, 900)]
OBJECTS = [dict(zip(("app", "output_tokens", "total_ms"), row, strict=True)) for row in READ]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)
SAVED = {
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "cp1252 after much ASCII": ("# \n" + CLEAN)
    .replace("\nc", "\n" * 70_000 + "c")
    .encode("cp1252"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
    "german": "app;output_tokens;total_ms\nTotal;1.200;2.345,5\ncafé;30;410\nb;70;900",
    "french": "app;output_tokens;total_ms\nTotal;1\u202f200;2 345,50\ncafé;30;410\nb;70;900",
    "thousands": CLEAN.replace("1200,2345.5", '"1,200","2,345.50"'),
    "title": "sep=,\nLatency, March,,\n\n" + CLEAN.replace("\nb", "\n,,\n\nb"),
    "totals": CLEAN + "Sum:,1300,3655.5\nExported by the portal\n",
    "bare totals": CLEAN + ",1300,3655.5\n",
    "joined": CLEAN.replace("\nb", "\n\ufeffapp,output_tokens,total_ms\nb"),
    "json lines": gzip.compress(JSON_LINES.encode()),
    "kubectl": JSON_LINES.replace("{", "[pod/a/b] 2026-03-01T10:00:00.1Z {"),
    "array": json.dumps(OBJECTS),
    "indented array": "// March\n" + json.dumps(OBJECTS, indent=2),
    "wrapped": json.dumps({"count": 3, "records": OBJECTS}),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_log_reads_like_the_clean_one(desk, form):
    assert desk.values(SAVED[form], "app output_tokens total_ms") == READ


@pytest.mark.parametrize(
    ("time", "flags"),
    [
        ("2026-03-14 11:00:05.250+01:00", ()),
        ("14.03.2026 10:00:05,25", ()),
        ("3/14/2026 10:00:05.25 AM", ()),
        ("Sat, 14 Mar 2026 10:00:05.25 GMT", ()),
        ("14/Mar/2026:11:00:05.25 +0100", ()),
        ("2026-03-14 11:00:05.25 +0100 UTC", ()),
        ("2026-03-14 06:00:05.25", ("--tz", "America/New_York")),
        ("14/03/26 10:00:05.25", ("--date-order", "dmy")),
        ("1773482405.25", ()),
        ("1773482405250", ()),
        ("1773482405250000000", ()),
        ("46095.4167274306", ("--map", "started_at=time:days")),
    ],
)
def test_spellings_of_a_time(desk, time, flags):
    log = f"time;output_tokens;total_ms\n{time};7;1\n"
    assert desk.values(log, "started_at", *flags) == [("2026-03-14T10:00:05.250000Z",)]


def test_one_date_settles_the_order_of_the_others_and_the_time_may_have_its_own_column(desk):
    log = "Date,Time,output_tokens,total_ms\n01/02/2026,10:00:00,7,1\n13/02/2026,10:00,7,1\n"
    assert [at[:10] for (at,) in desk.values(log, "started_at")] == ["2026-02-01", "2026-02-13"]


@pytest.mark.parametrize(
    ("rows", "words", "flags", "field", "value"),
    [
        (
            "time;output_tokens;total_ms\n01/02/2026 10:00;7;1",
            "'01/02/2026 10:00' is ambiguous; pass --date-order dmy or --date-order mdy",
            ("--date-order", "mdy"),
            "started_at",
            "2026-01-02T10:00:00.000000Z",
        ),
        ("output_tokens;total_ms\n7;1,234", "'1,234'", ("--decimal", ","), "total_ms", 1.234),
        ("output_tokens;total_ms\n7;1.234", "--decimal", ("--decimal", ","), "total_ms", 1234),
        (
            "output_tokens,total_ms\n7,2.310",
            "'2.310', which has either decimals or a thousands separator",
            ("--decimal", ","),
            "total_ms",
            2310,
        ),
        (
            "ts;output_tokens;total_ms\n12;7;1",
            "--map started_at=ts:s",
            ("--map", "started_at=ts:s"),
            "started_at",
            "1970-01-01T00:00:12.000000Z",
        ),
    ],
)
def test_an_ambiguity_is_named_and_a_flag_settles_it(desk, rows, words, flags, field, value):
    refusal = desk.refusal(rows, "--skip-bad-rows")
    assert "line 2: " in refusal
    assert words in refusal
    assert desk.values(rows, field, *flags) == [(value,)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (b"PK\x03\x04....", "save it as CSV"),
        (b"PAR1....", "Parquet file that cannot be read"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        ("1,2\n3,4\n", "header row"),
        (CLEAN + "c,70", "line 5: there are 2 cells"),
        (CLEAN.replace("café", '"café'), "line 3: a quotation mark"),
        ('prompt,output_tokens,total_ms\n"a\nb",1,1\nc,x,1\n', "line 4: output_tokens is 'x'"),
        (JSON_LINES + '{"app": "c', "line 4: this is not a whole JSON object"),
        (json.dumps([*OBJECTS, {"total_ms": "x"}], indent=0), "line 17: total_ms is 'x'"),
    ],
)
def test_a_broken_file_is_named(desk, content, words):
    assert words in desk.refusal(content)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text('01.,:-e sTZ/\0"', max_size=9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("app"), inner),
    max_leaves=2,
)
KEYS = st.sampled_from(["ts", "total_ms", "status", "app", "stream", "gaps", "cost", "end_time"])


@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=3), st.booleans())
def test_odd_values_are_read_or_counted_but_never_crash(rows, as_csv):
    rows = [{"output_tokens": 1, "total_ms": 1} | row for row in [{}, *rows]]
    text = "\n".join(map(json.dumps, rows))
    if as_csv:
        text = "\n".join(";".join(map(str, row)) for row in [rows[-1], *map(dict.values, rows)])
    with TemporaryDirectory() as folder:
        (path := Path(folder, "log")).write_text(text)
        try:
            log = read_log(path, Hints(skip_bad_rows=True))
        except ConfigError as error:
            assert str(error).startswith(str(path))
        else:
            remarks = log.remarks
            assert log.rows + remarks.bad_rows + remarks.left_out.total() == len(rows)


@pytest.mark.parametrize(
    "time",
    [
        "Sat Mar 14 10:00:05 2026",
        "Sat Mar 14 11:00:05 CET 2026",
        "Sat Mar 14 11:00:05 +0100 2026",
        "2026-03-14 06:00:05 EDT",
        "3/14/2026 3:00:05 AM PDT",
        "20260314T100005Z",
        "20260314_100005",
        "1,773,482,405.00",
        "1.773.482.405",
        "1\u00a0773\u00a0482\u00a0405,0",
    ],
)
def test_times_as_date_prints_them_compact_or_with_a_named_zone(desk, time):
    log = f"time;output_tokens;total_ms\n{time};7;1\n"
    assert desk.values(log, "started_at") == [("2026-03-14T10:00:05.000000Z",)]


@pytest.mark.parametrize("time", ["2026-03-14", "10:00:05", "2026-03-14 10:00:05 IST"])
def test_a_column_of_unusable_times_can_be_done_without(desk, time):
    log = f"time;output_tokens;total_ms\n{time};7;1\n"
    assert "--map started_at= does without it" in desk.refusal(log)
    assert desk.values(log, "total_ms", "--map", "started_at=") == [(1,)]


@pytest.mark.parametrize("mark", ".,")
def test_seconds_that_all_have_three_decimals_are_not_thousands(desk, mark):
    log = f"output_tokens;Total time (s)\n7;1{mark}500\n7;12{mark}250\n"
    assert "--decimal" in desk.refusal(log + "7;987\n")
    assert desk.values(log, "total_ms") == [(1500,), (12250,)]


def test_all_that_is_missing_is_asked_for_at_once(desk):
    assert "--map output_tokens=COLUMN --map total_ms=COLUMN:ms" in desk.refusal("n,secs\n7,1\n")


def test_a_log_with_no_total_time_at_all_is_refused(desk):
    assert "no row has a total time" in desk.refusal("output_tokens,total_ms\n7,\n8,\n")


def test_another_code_page_is_named_and_a_guess_at_one_is_said(desk):
    log = "app;output_tokens;total_ms\n{};7;1"
    assert "--encoding" in desk.refusal(log.format("カスタマー").encode("shift_jis"))
    assert "read as cp1252" in desk.take(log.format("Банк").encode("cp1251"), "--dry-run").text
    assert desk.values(log.format("Банк").encode("cp1251"), "app", "--encoding", "cp1251") == [
        ("Банк",)
    ]


def test_a_comma_in_a_name_is_no_delimiter_among_semicolons(desk):
    log = "app;output_tokens;Total time, s\na;7;1,5\n"
    assert desk.values(log, "app total_ms") == [("a", 1500)]
