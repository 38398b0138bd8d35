"""Sends one streamed request and times its answer."""

import asyncio
import errno
import re
from collections.abc import Awaitable, Mapping
from time import perf_counter

import aiohttp

from tailgate.load.arrivals import Arrival
from tailgate.load.plain_connection import BrokenResponse
from tailgate.load.plain_http import ConnectFailed
from tailgate.load.result import ErrorKind, Result
from tailgate.wire.dialect import Dialect
from tailgate.wire.lookalike import Shape, shape_of
from tailgate.wire.reader import Event
from tailgate.wire.request import Asked
from tailgate.wire.sse import SseFramer

_LESSONS = 8  # in a row without a lookalike; some servers number or pad every event
_STAGE = re.compile(r"\b(?:upload|gateway|wait|retry|connect|upstream);dur=(\d+(?:\.\d+)?)")


class ChatStream:
    """Fills in `result` as it goes, so that a cancelled request keeps what is known."""

    def __init__(self, arrival: Arrival, result: Result, due: float, dialect: Dialect) -> None:
        self._arrival = arrival
        self._result = result
        self._due = due
        self._reader = dialect.reader(Asked(stream=True))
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
