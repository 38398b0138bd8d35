"""What a foreign log's rows become."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

from tailgate.gateway.headers import Pseudonyms
from tailgate.importing.tables import ROWS_AT_ONCE
from tailgate.store.records import RecordStore
from tailgate.telemetry.exporters import access_line
from tests.support.commands import tailgate
from tests.support.records import record

BARE = "output_tokens,total_ms\n"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_without_timestamps_the_order_is_kept_and_times_are_plainly_made_up(desk):
    ran = desk.take(BARE + "30,900\n10,300\n")
    assert "times are made up" in ran.text
    assert ran.text.endswith("Next: tailgate report\n")
    first, second = ({k: v for k, v in row.items() if v is not None} for row in desk.stored())
    assert first | {"record_id": ""} == {
        "record_id": "",
        "started_at": "1970-01-01T00:00:00.000000Z",
        "source": "import",
        "outcome": "ok",
        "cache": "unknown",
        "output_tokens": 30,
        "total_ms": 900,
    }
    assert second["output_tokens"] == 10


@pytest.mark.parametrize("time", ["", "2026-03-01T10:00:00Z,"])
def test_importing_again_adds_only_new_rows_though_equal_rows_are_two_requests(desk, time):
    log = ("ts," if time else "") + BARE + f"{time}10,300\n" * 2
    assert "Added 2 records" in desk.take(log).text
    resaved = log.replace("\n", "\r\n").replace(",", ";").replace(";300", ";300,0")
    assert "Added 0 records" in desk.take(resaved.encode("utf-8-sig"), name="copy.csv").text
    assert "Added 1 record to tailgate.db; 2 already" in desk.take(log + f"{time}10,300\n").text


def test_a_key_that_appears_as_the_log_grows_changes_no_earlier_row(desk):
    row = {"ts": 1772359200, "output_tokens": 3, "ttft_ms": 1, "total_ms": 9}
    desk.take(lines(row))
    assert "Added 1 record" in desk.take(lines(row, row | {"tpot_ms": 4, "outcome": "ok"})).text


def test_two_logs_of_bare_numbers_keep_the_rows_they_share(desk):
    desk.take(BARE + "1,100\n10,300\n")
    assert "Added 2 records" in desk.take(BARE + "2,200\n10,300\n").text


def test_row_numbers_are_not_taken_for_record_ids(desk):
    desk.take("record_id," + BARE + "1,1,100\n")
    assert "Added 1 record" in desk.take("record_id," + BARE + "1,2,200\n").text


@pytest.mark.parametrize(
    ("header", "cell", "flags"),
    [
        ("Output Tokens,TOTAL MS", "1500", ()),
        ("completion_tokens,latency_ms", "1500", ()),
        ("completionTokens,durationSeconds", "1.5", ()),
        ("generated tokens,Total time (s)", "1.5", ()),
        ("output_tokens,elapsed [µs]", "1500000", ()),
        ("output_tokens,latency", "1.5s", ()),
        ("output_tokens,latency", "00:00:01.500", ()),
        ("output_tokens,latency\ntokens,s", "1.5", ()),
        ("n,Dauer (s)", "1.5", ("--map", "total_ms=dauer (s)", "--map", "output_tokens=n")),
        ("output_tokens,time", "1.5", ("--map", "total_ms=time:s")),
    ],
)
def test_names_and_units(desk, header, cell, flags):
    assert desk.values(f"{header}\n7,{cell}\n", "output_tokens total_ms", *flags) == [(7, 1500)]


@pytest.mark.parametrize(
    ("log", "flags", "words"),
    [
        ("output_tokens,latency\n7,1500\n", (), "line 2: latency is '1500', which has no unit"),
        ("output_tokens,durations\n7,15\n", (), "--map total_ms=COLUMN:ms"),
        ("tokens,total_ms\n7,15\n", (), "--map output_tokens=COLUMN"),
        ("output_tokens,latency_ms,duration_s\n7,1,1\n", (), "both 'latency_ms' and 'duration_s'"),
        ("output_tokens,total_ms,Total MS\n7,1,2\n", (), "could be total_ms"),
        (BARE + "7,1\n", ("--map", "ttft_ms=first"), "there is no column 'first'"),
        (BARE + "7,1\n", ("--map", "latency=total_ms"), "did you mean total_ms"),
        (BARE + "7,1\n", ("--map", "app=prompt"), "never stored"),
        (BARE + "7,1\n", ("--set", "user=x"), "one of model"),
        (BARE + "7,1\n", ("--set", "engine=openai"), "or is_provider=true"),
        (BARE + "7,1\n", ("--set", "is_provider=maybe"), "true or false"),
        ("ttft_ms," + BARE + "900,7,15\n", (), "line 2: its first token comes after its end"),
        (BARE + "7,1\n7.5,1\n", (), "line 3: output_tokens is '7.5', not a count"),
        (BARE + "7,1\n7,-1\n", (), "line 3: total_ms is '-1', not a duration"),
        ("ts," + BARE + "1772359200,7,1\n,7,1\n", (), "line 3: it has no time"),
    ],
)
def test_what_is_unknown_or_wrong_is_named(desk, log, flags, words):
    assert words in desk.refusal(log, *flags)


def test_a_late_bad_row_imports_nothing_unless_skipped(desk):
    log = BARE + "7,100\n" * (ROWS_AT_ONCE + 1) + "7,oops\n7,100,1\n"
    refusal = desk.refusal(log)
    assert f"line {ROWS_AT_ONCE + 3}: total_ms is 'oops'" in refusal
    assert "--skip-bad-rows" in refusal
    said = desk.take(log, "--skip-bad-rows", "--dry-run").text
    assert f"Read {ROWS_AT_ONCE + 1:,} requests" in said
    assert "Skipped 2 bad rows" in said
    assert not Path("tailgate.db").exists()


def test_no_content_is_stored_or_shown_and_people_are_fingerprints(desk):
    secret = "the SECRET plan"
    content = ("prompt", "response", "template", "thinking", "prefix", "error", "error_reason")
    row = dict.fromkeys(content, secret) | {"messages": [{"content": secret}], "choices": [secret]}
    row |= {"user": "SECRET@bank", "session_id": 7, "usage": {"completion_tokens": 5}}
    ran = desk.take(lines(row | {"latency_ms": 9, "stream": "stdout", "source": "web"}))
    assert "Ignored, and not stored: prompt, response, template, thinking, prefix" in ran.text
    assert "SECRET" not in ran.text
    assert not any(b"SECRET" in path.read_bytes() for path in Path().glob("tailgate.db*"))
    names = Pseudonyms(Path("tailgate.db.key").read_bytes().strip())
    (stored,) = desk.stored()
    assert (stored["user"], stored["session"]) == (names.of("SECRET@bank"), names.of("7"))
    assert (stored["outcome"], stored["source"]) == ("upstream_error", "import")


def test_a_prompt_in_the_wrong_column_is_not_quoted(desk):
    assert "SECRET" not in desk.refusal(BARE + "7,1\n7,tell me all about the SECRET plan now\n7,1")


def test_the_fingerprint_key_may_come_from_a_variable(desk, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    monkeypatch.setenv("TAILGATE_FINGERPRINT_KEY_ENV", "KEY")
    assert desk.values("user," + BARE + "ann,7,1\n", "user") == [(Pseudonyms(b"k").of("ann"),)]
    assert not Path("tailgate.db.key").exists()


def test_the_status_sets_the_outcome(desk):
    statuses = ["200", "400", "429", "503 Service Unavailable", "499", "Success", "timeout", "-"]
    log = "status_code," + BARE + "".join(f"{status},7,1\n" for status in statuses)
    assert desk.values(log, "status outcome") == [
        (200, "ok"),
        (400, "client_error"),
        (429, "upstream_error"),
        (503, "upstream_error"),
        (499, "cancelled"),
        (None, "ok"),
        (None, "response_timeout"),
        (None, "ok"),
    ]


def test_only_what_follows_exactly_is_derived(desk):
    log = (
        "total_ms,ttft_ms,output_tokens,input_tokens,cached_tokens,reasoning_tokens,status\n"
        "1100,100,11,100,50,,200\n1100,100,11,100,49,5,200\n1100,N/A,11,100,null,,200\n"
        "1100,100,1,,,,200\n1100,100,11,,,,500\n"
    )
    assert desk.values(log, "decode_ms tpot_ms cache") == [
        (1000, 100, "hit"),
        (1000, None, "miss"),
        (None, None, "unknown"),
        (1000, None, "unknown"),
        (None, None, "unknown"),
    ]


def test_start_and_end_give_the_total_and_anthropics_input_gains_its_cache(desk):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5}
    log = lines({"startTime": 1772359200.25, "endTime": "2026-03-01T10:00:02Z", "usage": usage})
    fields = "total_ms input_tokens cache model"
    assert desk.values(log, fields, "--set", "model=m") == [(1750, 100, "hit", "m")]


def test_parquet_with_its_own_types(desk):
    row = {"ts": datetime(2026, 3, 1, 10), "latency": timedelta(seconds=1.5)}  # noqa: DTZ001
    pl.DataFrame([row | {"usage": {"completion_tokens": 7}, "status": 429.0}]).write_parquet("p")
    fields = "started_at total_ms output_tokens status"
    assert desk.values(Path("p").read_bytes(), fields, "--tz", "Europe/Paris") == [
        ("2026-03-01T09:00:00.000000Z", 1500, 7, 429)
    ]


def test_the_access_log_keeps_its_ids(desk):
    served = record(request_id="r1", ttft_ms=10.0, output_tokens=5, outcome="truncated", status=200)
    log = b"2026-03-01 10:00:00,001 INFO tailgate.cli: serving\n" + access_line(served)
    assert desk.values(log, "record_id request_id outcome tpot_ms") == [
        (served.record_id, "r1", "truncated", None)
    ]
    RecordStore("own.db").add([served])
    assert "Added 0 records" in tailgate("import", "log.csv", "--records", "own.db").text


def test_a_column_or_a_flag_says_what_served_the_requests(desk):
    log = "engine,is_provider,output_tokens,total_ms\nsglang,true,7,1\n,,7,2\n"
    flags = ("--set", "engine=vllm", "--set", "is_provider=False")
    assert desk.values(log, "engine is_provider", *flags) == [("sglang", True), ("vllm", False)]
