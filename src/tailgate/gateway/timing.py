"""Timing that blames a replica neither for a slow client nor for a busy gateway.

`StreamTimer` notes when tokens came, less the time that the client held them up, and `TokenLane`
does so for most tokens without parsing them. The rest is about our own lateness: `LoopLag` measures
it, `timeout` allows for it, and `Overload` refuses new requests when it lasts.
"""

import asyncio
import heapq
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from statistics import median
from time import monotonic

from tailgate.fleet.replica import Health
from tailgate.record import GAP_BOUNDS_S
from tailgate.wire.dialect import Event
from tailgate.wire.shapes import LONGEST_EVENT, MOST_SHAPES, Shape

LONGEST_GAPS = 8
_THOUGHTS = (Event.REASONING, Event.SUMMARY)
_HELD_UNTIL_WHOLE = (Event.TOOL_CALL, Event.SUMMARY)
_BUCKET_BOUNDS_S = (*GAP_BOUNDS_S, float("inf"))
_FOLD_AT = 4096  # gaps kept one by one; the median of a longer stream is that of an even sample

# The length of a whole chunk, by the size that its first line gives.
_CHUNK_BYTES = {b"%x" % size: len(b"%x\r\n\r\n" % size) + size for size in range(LONGEST_EVENT)}

_TICK_S = 0.02  # between two samples of the loop's lag
_MOST_PEAKS = 1000

TURN_S = 0.001  # the shortest timer, which runs only after the sockets have been read
TURNS_TO_READ = 2
TURNS_TO_CONNECT = 8

# The rest are `Overload`'s.
LONG_WAIT_S = 0.15  # longer than the pause that a container's CPU limit causes
SHORT_WAIT_S = 0.03  # the longest that is accepted during an overload
ALWAYS_ADMITTED = 32  # open requests. So few can't be what keeps the loop busy

_CHECK_EVERY_S = 0.5  # must pass both between arrivals and on our own clock
_FEWEST_PER_CHECK = 10
_CHECKS_BEHIND = 2
_REVIEW_EVERY_S = 5.0  # refusals come in waves, since a stream costs most after it was admitted
_SHARE_THAT_PROLONGS = 0.2  # of the requests since the last review, refused


class StreamTimer:
    """When a stream's tokens came. It is given the time, in seconds, so it runs on any clock.

    `blocked` is how long the client has held the stream up so far. It is taken out of every gap.
    """

    def __init__(self, stall_s: float) -> None:
        self._stall_s = stall_s
        self.first_at: float | None = None
        self.first_answer_at: float | None = None
        self.last_at = 0.0
        self.chunks = 0
        self._thought_chunks = 0  # of reasoning, or of its summary
        self._is_thought = self._may_be_held = False  # of the last token
        self._joined_chunks = 0  # that came in one read with the one before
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
        self._counts = [0] * len(_BUCKET_BOUNDS_S)
        self._sum_s = 0.0
        self.longest_interval_s = 0.0  # held silences included

    def unseen_work(self, now: float) -> None:
        """The model says that it works out of sight, so the silence that follows is no stall."""
        if self._unseen_since is None:
            self._unseen_since = now

    def token(self, kind: Event, now: float, blocked: float = 0.0) -> None:
        """Events of one socket read share their `now`."""
        self._is_thought = kind in _THOUGHTS
        self._may_be_held = kind in _HELD_UNTIL_WHOLE
        if self.first_at is None:
            self.first_at = self.last_at = now
            self.chunks, self._thought_chunks = 1, int(self._is_thought)
            if self._unseen_since is not None and now - self._unseen_since > self._stall_s:
                self.held_s = now - self._unseen_since
        else:
            self._joined_chunks += now == self.last_at
            self.another(now, self.silence_s(now, blocked))
        self._blocked_at_last = blocked
        self._unseen_since = None
        if not self._is_thought:
            if self.first_answer_at is None:
                self.first_answer_at = now
        elif kind is Event.SUMMARY:
            self.saw_summary, self._unseen_since = True, now
        else:
            self.saw_reasoning = True

    def another(self, now: float, gap: float) -> None:
        """A token of the same kind as the last, with no other event in between."""
        self._gaps.append(gap)
        if gap > self._notable_above:
            self._note_long(gap, excused=self._may_be_held)
        if not self.chunks % _FOLD_AT:
            self._fold()
        if self._is_thought:
            self._thought_chunks += 1
        self.chunks += 1
        self.last_at = now

    def more_in_one_read(self, tokens: int) -> None:
        """Others of its kind, which came with the last token."""
        self._joined_chunks += tokens
        for _ in range(tokens):
            self.another(self.last_at, 0.0)

    @property
    def answer_chunks(self) -> int:
        return self.chunks - self._thought_chunks

    @property
    def reads(self) -> int:
        return self.chunks - self._joined_chunks

    def silence_s(self, now: float, blocked: float) -> float:
        gap = now - self.last_at - (blocked - self._blocked_at_last)
        return gap if gap > 0 else 0.0

    def recent_gaps(self, count: int) -> Sequence[float]:
        return self._gaps[-count:]

    def is_stalled(self, now: float, blocked: float) -> bool:
        explained = self.first_at is None or self._unseen_since is not None
        return not explained and self.silence_s(now, blocked) > self._stall_s

    def end_of_output(self, now: float, blocked: float) -> None:
        """The model finished, or the stream was cut. A silence before that counts too."""
        if self.first_at is not None and (gap := self.silence_s(now, blocked)) > self._stall_s:
            self._note_long(gap, excused=False)

    def _note_long(self, gap: float, excused: bool) -> None:
        """Servers hold a tool call or a summary back until it is whole, which excuses the gap."""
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
        """Turns the gaps into counts and a sample, so that a long stream's memory is bounded."""
        ordered = sorted(self._gaps)
        counted = 0
        while counted < len(ordered):
            bucket = bisect_left(_BUCKET_BOUNDS_S, ordered[counted])
            upto = bisect_right(ordered, _BUCKET_BOUNDS_S[bucket], counted)
            self._counts[bucket] += upto - counted
            counted = upto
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


class TokenLane:
    """The path of nearly every token: a read of whole HTTP chunks, each an event like the last.

    Such a read is timed and written to the client as it came, framing and all. Any other read goes
    through the HTTP parser and the stream's watch, and may open a new lane.
    """

    __slots__ = ("_chunk", "_client", "_health", "_timer")

    def __init__(
        self, shape: Shape, timer: StreamTimer, health: Health, client: asyncio.Transport
    ) -> None:
        self._chunk = _in_a_chunk(shape.pattern)
        self._timer = timer
        self._health = health
        self._client = client

    def take(self, read: bytes) -> bool:
        chunk = self._chunk.fullmatch(read)
        tokens = 1 if chunk and _CHUNK_BYTES.get(chunk[1]) == len(read) else self._count(read)
        if not tokens or self._client.is_closing():
            return False
        # A client that falls behind ends the lane, so none of this gap is its doing.
        self._health.last_token_at = now = monotonic()
        self._timer.another(now, now - self._timer.last_at)
        if tokens > 1:
            self._timer.more_in_one_read(tokens - 1)
        self._client.write(read)
        return True

    def _count(self, read: bytes) -> int:
        """A busy gateway finds several tokens in a read. 0 if it holds anything else."""
        tokens = position = 0
        while position < len(read):
            chunk = self._chunk.match(read, position)
            if chunk is None or _CHUNK_BYTES.get(chunk[1]) != chunk.end() - position:
                return 0
            tokens, position = tokens + 1, chunk.end()
        return tokens


@lru_cache(MOST_SHAPES)
def _in_a_chunk(event: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"([0-9a-f]++)\r\n%b\r\n" % event)


class LoopLag:
    """How late the event loop runs."""

    def __init__(self, observe_ms: Callable[[float], None]) -> None:
        self._observe_ms = observe_ms
        self._peaks: list[tuple[float, float]] = []  # (when, lag): each exceeds all later ones
        self._due = float("inf")
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._due = monotonic() + _TICK_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        now = monotonic()
        lag = max(0.0, now - self._due)
        while self._peaks and (self._peaks[-1][1] <= lag or len(self._peaks) >= _MOST_PEAKS):
            self._peaks.pop()
        self._peaks.append((now, lag))
        self._observe_ms(lag * 1000)
        self.start()

    def worst_since(self, moment: float, now: float) -> float:
        position = bisect_left(self._peaks, (moment,))
        past = self._peaks[position][1] if position < len(self._peaks) else 0.0
        return max(past, now - self._due)


@asynccontextmanager
async def timeout(seconds: float, turns: int) -> AsyncIterator[None]:
    """What was awaited may have come while the loop was busy, so it gets some turns to notice."""
    timers: list[asyncio.TimerHandle] = []
    async with asyncio.timeout(None) as limit:
        timers.append(asyncio.get_running_loop().call_later(seconds, _expire, limit, turns, timers))
        try:
            yield
        finally:
            timers.pop().cancel()


def _expire(limit: asyncio.Timeout, turns: int, timers: list[asyncio.TimerHandle]) -> None:
    loop = asyncio.get_running_loop()
    if turns:
        timers[0] = loop.call_later(TURN_S, _expire, limit, turns - 1, timers)
    else:
        limit.reschedule(loop.time())


@dataclass(slots=True)
class _Backlog:
    """An unbroken run of long waits, as of its last check."""

    checked_at: float
    wait_s: float
    checks_behind: int = 0
    requests: int = 0


@dataclass(slots=True)
class _Shedding:
    """The requests since the last review."""

    since: float
    requests: int = 0
    refused: int = 0


class Overload:
    """Whether the gateway is past its capacity, judged by how long requests wait to be started.

    A long wait alone proves little: after a pause or a burst, requests wait while the gateway
    catches up. It is overloaded only if new requests keep coming, all of them wait, and the waits
    don't shrink. From then on it takes only the requests that it can start at once. That keeps the
    event loop's turns short, and with them the gaps in open streams.
    """

    def __init__(self) -> None:
        self._backlog: _Backlog | None = None
        self._shedding: _Shedding | None = None

    def refuses(self, wait_s: float, now: float, open_requests: int) -> bool:
        """Call this for every request, at the moment when the gateway starts on it."""
        if self._shedding is not None:
            self._review(self._shedding, now)
        elif self._stays_behind(wait_s, now):
            self._backlog, self._shedding = None, _Shedding(now)
        if (shedding := self._shedding) is None:
            return False
        refused = wait_s > SHORT_WAIT_S and open_requests >= ALWAYS_ADMITTED
        shedding.requests += 1
        shedding.refused += refused
        return refused

    def _stays_behind(self, wait_s: float, now: float) -> bool:
        if wait_s <= LONG_WAIT_S:
            self._backlog = None
            return False
        backlog = self._backlog = self._backlog or _Backlog(now, wait_s)
        backlog.requests += 1
        # A burst arrives in a moment, and what came during a pause is started in a moment.
        started_over_s = now - backlog.checked_at
        arrived_over_s = started_over_s - (wait_s - backlog.wait_s)
        enough_time = min(started_over_s, arrived_over_s) >= _CHECK_EVERY_S
        if not enough_time or backlog.requests < _FEWEST_PER_CHECK:
            return False
        checks_behind = backlog.checks_behind + 1 if wait_s >= backlog.wait_s else 0
        self._backlog = _Backlog(now, wait_s, checks_behind)
        return checks_behind >= _CHECKS_BEHIND

    def _review(self, shedding: _Shedding, now: float) -> None:
        if now - shedding.since >= _REVIEW_EVERY_S:
            was_quiet = now - shedding.since > 2 * _REVIEW_EVERY_S
            goes_on = shedding.refused >= _SHARE_THAT_PROLONGS * shedding.requests and not was_quiet
            self._shedding = _Shedding(now) if goes_on else None
