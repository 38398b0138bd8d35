"""Undoing a body's encoding in pieces, so that its reader can bound memory and time."""

import codecs
import json
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial

MAX_INFLATED_READ = 8 * 1024 * 1024
MAX_INFLATED_LINES = 128 * 1024  # in one read: an event costs far more than its bytes
_MOST_CODINGS = 3  # one on top of the other
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_ZSTD_WINDOW_BITS = 23  # HTTP's limit, from RFC 9659
_SLICE = 8192  # a decompressor copies all that follows each member
_PIECE = 128 * 1024
_JSON_START = 64  # bytes


class InflateError(Exception):
    """The bytes are not what their encoding says, or expand too far."""


class Decoder(ABC):
    """Undoes one encoding."""

    _errors: type[Exception]

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Each is a short step's work, and may be empty."""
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
        if self._may_be_bare and data[0] & 0x0F != zlib.DEFLATED:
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
    """In the order to use them. Raises InflateError for an encoding that has none."""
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
