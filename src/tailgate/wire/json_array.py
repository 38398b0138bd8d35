"""Gemini's stream without `alt=sse`: one JSON array whose elements arrive over time."""

import re

from tailgate.wire.framing import END_MARKER, MAX_HELD_BYTES, Frame, Framer

_STRUCTURE = re.compile(rb'[{}"\]]')
_STRING_END = re.compile(rb'["\\]')


class JsonArrayFramer(Framer):
    """An event is one element with the punctuation before it, or the closing bracket."""

    __slots__ = ("_depth", "_in_string", "_skip")

    def __init__(self, max_held: int = MAX_HELD_BYTES) -> None:
        super().__init__(max_held)
        self._depth = 0
        self._in_string = False
        self._skip = 0  # an escape can straddle two reads

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        start, position = 0, self._skip
        while found := (_STRING_END if self._in_string else _STRUCTURE).search(data, position):
            mark, position = found[0], found.end()
            if mark == b"\\":
                position += 1
            elif mark == b'"':
                self._in_string = not self._in_string
            elif mark == b"{":
                self._depth += 1
            else:
                if mark == b"}" and self._depth:
                    self._depth -= 1
                if not self._depth:
                    frames.append(self._close_event(data[start:position]))
                    start = position
        self._skip = max(0, position - len(data))
        self._hold(data[start:], frames)
        return frames

    def payload(self, event: bytes) -> bytes | None:
        return END_MARKER if event.endswith(b"]") else event.lstrip(b"[, \t\r\n")
