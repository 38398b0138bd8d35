import subprocess
import sys
from datetime import timedelta

import pytest
from msgspec.structs import replace

from tailgate.record import FleetEvent, Record
from tailgate.report import find
from tailgate.store.records import RecordStore
from tests.support.complaints import (
    MARKUP,
    START,
    stored,
    streamed,
    tailgate,
    tailgate_json,
    twenty_minutes,
)
from tests.support.records import record


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(*arguments):
    done = tailgate("explain", *arguments, "--tz", "UTC")
    assert done.code == 0, done.err
    return [" ".join(line.split()) for line in done.out.splitlines()]


def refused(at_s, **fields):
    failure = {"outcome": "upstream_error", "status": 429, "attempts": 1, "stream": True}
    return record(started_at=START + timedelta(seconds=at_s), **failure | fields)


def test_a_slow_request_is_set_beside_its_peers_and_gets_a_cause():
    stored("tailgate.db", *twenty_minutes())
    slow = tailgate_json("explain", "r300")
    (finding,) = slow["findings"]
    assert (slow["verdict"], finding["cause"]) == ("system", "slow_replica")
    assert finding["where"]["replica"] == "slow"
    assert slow["peers"]["tpot_ms"] == pytest.approx(10, rel=0.05)
    said = lines("r300")
    assert "stage time share peers" in said
    assert f"fix {finding['fix']}" in said
    assert tailgate_json("explain", "r301")["verdict"] == "normal"


def test_peers_did_as_much_work_on_the_same_model():
    wordy = [streamed(n, output_tokens=1001) for n in (100, 200, 300)]
    other_model = [streamed(n, output_tokens=1001, tpot_ms=1, model="x") for n in range(9)]
    it = streamed(601, request_id="it", output_tokens=1001)
    stored("tailgate.db", *twenty_minutes(), *wordy, *other_model, it)
    explained = tailgate_json("explain", "it")
    assert (explained["peers"]["requests"], explained["peers"]["decode_ms"]) == (3, 10_000)
    assert explained["verdict"] == "workload"


def test_it_shows_what_else_the_replica_did():
    restart = {"event_id": "e", "gateway": "g", "kind": "restarted", "pool": "p", "replica": "r"}
    stored(
        "tailgate.db",
        *twenty_minutes(),
        streamed(600, request_id="it", output_tokens=500),
        streamed(599, output_tokens=300, input_tokens=50_000),  # its prefill was over
        streamed(601, input_tokens=30_000, app=MARKUP, record_id="long"),
        streamed(603, input_tokens=30_000, cached_tokens=29_900),
        streamed(606, input_tokens=30_000),
        FleetEvent(at=START + timedelta(seconds=590), **restart),
        FleetEvent(at=START, **restart | {"event_id": "too early"}),
    )
    said = lines("it")
    assert any(s.startswith("beside 3 other requests on this replica, at most 2 at") for s in said)
    (prompt,) = [line for line in said if line.startswith("a long prompt")]
    assert (
        "\\x1b[2J, 30,000 uncached tokens, 1.00 s after this request began (record long)" in prompt
    )
    assert [line for line in said if "restarted at" in line] == [
        "fleet r restarted at 10:39:50, 10.00 s before this request began"
    ]


def test_the_clients_time_shows_what_was_lost_outside():
    stored("tailgate.db", *twenty_minutes(), streamed(601, request_id="it", output_tokens=96))
    said = lines("it", "--client-ms", "5000")
    assert any(line.startswith("outside the gateway 4.00 s 80%") for line in said)
    explained = tailgate_json("explain", "it", "--client-ms", "5s")
    assert (explained["outside_ms"], explained["verdict"]) == (4000, "system")
    below = "\n".join(lines("it", "--client-ms", "5"))
    assert "less than the gateway's own 1.00 s" in below
    assert "outside the gateway" not in below
    for bad in ("soon", "-5", "nan"):
        assert tailgate("explain", "it", "--client-ms", bad).code == 2


def test_a_repeated_id_shows_as_retries_and_the_costliest_try_is_explained():
    tries = [refused(600, request_id="it"), refused(600.6, request_id="it")]
    tries.append(streamed(604.7, request_id="it", output_tokens=96))
    stored("tailgate.db", *twenty_minutes(), *tries)
    explained = tailgate_json("explain", "it", "--client-ms", "5750")
    assert [each["pause_ms"] for each in explained["tries"]] == [None, 500, 4000]
    assert (explained["waited_ms"], explained["outside_ms"]) == (5700, 50)
    assert explained["record_id"] == tries[1].record_id
    assert explained["findings"][0]["cause"] == "rate_limited"
    for any_id in ("it", tries[2].record_id):
        assert "tries 2 client retries; the user waited 5.70 s in all" in lines(any_id)


def test_a_shared_trace_or_an_id_used_again_later_is_no_retry():
    slow = streamed(602, request_id="b", trace_id="t", output_tokens=900)
    stored(
        "tailgate.db",
        streamed(600, request_id="a", trace_id="t"),
        slow,
        streamed(9000, request_id="b", run="later"),
    )
    for any_id in ("t", "b"):
        explained = tailgate_json("explain", any_id)
        assert (len(explained["records"]), len(explained["tries"])) == (2, 1)
        assert explained["record_id"] == slow.record_id
        assert "retr" not in "".join(lines(any_id))
    assert len(tailgate_json("explain", "b", "--run", "later")["records"]) == 1
    assert tailgate("explain", "b", "--run", "never").code == 1


@pytest.mark.parametrize("others", [0, 50])
@pytest.mark.parametrize(
    "fields",
    [{}, {"total_ms": 0.0}, {"total_ms": 900.0, "output_tokens": 0}, {"ttft_ms": 90.0}],
    ids=str,
)
def test_records_with_few_fields_are_explained(fields, others):
    imported = [
        Record(record_id=f"i{n}", started_at=START, source="import", **fields)
        for n in range(1 + others)
    ]
    stored("tailgate.db", *imported)
    assert tailgate_json("explain", "i0", "--client-ms", "1000")["records"][0]["source"] == "import"
    assert any(line.startswith("verdict") for line in lines("i0", "--client-ms", "1000"))


def test_a_record_without_counts_among_full_ones_shows_no_nan():
    bare = record(request_id="it", started_at=START, total_ms=5000.0)
    stored("tailgate.db", bare, *twenty_minutes())
    assert tailgate_json("explain", "it")["peers"] is None
    assert " nan " not in " ".join(lines("it"))


def test_the_frame_is_bounded_yet_holds_the_neighbours_and_earlier_hours(monkeypatch):
    for name in ("_DURING", "_BEFORE", "_AFTER"):
        monkeypatch.setattr(find, name, 20)
    it, long_open = streamed(86_430), streamed(80_000, model="other", output_tokens=700_000)
    day = [streamed(60 * minute) for minute in range(1600)]
    store = RecordStore(str(stored("tailgate.db", it, long_open, *day)))
    frame = find.frame_around(store, it)
    assert frame.height < 130
    assert {it.record_id, long_open.record_id, day[1441].record_id} <= set(frame["record_id"])
    assert frame["started_at"].min() < it.started_at - timedelta(hours=12)


@pytest.mark.parametrize("asked", [("explain", "r300"), ("find", "--since", "2026-03-02")])
def test_the_terminal_loads_no_plotting_or_web_code(asked):
    stored("tailgate.db", *twenty_minutes())
    command = [sys.executable, "-X", "importtime", "-m", "tailgate", *asked]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "polars" in loaded
    assert not loaded & {
        "matplotlib",
        "scipy",
        "jinja2",
        "fastapi",
        "uvicorn",
        "aiohttp",
        "psycopg",
    }


def test_an_id_that_a_client_sends_with_everything_is_no_retry_and_fills_no_screens():
    same = [streamed(n, request_id="same", output_tokens=50 + n) for n in range(60)]
    stored("tailgate.db", *same)
    explained = tailgate_json("explain", "same")
    assert (len(explained["records"]), len(explained["tries"])) == (60, 1)
    assert explained["record_id"] == same[-1].record_id
    said = lines("same")
    assert sum(line.startswith("Request same") for line in said) == 20
    choice = f"record {same[-1].record_id}. Only 20 of its 60 records are shown."
    assert any(line.endswith(choice) for line in said)


def test_the_excess_is_divided_among_its_causes():
    twice = streamed(601, request_id="it", replica="slow", tpot_ms=40, queue_ms=6000)
    stored("tailgate.db", *twenty_minutes(), twice)
    explained = tailgate_json("explain", "it")
    claims = explained["claims_ms"]
    assert explained["healthy_ms"] + sum(claims.values()) == pytest.approx(twice.total_ms)
    assert explained["healthy_ms"] == pytest.approx(1040, rel=0.1)
    said = lines("it")
    assert any(line.startswith("time ") and line.endswith("% healthy") for line in said)
    assert any(line.endswith("% slow_replica") for line in said)


TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def agent_run():
    """10 s: a call, a tool, two calls at once of which one is queued, a tool, a long answer."""
    calls = {
        "plan": streamed(600, output_tokens=96),
        "search": streamed(602, output_tokens=96),
        "queued": streamed(602.5, output_tokens=96, queue_ms=2001),
        "answer": streamed(606, output_tokens=396),
    }
    return [replace(call, request_id=name, trace_id=TRACE) for name, call in calls.items()]


def test_a_trace_is_one_run_with_each_steps_cause_and_the_time_between():
    calls = agent_run()
    stored("tailgate.db", *twenty_minutes(), *calls)
    for any_id in (TRACE, TRACE.upper(), f"00-{TRACE}-00f067aa0ba902b7-01", "queued"):
        explained = tailgate_json("explain", any_id)
        assert explained["record_id"] == calls[2].record_id  # and not the longest
    run = explained["run"]
    assert (run["total_ms"], run["between_ms"]) == (10_000, 1500)
    assert [step["gap_ms"] for step in run["steps"]] == [0, 1000, 0, 500]
    assert [step["lost_ms"] for step in run["steps"]] == [
        None,
        None,
        pytest.approx(2000, 0.05),
        None,
    ]
    causes = [step["cause"] for step in run["steps"]]
    assert causes == [None, None, explained["findings"][0]["cause"], "long_output"]
    said = lines(TRACE)
    assert said[0].startswith("Run: 4 calls in 10.00 s: 8.50 s in calls and 1.50 s between them")
    assert sum(line.startswith("Request ") for line in said) == 1
    assert "This is about call 3 of the run's 4, which fared worst." in said


@pytest.mark.parametrize(
    ("any_id", "client_ms", "timed", "outside_ms"),
    [
        (TRACE, 10_200, "run", 200),
        (TRACE, 30_000, "run", 20_000),
        (TRACE, 5000, "run", -5000),
        ("plan", 10_200, "run", 200),
        ("plan", 9900, "run", -100),
        ("plan", 4500, "run", -5500),  # it reaches into the next two calls
        ("plan", 2000, "call", 1000),
        ("answer", 8000, "call", 4000),
    ],
)
def test_a_runs_other_calls_are_not_blamed_on_buffering(any_id, client_ms, timed, outside_ms):
    stored("tailgate.db", *twenty_minutes(), *agent_run())
    explained = tailgate_json("explain", any_id, "--client-ms", client_ms)
    assert (explained["client_timed"], explained["outside_ms"]) == (timed, outside_ms)
    causes = [finding["cause"] for finding in explained["findings"]]
    assert ("buffering" in causes) == (timed == "call")


@pytest.mark.parametrize(
    ("first", "second", "tries"),
    [
        ({}, {"at_s": 600.5}, 1),
        ({}, {"at_s": 603}, 1),
        ({"outcome": "upstream_error"}, {"at_s": 600.5}, 1),
        ({"outcome": "cancelled"}, {"at_s": 601}, 2),
        ({}, {"at_s": 600.5, "client_retry": 1}, 2),
    ],
    ids=str,
)
def test_calls_that_share_an_id_are_retries_only_if_something_says_so(first, second, tries):
    calls = streamed(600, request_id="it", **first), streamed(request_id="it", **second)
    stored("tailgate.db", *twenty_minutes(), *calls)
    explained = tailgate_json("explain", "it")
    assert (len(explained["tries"]), explained["run"] is None) == (tries, tries == 2)
