"""Reading JSON that someone else wrote: a value of the wrong type is unknown, never an error.

A document that is too large to keep isn't parsed at all: an `Excerpt` reads its two ends.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tailgate.record import LONGEST_LABEL

Json = dict[str, Any]

_decode = msgspec.json.Decoder().decode
_LARGEST_COUNT = 2**53  # a float holds every integer up to here
_NAME = re.compile(r"[!-~][ -~]{0,255}")
_WORD = re.compile(r"[A-Za-z_.-]{1,40}")

EDGE_BYTES = 64 * 1024  # an excerpt keeps this much of each end

_NAMED_MEMBER = re.compile(
    rb'"(type|id|status|model|responseId|modelVersion)"\s*:\s*"([^"\\]{1,256})"'
)
_ENDING = re.compile(
    rb'"(?:(finish_reason|stop_reason|finishReason)"\s*:\s*("[^"\\]{1,40}"|\d{1,3}\b)'
    rb'|(usage|usageMetadata|metrics|timings)"\s*:\s*(?=\{))'
)
_IN_A_CHOICE = (b"finish_reason", b"finishReason")
_CHOICE_DEPTH = 3
_EVENT_NAME = re.compile(rb"event: ?([\w.]{1,80})")
_WRAPPING_EVENTS = ("response.", "message_start")  # their facts stand one level further down
_LARGEST_OBJECT = 4096
_MOST_LOOKS = 512  # at each end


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


class Excerpt:
    """The two ends of a JSON document that is too large to keep."""

    __slots__ = ("_head", "_tail")

    def __init__(self, start: bytes) -> None:
        self._head = start[:EDGE_BYTES]
        self._tail = start[-EDGE_BYTES:]

    def add(self, data: bytes) -> None:
        self._tail = (self._tail + data[-EDGE_BYTES:])[-EDGE_BYTES:]

    def fields(self) -> Json:
        """Identity, finish reason and usage.

        Each counts only at the depth where the APIs put it. Further down are a tool's arguments,
        which are content and may use the same keys.
        """
        found: Json = {}
        if name := _EVENT_NAME.match(self._head):
            found["type"] = name[1].decode()
        # What stands before the first brace is framing: a field's name, or an array's bracket.
        head = _without_escaped_quotes(self._head[max(0, self._head.find(b"{")) :])
        tail = _without_escaped_quotes(self._tail)
        for depth, match in _from_start(head, _NAMED_MEMBER):
            if 0 < depth <= _top_depth(found):
                found.setdefault(match[1].decode(), match[2].decode(errors="replace"))
        objects = {}
        for depth, match in (*_from_start(head, _ENDING), *_from_end(tail, _ENDING)):
            if not 0 < depth <= (_CHOICE_DEPTH if match[1] in _IN_A_CHOICE else _top_depth(found)):
                continue
            if match[1]:
                found[match[1].decode()] = load(match[2])  # Gemini's may be a number
            else:
                objects[match[3].decode()] = match
        return found | {key: _object_after(match) for key, match in objects.items()}


def _top_depth(found: Json) -> int:
    return 2 if found.get("type", "").startswith(_WRAPPING_EVENTS) else 1


def _without_escaped_quotes(text: bytes) -> bytes:
    """The text at the same length, in which every quote begins or ends a string."""
    return text.replace(b"\\\\", b"\\/").replace(b'\\"', b"\\/")


def _from_start(head: bytes, key: re.Pattern[bytes]) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Each match, with the number of brackets that are open there."""
    depth = position = 0
    for match in list(key.finditer(head))[:_MOST_LOOKS]:
        depth += _brackets_opened(head[position : match.start()])
        position = match.start()
        yield depth, match


def _from_end(tail: bytes, key: re.Pattern[bytes]) -> list[tuple[int, re.Match[bytes]]]:
    """A tail may begin inside a string, so its depths are counted back from the document's end."""
    depth, position, keys = 0, len(tail), []
    for match in reversed(list(key.finditer(tail))[-_MOST_LOOKS:]):
        depth -= _brackets_opened(tail[match.start() : position])
        position = match.start()
        keys.append((depth, match))
    return keys[::-1]


def _brackets_opened(text: bytes) -> int:
    text = b"".join(text.split(b'"')[::2])  # less its strings
    return text.count(b"{") + text.count(b"[") - text.count(b"}") - text.count(b"]")


def _object_after(match: re.Match[bytes]) -> Json | None:
    source = match.string[match.end() : match.end() + _LARGEST_OBJECT].decode(errors="replace")
    try:
        return dict(json.JSONDecoder().raw_decode(source)[0])
    except (ValueError, RecursionError):
        return None
