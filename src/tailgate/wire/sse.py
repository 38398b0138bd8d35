"""Server-sent events: LF, CRLF or CR ends a line, and a blank line ends an event."""

import re

from tailgate.wire.framing import MAX_HELD_BYTES, Frame, Framer

_BLANK_LINE = re.compile(rb"\n\r\n|\n\n|\n\r|\r\r\n|\r\r")
_LINE_ENDS = re.compile(rb"[\r\n]+")
_BOM = b"\xef\xbb\xbf"


class SseFramer(Framer):
    __slots__ = ("_last_byte",)

    def __init__(self, max_held: int = MAX_HELD_BYTES) -> None:
        super().__init__(max_held)
        self._last_byte = b""  # of an unfinished event: a blank line can straddle two reads

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        if not self._last_byte and data.endswith(b"\n\n") and b"\r" not in data:
            # Nearly every read of a live stream: whole events of one line each.
            for line in data[:-2].split(b"\n\n"):
                if not line.startswith(b"data: ") or b"\n" in line:
                    frames.clear()
                    break
                frames.append((line + b"\n\n", line[6:]))
            else:
                return frames
        position = 0
        if self._last_byte and (blank := _BLANK_LINE.match(self._last_byte + data[:2])):
            position = blank.end() - 1
            frames.append(self._close_event(data[:position]))
            self._last_byte = b""
        while position < len(data):
            if not self._last_byte and (spare := _LINE_ENDS.match(data, position)):
                frames.append((spare[0], None))
                position = spare.end()
            elif blank := _BLANK_LINE.search(data, position):
                frames.append(self._close_event(data[position : blank.end()]))
                self._last_byte = b""
                position = blank.end()
            else:
                self._hold(data[position:], frames)
                self._last_byte = data[-1:]
                break
        return frames

    def payload(self, event: bytes) -> bytes | None:
        lines = [
            line[5:].removeprefix(b" ")
            for line in event.removeprefix(_BOM).splitlines()
            if line.startswith(b"data:")
        ]
        return b"\n".join(lines) or None
