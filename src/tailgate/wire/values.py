"""Reading JSON that someone else wrote: a value of the wrong type is unknown, never an error."""

import json
import re
from typing import Any

import msgspec

from tailgate.record import LONGEST_LABEL

Json = dict[str, Any]

_decode = msgspec.json.Decoder().decode
_LARGEST_COUNT = 2**53
_NAME = re.compile(r"[!-~][ -~]{0,255}")
_WORD = re.compile(r"[A-Za-z_.-]{1,40}")


def load(text: bytes | msgspec.Raw | None) -> Any:
    """The JSON value, or None if there is none."""
    if text is None:
        return None
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        pass
    # Engines written in Python emit NaN and half surrogate pairs, which strict JSON forbids.
    try:
        return json.loads(bytes(text).decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def mapping(value: Any) -> Json:
    return value if type(value) is dict else {}


def mappings(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value <= _LARGEST_COUNT else None
    return count(int(value)) if type(value) is float and value.is_integer() else None


def milliseconds(value: Any) -> float | None:
    if type(value) in (int, float) and 0 <= value <= _LARGEST_COUNT:
        return round(float(value) * 1000) / 1000
    return None


def identifier(value: Any) -> str | None:
    """An upstream's ID for something: printable ASCII of bounded length."""
    return value if type(value) is str and _NAME.fullmatch(value) else None


def word(value: Any) -> str | None:
    """An enumerated value such as a finish reason. Anything longer might be content."""
    return value if type(value) is str and _WORD.fullmatch(value) else None


def text(value: Any, longest: int = LONGEST_LABEL) -> str | None:
    """A name in any script, cut to length and safe to encode."""
    if type(value) is not str or not value:
        return None
    return value[:longest].encode(errors="replace").decode()
