"""Open-loop load: each request leaves when it is due, whatever became of the earlier ones.

Every time runs from the moment a request was due, so neither a stalled target nor a late sender can
hide a delay. To be punctual, the sender builds bodies and opens connections ahead, and it times
tokens inside the socket's read callback: an engine's step gives hundreds of streams a token at
once, and a request that is due meanwhile must not wait for as many tasks to wake.
"""

import asyncio
import errno
import gc
import math
import re
import resource
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Literal

from tailgate.load.results import ErrorKind, Result, percentile
from tailgate.load.target import CONNECT_TIMEOUT_S, LoadError, Target, is_event_stream
from tailgate.load.workloads import Arrival
from tailgate.net.client import Client
from tailgate.net.transport import Headers, Transport, UpstreamRequest
from tailgate.record import Reason
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import Dialect, Event, RequestOptions
from tailgate.wire.framing import SseFramer
from tailgate.wire.openai import CHAT
from tailgate.wire.shapes import Outline, Shape, outline_of, shape_of

TOLERATED_LATENESS_MS = 5.0  # at P99
BUILT_AHEAD = 64  # arrivals, so that a burst doesn't wait for its bodies
OVERRUN_S = 1.0  # how long after the run's end a late arrival is still sent
_BUILD_SLICE_S = 0.001  # longer would delay the timestamps of tokens
_CONNECT_AHEAD_S = 0.1
_FIRST_CONNECTIONS_S = 0.02  # the run starts this long after it begins to connect
_NEVER = 1 << 30  # as a threshold of the garbage collector
# A token event that looks like the last one isn't parsed. Some servers number or pad every event,
# so a stream stops looking after this many misses in a row.
_MOST_SHAPE_MISSES = 8

_GATEWAY_STAGE = re.compile(r"\b(?:upload|gateway|wait|retry|connect|upstream);dur=(\d+(?:\.\d+)?)")
_REFUSALS = {
    401: "Check the API key.",
    403: "Check the API key's permissions.",
    404: "Check the URL and the model's name.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """A run takes about `duration_s + request_timeout_s` at most."""

    requests: int
    duration_s: float  # an arrival due after this isn't sent
    request_timeout_s: float = 600.0
    in_flight: int = 1000  # an arrival above this is recorded as not sent, and never waits

    def __post_init__(self) -> None:
        for name in ("requests", "duration_s", "request_timeout_s", "in_flight"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"the limit on {name} must be a finite number above 0")


class LoadRun:
    """One run. `results` stays valid however sending ends, also when it is cancelled.

    A bare URL is an OpenAI-style target that needs no key. Sending raises LoadError if the target
    can't be reached, or turns us away, before its first 200.
    """

    def __init__(
        self,
        target: Target | str,
        *,
        run: str,
        limits: Limits,
        on_result: Callable[[Result], None] | None = None,
    ) -> None:
        self.results: list[Result] = []  # in order of arrival
        self.stopped_by: Literal["requests", "duration"] | None = None  # a limit that cut it short
        self._target = target = Target(url=target) if isinstance(target, str) else target
        self._url = target.route_url()
        self._headers = target.headers(run)
        self._dialect = ANTHROPIC if target.api == "anthropic" else CHAT
        self._limits = limits
        self._on_result = on_result
        self._unix_offset = time.time() - perf_counter()
        self._in_flight = 0
        self._target_works = False
        self._gave_up = False

    async def send(self, arrivals: Iterable[Arrival]) -> list[Result]:
        """Sends the arrivals, which must be in order of time, and waits for their answers."""
        async with self._connected() as (client, tasks):

            def launch(arrival: Arrival, due: float) -> None:
                if not self._gave_up:
                    self._launch(arrival, due, client, tasks, pacer.launch_due)

            give_up_s = self._limits.duration_s + OVERRUN_S
            pacer = _Pacer(self._within_limits(arrivals), launch, give_up_s)
            await pacer.run(client.transport.expect)
            if pacer.gave_up:
                self.stopped_by = "duration"
        return self.results

    async def send_in_turn(self, arrivals: Iterable[Arrival], concurrency: int = 1) -> list[Result]:
        """A closed loop: each arrival is due `at_s` after a place came free. Returns only these."""
        upcoming = self._within_limits(arrivals)
        sent: list[Result] = []

        async def hold_a_place() -> None:
            for arrival in upcoming:
                due = perf_counter() + arrival.at_s
                while (left_s := due - perf_counter()) > 0:
                    await asyncio.sleep(left_s)
                if self._gave_up:
                    return
                answered = self._launch(arrival, due, client, tasks)
                sent.append(self.results[-1])
                await answered

        async with self._connected() as (client, tasks):
            for _ in range(concurrency):
                tasks.create_task(hold_a_place())
        return sent

    def fell_behind(self) -> str | None:
        """A warning if the sender itself distorted the load."""
        if not_sent := sum(result.error == "not_sent" for result in self.results):
            return (
                f"{not_sent} of {len(self.results)} requests were not sent, because too many were "
                f"open. Lower the rate, or raise the limit of {self._limits.in_flight} open "
                "requests and `ulimit -n`."
            )
        p99 = percentile([r.late_ms for r in self.results if r.late_ms is not None], 99) or 0.0
        if p99 <= TOLERATED_LATENESS_MS:
            return None
        return (
            f"The sender fell behind: its P99 delay was {p99:.0f} ms, and the times include it. "
            "Lower the rate or give the sender a core of its own."
        )

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[tuple[Client, asyncio.TaskGroup]]:
        client = self._target.client(self._headers)
        try:
            async with client, asyncio.TaskGroup() as tasks:
                yield client, tasks
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _within_limits(self, arrivals: Iterable[Arrival]) -> Iterator[Arrival]:
        for count, arrival in enumerate(arrivals, 1):
            if count > self._limits.requests:
                self.stopped_by = "requests"
                return
            if not arrival.at_s <= self._limits.duration_s:
                self.stopped_by = "duration"
                return
            yield arrival

    def _launch(
        self,
        arrival: Arrival,
        due: float,
        client: Client,
        tasks: asyncio.TaskGroup,
        after_read: Callable[[float], None] = lambda now: None,
    ) -> asyncio.Task[None]:
        """The request leaves before this returns. The task ends with its answer."""
        result = Result(len(self.results), arrival.at_s, repeats=arrival.repeats)
        result.due_at = due + self._unix_offset
        result.request_id = arrival.headers.get("x-request-id")
        self.results.append(result)
        if self._in_flight >= self._limits.in_flight:
            result.error = "not_sent"
            return tasks.create_task(self._await_answer(None, result))
        request = client.request("POST", self._url, arrival.body, arrival.headers)
        stream = _TimedStream(result, due, self._dialect, after_read)
        task = tasks.create_task(self._await_answer(stream, result))
        self._in_flight += 1
        stream.send(client.transport, request, self._limits.request_timeout_s)
        # A task that is cancelled before its first step runs no `finally`.
        task.add_done_callback(lambda _: stream.end("cancelled"))
        return task

    async def _await_answer(self, stream: "_TimedStream | None", result: Result) -> None:
        if stream is not None:
            await stream.ended.wait()
            self._in_flight -= 1
        if self._on_result:
            self._on_result(result)
        if result.error == "connect":
            self._give_up("cannot be reached. Check the URL, the server and its certificate.")
        elif result.status in _REFUSALS:
            self._give_up(f"answered {result.status}. {_REFUSALS[result.status]}")

    def _give_up(self, cause: str) -> None:
        # Once the target has worked, its failures are among the things being measured.
        self._target_works = self._target_works or any(r.status == 200 for r in self.results)
        if not self._target_works:
            self._gave_up = True
            raise LoadError(f"{self._target.shown_url} {cause}")


class _Pacer:
    """Launches each arrival when it is due, and builds the next ones in between."""

    def __init__(
        self,
        upcoming: Iterator[Arrival],
        launch: Callable[[Arrival, float], None],
        give_up_s: float,
    ) -> None:
        self.gave_up = False  # it fell so far behind that the run's time was over
        self._upcoming = upcoming
        self._launch = launch
        self._give_up_s = give_up_s
        self._ready = deque(islice(upcoming, BUILT_AHEAD))
        self._start = math.inf

    async def run(self, expect: Callable[[int], None]) -> None:
        """`expect` is told how many arrivals are about to be due."""
        ready = self._ready
        expect(sum(arrival.at_s <= _CONNECT_AHEAD_S for arrival in ready))
        await asyncio.sleep(_FIRST_CONNECTIONS_S)
        self._start = perf_counter()
        try:
            more = True
            while (ready or more) and not self.gave_up:
                soon_s = perf_counter() - self._start + _CONNECT_AHEAD_S
                expect(sum(arrival.at_s <= soon_s for arrival in ready))
                await asyncio.sleep(self._pause_s(more))
                self.launch_due(perf_counter())
                more = more and self._build()
        finally:
            ready.clear()

    def launch_due(self, now: float) -> None:
        """Also called after each read, since a timer would wait for all the reads of a turn."""
        ready, now_s = self._ready, now - self._start
        while ready and ready[0].at_s <= now_s:
            if now_s > self._give_up_s:
                self.gave_up = True
                ready.clear()
            else:
                arrival = ready.popleft()
                self._launch(arrival, self._start + arrival.at_s)

    def _pause_s(self, more: bool) -> float:
        if not self._ready or (more and len(self._ready) < BUILT_AHEAD):
            return 0
        left_s = self._start + self._ready[0].at_s - perf_counter()
        # A long pause ends early, in time to open connections.
        return left_s - _CONNECT_AHEAD_S / 2 if left_s > _CONNECT_AHEAD_S else left_s

    def _build(self) -> bool:
        """False once there is nothing left to build."""
        until = perf_counter() + _BUILD_SLICE_S
        while len(self._ready) < BUILT_AHEAD and perf_counter() < until:
            if (arrival := next(self._upcoming, None)) is None:
                return False
            self._ready.append(arrival)
        return True


class _TimedStream:
    """Receives one streamed answer, and fills in its `result` as it goes."""

    def __init__(
        self, result: Result, due: float, dialect: Dialect, after_read: Callable[[float], None]
    ) -> None:
        self.ended = asyncio.Event()
        self._result = result
        self._due = due
        self._after_read = after_read
        self._reader = dialect.reader(RequestOptions(stream=True))
        self._framer = SseFramer()
        self._gateway_ms: float | None = None
        self._shape: Shape | None = None
        self._outline: Outline | None = None  # of the last token that was parsed
        self._shape_misses = 0
        self._token_events = 0
        self._saw_reasoning = False
        self._last_token_at = due
        self._terminal_at: float | None = None

    def send(self, transport: Transport, request: UpstreamRequest, timeout_s: float) -> None:
        loop = asyncio.get_running_loop()
        self._answering = loop.call_later(timeout_s, self._time_out)
        self._connecting = loop.call_later(CONNECT_TIMEOUT_S, self.end, "connect")
        self._result.late_ms = self._since_due_ms(perf_counter())
        self._transfer = transport.send(request, self)

    def on_sending(self, reused: bool) -> None:
        self._connecting.cancel()
        if reused:  # otherwise the time went into connecting, which is the target's
            self._result.late_ms = self._since_due_ms(perf_counter())

    def on_head(self, status: int, headers: Headers) -> None:
        result = self._result
        named = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
        result.status = status
        result.replica = named.get("x-tailgate-replica")
        result.request_id = named.get("x-request-id", named.get("request-id", result.request_id))
        if result.replica and (stages := _GATEWAY_STAGE.findall(named.get("server-timing", ""))):
            self._gateway_ms = sum(map(float, stages))
        if status != 200:
            self.end("status")
        elif not is_event_stream(named):
            self.end("not_a_stream")

    def on_body(self, data: bytes, last: bool = False) -> None:
        now = perf_counter()
        if self._shape is not None and self._shape.fullmatch(data):
            self._last_token_at = now
            self._shape_misses = 0
        else:
            self._read_events(data, now)
        self._after_read(now)

    def on_end(self) -> None:
        self.end(self._error_or(None if self._reader.finished else "truncated"))

    def on_error(self, reason: Reason) -> None:
        cause = self._transfer.os_error
        if reason in (Reason.RESET, Reason.BAD_RESPONSE):
            self.end(self._error_or("truncated"))
        elif cause and cause.errno == errno.EMFILE:
            self.end("not_sent")  # running out of file descriptors is our failure, not the target's
        else:
            self.end("connect")

    def end(self, error: ErrorKind | None) -> None:
        """Completes the result, and hangs up unless the answer is whole. It acts only once."""
        if self.ended.is_set():
            return
        self.ended.set()
        self._answering.cancel()
        self._connecting.cancel()
        self._transfer.close()
        del self._transfer  # it refers back to us, and a run collects no old garbage
        result, reader = self._result, self._reader
        result.error = error
        result.total_ms = self._since_due_ms(self._terminal_at or perf_counter())
        result.input_tokens = reader.input_tokens
        result.cached_tokens = reader.cached_tokens
        result.cache_write_tokens = reader.cache_write_tokens
        result.output_tokens = reader.output_tokens
        result.reasoning_tokens = reader.reasoning_tokens
        result.finish_reason = reader.finish_reason
        unseen = 0 if self._saw_reasoning else reader.reasoning_tokens or 0
        intervals = (reader.output_tokens or 0) - unseen - 1
        if result.ttft_ms is not None and self._token_events > 1 and intervals > 0:
            result.tpot_ms = (self._since_due_ms(self._last_token_at) - result.ttft_ms) / intervals

    def _read_events(self, data: bytes, now: float) -> None:
        result, self._shape = self._result, None
        if self._gateway_ms is not None:  # the gateway's stages end at the first byte of the body
            waited_ms = self._since_due_ms(now) - (result.late_ms or 0)
            result.gateway_gap_ms, self._gateway_ms = waited_ms - self._gateway_ms, None
        last_token = None
        for raw, payload in self._framer.feed(data):
            event = self._reader.read_event(payload) if payload else Event.OTHER
            last_token = raw if event >= Event.REASONING else None
            if last_token is not None:
                if result.ttft_ms is None:
                    result.ttft_ms = self._since_due_ms(now)
                self._saw_reasoning |= event is Event.REASONING
                self._token_events += 1
                self._last_token_at = now
        if self._reader.terminal:
            self._terminal_at = self._terminal_at or now
        elif last_token and self._token_events > 1 and self._shape_misses < _MOST_SHAPE_MISSES:
            self._shape_misses += 1
            # A shape is slow to make, so it takes two tokens alike.
            before, self._outline = self._outline, outline_of(last_token)
            is_between_events = not (self._framer.held or self._framer.mid_event)
            if before and before == self._outline and is_between_events:
                self._shape = shape if (shape := shape_of(before)).fullmatch(last_token) else None

    def _time_out(self) -> None:
        self.end(self._error_or("timeout"))

    def _error_or(self, otherwise: ErrorKind | None) -> ErrorKind | None:
        """What the stream said of itself counts for more than how its connection ended."""
        if self._reader.failed:
            return "stream_error"
        return None if self._reader.terminal else otherwise

    def _since_due_ms(self, moment: float) -> float:
        return (moment - self._due) * 1000


@contextmanager
def prepared_for_load() -> Iterator[None]:
    """Allows many sockets, and collects only young garbage: a full pass takes tens of ms."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
