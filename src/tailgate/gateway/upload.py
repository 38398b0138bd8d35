"""Receiving a request's body, within the limits."""

import asyncio
from time import monotonic

from starlette.types import Receive

from tailgate.config import Limits, Timeouts
from tailgate.gateway.refusal import Refusal


class ClientLeft(Exception):
    pass


class BodyMemory:
    """The bytes of all request bodies that are being held."""

    def __init__(self) -> None:
        self.used = 0


class Upload:
    def __init__(self, memory: BodyMemory, limits: Limits) -> None:
        self._memory = memory
        self._limits = limits
        self._held = 0

    async def read(self, receive: Receive, declared: bytes | None, timeouts: Timeouts) -> bytes:
        if declared is not None:
            self._check_size(int(declared))
        pieces = []
        deadline = monotonic() + timeouts.response
        while True:
            left_s = deadline - monotonic()
            try:
                async with asyncio.timeout(min(timeouts.client, left_s)):
                    message = await receive()
            except TimeoutError:
                key = "client" if timeouts.client < left_s else "response"
                why = f"the request body did not arrive within timeouts.{key}"
                raise Refusal(408, "upload_timeout", why) from None
            if message["type"] != "http.request":
                raise ClientLeft
            self._take(len(message["body"]))
            pieces.append(message["body"])
            if not message["more_body"]:
                return b"".join(pieces)

    def release(self) -> None:
        self._memory.used -= self._held
        self._held = 0

    def _check_size(self, size: int) -> None:
        most = min(self._limits.body, self._limits.buffered)
        if size > most:
            key = "body" if most == self._limits.body else "buffered"
            why = f"the request body is larger than {most} bytes (limits.{key})"
            raise Refusal(413, "body_too_large", why)

    def _take(self, size: int) -> None:
        self._check_size(self._held + size)
        if self._memory.used + size > self._limits.buffered:
            why = "too many large request bodies are being held (limits.buffered); try again"
            raise Refusal(503, "buffer_full", why, [(b"retry-after", b"1")])
        self._memory.used += size
        self._held += size
