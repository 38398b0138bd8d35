"""Reading a large request in steps so short that no other stream has to wait.

`read_large_body` gives what `Call.read_body` does, and `large_prompt_parts` what `prompt_parts`
does. msgspec can't stop halfway, and needs up to 4 ms for each megabyte that it only skips. So we
find the members of an array or object ourselves, a window at a time, and hand it a few at once.
The scan follows strings and brackets, and checks no other syntax.
"""

import json
import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import TypeVar

import msgspec
from msgspec import Raw

from tailgate.wire import prompt
from tailgate.wire.dialect import (
    LONGEST_FORM_MODEL,
    MOST_FIELDS,
    Fields,
    count_images,
    is_form,
    model_in_form,
    split_fields,
)
from tailgate.wire.json_values import count, load
from tailgate.wire.openai import COMPLETIONS
from tailgate.wire.prompt import MAX_BYTES, MAX_DECODED, MAX_ITEMS, UNREADABLE, Part
from tailgate.wire.request import Call

T = TypeVar("T")
# Work that yields wherever it may be interrupted, and returns its result.
Steps = Generator[None, None, T]

WINDOW = 16 * 1024
_LONGEST_PADDING = 4096  # white space around a value
_OPEN, _CLOSE, _COMMA = b"\x01", b"\xff", b"\x00"  # as signed bytes, the change in depth
_TO_MARKS = bytes.maketrans(b"[{]},", 2 * _OPEN + 2 * _CLOSE + _COMMA)
_UNMARKED = bytes(set(range(256)) - set(b'[{]},"'))
_CLOSING = bytes.maketrans(b"[{", b"]}")
_PADDING = b" \t\r\n"
_ONLY_PADDING = re.compile(rb"[ \t\r\n]{0,%d}" % _LONGEST_PADDING)

_MOST_CONTAINERS = 2048  # arrays and objects in what is decoded in one step
_MOST_COMMAS = 16 * 1024
LARGEST_LIGHT = 512 * 1024
_LARGEST_PLAIN_SETTING = 16 * 1024
_SEARCH_WINDOW = 256 * 1024  # a regular expression covers this much in one step
_LONGEST_IMAGE_MARK = 256
_KEY = re.compile(rb'("(?:[^"\\]|\\.){0,1024}")\s{0,1024}:')
_SEVERAL_PROMPTS = re.compile(rb'\[\s{0,4096}["\[]')
_NOT_COUNTED = bytes(set(range(256)) - set(b"[{,"))
_TOO_HEAVY = Raw(b'{"type":"large"}')  # stands in for a field that is too costly to decode

_decode_items = msgspec.json.Decoder(list[Raw]).decode


class Unbalanced(ValueError):
    """An array or object doesn't end at its matching bracket."""


def read_large_body(call: Call, body: bytes) -> Steps[None]:
    if is_form(body):
        for at in range(0, len(body), _SEARCH_WINDOW):
            end = at + _SEARCH_WINDOW + LONGEST_FORM_MODEL
            call.options.model = call.options.model or model_in_form(body[at:end])
            yield
    fields = yield from _fields(body)
    if fields is None:
        return
    switches = dict(fields)
    for name, raw in fields.items():
        if len(raw) > _LARGEST_PLAIN_SETTING and not _is_quickly_read(name, raw):
            switches[name] = _TOO_HEAVY
        yield
    call.read_fields(switches)
    call.fields = fields
    if call.dialect is None:
        return
    if call.dialect is COMPLETIONS and switches.get("prompt") is _TOO_HEAVY:
        prompts = yield from _count_prompts(memoryview(fields["prompt"]))
        call.options.choices = count((call.options.choices or 1) * prompts)
    images = 0
    for at in range(0, len(body), _SEARCH_WINDOW):
        yield
        # An image that spans the window's end is counted here, and not with the next window.
        end = at + _SEARCH_WINDOW
        beyond = end + _LONGEST_IMAGE_MARK
        images += count_images(body[at:beyond]) - count_images(body[end:beyond])
    call.options.images = images


def _is_quickly_read(name: str, raw: Raw) -> bool:
    """The prompt's own fields are only looked at, so they need no check."""
    return name in ("messages", "input", "contents") or is_light(memoryview(raw))


def _fields(body: bytes) -> Steps[Fields | None]:
    whole = _trimmed(memoryview(body)[len(BOM_UTF8) * body.startswith(BOM_UTF8) :])
    if bytes(whole[:1]) != b"{":
        return None
    if len(body) <= LARGEST_LIGHT and body.count(b":") <= _MOST_COMMAS:  # so it has few fields
        yield
        if (fields := split_fields(body, lenient=False)) is not None:
            return fields
    fields = {}
    try:
        for run in runs_of(whole):
            if run is not None:
                found = (
                    _one_field(run) if is_one_member(run) else split_fields(b"{%b}" % bytes(run))
                )
                if found is None or len(fields := fields | found) > MOST_FIELDS:
                    return None
            yield
    except Unbalanced:
        return None
    return fields


def _one_field(member: memoryview) -> Fields | None:
    member = _trimmed(member)
    if (key := _KEY.match(member)) is None or type(name := load(key[1])) is not str:
        return None
    return {name: Raw(_trimmed(member[key.end() :]))}


def _count_prompts(prompt: memoryview) -> Steps[int]:
    if not _SEVERAL_PROMPTS.match(prompt):
        return 1
    prompts = 0
    try:
        for run in runs_of(prompt):
            if run is not None:
                prompts += 1 if is_one_member(run) else len(load(b"[%b]" % bytes(run)) or ())
            yield
    except Unbalanced:
        return 1
    return prompts


def large_prompt_parts(dialect: str, fields: Mapping[str, Raw]) -> Steps[list[Part]]:
    parts: dict[str, list[bytes]] = {}
    for name, kind in prompt.KINDS.get(dialect, ()):
        if (raw := fields.get(name)) is None or raw == prompt.NULL:
            continue
        value = memoryview(raw)
        yield
        if (
            kind == "messages"
            and len(raw) <= LARGEST_LIGHT
            and (plain := prompt.plain_messages(raw))
        ):
            parts[kind] = plain
        elif is_light(value):
            parts[kind] = prompt.items_of(kind, raw)
        elif kind in ("messages", "tools") and bytes(value[:1]) == b"[":
            parts[kind] = yield from _list(kind, value)
        elif (yield from _is_decodable(value)):
            parts[kind] = prompt.items_of(kind, raw)
        else:
            parts[kind] = [_undecoded(raw)]
        yield
    return prompt.in_order(parts)


def _list(kind: str, value: memoryview) -> Steps[list[bytes]]:
    items: list[bytes] = []
    room = MAX_BYTES
    for item in _members(value):
        if item is not None:
            room -= len(item)
            if kind == "tools" and len(value) > MAX_DECODED:
                items.append(prompt.verbatim(item))
            elif not (yield from _is_decodable(memoryview(item))):
                items.append(_undecoded(item))
            else:
                items.append(prompt.one_item(kind, item))
            if room <= 0 or len(items) == MAX_ITEMS:
                break
        yield
    return items


def _members(array: memoryview) -> Iterator[Raw | None]:
    with suppress(Unbalanced, *UNREADABLE):
        for run in runs_of(array):
            if run is None:
                yield None
            elif is_one_member(run):
                yield Raw(_trimmed(run))
            else:
                yield from _short_members(b"[%b]" % bytes(run))


def _short_members(array: bytes) -> list[Raw]:
    try:
        return _decode_items(array)
    except ValueError:  # It takes what `split_fields` takes, such as NaN.
        return [Raw(json.dumps(item).encode()) for item in json.loads(array)[:MAX_ITEMS]]


def is_light(value: memoryview) -> bool:
    """Whether decoding it is sure to be one short step."""
    if len(value) <= _MOST_CONTAINERS:
        return True
    if len(value) > LARGEST_LIGHT:
        return False
    marks = bytes(value).translate(None, _NOT_COUNTED)
    commas = marks.count(b",")
    return commas <= _MOST_COMMAS and len(marks) - commas <= _MOST_CONTAINERS


def _is_decodable(value: memoryview) -> Steps[bool]:
    if len(value) > MAX_DECODED:
        return False
    if is_light(value):
        return True
    containers, commas = yield from _count_parts(value)  # those in its strings cost nothing
    return containers <= _MOST_CONTAINERS and commas <= _MOST_COMMAS


def _undecoded(raw: Raw) -> bytes:
    """A value that is too costly to decode. Token IDs still read as in a shorter prompt."""
    if len(raw) <= MAX_DECODED:
        with suppress(*UNREADABLE):
            compact: bytes = msgspec.json.format(raw, indent=-1)
            is_wrapped = compact.startswith(b"[[") and compact.count(b"[") == 2
            return compact[1:-1] if is_wrapped else compact
    return prompt.verbatim(raw)


def _trimmed(value: memoryview) -> memoryview:
    start, end = bytes(value[:_LONGEST_PADDING]), bytes(value[-_LONGEST_PADDING:])
    before, after = len(start) - len(start.lstrip(_PADDING)), len(end) - len(end.rstrip(_PADDING))
    return value[before : len(value) - after]


def is_one_member(run: memoryview) -> bool:
    """A long run is a single member. Any other is short enough to decode in one step."""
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
                if inside[end] == _CLOSING[container[0]] and _ONLY_PADDING.fullmatch(
                    inside[start:]
                ):
                    return
                break
        depth += marks.count(_OPEN) - closes
        yield None
    raise Unbalanced


def _count_parts(value: memoryview) -> Steps[tuple[int, int]]:
    """How many arrays and objects a value has, and how many commas, at any depth."""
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
    """Where in the window the mark with this number stands, found by bisection."""
    low, high = 0, len(window)
    while high - low > 1:
        middle = (low + high) // 2
        marks, still_in_string = _marks(window[low:middle], in_string)
        if mark < len(marks):
            high = middle
        else:
            low, in_string, mark = middle, still_in_string, mark - len(marks)
    return low
