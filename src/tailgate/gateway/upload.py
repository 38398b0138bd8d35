"""Receiving a request's body, within the limits."""

import io
from time import monotonic

from starlette.types import Receive

from tailgate.config import Limits, Timeouts
from tailgate.gateway.patience import TURNS_TO_READ, timeout
from tailgate.gateway.refusal import Refusal
from tailgate.reason import Reason

SLOWEST_BYTES_PER_S = 1024
SMALL_BODY_BYTES = 256 * 1024
_KEPT_FOR_SMALL_BODIES = 1 / 16  # of limits.buffered, so that a few large ones can't shut all out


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

    async def read_arrived(self, receive: Receive) -> bytes:
        """As `read`, without its timers, for a body that is here already."""
        message = await receive()
        if message["type"] != "http.request":
            raise ClientLeft
        body: bytes = message["body"]
        self._take(len(body))
        return body

    async def read(self, receive: Receive, declared: bytes | None, timeouts: Timeouts) -> bytes:
        if declared is not None:
            self._check_size(int(declared))
        body: io.BytesIO | None = None  # grows in place: a join would copy it all in one turn
        now = monotonic()
        due, deadline = now + timeouts.client, now + timeouts.response
        while True:
            try:
                async with timeout(min(due, deadline) - now, TURNS_TO_READ):
                    message = await receive()
            except TimeoutError:
                key = "client" if due < deadline else "response"
                why = f"the request body did not arrive within timeouts.{key}"
                raise Refusal(Reason.UPLOAD_TIMEOUT, why) from None
            if message["type"] != "http.request":
                raise ClientLeft
            piece: bytes = message["body"]
            self._take(len(piece))
            if body is None:
                if not message["more_body"]:
                    return piece
                body = io.BytesIO()
            body.write(piece)
            if not message["more_body"]:
                return body.getvalue()
            now = monotonic()
            due = min(now + timeouts.client, due + len(piece) / SLOWEST_BYTES_PER_S)

    def release(self) -> None:
        self._memory.used -= self._held
        self._held = 0

    def _check_size(self, size: int) -> None:
        most = min(self._limits.body, self._limits.buffered)
        if size > most:
            key = "body" if most == self._limits.body else "buffered"
            why = f"the request body is larger than {most} bytes (limits.{key})"
            raise Refusal(Reason.BODY_TOO_LARGE, why)

    def _take(self, size: int) -> None:
        self._check_size(self._held + size)
        room = self._limits.buffered
        if self._held + size > SMALL_BODY_BYTES:
            room = max(room - int(room * _KEPT_FOR_SMALL_BODIES), min(self._limits.body, room))
        if self._memory.used + size > room:
            why = "too many large request bodies are being held (limits.buffered); try again"
            raise Refusal(Reason.BUFFER_FULL, why, [(b"retry-after", b"1")])
        self._memory.used += size
        self._held += size
