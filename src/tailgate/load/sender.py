"""Open-loop load: each request leaves when it is due, whatever became of the earlier ones."""

import asyncio
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Literal
from urllib.parse import urlsplit, urlunsplit

import aiohttp

from tailgate.load.arrivals import Arrival
from tailgate.load.chat_stream import ChatStream
from tailgate.load.result import Result

TOLERATED_LATENESS_MS = 5.0  # at P99
BUILT_AHEAD = 64  # arrivals, so that a burst doesn't wait for its bodies
OVERRUN_S = 1.0  # how long after the run's end a late arrival is still sent
CONNECT_TIMEOUT_S = 10.0
KEEP_ALIVE_S = 2.0  # engines close an idle connection after 5 s

_REFUSALS = {
    401: "Check the API key.",
    403: "Check the API key's permissions.",
    404: "Check the URL and the model's name.",
}


class LoadError(Exception):
    """The run can't measure anything. Its message names the cause and the fix."""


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
    """One run. `results` stays valid however `send` ends, also when it is cancelled."""

    def __init__(
        self,
        url: str,
        *,
        run: str,
        limits: Limits,
        api_key: str | None = None,
        on_result: Callable[[Result], None] | None = None,
    ) -> None:
        self.results: list[Result] = []  # in order of arrival
        self.stopped_by: Literal["requests", "duration"] | None = None  # a limit that cut it short
        self._url = _chat_url(url)
        self._limits = limits
        self._on_result = on_result
        self._headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",  # a compressor would hold tokens back
            "x-tailgate-source": "load",
            "x-tailgate-run": _header_value("The run's name", run),
        }
        if api_key is not None:
            self._headers["authorization"] = "Bearer " + _header_value("The API key", api_key)
        self._in_flight = 0
        self._target_works = False

    async def send(self, arrivals: Iterable[Arrival]) -> list[Result]:
        """Sends the arrivals, which must be in order of time, and waits for their answers.

        Raises LoadError if the target can't be reached, or turns us away, before its first 200.
        """
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would pin every request
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        ) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._dispatch(arrivals, session, tasks)
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
        return self.results

    def fell_behind(self) -> str | None:
        """A warning if the sender itself distorted the load."""
        if not_sent := sum(result.error == "not_sent" for result in self.results):
            return (
                f"{not_sent} of {len(self.results)} requests were not sent, because too many were "
                f"open. Lower the rate, or raise the limit of {self._limits.in_flight} open "
                "requests and `ulimit -n`."
            )
        lateness = sorted(r.late_ms for r in self.results if r.late_ms is not None)
        p99 = lateness[math.ceil(0.99 * len(lateness)) - 1] if lateness else 0.0
        if p99 <= TOLERATED_LATENESS_MS:
            return None
        return (
            f"The sender fell behind: its P99 delay was {p99:.0f} ms, and the times include it. "
            "Lower the rate or give the sender a core of its own."
        )

    async def _dispatch(
        self, arrivals: Iterable[Arrival], session: aiohttp.ClientSession, tasks: asyncio.TaskGroup
    ) -> None:
        upcoming = self._within_limits(arrivals)
        ready = deque(islice(upcoming, BUILT_AHEAD))
        start = perf_counter()
        while ready:
            await asyncio.sleep(start + ready[0].at_s - perf_counter())
            now_s = perf_counter() - start
            if now_s > self._limits.duration_s + OVERRUN_S:
                self.stopped_by = "duration"
                return
            # All that are due, since one for each turn of a busy loop would fall ever further back.
            while ready and ready[0].at_s <= now_s:
                self._launch(ready.popleft(), start, session, tasks)
            await asyncio.sleep(0)  # lets them leave before more bodies are built
            ready.extend(islice(upcoming, BUILT_AHEAD - len(ready)))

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
        start: float,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
    ) -> None:
        result = Result(len(self.results), arrival.at_s)
        self.results.append(result)
        if self._in_flight < self._limits.in_flight:
            self._in_flight += 1
            stream = ChatStream(arrival, result, due=start + arrival.at_s)
            tasks.create_task(self._measure(stream, result, session))
        else:
            result.error = "not_sent"
            self._announce(result)

    async def _measure(
        self, stream: ChatStream, result: Result, session: aiohttp.ClientSession
    ) -> None:
        await stream.run(session, self._url, self._limits.request_timeout_s)
        self._in_flight -= 1
        self._announce(result)
        if result.error == "connect":
            self._give_up("cannot be reached. Check the URL, the server and its certificate.")
        elif result.status in _REFUSALS:
            self._give_up(f"answered {result.status}. {_REFUSALS[result.status]}")

    def _announce(self, result: Result) -> None:
        if self._on_result:
            self._on_result(result)

    def _give_up(self, cause: str) -> None:
        # Once the target has worked, its failures are among the things being measured.
        self._target_works = self._target_works or any(r.status == 200 for r in self.results)
        if not self._target_works:
            raise LoadError(f"{self._url.partition('?')[0]} {cause}")


def _chat_url(url: str) -> str:
    """Takes a server's address, its base URL or the route itself."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc:
        raise LoadError("The URL must look like http://HOST:PORT, with no user name or password.")
    base = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return urlunsplit(parts._replace(path=f"{base}/chat/completions"))


def _header_value(what: str, value: str) -> str:
    if not re.fullmatch(r"[ -~]+", value := value.strip()):
        raise LoadError(f"{what} must be one line of printable ASCII.")
    return value
