import bz2
import gzip
import json
import statistics
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.load.traces import TraceError, TraceRequest, read_trace

SHARED = Path(__file__).parents[3] / "shared" / "traces"
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2024-03-14 23:59:58.2500000,374,44\n2024-03-15 00:00:01.0000000,1396,109\n"
CSV_REQUESTS = [TraceRequest(0, 374, 44), TraceRequest(2.75, 1396, 109)]
JSONL = (
    '{"timestamp": 500, "input_length": 1100, "output_length": 50, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 2000, "input_length": 600, "output_length": 7, "hash_ids": [0, 3]}\n'
)
JSONL_REQUESTS = [TraceRequest(0, 1100, 50, (0, 1, 2)), TraceRequest(1.5, 600, 7, (0, 3))]
quick = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


def with_times(*times):
    return HEADER + "".join(f'"{time}",1,1\n' for time in times)


@pytest.mark.parametrize(("text", "requests"), [(CSV, CSV_REQUESTS), (JSONL, JSONL_REQUESTS)])
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.rstrip,
        str.upper,
        str.lower,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n") + "\x1a",
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace(",", " , "),
        lambda text: f"# März\n{text}# end\n".encode("cp1252"),
        lambda text: f"```text\n{text}```\n",
    ],
)
def test_however_it_was_saved(read, text, requests, save):
    assert read(save(text)) == requests


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        "sep=|\n" + CSV.replace(",", "|"),
        'Traffic, "March"\n,,\n' + CSV + ",,\n",
        CSV.replace("\n", ",,\n"),
        CSV + "Total,1770,153\n",
        CSV.replace("ContextTokens", '"context tokens"'),
        CSV.replace("1396", '"1,396"'),
        CSV.replace("1396", "1.396"),
        CSV.replace("1396", "1\u00a0396"),
        CSV.replace("1396", '"1,396.00"').replace("374", "374.0").replace("109", "1.09E+02"),
        ",GeneratedTokens,Note,Timestamp,ContextTokens\n"
        '0,109,"two\nlines",2024-03-15 00:00:01,1396\n1,44,,2024-03-14 23:59:58.25,374\n',
    ],
)
def test_csv_from_spreadsheets(read, text):
    assert read(text) == CSV_REQUESTS


def test_a_json_array(read):
    assert read(f"[{','.join(JSONL.splitlines())}]") == JSONL_REQUESTS


def test_files_that_were_joined(read):
    assert read(CSV.encode("utf-8-sig") * 2) == [CSV_REQUESTS[0]] * 2 + [CSV_REQUESTS[1]] * 2


@pytest.mark.parametrize(
    "times",
    [
        ("2024-03-14T23:59:58Z", "2024-03-15T01:00:01+01:00"),
        ("2024-03-14 23:59:58 UTC", "2024-03-14 18:30:01-0530"),
        ("2024-03-14 23:59:58 CET", "2024-03-14 23:00:01 UTC"),
        ("14/03/2024 23:59:58", "15/03/2024 00:00:01"),
        ("3/14/24 11:59:58 PM", "3/15/24 12:00:01 AM"),
        ("01/02/2024 11:59:58 am", "01/02/2024 12:00:01 pm"),  # one day: the order can't matter
        ("31.1.2024 23.59.58", "1.2.2024 0.00.01"),
        ("14-Mar-24 23:59:58", "15-Mar-24 00:00:01"),
        ("Thursday, March 14th, 2024 at 23:59:58", "Fri, 15 Mar 2024 00:00:01"),
        ("20240314 23:59:58", "2024/03/15 00:00:01"),
        ("1710460798", "1710460801000"),
    ],
)
def test_date_spellings(read, times):
    assert [request.at_s for request in read(with_times(*times))] == [0, 3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (with_times("01/02/2024 23:59:58", "02/02/2024 00:00:01"), "line 3: the order of day"),
        (with_times("13/02/2024 10:00:00", "02/14/2024 10:00:00"), "line 3: .* unlike the others"),
        (with_times("2024-02-30 10:00:00"), "line 2: .* not a date and time"),
        (with_times("2024-03-14 10:00:00", "2024-03-14 10:00:00Z"), "line 3: .* time zone"),
        (with_times("2024-03-14 10:00:00 IST"), "line 2: .* not a date and time"),
        (with_times("2024-03-14 24:00:00"), "line 2: .* not a date and time"),
        (with_times("3/14/2024 23:59"), "line 2: .* has no seconds"),
        (with_times("59:58.3"), "line 2: .* not a date and time"),
        (with_times("45365.583"), "line 2: .* a spreadsheet's days"),
        (HEADER + "2024-03-14 10:00:00,1.000,5\n", "line 2: .* decimals or a thousands separator"),
        (CSV.replace("1396", "1,396"), "line 3: there are more cells"),
        (CSV.replace("1396", '"13\n96"'), "line 3: ContextTokens"),
        (CSV.replace("374", '"374'), "line 2: a quotation mark"),
        (CSV.replace("374", "37.4"), "line 2: ContextTokens is '37.4'"),
        (CSV.replace("374", "-374"), "line 2: ContextTokens"),
        (CSV.replace("374", "1710460798"), "line 2: ContextTokens"),
        ("Title\n\n" + CSV.replace(",109", ""), "line 5: there are 2 cells"),
        (CSV.replace(",109", ","), "line 3: GeneratedTokens is ''"),
        (CSV.replace("44\n", "44\nTotal,374,44\n"), "line 3: 'Total'"),
        (CSV + "########,17,15\n", "line 4: '########'"),
        (CSV.replace("Tokens\n", "Tokens,timestamp\n"), "line 1: TIMESTAMP is given twice"),
        (CSV.replace("Generated", "Made"), "line 1: GeneratedTokens is missing"),
        (CSV.removeprefix(HEADER), "neither .* CSV with a header row"),
        (JSONL[:-9], "line 2: .* not a whole JSON object"),
        (JSONL.replace("hash_ids", "hashes"), "line 1: hash_ids is missing"),
        (JSONL.replace("7,", '7, "Timestamp": 1,'), "line 2: timestamp is given twice"),
        (JSONL.replace("2000", "NaN"), "line 2: timestamp is nan"),
        (JSONL.replace("2000", '"2.000"'), "line 2: timestamp is '2.000'"),
        (JSONL.replace("7,", "true,"), "line 2: output_length is True"),
        (JSONL.replace("7,", "7.5,"), "line 2: output_length is 7.5"),
        (JSONL.replace("[0, 3]", "[0, null]"), "line 2: hash_ids holds None"),
        (JSONL.replace("[0, 3]", '"0 3"'), "line 2: hash_ids is '0 3', not a list"),
        (JSONL.replace("600", "32"), "line 2: 2 hash_ids don't fit"),
        (bz2.compress(CSV.encode()), "is compressed"),
        (HEADER, "holds no requests"),
        ("", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_read_is_named(read, text, words):
    with pytest.raises(TraceError, match=f"trace: .*{words}"):
        read(text)


def test_a_missing_file(tmp_path):
    with pytest.raises(TraceError, match=r"absent\.csv: cannot be read"):
        read_trace(tmp_path / "absent.csv")


def test_json_numbers_as_other_tools_write_them(read):
    text = JSONL.replace("1100", '"1100"').replace("600", "600.0").replace("0, 3", '"0", 3.0')
    assert read(text) == JSONL_REQUESTS


@quick
@given(
    start=st.datetimes(datetime(2000, 1, 1), datetime(2060, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
    rows=st.lists(st.tuples(st.integers(0, 3 * 10**8), st.integers(0, 10**6)), min_size=1),
    date=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%y/%m/%d", "%b %d %Y"]),
    clock=st.sampled_from(["%H:%M:%S.%f", "%I:%M:%S.%f %p"]),
)
def test_a_csv_is_read_exactly_or_called_ambiguous(read, start, rows, date, clock):
    rows.sort()
    text = HEADER + "".join(
        f"{start + timedelta(milliseconds=ms):{date} {clock}},{tokens},1\n" for ms, tokens in rows
    )
    try:
        assert read(text) == [TraceRequest((ms - rows[0][0]) / 1000, n, 1) for ms, n in rows]
    except TraceError as error:
        assert "is ambiguous" in str(error)
        assert date not in ("%Y-%m-%d", "%b %d %Y")


@quick
@given(st.lists(st.tuples(st.integers(0, 10**9), st.lists(st.integers(0, 2**64))), min_size=1))
def test_json_lines_round_trip_in_order_of_time(read, rows):
    lines = (
        {"timestamp": ms, "input_length": 512 * len(ids), "output_length": 1, "hash_ids": ids}
        for ms, ids in rows
    )
    ordered = sorted(rows, key=lambda row: row[0])
    assert read("\n".join(map(json.dumps, lines))) == [
        TraceRequest((ms - ordered[0][0]) / 1000, 512 * len(ids), 1, tuple(ids))
        for ms, ids in ordered
    ]


@settings(quick, max_examples=200)
@given(text=st.sampled_from([CSV, JSONL]), at=st.integers(0, 160), junk=st.binary(max_size=3))
def test_a_damaged_file_never_crashes_the_reader_or_loses_a_row(read, text, at, junk):
    data = text.encode()
    try:
        assert len(read(data[:at] + junk + data[at:])) == 2
    except TraceError as error:
        assert "trace: " in str(error)


@pytest.mark.parametrize(
    ("name", "count", "seconds", "median_input", "most_output"),
    [
        ("mooncake_conversation.jsonl", 12_031, 3537, 6909, 2000),
        ("azure_2023_conversation.csv", 19_366, 3502, 1020, 1000),
    ],
)
def test_the_published_traces(name, count, seconds, median_input, most_output):
    if not (SHARED / name).exists():
        pytest.skip(f"needs shared/traces/{name}")
    requests = read_trace(SHARED / name)
    assert (len(requests), round(requests[-1].at_s)) == (count, seconds)
    assert statistics.median(request.input_tokens for request in requests) == median_input
    assert max(request.output_tokens for request in requests) == most_output
