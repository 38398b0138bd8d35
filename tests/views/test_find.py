import shlex

import pytest
from msgspec.structs import replace

from tests.support.complaints import (
    MARKUP,
    stored,
    streamed,
    tailgate,
    tailgate_json,
    twenty_minutes,
)
from tests.support.events import chat_body
from tests.support.process import run

AROUND = ("find", "--around", "2026-03-02 10:40", "--tz", "utc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(*arguments):
    return [record["request_id"] for record in tailgate_json(*arguments)["records"]]


def test_a_minute_finds_what_overlapped_it_or_the_window_slowest_first():
    stored(
        "tailgate.db",
        streamed(0, request_id="long, from before", output_tokens=60_000),
        streamed(568, request_id="ended too early"),
        streamed(569.5, request_id="ended in the window"),
        streamed(659, request_id="late in the minute", output_tokens=500),
        streamed(691, request_id="began too late"),
    )
    assert found(*AROUND) == ["long, from before", "late in the minute", "ended in the window"]
    assert found(*AROUND, "--window", "0") == ["long, from before", "late in the minute"]
    limited = tailgate_json(*AROUND, "--limit", "1")
    assert (limited["requests"], len(limited["records"])) == (3, 1)
    assert limited["from"] == "2026-03-02T10:39:30.000000Z"


def test_each_is_marked_with_what_sets_it_apart():
    stored(
        "tailgate.db",
        *twenty_minutes(),
        streamed(601, request_id="queued", queue_ms=9000),
        streamed(602, request_id="wordy", output_tokens=800),
        streamed(603, request_id="stalled", tpot_ms=60, max_gap_ms=5000, stalls=1),
        streamed(604, request_id="refused", outcome="upstream_error", status=429),
    )
    records = tailgate_json(*AROUND, "--limit", "100")["records"]
    marks = {record["request_id"]: ", ".join(record["marks"]) for record in records}
    assert marks["queued"] == "9.00 s in the engine's queue, first token 181x usual"
    assert marks["wordy"].startswith(("answer 7.9x", "answer 8."))
    assert (marks["stalled"], marks["refused"]) == ("silent for 5.00 s", "upstream_error 429")
    assert marks["r300"].startswith(("each token 3.", "each token 4."))
    assert marks["r301"] == ""


def test_the_suggested_command_explains_the_slowest_and_names_stay_text():
    slowest = streamed(600, request_id=MARKUP, app=MARKUP, replica=MARKUP, queue_ms=9000)
    stored("my store.db", slowest, *twenty_minutes())
    out = tailgate(
        "find", "--around", "2 Mar 2026 7:40pm", "--tz", "asia/tokyo", "--records", "my store.db"
    ).out
    assert "19:39:30 to 19:41:30 Asia/Tokyo" in out
    assert (out.count("[red]\\x1b[2J"), "\x1b" in out) == (3, False)
    explained = tailgate(*shlex.split(out.splitlines()[-1])[1:]).out
    assert "2026-03-02 19:40:00.000 Asia/Tokyo" in explained
    assert slowest.record_id in explained


def test_without_a_zone_the_machines_is_used_and_named(monkeypatch):
    stored("tailgate.db", streamed(600, request_id="it"))
    monkeypatch.setenv("TZ", "America/New_York")
    assert "05:41:30 America/New_York" in tailgate("find", "--around", "2026-03-02 05:40").out
    assert found("find", "--around", "2026-03-02 05:40") == ["it"]


def test_when_nothing_is_found_it_says_what_the_store_covers():
    stored("tailgate.db", *twenty_minutes())
    covers = "tailgate.db covers 2026-03-02 10:30:00 to 10:49:58 UTC."
    assert covers in tailgate("find", "--around", "2026-03-01 10:40", "--tz", "UTC").out
    assert "Without the filters there would be 61." in tailgate(*AROUND, "--app", "other").out
    assert "holds no requests yet" in tailgate(*AROUND, "--records", stored("empty.db")).out


@pytest.mark.parametrize("key_in_variable", [False, True])
async def test_a_plain_name_finds_what_the_gateway_fingerprinted(harness, key_in_variable):
    env = {"TAILGATE_FINGERPRINT_KEY_ENV": "KEY", "KEY": "secret"} if key_in_variable else {}
    gateway = await harness.process("--upstream", (await harness.upstream()).url, env=env)
    await gateway.send(chat_body(user="zoë"), headers={"x-request-id": "a", "x-session-id": "s"})
    await gateway.send(headers={"x-request-id": "b", "x-tailgate-user": "bob"})
    (bobs,) = await gateway.stored("b")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        assert found("find", "--around", "now", "--window", "5m", "--user", "zoë") == ["a"]
        assert found("find", "--user", "zoë", "--session", "s") == ["a"]
        assert found("find", "--user", "bob", "--session", "s") == []
    assert found("find", "--user", bobs["user"]) == ["b"]


async def test_a_missing_key_is_said_and_never_made(tmp_path):
    stored("tailgate.db", streamed(600, request_id="imported", user="as it was logged"))
    done = await run(tmp_path, *AROUND, "--user", "alice")
    assert (done.code, "their key tailgate.db.key cannot be read" in done.err) == (2, True)
    assert found(*AROUND, "--user", "as it was logged") == ["imported"]
    assert found(*AROUND, "--user", "0" * 24) == []
    assert not (tmp_path / "tailgate.db.key").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "say when"),
        (("--around", "01/02/2026 10:40"), "--around: '01/02/2026 10:40': is ambiguous"),
        (("--around", "now", "--tz", "Mars"), "--tz: 'Mars' is no time zone"),
        (("--around", "now", "--window", "wide"), "--window: 'wide' is not a duration"),
        (("--since", "1h", "--until", "2h"), "--since '1h' is not before --until '2h'"),
        (("--around", "now"), "tailgate.db: no such store"),
    ],
)
def test_bad_input_exits_2_with_one_line(flags, message):
    done = tailgate("find", *flags)
    assert (done.code, done.err.count("\n"), message in done.err) == (2, 1, True)


def test_those_harmed_most_come_before_long_jobs_that_ran_well():
    jobs = [streamed(500 + n, app="batch", replica="jobs", output_tokens=20_000) for n in range(30)]
    waits = {f"waited {s} s": streamed(600 + s, queue_ms=1000 * s) for s in (9, 7, 5)}
    held_up = [replace(record, request_id=name) for name, record in waits.items()]
    stored("tailgate.db", *twenty_minutes(), *jobs, *held_up)
    listed = tailgate_json(*AROUND)
    records = listed["records"]
    assert [record["request_id"] for record in records[:3]] == list(waits)
    assert records[0]["lost_ms"] == pytest.approx(9000, rel=0.02)
    assert listed["harmed"] == 9
    assert [record["cause"] for record in records[3:9]] == ["slow_replica"] * 6
    assert (records[9]["app"], records[9]["cause"], records[9]["lost_ms"]) == ("batch", None, None)


def test_find_explain_and_the_report_give_one_cause_whatever_the_filter():
    stored("tailgate.db", *twenty_minutes())
    first = tailgate_json(*AROUND, "--replica", "slow")["records"][0]
    explained = tailgate_json("explain", first["record_id"])
    reported = tailgate_json("report", "--replica", "slow")["findings"][0]
    assert first["cause"] == explained["findings"][0]["cause"] == reported["cause"]
    assert first["lost_ms"] == pytest.approx(sum(explained["claims_ms"].values()), rel=0.01)


def test_a_range_is_searched_as_it_is():
    stored("tailgate.db", *twenty_minutes())
    listed = tailgate_json("find", "--around", "2026-03-02 10:40-10:45", "--tz", "utc")
    assert (listed["from"][11:19], listed["to"][11:19]) == ("10:40:00", "10:45:00")
    assert listed["requests"] == 151


def test_a_search_reads_a_bounded_number_and_says_so(monkeypatch):
    stored("tailgate.db", *twenty_minutes())
    monkeypatch.setattr("tailgate.report.find._MOST_SEARCHED", 100)
    for when in ("--around", "--since"):
        listed = tailgate_json("find", when, "2026-03-02", "--tz", "utc")
        assert listed["summary"].startswith("100 requests from 2026-03-02 10:46:40 to 10:49:58")
        assert listed["summary"].endswith("narrow it to see earlier ones.")
