"""From the bytes of a body to its events, with bounded memory and time.

A `Decoder` undoes a content encoding in small pieces. A `Framer` then cuts the stream into events
without changing a byte of it, wherever the reads happen to end.
"""

import codecs
import json
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tailgate.wire.json_values import Excerpt

MAX_HELD_BYTES = 1024 * 1024
END_MARKER = b"[DONE]"

# The bytes exactly as they came, and the data they carry, if any. An event too large to hold
# passes as several frames, and the last of them carries an excerpt.
Frame = tuple[bytes, bytes | Excerpt | None]

_BLANK_LINE = re.compile(rb"\n\r\n|\n\n|\n\r|\r\r\n|\r\r")
_LINE_ENDS = re.compile(rb"[\r\n]+")

_STRUCTURE = re.compile(rb'[{}"\]]')
_STRING_END = re.compile(rb'["\\]')

MAX_INFLATED_READ = 8 * 1024 * 1024
MAX_INFLATED_LINES = 128 * 1024  # in one read: an event costs far more than its bytes
_MOST_CODINGS = 3  # one on top of the other
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_ZSTD_WINDOW_BITS = 23  # HTTP's limit, from RFC 9659
_SLICE = 8192  # a decompressor copies all that follows each member
_PIECE = 128 * 1024  # the most that one step gives
_JSON_START = 64  # bytes
_ZLIB_METHOD_BITS = 0x0F


class Framer(ABC):
    """Cuts a stream into events. Its frames, followed by `held`, equal the bytes that were fed."""

    __slots__ = ("_excerpt", "_held", "_max_held")

    def __init__(self, max_held: int = MAX_HELD_BYTES) -> None:
        self._max_held = max_held
        self._held = bytearray()
        self._excerpt: Excerpt | None = None

    @abstractmethod
    def feed(self, data: bytes) -> list[Frame]: ...

    @abstractmethod
    def payload(self, event: bytes) -> bytes | None:
        """The data that a whole event carries."""

    @property
    def held(self) -> bytes:
        return bytes(self._held)

    @property
    def mid_event(self) -> bool:
        """Part of an unfinished event has been let through."""
        return self._excerpt is not None

    def _close_event(self, ending: bytes) -> Frame:
        if self._excerpt is not None:
            excerpt, self._excerpt = self._excerpt, None
            excerpt.add(ending)
            return ending, excerpt
        if self._held:
            ending = bytes(self._held) + ending
            self._held.clear()
        return ending, self.payload(ending)

    def _hold(self, unfinished: bytes, frames: list[Frame]) -> None:
        if not unfinished:
            return
        if self._excerpt is not None:
            self._excerpt.add(unfinished)
            frames.append((unfinished, None))
            return
        self._held += unfinished
        if len(self._held) > self._max_held:
            start = self.held
            self._held.clear()
            self._excerpt = Excerpt(start)
            frames.append((start, None))


class SseFramer(Framer):
    """Server-sent events: LF, CRLF or CR ends a line, and a blank line ends an event."""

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
            line.removeprefix(b"data:").removeprefix(b" ")
            for line in event.removeprefix(codecs.BOM_UTF8).splitlines()
            if line.startswith(b"data:")
        ]
        return b"\n".join(lines) or None


class JsonArrayFramer(Framer):
    """Gemini's stream without `alt=sse`: one JSON array whose elements arrive over time.

    An event is one element with the punctuation before it, or the closing bracket.
    """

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


class InflateError(Exception):
    """The bytes are not what their encoding says, or expand too far."""


class Decoder(ABC):
    """Undoes one encoding."""

    _errors: type[Exception]

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """The decoded bytes. Each piece takes a short time to make, and may be empty."""
        try:
            for at in range(0, len(data), _SLICE):
                yield from self._decode(data[at : at + _SLICE])
        except self._errors as error:
            raise InflateError("not in the encoding that it names") from error

    @abstractmethod
    def _decode(self, data: bytes) -> Iterator[bytes]: ...

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...


class _Zlib(Decoder):
    _errors = zlib.error

    def __init__(self, may_be_bare: bool = False) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._may_be_bare = may_be_bare  # some senders of `deflate` leave out zlib's wrapper

    def _decode(self, data: bytes) -> Iterator[bytes]:
        if self._may_be_bare and data[0] & _ZLIB_METHOD_BITS != zlib.DEFLATED:
            self._member = zlib.decompressobj(-zlib.MAX_WBITS)
        self._may_be_bare, has_more = False, False
        while data or has_more:
            if self._member.eof:  # some servers compress each event as a gzip member of its own
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            member = self._member
            yield (piece := member.decompress(data, _PIECE))
            data = member.unused_data if member.eof else member.unconsumed_tail
            has_more = len(piece) == _PIECE and not member.eof

    @property
    def is_complete(self) -> bool:
        return self._member.eof


class _Zstd(Decoder):
    def __init__(self) -> None:
        # Few fleets ever see this encoding or Brotli, so neither library is loaded until then.
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        self._errors = zstd.ZstdError
        window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
        self._new_frame = partial(zstd.ZstdDecompressor, options=window)
        self._frame = self._new_frame()

    def _decode(self, data: bytes) -> Iterator[bytes]:
        while data or not (self._frame.eof or self._frame.needs_input):
            if self._frame.eof:
                self._frame = self._new_frame()
            yield self._frame.decompress(data, _PIECE)
            data = self._frame.unused_data

    @property
    def is_complete(self) -> bool:
        return self._frame.eof


class _Brotli(Decoder):
    def __init__(self) -> None:
        import brotli  # type: ignore[import-untyped]

        self._errors = brotli.error
        self._stream = brotli.Decompressor()

    def _decode(self, data: bytes) -> Iterator[bytes]:
        while True:
            yield (piece := self._stream.process(data, output_buffer_limit=_PIECE))
            if self.is_complete or (not piece and self._stream.can_accept_more_data()):
                return
            data = b""

    @property
    def is_complete(self) -> bool:
        return bool(self._stream.is_finished())


class _ToUtf8(Decoder):
    _errors = UnicodeError

    def __init__(self, charset: str) -> None:
        self._text = codecs.getincrementaldecoder(charset)()

    def _decode(self, data: bytes) -> Iterator[bytes]:
        yield self._text.decode(data).encode()

    @property
    def is_complete(self) -> bool:
        return not self._text.getstate()[0]


_DECODERS: dict[bytes, Callable[[], Decoder]] = {
    b"gzip": _Zlib,
    b"x-gzip": _Zlib,
    b"deflate": partial(_Zlib, may_be_bare=True),
    b"zstd": _Zstd,
    b"br": _Brotli,
}


def decoders_for(headers: Iterable[tuple[bytes, bytes]]) -> list[Decoder]:
    """The decoders that the headers call for, in order. An unknown one raises InflateError."""
    content, transfer = [], []
    for name, value in headers:
        if name == b"content-encoding":
            content += value.split(b",")
        elif name == b"transfer-encoding":
            transfer += value.split(b",")
    names = [name.strip().lower() for name in content + transfer]
    codings = [name for name in names if name not in (b"", b"identity", b"chunked")]
    if len(codings) > _MOST_CODINGS or not _DECODERS.keys() >= set(codings):
        raise InflateError("an unknown encoding")
    return [_DECODERS[coding]() for coding in reversed(codings)]


def decoder_to_utf8(body: bytes) -> Decoder | None:
    """For a JSON object in UTF-16 or UTF-32, which engines written in Python take."""
    if b"\0" not in body[:4]:
        return None
    charset = json.detect_encoding(body)
    is_object = body[:_JSON_START].decode(charset, "replace").lstrip().startswith("{")
    return _ToUtf8(charset) if is_object else None


def inflate_read(decoders: list[Decoder], data: bytes) -> bytes:
    """One read of a response, which is handled at once and so may not expand far."""
    for decoder in decoders:
        plain = bytearray()
        for piece in decoder.pieces(data):
            plain += piece
            if len(plain) > MAX_INFLATED_READ:
                raise InflateError("expands too far")
        data = bytes(plain)
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_INFLATED_LINES:
        raise InflateError("expands too far")
    return data
