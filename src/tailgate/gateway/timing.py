"""When a stream's tokens came. It is given the time, so it runs on any clock.

The path of nearly every token: one read is one HTTP chunk with one lookalike event in it.

Such a read is timed and written to the client as it came, framing and all. Any other read goes the
whole way, through the HTTP parser and the stream's watch, and may open a new lane.
"""

import asyncio
import heapq
from array import array
from bisect import bisect_right
from statistics import median
from time import monotonic

from tailgate.fleet.replica import Health
from tailgate.record import GAP_BOUNDS_S
from tailgate.wire.dialect import Event
from tailgate.wire.json_values import LONGEST_EVENT, Shape, is_text

LONGEST_GAPS = 8
_SUMMARY = Event.SUMMARY  # an enum member is slow to look up on every token
_FOLD_AT = 4096  # gaps kept one by one; the median of a longer stream is that of an even sample


class StreamTimer:
    """Times are seconds. `blocked` is how long the client has held the stream up so far.

    That time is taken out of every gap: it is not the replica's doing.
    """

    def __init__(self, stall_s: float) -> None:
        self._stall_s = stall_s
        self.first_at: float | None = None
        self.first_answer_at: float | None = None
        self.last_at = 0.0
        self.chunks = 0
        self.answer_chunks = 0
        self.reads = 0
        self.stalls = 0
        self.held_s = 0.0
        self.saw_reasoning = False
        self.saw_summary = False
        self.longest: list[tuple[float, float]] = []  # a heap of (gap, when it began)
        self._notable_above = -1.0
        self._blocked_at_last = 0.0
        self._unseen_since: float | None = None
        self._gaps = array("d")
        self._sample: list[float] = []
        self._sample_step = 1
        self._counts = [0] * (len(GAP_BOUNDS_S) + 1)
        self._sum_s = 0.0
        self.longest_interval_s = 0.0  # held silences included

    def unseen_work(self, now: float) -> None:
        if self._unseen_since is None:
            self._unseen_since = now

    def token(self, kind: Event, now: float, blocked: float = 0.0) -> None:
        """Events of one socket read share their `now`."""
        if self.first_at is None:
            self.first_at = now
            self.reads = 1
            if self._unseen_since is not None and now - self._unseen_since > self._stall_s:
                self.held_s = now - self._unseen_since
        else:
            gap = self.silence_s(now, blocked) if blocked else now - self.last_at
            if now != self.last_at:
                self.reads += 1
            self._gaps.append(gap)
            if gap > self._notable_above:
                self._note_long(gap, excused=kind is Event.TOOL_CALL or kind is _SUMMARY)
            if len(self._gaps) == _FOLD_AT:
                self._fold()
        self.chunks += 1
        self.last_at = now
        self._blocked_at_last = blocked
        self._unseen_since = None
        if kind > _SUMMARY:
            self.answer_chunks += 1
            if self.first_answer_at is None:
                self.first_answer_at = now
        elif kind is _SUMMARY:
            self.saw_summary = True
            self._unseen_since = now
        else:
            self.saw_reasoning = True

    def silence_s(self, now: float, blocked: float) -> float:
        gap = now - self.last_at - (blocked - self._blocked_at_last)
        return gap if gap > 0 else 0.0

    def is_stalled(self, now: float, blocked: float) -> bool:
        explained = self.first_at is None or self._unseen_since is not None
        return not explained and self.silence_s(now, blocked) > self._stall_s

    def end_of_output(self, now: float, blocked: float) -> None:
        """The model finished, or the stream was cut. A silence before that counts too."""
        if self.first_at is not None and (gap := self.silence_s(now, blocked)) > self._stall_s:
            self._note_long(gap, excused=False)

    def _note_long(self, gap: float, excused: bool) -> None:
        if gap > self._stall_s:
            if excused or self._unseen_since is not None:
                self.held_s += gap
                return
            self.stalls += 1
        if len(self.longest) < LONGEST_GAPS:
            heapq.heappush(self.longest, (gap, self.last_at))
        else:
            heapq.heappushpop(self.longest, (gap, self.last_at))
            self._notable_above = min(self.longest[0][0], self._stall_s)

    def _fold(self) -> None:
        ordered = sorted(self._gaps)
        below = 0
        for position, bound in enumerate((*GAP_BOUNDS_S, float("inf"))):
            upto = bisect_right(ordered, bound, below)
            self._counts[position] += upto - below
            if (below := upto) == len(ordered):
                break
        self._sum_s += sum(ordered)
        self.longest_interval_s = max(self.longest_interval_s, ordered[-1])
        self._sample += ordered[self._sample_step // 2 :: self._sample_step]
        if len(self._sample) > _FOLD_AT:
            self._sample = sorted(self._sample)[::2]
            self._sample_step *= 2
        del self._gaps[:]

    def gap_summary(self) -> tuple[float, tuple[int, ...], float] | None:
        """The median, the counts by `GAP_BOUNDS_S` and the sum of all intervals between tokens."""
        if self._gaps:
            self._fold()
        return (median(self._sample), tuple(self._counts), self._sum_s) if self._sample else None

    def time_per_token_s(self, output: int | None, reasoning: int | None) -> float | None:
        """Over the tokens that were generated in sight: hidden reasoning is left out."""
        start, chunks = self.first_at, self.chunks
        if output is None:
            return None
        if self.saw_summary or (reasoning and not self.saw_reasoning):
            if reasoning is None:
                return None
            start, chunks, output = self.first_answer_at, self.answer_chunks, output - reasoning
        if start is None or chunks < 2 or output < 2:
            return None
        return (self.last_at - start) / (output - 1)


_END_OF_CHUNK = b"\r\n"
# A chunk's first line, by the length of the whole chunk.
_SIZE_LINES = {
    len(line) + size + len(_END_OF_CHUNK): line
    for size in range(1, LONGEST_EVENT)
    for line in [b"%x\r\n" % size]
}


class TokenLane:
    __slots__ = ("_after", "_before", "_blocked", "_client", "_health", "_kind", "_timer")

    def __init__(
        self,
        shape: Shape,
        kind: Event,
        timer: StreamTimer,
        blocked: float,
        health: Health,
        client: asyncio.Transport,
    ) -> None:
        self._before, self._after = shape.before, shape.after + _END_OF_CHUNK
        self._kind = kind
        self._timer = timer
        self._blocked = blocked
        self._health = health
        self._client = client

    def take(self, read: bytes) -> bool:
        size_line = _SIZE_LINES.get(len(read))
        if size_line is None:
            return False
        before, after = size_line + self._before, self._after
        start, end = len(before), len(read) - len(after)
        if start >= end or read[:start] != before or read[end:] != after:
            return False
        if is_text(read, start, end) is None or self._client.is_closing():
            return False
        self._health.last_token_at = now = monotonic()
        self._timer.token(self._kind, now, self._blocked)
        self._client.write(read)
        return True
