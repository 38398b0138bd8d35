"""Receiving a request's body and undoing its encoding, within the limits."""

import asyncio
import io
from time import monotonic

from starlette.types import Receive

from tailgate.config import Limits, Timeouts
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.patience import TURNS_TO_READ, timeout
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.routes import Route
from tailgate.reason import Reason
from tailgate.wire.inflate import Decoder, InflateError, decoder_to_utf8, decoders_for

SLOWEST_BYTES_PER_S = 1024
SMALL_BODY_BYTES = 256 * 1024
_KEPT_FOR_SMALL_BODIES = 1 / 16  # of limits.buffered, so that a few large ones can't shut all out
_TURN_S = 0.001
# These describe the bytes as they came.
_OF_ENCODED_BODY = (
    b"content-encoding",
    b"content-md5",
    b"content-digest",
    b"repr-digest",
    b"digest",
)


class ClientLeft(Exception):
    pass


class BodyMemory:
    """The bytes of all request bodies that are being held."""

    def __init__(self) -> None:
        self.used = 0
        self.decoding = asyncio.Lock()  # one body gets a step in each turn of the loop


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
        self._take(len(body), len(body))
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
            self._take(len(piece), self._held + len(piece))
            if body is None:
                if not message["more_body"]:
                    return piece
                body = io.BytesIO()
            body.write(piece)
            if not message["more_body"]:
                return body.getvalue()
            now = monotonic()
            due = min(now + timeouts.client, due + len(piece) / SLOWEST_BYTES_PER_S)

    async def decode(self, body: bytes, inbound: Inbound) -> bytes:
        """An inference call's body as plain UTF-8, with its headers changed to match.

        It goes upstream in that form, since vLLM takes no compressed body. One that can't be
        decoded is left as it came, for the upstream to judge.
        """
        if inbound.route is not Route.INFERENCE:
            return body
        plain, headers = body, inbound.headers
        try:
            if b"content-encoding" in headers or b"transfer-encoding" in headers:
                for decoder in decoders_for(inbound.header_list):
                    plain = await self._decode_in_steps(decoder, plain)
            if to_utf8 := decoder_to_utf8(plain):
                plain = await self._decode_in_steps(to_utf8, plain)
        except InflateError:
            plain = body
        if plain is not body:
            dropped = (*_OF_ENCODED_BODY, b"content-type") if to_utf8 else _OF_ENCODED_BODY
            inbound.header_list = [pair for pair in inbound.header_list if pair[0] not in dropped]
            if to_utf8:  # the old label may name the old charset
                inbound.header_list.append((b"content-type", b"application/json"))
            inbound.headers = dict(inbound.header_list)
        self._memory.used -= self._held - len(plain)
        self._held = len(plain)
        return plain

    async def _decode_in_steps(self, decoder: Decoder, encoded: bytes) -> bytes:
        pieces, plain = decoder.pieces(encoded), io.BytesIO()
        while True:
            async with self._memory.decoding:
                until = monotonic() + _TURN_S
                for piece in pieces:
                    self._take(len(piece), plain.tell() + len(piece))
                    plain.write(piece)
                    if monotonic() >= until:
                        break
                else:
                    if not decoder.is_complete:
                        raise InflateError("cut short")
                    return plain.getvalue()
                await asyncio.sleep(0)

    def release(self) -> None:
        self._memory.used -= self._held
        self._held = 0

    def _check_size(self, size: int) -> None:
        most = min(self._limits.body, self._limits.buffered)
        if size > most:
            key = "body" if most == self._limits.body else "buffered"
            why = f"the request body is larger than {most} bytes (limits.{key})"
            raise Refusal(Reason.BODY_TOO_LARGE, why)

    def _take(self, size: int, body_size: int) -> None:
        self._check_size(body_size)
        room = self._limits.buffered
        if self._held + size > SMALL_BODY_BYTES:
            room = max(room - int(room * _KEPT_FOR_SMALL_BODIES), min(self._limits.body, room))
        if self._memory.used + size > room:
            why = "too many large request bodies are being held (limits.buffered); try again"
            raise Refusal(Reason.BUFFER_FULL, why, [(b"retry-after", b"1")])
        self._memory.used += size
        self._held += size
