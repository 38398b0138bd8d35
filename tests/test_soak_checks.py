"""Each of the soak's checks passes on a sound run, and fails on a doctored one."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.__main__ import main
from benchmarks.soak import checks, clients
from benchmarks.soak.clients import Received, Seen
from benchmarks.soak.command import failures
from benchmarks.soak.faults import LANES, OVERFLOW, Fault
from benchmarks.soak.plans import BY_NAME, DECK_SIZE, DIALECTS, STREAMED_DIALECTS, Plan
from benchmarks.soak.runs import Held, Kill, Killed, Observed, is_owed_a_record
from benchmarks.soak.stage import Row
from tailgate.wire.dialect import Problem
from tailgate.wire.request import recognise

STORIES = {
    "whole": {"outcome": "ok"},
    "replica_error": {"outcome": "upstream_error"},
    "gateway_error": {"outcome": "first_token_timeout", "error_reason": "code"},
    "broken": {"outcome": "truncated", "error_reason": "code"},
    "left": {"outcome": "cancelled", "error_reason": "client_left"},
}
DETAILS = {
    "status_400": {"outcome": "client_error", "status": 400},
    "stops_reading": {"outcome": "cancelled", "error_reason": "client_not_reading"},
    "stops_uploading": {"outcome": "rejected", "error_reason": "upload_timeout", "replica": None},
    "leaves_in_upload": {"upload_ms": None},
    "leaves_queued": {"attempts": 0},
    "leaves_connecting": {"connect_ms": None},
    "leaves_before_head": {"status": None},
    "leaves_before_token": {"chunks": None},
    "leaves_after_finish": {"outcome": "ok", "error_reason": None},
}


def sound_run():
    """One request of each kind, whose marker is the kind's name."""
    seen, rows = [], []
    for name, kind in BY_NAME.items():
        row = Row(name, "", None, 200, "a", 1, kind.stream, *[1] * 8, started_at=100.0)
        row = row._replace(**STORIES[kind.sees] | DETAILS.get(name, {}))
        code = None if row.outcome == "cancelled" else row.error_reason
        finished = row.outcome == "ok"
        seen.append(Seen(name, kind, 100, 101, kind.sees, code, row.status, row.replica, finished))
        rows += [row] if is_owed_a_record(seen[-1]) else []
    names = (*(name for lane in LANES for name in lane), OVERFLOW)
    counts = {"sockets": 10, "descriptors": 27, "threads": 7, "tasks": 17}
    before, warm, after = (
        Held(requests, 10**8, 10**6, dict(counts), 900, {("replica", "a")})
        for requests in (500, 100_000, 200_000)
    )
    return Observed(
        seen=seen,
        faults=[Fault(name, 10, 20, hit=1) for name in names],
        spool=rows,
        postgres=list(rows),
        spans=Counter(row.request_id for row in rows),
        access_log=Counter(row.request_id for row in rows),
        dropped={"records": 0, "spans": 0, "access_log": 0},
        before=before,
        warm=warm,
        after=after,
        log="2026-01-01 10:00:00,000 WARNING tailgate: records: database or disk is full\n",
        exit_code=0,
    )


def client(name, **fields):
    def doctor(run):
        run.seen[:] = [replace(one, **fields) if one.marker == name else one for one in run.seen]

    return doctor


def stored(name, **fields):
    def doctor(run):
        for rows in (run.spool, run.postgres):
            rows[:] = [row._replace(**fields) if row.request_id == name else row for row in rows]

    return doctor


def setting(part, **fields):
    return lambda run: vars(getattr(run, part) if part else run).update(fields)


DOCTORED = {
    checks.every_request_ends: [client("stream", saw="unended")],
    checks.no_wrong_byte: [client("stream", saw="wrong_bytes")],
    checks.no_broken_stream_looks_complete: [
        client("ends_early", saw="hidden_break"),
        client("ends_early", code=None),
    ],
    checks.only_a_failing_replica_harms_requests: [client("stream", saw="gateway_error")],
    checks.one_record_or_a_counted_drop: [
        lambda run: run.spool.pop(),
        lambda run: run.spool.append(run.spool[0]),
        lambda run: run.spool.append(run.spool[0]._replace(request_id="leaves_in_head")),
        lambda run: run.dropped.update(records=1),
    ],
    checks.one_span_or_a_counted_drop: [
        lambda run: run.spans.pop("stream"),
        lambda run: run.spans.update(["stream"]),
        lambda run: run.dropped.update(spans=1),
    ],
    checks.one_log_line_or_a_counted_drop: [lambda run: run.access_log.pop("stream")],
    checks.postgres_has_what_the_spool_has: [
        lambda run: run.postgres.pop(),
        lambda run: run.postgres.append(run.postgres[0]),
        lambda run: run.postgres.append(run.postgres.pop()._replace(total_ms=2)),
    ],
    checks.records_agree_with_clients: [
        stored("stream", outcome="cancelled"),
        stored("stream", status=502),
        stored("stream", replica="b"),
        stored("ends_early", outcome="ok"),
        stored("ends_early", error_reason="reset"),
        stored("error_event", outcome="ok"),
        stored("status_400", outcome="upstream_error"),
        stored("never_answers", outcome="ok"),
        stored("leaves_mid_stream", outcome="ok"),
        stored("leaves_mid_stream", outcome="idle_timeout", total_ms=3000),
        stored("leaves_after_finish", outcome="cancelled"),
    ],
    checks.every_fault_hit_requests: [
        lambda run: run.faults.pop(),
        lambda run: vars(run.faults[0]).update(hit=0),
        stored("leaves_queued", attempts=1),
        client("reset_mid_stream", saw="gateway_error"),
    ],
    checks.resources_return: [
        lambda run: run.after.counts.update(sockets=11),
        lambda run: run.after.counts.update(threads=8),
        lambda run: run.warm.counts.update(tasks=18),
        lambda run: run.after.label_values.add(("replica", "guest-0")),
    ],
    checks.memory_is_flat: [
        setting("after", resident_bytes=10**8 + 11_000_000),
        setting("after", blocks=10**6 + 11_000),
    ],
    checks.the_gateway_stays_calm: [
        setting(None, exit_code=1),
        setting(None, log="2026-01-01 10:00:00,000 ERROR asyncio: in a callback\n"),
        setting(None, log="Traceback (most recent call last):\n"),
    ],
}


def sound_kills():
    run = sound_run()
    kept = {row.request_id for row in run.spool}
    return Killed("postgres", [Kill("ok", 50, [0.1, 0.9])], run.seen, kept, run.spool, run.postgres)


DOCTORED_KILLS = {
    checks.the_store_opens: [lambda run: run.kills.append(Kill("malformed", 50, []))],
    checks.at_most_the_last_second_is_missing: [
        lambda run: run.kills[0].lost_s.append(1.01),
        lambda run: run.kills.append(Kill("ok", 0, [])),
    ],
    checks.a_restart_loses_and_doubles_nothing: [
        lambda run: run.kept.add("lost"),
        lambda run: (run.file.append(run.file[0]), setting(None, postgres=None)(run)),
        lambda run: run.postgres.append(run.file[0]),
        lambda run: run.postgres.pop(),
    ],
    checks.no_wrong_byte: [client("stream", saw="wrong_bytes")],
    checks.no_cut_stream_looks_complete: [client("stream", saw="hidden_break")],
}


@pytest.mark.parametrize(
    ("check", "sound", "doctored"),
    [(check, sound_run, DOCTORED) for check in checks.CHECKS]
    + [(check, sound_kills, DOCTORED_KILLS) for check in checks.KILL_CHECKS],
)
def test_a_check_fails_by_name_on_each_doctored_run(check, sound, doctored):
    assert list(failures([check], sound())) == []
    for doctor in doctored[check]:
        doctor(run := sound())
        (failure,) = failures([check], run)
        assert failure.startswith(f"FAILED: {check.__name__.replace('_', ' ')} (")


def test_a_counted_drop_stands_in_for_a_record():
    run = sound_run()
    run.spool.pop()
    run.dropped["records"] = 1
    assert not list(checks.one_record_or_a_counted_drop(run))


@pytest.mark.parametrize(
    ("replica", "began", "excused"), [("a", 90, True), ("b", 90, False), ("a", 102, False)]
)
def test_a_fault_excuses_only_its_own_replica_and_time(replica, began, excused):
    client("stream", saw="broken")(run := sound_run())
    run.faults.append(Fault("replica_crash", began, began + 20, replica))
    assert any(checks.only_a_failing_replica_harms_requests(run)) != excused


def plans(kind, dialect):
    every = (Plan(1, number) for number in range(20 * DECK_SIZE))
    return (plan for plan in every if (plan.kind.name, plan.dialect) == (kind, dialect))


def saw(plan, body, end="complete", status=200, marker=None):
    headers = {b"x-request-id": (marker or plan.marker).encode()}
    return clients.seen(plan, Received(end, status, headers, body), 0, 1).saw


def own_error(plan):
    call = recognise("POST", plan.path.partition("?")[0])
    problem = Problem(502, "reset", f"tailgate: cut (request {plan.marker})", plan.marker, None)
    return call.error_body(problem), call.error_event(problem)


@pytest.mark.parametrize("dialect", STREAMED_DIALECTS)
def test_every_byte_of_a_stream_counts(dialect):
    plan, other = next(pair := plans("stream", dialect)), next(pair)
    body, start = b"".join(plan.expected), b"".join(plan.expected[:2])
    error, event = own_error(plan)
    assert saw(plan, body) == "whole"
    assert saw(plan, start + event, "cut") == "broken"
    assert saw(plan, error, status=502) == "gateway_error"
    for at in range(len(body)):
        assert saw(plan, body[:at] + b"\0" + body[at + 1 :]) == "wrong_bytes"
    for size in range(len(b"".join(plan.expected[:-1]))):
        assert saw(plan, body[:size]) == "hidden_break"
    assert saw(plan, start + event) == "hidden_break"
    assert {
        saw(plan, body + b"\n"),
        saw(plan, body, marker=other.marker),
        saw(plan, start + other.expected[2], "left"),
        saw(plan, start + own_error(other)[1], "cut"),
        saw(plan, start + plan.expected[2][:9] + event, "cut"),
        saw(plan, own_error(other)[0], status=502),
    } == {"wrong_bytes"}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_unstreamed_answer_must_be_whole(dialect):
    plan = next(plans("unstreamed", dialect))
    (body,) = plan.expected
    assert [saw(plan, one) for one in (body, body[:-1], body + b" ")] == [
        "whole",
        "hidden_break",
        "wrong_bytes",
    ]


def test_without_root_it_says_so_and_starts_nothing(monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert main(["soak"]) == 2
    assert "the soak needs root" in capsys.readouterr().err
