"""Which file a record was imported from, so that importing it again corrects the record.

A file is known by its bytes, whatever it is called. One that begins with all the bytes of an
earlier one is that log, grown.
"""

import hashlib
import io
from collections.abc import Iterable
from typing import IO, Any

_DIGITS = 32


class Origin:
    """An import is named BYTES:HASH:FLAGS, the last a hash too."""

    def __init__(self, imports: Iterable[str] = ()) -> None:
        sized = ((name.partition(":")[0], name) for name in imports)
        self._unmet = sorted(((int(n), name) for n, name in sized if n.isdecimal()), reverse=True)
        self._hash = hashlib.sha256()
        self._size = 0
        self._earlier: list[str] = []

    def watching(self, stream: IO[bytes]) -> IO[bytes]:
        """The same bytes. They are hashed as they pass, since a pipe can't be read twice."""
        return io.BufferedReader(_Watched(stream, self))

    def see(self, data: bytes) -> None:
        while self._unmet and self._unmet[-1][0] <= self._size + len(data):
            size, name = self._unmet.pop()
            then = self._hash.copy()
            then.update(data[: size - self._size])
            if name.startswith(f"{size}:{then.hexdigest()[:_DIGITS]}:"):
                self._earlier.append(name)
        self._hash.update(data)
        self._size += len(data)

    def name(self, flags: str) -> str:
        return f"{self._size}:{self._hash.hexdigest()[:_DIGITS]}:{_short(flags)}"

    def read_otherwise(self, flags: str) -> list[str]:
        """The earlier imports of this file that had other flags."""
        return [name for name in self._earlier if not name.endswith(f":{_short(flags)}")]


def _short(flags: str) -> str:
    return hashlib.sha256(ascii(flags).encode()).hexdigest()[:8]


class _Watched(io.RawIOBase):
    def __init__(self, stream: IO[bytes], origin: Origin) -> None:
        self._stream, self._origin = stream, origin

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._origin.see(data)
        buffer[: len(data)] = data
        return len(data)
