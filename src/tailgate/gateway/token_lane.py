"""The path of nearly every token: one read is one HTTP chunk with one lookalike event in it.

Such a read is timed and written to the client as it came, framing and all. Any other read goes the
whole way, through the HTTP parser and the stream's watch, and may open a new lane.
"""

import asyncio
from time import monotonic

from tailgate.fleet.health import Health
from tailgate.gateway.timing import StreamTimer
from tailgate.wire.lookalike import LONGEST_EVENT, Shape, is_text
from tailgate.wire.reader import Event

_END_OF_CHUNK = b"\r\n"
# A chunk's first line, by the length of the whole chunk.
_SIZE_LINES = {
    len(line) + size + len(_END_OF_CHUNK): line
    for size in range(1, LONGEST_EVENT)
    for line in [b"%x\r\n" % size]
}


class TokenLane:
    __slots__ = ("_after", "_before", "_blocked", "_client", "_health", "_kind", "_timer")

    def __init__(
        self,
        shape: Shape,
        kind: Event,
        timer: StreamTimer,
        blocked: float,
        health: Health,
        client: asyncio.Transport,
    ) -> None:
        self._before, self._after = shape.before, shape.after + _END_OF_CHUNK
        self._kind = kind
        self._timer = timer
        self._blocked = blocked
        self._health = health
        self._client = client

    def take(self, read: bytes) -> bool:
        size_line = _SIZE_LINES.get(len(read))
        if size_line is None:
            return False
        before, after = size_line + self._before, self._after
        start, end = len(before), len(read) - len(after)
        if start >= end or read[:start] != before or read[end:] != after:
            return False
        if is_text(read, start, end) is None or self._client.is_closing():
            return False
        self._health.last_token_at = now = monotonic()
        self._timer.token(self._kind, now, self._blocked)
        self._client.write(read)
        return True
