"""Where the members of a large JSON array or object lie, found a window at a time.

msgspec can't stop halfway, and needs up to 4 ms for each megabyte that it only skips. This follows
strings and brackets, and checks no other syntax.
"""

import re
from array import array
from collections.abc import Generator, Iterator
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")
# Work that yields wherever it may be interrupted, and returns its result.
Steps = Generator[None, None, T]

WINDOW = 16 * 1024
_LONGEST_PADDING = 4096  # white space around a value
_OPEN, _CLOSE, _COMMA = b"\x01", b"\xff", b"\x00"  # as signed bytes, the change in depth
_TO_MARKS = bytes.maketrans(b"[{]},", 2 * _OPEN + 2 * _CLOSE + _COMMA)
_UNMARKED = bytes(set(range(256)) - set(b'[{]},"'))
_PADDING = b" \t\r\n"
_ONLY_PADDING = re.compile(rb"[ \t\r\n]{0,%d}" % _LONGEST_PADDING)


class Unbalanced(ValueError):
    pass


def trimmed(value: memoryview) -> memoryview:
    start, end = bytes(value[:_LONGEST_PADDING]), bytes(value[-_LONGEST_PADDING:])
    before, after = len(start) - len(start.lstrip(_PADDING)), len(end) - len(end.rstrip(_PADDING))
    return value[before : len(value) - after]


def is_one_member(run: memoryview) -> bool:
    """Else it is short enough to decode in one step."""
    return len(run) > 3 * WINDOW


def runs_of(container: memoryview) -> Iterator[memoryview | None]:
    """Stretches of whole members with the commas between them, and None after each window.

    `container` starts at its bracket. Raises Unbalanced unless it ends at the matching one.
    """
    inside = container[1:]
    start = depth = 0
    for at, window, in_string, marks in _windows(inside):
        closes = marks.count(_CLOSE)
        if depth <= closes and (ends := _ends_of_members(marks, depth)):
            first, last = ends
            end = at + _position(window, in_string, last)
            if first != last and is_one_member(inside[start:end]):
                split = at + _position(window, in_string, first)
                yield inside[start:split]
                start = split + 1
            yield inside[start:end]
            start = end + 1
            if marks[last] == _CLOSE[0]:
                if inside[end] == container[0] + 2 and _ONLY_PADDING.fullmatch(inside[start:]):
                    return
                break
        depth += marks.count(_OPEN) - closes
        yield None
    raise Unbalanced


def count_parts(value: memoryview) -> Steps[tuple[int, int]]:
    """Its arrays and objects, and its commas, at any depth."""
    containers = commas = 0
    for *_, marks in _windows(value):
        containers += marks.count(_OPEN)
        commas += marks.count(_COMMA)
        yield
    return containers, commas


def _windows(text: memoryview) -> Iterator[tuple[int, bytes, bool, bytes]]:
    """Each one's offset, its bytes less escaped quotes, whether a string is open, and its marks."""
    in_string = escaped = False
    for at in range(0, len(text), WINDOW):
        window = bytes(text[at : at + WINDOW])
        if escaped:
            window = b"_" + window[1:]
        if b"\\" in window and (window.endswith(b"\\") or b'"' in window):
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = window.endswith(b"\\")
        marks, still_in_string = _marks(window, in_string)
        yield at, window, in_string, marks
        in_string = still_in_string


def _marks(window: bytes, in_string: bool) -> tuple[bytes, bool]:
    """The brackets and commas outside strings, and whether a string is open at the end."""
    if in_string and b'"' not in window:
        return b"", True
    pieces = window.translate(_TO_MARKS, _UNMARKED).replace(b'""', b"").split(b'"')
    return b"".join(pieces[in_string::2]), in_string == (len(pieces) % 2 == 1)


def _ends_of_members(marks: bytes, depth: int) -> tuple[int, int] | None:
    """The first and last of the marks that end a member: a comma, or the container's bracket."""
    before = list(accumulate(array("b", marks), initial=depth))
    count = before.index(-1) if -1 in before else len(marks)
    del before[count:]
    first = _first_end(marks, before)
    if first is None:
        return None
    return first, count - 1 - (_first_end(marks[:count][::-1], before[::-1]) or 0)


def _first_end(marks: bytes, depths: list[int]) -> int | None:
    at = -1
    try:
        while marks[at := depths.index(0, at + 1)] == _OPEN[0]:
            pass
    except ValueError:
        return None
    return at


def _position(window: bytes, in_string: bool, mark: int) -> int:
    """Of the window's mark with this number, by bisection."""
    low, high = 0, len(window)
    while high - low > 1:
        middle = (low + high) // 2
        marks, still_in_string = _marks(window[low:middle], in_string)
        if mark < len(marks):
            high = middle
        else:
            low, in_string, mark = middle, still_in_string, mark - len(marks)
    return low
