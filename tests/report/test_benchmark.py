"""The report benchmark's own checks."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from benchmarks import report_speed
from benchmarks.__main__ import main
from benchmarks.large_store import INCIDENT, hours_of
from benchmarks.processes import BrokenRun
from benchmarks.report_speed import Usage, judge_gateway, judge_report, judge_usage, timed

START = datetime(2026, 3, 2, tzinfo=UTC)
STEADY = [25] * 100


def missed(
    first_mb=900, report_s=9, explain_s=1, page_s=1, count=5, late_s=0, gaps=STEADY, lost=0, **fault
):
    usages = {"first report": Usage(99, 99, first_mb), "report": Usage(report_s, 1, 500)}
    fault = {"kind": "system", "cause": "slow_replica", "where": {"replica": "qwen-1"}} | fault
    fault["began"] = (START + INCIDENT.since + timedelta(seconds=late_s)).isoformat()
    fault["ended"] = (START + INCIDENT.until).isoformat()
    targets = (
        *judge_usage(
            usages | {"explain": Usage(explain_s, 1, 100), "first page": Usage(page_s, 1, 9)}
        ),
        *judge_report({"requests": count, "from": START.isoformat(), "findings": [fault]}, 5),
        *judge_gateway(STEADY, gaps, lost),
    )
    return [target["goal"] for target in targets if not target["met"]]


def test_each_target_can_be_missed():
    assert missed() == []
    assert missed(first_mb=1000) == ["peak memory under 1000 MB"]
    assert missed(report_s=10) == ["report of known hours under 10 s"]
    assert missed(explain_s=1.5) == ["explain under 1.5 s"]
    assert missed(page_s=2) == ["the UI's first page under 2 s"]
    assert missed(count=4) == ["requests counted"]
    assert missed(cause="stall") == missed(kind="workload") == ["the incident alone is found"]
    assert missed(late_s=60) == ["when it began, off by under 60 s"]
    assert missed(lost=1) == ["records that the gateway lost"]
    assert missed(gaps=STEADY + [200] * 5) == ["added to its P99 token gap, under 25 ms"]


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(BrokenRun, match="exited 2"):
        timed("no-such-command")


def test_the_hours_follow_each_other_with_new_ids():
    records = pl.concat(hours_of(300, START, hours=3))
    assert records["started_at"].is_sorted()
    assert records["request_id"].n_unique() == 300


@pytest.mark.quiet  # A report runs at a low priority, so a busy machine starves it.
def test_it_runs(monkeypatch, capsys):
    monkeypatch.setattr(report_speed, "_QUIET_S", 0.2)
    assert main(["report", "--records", "2000", "--runs", "1"]) in (0, 1)
    assert "requests counted: 2,000, met" in capsys.readouterr().out
