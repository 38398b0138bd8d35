"""The report benchmark's own checks."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.large_store import tiled
from benchmarks.processes import BrokenRun
from benchmarks.report_speed import Disturbance, Usage, judge, timed
from tests.support.records import record

STEADY = [25] * 100


def missed(small_s=1.0, large_s=10.0, mb=1500, explain_s=1.0, gaps=STEADY, lost=0):
    usages = (Usage(seconds, seconds, mb) for seconds in (small_s, large_s, explain_s))
    targets = judge(*usages, Disturbance(STEADY, gaps, lost, 4))
    return [what for what, value, limit in targets if value >= limit]


def test_each_target_can_be_missed():
    assert missed() == []
    assert missed(small_s=2, large_s=15) == ["report: time (s)"]
    assert missed(mb=2000) == ["report: peak memory (MB)"]
    assert missed(small_s=0.5) == ["report: growth of the time per record"]
    assert missed(explain_s=1.5) == ["explain: time (s)"]
    assert missed(lost=1) == ["gateway: records lost or late"]
    assert missed(gaps=STEADY + [200] * 5) == ["gateway: added P99 token gap (ms)"]


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(BrokenRun, match="exited 2"):
        timed("no-such-command")


def test_tiles_follow_each_other_up_to_now_with_new_ids():
    start = datetime(2020, 1, 1, tzinfo=UTC)
    pattern = [record(started_at=start + timedelta(seconds=n)) for n in range(10)]
    records = list(tiled(pattern, 30, random.Random(0)))
    times = [one.started_at for one in records]
    assert times == sorted(set(times)) and len({one.request_id for one in records}) == 30
    assert timedelta(0) < datetime.now(UTC) - times[-1] < timedelta(minutes=1)
