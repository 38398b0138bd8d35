"""Reading a compressed body in pieces, without letting it expand beyond a bound."""

import zlib

MAX_INFLATED_READ = 8 * 1024 * 1024
MAX_INFLATED_LINES = 128 * 1024  # in one read: an event costs far more than its bytes
ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SLICE = 8192  # zlib copies all that follows each member


class InflateError(Exception):
    """The bytes are not what their Content-Encoding says, or expand too far."""


class Inflater:
    def __init__(self, encoding: bytes) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._may_be_bare = encoding == b"deflate"  # some servers leave out zlib's wrapper

    def feed(self, data: bytes) -> bytes:
        if self._may_be_bare and data:
            self._may_be_bare = False
            if data[0] & 0x0F != zlib.DEFLATED:
                self._member = zlib.decompressobj(-zlib.MAX_WBITS)
        plain = bytearray()
        for at in range(0, len(data), _SLICE):
            self._inflate(data[at : at + _SLICE], plain)
        if max(plain.count(b"\n"), plain.count(b"\r")) > MAX_INFLATED_LINES:
            raise InflateError("expands too far")
        return bytes(plain)

    def _inflate(self, data: bytes, plain: bytearray) -> None:
        while data:
            if self._member.eof:  # some servers compress each event as a gzip member of its own
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                plain += self._member.decompress(data, MAX_INFLATED_READ + 1 - len(plain))
            except zlib.error as error:
                raise InflateError("not gzip or zlib data") from error
            if len(plain) > MAX_INFLATED_READ:
                raise InflateError("expands too far")
            data = self._member.unused_data
