"""Open-loop load: each request leaves when it is due, whatever became of the earlier ones."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

import aiohttp

from tailgate.load.api import DIALECTS, Api, LoadError, request_headers, route_url, without_query
from tailgate.load.arrivals import Arrival
from tailgate.load.chat_stream import ChatStream
from tailgate.load.library_http import library_session
from tailgate.load.pacing import Pacer
from tailgate.load.percentiles import percentile
from tailgate.load.plain_http import PlainClient
from tailgate.load.result import Result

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
