import asyncio
import statistics
import time
from bisect import bisect_left
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgate.gateway.timing import LoopLag, StreamTimer
from tailgate.record import GAP_BOUNDS_S
from tailgate.wire.dialect import Event

TEXT, TOOL, UNSEEN = Event.TEXT, Event.TOOL_CALL, Event.UNSEEN_WORK


def timed(*moments):
    timer = StreamTimer(stall_s=2)
    for kind, *when in moments:
        timer.unseen_work(*when) if kind is UNSEEN else timer.token(kind, *when)
    return timer


@given(st.lists(st.integers(0, 5 * 1024).map(lambda n: n / 1024), min_size=1, max_size=40))
def test_gaps_are_summarised_exactly(gaps):
    timer = timed(*((TEXT, at) for at in accumulate(gaps, initial=1.0)))
    median, counts, total = timer.gap_summary()
    assert (median, total) == (statistics.median(gaps), sum(gaps))
    assert timer.stalls == sum(gap > 2 for gap in gaps)
    assert timer.reads == 1 + sum(gap > 0 for gap in gaps)
    assert sorted(gap for gap, _ in timer.longest) == sorted(gaps)[-8:]
    positions = [bisect_left(GAP_BOUNDS_S, gap) for gap in gaps]
    assert counts == tuple(map(positions.count, range(len(GAP_BOUNDS_S) + 1)))


def test_a_very_long_stream_keeps_a_bounded_sample_and_the_right_median():
    gaps = [0.01] * 30_000 + [0.05] * 70_000
    timer = timed(*((TEXT, at) for at in accumulate(gaps, initial=0.0)))
    median, counts, _ = timer.gap_summary()
    assert (median, sum(counts)) == (pytest.approx(0.05), 100_000)
    assert len(timer._sample) <= 4096


@pytest.mark.parametrize(
    ("moments", "stalls", "held"),
    [
        ([(TEXT, 1), (TEXT, 6)], 1, 0),
        ([(TEXT, 1), (TOOL, 6)], 0, 5),
        ([(TEXT, 1), (UNSEEN, 1.1), (TEXT, 6), (TEXT, 9)], 1, 5),
        ([(UNSEEN, 1), (TEXT, 31)], 0, 30),
        ([(Event.SUMMARY, 1), (TEXT, 6)], 0, 5),
        ([(Event.REASONING, 1), (Event.REASONING, 6)], 1, 0),
        ([(TEXT, 1, 0), (TEXT, 6, 4.5)], 0, 0),
    ],
)
def test_what_is_a_stall_and_what_is_held(moments, stalls, held):
    timer = timed(*moments)
    assert (timer.stalls, timer.held_s) == (stalls, held)


@pytest.mark.parametrize(
    ("moments", "output", "reasoning", "expected"),
    [
        ([(TEXT, 1), (TEXT, 2)], 11, None, 0.1),
        ([(TEXT, 1)], 11, None, None),
        ([(TEXT, 1), (TEXT, 2)], None, None, None),
        ([(Event.REASONING, 1), (TEXT, 2)], 11, 5, 0.1),
        ([(TEXT, 1), (TEXT, 2)], 511, 500, 0.1),
        ([(Event.SUMMARY, 1), (TEXT, 8), (TEXT, 9)], 511, 500, 0.1),
        ([(Event.SUMMARY, 1), (TEXT, 8), (TEXT, 9)], 511, None, None),
    ],
)
def test_time_per_token_leaves_out_hidden_reasoning(moments, output, reasoning, expected):
    assert timed(*moments).time_per_token_s(output, reasoning) == expected


async def test_a_blocked_loop_is_seen_by_requests_that_were_open_then():
    lag = LoopLag(lambda ms: None)
    lag.start()
    before = time.monotonic()
    time.sleep(0.6)
    assert lag.worst_since(before, time.monotonic()) > 0.55
    await asyncio.sleep(0.05)
    after = time.monotonic()
    assert lag.worst_since(after, after) < 0.55 < lag.worst_since(before, after)
    lag.stop()
