"""Settings of the whole process that a load generator needs.

Lets each arrival leave when it is due, and prepares the next ones in between.

Sends one streamed request and times its answer.

Open-loop load: each request leaves when it is due, whatever became of the earlier ones.
"""

import asyncio
import errno
import gc
import math
import re
import resource
import time
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Literal

import aiohttp

from tailgate.load.http import BrokenResponse, ConnectFailed, PlainClient, library_session
from tailgate.load.results import ErrorKind, Result, percentile
from tailgate.load.target import DIALECTS, Api, LoadError, request_headers, route_url, without_query
from tailgate.load.workloads import Arrival
from tailgate.wire.dialect import Dialect, Event, RequestOptions
from tailgate.wire.framing import SseFramer
from tailgate.wire.json_values import Shape, shape_of

_NEVER = 1 << 30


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


_CONNECT_AHEAD_S = 0.1
_BUILD_SLICE_S = 0.001  # longer would delay the timestamps of tokens


class Pacer:
    def __init__(
        self,
        upcoming: Iterator[Arrival],
        launch: Callable[[Arrival, float], None],
        *,
        built_ahead: int,
        give_up_s: float,
    ) -> None:
        self.gave_up = False  # it fell so far behind that the run's time was over
        self._upcoming = upcoming
        self._launch = launch
        self._built_ahead = built_ahead
        self._give_up_s = give_up_s
        self._ready = deque(islice(upcoming, built_ahead))
        self._start = math.inf

    async def run(self, expect: Callable[[int], None]) -> None:
        """`expect` is told how many arrivals are about to be due."""
        ready = self._ready
        expect(sum(arrival.at_s <= _CONNECT_AHEAD_S for arrival in ready))
        await asyncio.sleep(_CONNECT_AHEAD_S / 5)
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
        if not self._ready or (more and len(self._ready) < self._built_ahead):
            return 0
        left_s = self._start + self._ready[0].at_s - perf_counter()
        return left_s - _CONNECT_AHEAD_S / 2 if left_s > _CONNECT_AHEAD_S else left_s

    def _build(self) -> bool:
        """False once there is nothing left to build."""
        until = perf_counter() + _BUILD_SLICE_S
        while len(self._ready) < self._built_ahead and perf_counter() < until:
            if (arrival := next(self._upcoming, None)) is None:
                return False
            self._ready.append(arrival)
        return True


_LESSONS = 8  # in a row without a lookalike; some servers number or pad every event
_STAGE = re.compile(r"\b(?:upload|gateway|wait|retry|connect|upstream);dur=(\d+(?:\.\d+)?)")


class ChatStream:
    """Fills in `result` as it goes, so that a cancelled request keeps what is known."""

    def __init__(self, arrival: Arrival, result: Result, due: float, dialect: Dialect) -> None:
        self._arrival = arrival
        self._result = result
        self._due = due
        self._reader = dialect.reader(RequestOptions(stream=True))
        self._framer = SseFramer()
        self._refused: ErrorKind | None = None
        self._gateway_ms: float | None = None
        self._shape: Shape | None = None
        self._lessons_left = _LESSONS
        self._token_events = 0
        self._saw_reasoning = False
        self._last_token_at = due
        self._ended_at: float | None = None

    async def run(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        await self.measure(self._exchange(session, url), timeout_s)

    async def measure(self, exchange: Awaitable[None], timeout_s: float) -> None:
        """Waits for an exchange that calls the `on_` methods."""
        result = self._result
        try:
            async with asyncio.timeout(timeout_s):
                await exchange
            result.error = self._verdict(None if self._reader.finished else "truncated")
        except (
            ConnectFailed,
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
        ) as error:
            # Running out of file descriptors is our own failure, not the target's.
            result.error = "not_sent" if error.errno == errno.EMFILE else "connect"
        except TimeoutError:
            result.error = self._verdict("timeout")
        except (BrokenResponse, aiohttp.ClientError):
            result.error = self._verdict("truncated")
        finally:
            self._conclude()

    async def _exchange(self, session: aiohttp.ClientSession, url: str) -> None:
        self.on_sending()
        async with session.post(
            url, data=self._arrival.body, headers=self._arrival.headers, allow_redirects=False
        ) as response:
            if self.on_head(response.status, response.headers):
                while data := await response.content.readany():
                    self.on_body(data, perf_counter())

    def on_sending(self) -> None:
        self._result.late_ms = self._since_due_ms(perf_counter())

    def on_head(self, status: int, headers: Mapping[str, str]) -> bool:
        """True if the body is worth reading."""
        result = self._result
        result.status = status
        result.replica = headers.get("x-tailgate-replica")
        result.request_id = headers.get(
            "x-request-id", headers.get("request-id", result.request_id)
        )
        if result.replica and (stages := _STAGE.findall(headers.get("server-timing", ""))):
            self._gateway_ms = sum(map(float, stages))
        if status != 200:
            self._refused = "status"
        elif not headers.get("content-type", "").lower().startswith("text/event-stream"):
            self._refused = "not_a_stream"
        return self._refused is None

    def on_body(self, data: bytes, now: float) -> None:
        if self._shape is not None and self._shape.fits(data):
            self._last_token_at = now
            self._lessons_left = _LESSONS
            return
        self._shape = None
        result = self._result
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
            self._ended_at = self._ended_at or now
        elif last_token and self._lessons_left and self._token_events > 1:
            self._lessons_left -= 1
            if not (self._framer.held or self._framer.mid_event):
                self._shape = shape_of(last_token)

    def _verdict(self, otherwise: ErrorKind | None) -> ErrorKind | None:
        """What the response said of itself counts for more than how its connection ended."""
        if self._refused:
            return self._refused
        if self._reader.failed:
            return "stream_error"
        return None if self._reader.terminal else otherwise

    def _conclude(self) -> None:
        result, reader = self._result, self._reader
        result.total_ms = self._since_due_ms(self._ended_at or perf_counter())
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

    def _since_due_ms(self, moment: float) -> float:
        return (moment - self._due) * 1000


__all__ = ["Limits", "LoadError", "LoadRun"]

TOLERATED_LATENESS_MS = 5.0  # at P99
BUILT_AHEAD = 64  # arrivals, so that a burst doesn't wait for its bodies
OVERRUN_S = 1.0  # how long after the run's end a late arrival is still sent

_REFUSALS = {
    401: "Check the API key.",
    403: "Check the API key's permissions.",
    404: "Check the URL and the model's name.",
}

_Client = PlainClient | aiohttp.ClientSession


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

    Sending raises LoadError if the target can't be reached, or turns us away, before its first 200.
    """

    def __init__(
        self,
        url: str,
        *,
        run: str,
        limits: Limits,
        api_key: str | None = None,
        on_result: Callable[[Result], None] | None = None,
        api: Api = "openai",
        bearer: bool = False,
        proxy: str | None = None,
        admin_token: str | None = None,
    ) -> None:
        self.results: list[Result] = []  # in order of arrival
        self.stopped_by: Literal["requests", "duration"] | None = None  # a limit that cut it short
        self._url = route_url(url, api)
        self._dialect = DIALECTS[api]
        self._headers = request_headers(api, run, api_key, bearer, admin_token)
        self._proxy = proxy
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
                    tasks.create_task(self._launch(arrival, due, client)[1])

            pacer = Pacer(
                self._within_limits(arrivals),
                launch,
                built_ahead=BUILT_AHEAD,
                give_up_s=self._limits.duration_s + OVERRUN_S,
            )
            if isinstance(client, PlainClient):
                client.after_read = pacer.launch_due
            await pacer.run(client.expect if isinstance(client, PlainClient) else lambda _: None)
            if pacer.gave_up:
                self.stopped_by = "duration"
        return self.results

    async def send_in_turn(self, arrivals: Iterable[Arrival], concurrency: int = 1) -> list[Result]:
        """A closed loop: each arrival is due `at_s` after a place came free. Returns only these."""
        upcoming, sent = self._within_limits(arrivals), []

        async def hold_a_place(client: _Client) -> None:
            for arrival in upcoming:
                due = perf_counter() + arrival.at_s
                while (left_s := due - perf_counter()) > 0:
                    await asyncio.sleep(left_s)
                result, answered = self._launch(arrival, due, client)
                sent.append(result)
                await answered

        async with self._connected() as (client, tasks):
            for _ in range(concurrency):
                tasks.create_task(hold_a_place(client))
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
    async def _connected(self) -> AsyncIterator[tuple[_Client, asyncio.TaskGroup]]:
        plain = self._url.startswith("http:") and not self._proxy
        client: _Client = (
            PlainClient(self._url, self._headers)
            if plain
            else library_session(self._headers, self._proxy)
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                yield client, tasks
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await client.close()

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
        self, arrival: Arrival, due: float, client: _Client
    ) -> tuple[Result, Coroutine[None, None, None]]:
        result = Result(len(self.results), arrival.at_s, repeats=arrival.repeats)
        result.due_at = due + self._unix_offset
        result.request_id = arrival.headers.get("x-request-id")
        self.results.append(result)
        self._in_flight += 1
        if self._in_flight > self._limits.in_flight:
            self._in_flight -= 1
            result.error = "not_sent"
            return result, self._measure(None, result)
        stream, timeout_s = (
            ChatStream(arrival, result, due, self._dialect),
            self._limits.request_timeout_s,
        )
        if isinstance(client, PlainClient):
            exchange = client.post(arrival.body, arrival.headers, stream)
            return result, self._measure(lambda: stream.measure(exchange, timeout_s), result)
        return result, self._measure(lambda: stream.run(client, self._url, timeout_s), result)

    async def _measure(
        self, exchange: Callable[[], Coroutine[None, None, None]] | None, result: Result
    ) -> None:
        if exchange is not None:
            await exchange()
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
            raise LoadError(f"{without_query(self._url)} {cause}")
