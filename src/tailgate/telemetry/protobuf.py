"""The few protobuf fields that a span needs, written directly.

The SDK builds three message objects for each attribute, which would be a third of a request's CPU.
A message is its fields one after another, so those that repeat are encoded once.
"""

from collections.abc import Iterable
from functools import lru_cache
from operator import getitem
from struct import Struct

Value = bool | int | float | str | tuple[str, ...]

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_pack_double = Struct("<d").pack
_pack_fixed64 = Struct("<BQ").pack
_pack_fixed32 = Struct("<I").pack
_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_REMEMBERED = 128  # values of one key

# Field numbers of KeyValue, ArrayValue and AnyValue.
_KEY, _VALUE, _ITEM = 1, 2, 1
_STRING, _BOOL, _INT, _DOUBLE, _ARRAY = 1, 2, 3, 4, 5


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _ONE_BYTE[number]
    return (number & 0x7F | 0x80).to_bytes() + _varint(number >> 7)


@lru_cache(1024)
def opening(field: int, size: int) -> bytes:
    """What comes before so many bytes."""
    return _varint(field << 3 | _SIZED) + _varint(size)


def sized(field: int, data: bytes) -> bytes:
    """Bytes, text or a message."""
    return opening(field, len(data)) + data


def text(field: int, value: str) -> bytes:
    return sized(field, value.encode(errors="replace"))


def integer(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value % 2**64)


def fixed32(field: int, value: int) -> bytes:
    return _varint(field << 3 | _FIXED32) + _pack_fixed32(value)


def fixed64(field: int, value: int) -> bytes:
    """In a field numbered below 16."""
    return _pack_fixed64(field << 3 | _FIXED64, value)


class Attributes:
    """A repeated KeyValue with these keys. Each must keep to one type, since 1 == 1.0 == True."""

    def __init__(self, field: int, keys: Iterable[str]) -> None:
        self._by_key = [_Encodings(field, key) for key in keys]

    def of(self, values: Iterable[Value | None]) -> bytes:
        """A key whose value is None is left out."""
        return b"".join(map(getitem, self._by_key, values))


class _Encodings(dict[Value | None, bytes]):
    """Of one key with each of its recent values."""

    def __init__(self, field: int, key: str) -> None:
        self._field, self._key = field, text(_KEY, key)
        self._before_double = self._encode(0.0)[:-8]

    def __missing__(self, value: Value | None) -> bytes:
        if type(value) is float:
            return self._before_double + _pack_double(value)
        if len(self) >= _REMEMBERED:
            self.clear()
        self[value] = encoded = b"" if value is None else self._encode(value)
        return encoded

    def _encode(self, value: Value) -> bytes:
        if type(value) is str:  # most are IDs, of one length and never seen before
            data = value.encode(errors="replace")
            return _before_text(self._field, self._key, len(data)) + data
        return sized(self._field, self._key + sized(_VALUE, _any_value(value)))


@lru_cache(1024)
def _before_text(field: int, key: bytes, size: int) -> bytes:
    whole = sized(field, key + sized(_VALUE, sized(_STRING, bytes(size))))
    return whole[: len(whole) - size]


def _any_value(value: Value) -> bytes:
    if isinstance(value, str):
        return sized(_STRING, value.encode(errors="replace"))
    if isinstance(value, int):
        return integer(_BOOL if isinstance(value, bool) else _INT, value)
    if isinstance(value, float):
        return _ONE_BYTE[_DOUBLE << 3 | _FIXED64] + _pack_double(value)
    return sized(_ARRAY, b"".join(sized(_ITEM, _any_value(item)) for item in value))
