"""Sends one streamed chat request and times its answer."""

import asyncio
import errno
from time import perf_counter

import aiohttp

from tailgate.load.arrivals import Arrival
from tailgate.load.result import ErrorKind, Result
from tailgate.wire.chat import ChatReader
from tailgate.wire.reader import Event
from tailgate.wire.request import Asked
from tailgate.wire.sse import SseFramer


class ChatStream:
    """Fills in `result` as it goes, so that a cancelled request keeps what is known."""

    def __init__(self, arrival: Arrival, result: Result, due: float) -> None:
        self._arrival = arrival
        self._result = result
        self._due = due
        self._reader = ChatReader(Asked(stream=True))

    async def run(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        result, reader = self._result, self._reader
        result.late_ms = self._elapsed_ms()
        try:
            async with asyncio.timeout(timeout_s):
                result.error = await self._exchange(session, url)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            # Running out of file descriptors is our own failure, not the target's.
            result.error = "not_sent" if error.errno == errno.EMFILE else "connect"
        except TimeoutError:
            result.error = self._verdict("timeout")
        except aiohttp.ClientError:
            result.error = self._verdict("truncated")
        finally:
            result.total_ms = self._elapsed_ms()
            result.input_tokens = reader.input_tokens
            result.cached_tokens = reader.cached_tokens
            result.output_tokens = reader.output_tokens

    async def _exchange(self, session: aiohttp.ClientSession, url: str) -> ErrorKind | None:
        result = self._result
        async with session.post(
            url, data=self._arrival.body, headers=self._arrival.headers, allow_redirects=False
        ) as response:
            result.status = response.status
            result.replica = response.headers.get("x-tailgate-replica")
            result.request_id = response.headers.get("x-request-id")
            if response.status != 200:
                return "status"
            if response.content_type != "text/event-stream":
                return "not_a_stream"
            framer = SseFramer()
            while data := await response.content.readany():
                for _, payload in framer.feed(data):
                    if payload is None:
                        continue
                    event = self._reader.read_event(payload)
                    if result.ttft_ms is None and event >= Event.REASONING:
                        result.ttft_ms = self._elapsed_ms()
        return self._verdict(None if self._reader.finished else "truncated")

    def _verdict(self, otherwise: ErrorKind | None) -> ErrorKind | None:
        """What the stream said of itself counts for more than how its connection ended."""
        if self._reader.failed:
            return "stream_error"
        return None if self._reader.terminal else otherwise

    def _elapsed_ms(self) -> float:
        return (perf_counter() - self._due) * 1000
