"""Public traces: when real requests came and how long they were, without any text.

Azure's are CSV and Mooncake's are JSON Lines. The importer's readers cut either into rows and read
their cells. A trace may have millions of requests, so they are yielded one by one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import combinations
from operator import attrgetter
from pathlib import Path
from typing import Any

from tailgate.importing.cells import Ambiguous, has_seconds, read_moment, read_number
from tailgate.importing.columns import LogError, name_key, shown
from tailgate.importing.tables import Remarks, Source, open_source

BLOCK_TOKENS = 512
MOST_TOKENS = 10_000_000  # beyond any context window, so a larger count is some other number
LARGEST_FILE = 256 * 2**20

_LONGEST_LINE = 2**20
_LATEST_MS = 1e14
_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE = ("timestamp", "input_length", "output_length", "hash_ids")
_KNOWN = set(map(name_key, _AZURE + _MOONCAKE))
_HOW = "Write it like 2023-11-16 18:15:46.680"


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at_s: float  # from the trace's first request
    input_tokens: int
    output_tokens: int
    # One per BLOCK_TOKENS of the prompt: equal leading ids mean a shared prefix. Empty if unknown.
    block_ids: tuple[int, ...] = ()


class TraceError(Exception):
    """Its message names the place, the cause and the fix."""


def read_trace(path: str | Path) -> list[TraceRequest]:
    """Every request in order of arrival, the first at 0 s. Raises TraceError."""
    return from_zero(sorted(requests_in(path), key=attrgetter("at_s")))


def from_zero(requests: Sequence[TraceRequest]) -> list[TraceRequest]:
    start = requests[0].at_s
    return [replace(request, at_s=round(request.at_s - start, 6)) for request in requests]


def requests_in(path: str | Path) -> Iterator[TraceRequest]:
    """In the file's order, with times from some start. Raises TraceError."""
    try:
        with open_source(
            Path(path),
            lambda name: name_key(name) in _KNOWN,
            Remarks(),
            largest=LARGEST_FILE,
            longest_line=_LONGEST_LINE,
        ) as source:
            if next(source.rows(), None) is None and not source.remarks.first_bad:
                raise LogError("holds no requests")
            yield from _read_azure(source) if source.delimiter else _read_mooncake(source)
    except LogError as error:
        place = f"line {error.line}: " if error.line else ""
        raise TraceError(f"{path}: {place}{error}.") from None


def _rows(source: Source, names: Sequence[str]) -> Iterator[tuple[int, list[Any]]]:
    """The named values of each row. The first bad row ends the reading."""
    layout: tuple[str, ...] | None = None
    for line, row in source.rows():
        if source.remarks.first_bad and source.remarks.first_bad[0] < line:
            break
        if tuple(row) != layout:
            layout, keys = tuple(row), _keys_of(names, list(row), line)
        yield line, [row[key] for key in keys]
    if source.remarks.first_bad:
        line, cause = source.remarks.first_bad
        raise LogError(cause, line)


def _keys_of(names: Sequence[str], keys: list[str], line: int | None) -> list[str]:
    """How the file spells each of the names."""
    found = []
    for name in names:
        if len(alike := [key for key in keys if name_key(key) == name_key(name)]) != 1:
            state = "is given twice" if alike else "is missing"
            raise LogError(f"{name} {state}. Each request needs {', '.join(names)}", line)
        found += alike
    return found


def _read_azure(source: Source) -> Iterator[TraceRequest]:
    _keys_of(_AZURE, source.header, source.header_line)
    order, start, has_bare_count = _survey(source)
    for line, (time, *texts) in _rows(source, _AZURE):
        counts = []
        for name, text in zip(_AZURE[1:], map(str.strip, texts), strict=True):
            # A format with three decimals would leave no bare number, so 1,396 beside 374 is whole.
            mark = ("," if "." in text else ".") if name in has_bare_count else None
            counts.append(_count(name, text, line, mark))
        at = _moments(time, line)[order]
        yield TraceRequest((at - start).total_seconds(), counts[0], counts[1])


def _survey(source: Source) -> tuple[str, datetime, set[str]]:
    """The order of day and month, the first time, and the columns that have a bare number."""
    first: dict[str, datetime] = {}  # in each order that all dates so far fit
    doubts: dict[tuple[str, str], tuple[int, str]] = {}  # where two orders first disagree
    has_bare_count = set()
    for line, (time, *texts) in _rows(source, _AZURE):
        has_bare_count |= {
            n for n, t in zip(_AZURE[1:], texts, strict=True) if t.strip().isdecimal()
        }
        moments = _moments(time, line)
        first = {order: at for order, at in (first or moments).items() if order in moments}
        if not first:
            raise LogError(f"{shown(time)} has a date that is unlike the others. {_HOW}", line)
        try:
            elapsed = {order: moments[order] - at for order, at in first.items()}
        except TypeError:
            cause = "only one of this time and the first has a time zone"
            raise LogError(f"{cause}. Give one for all times or for none", line) from None
        # Only the gaps matter, so a trace of one day reads the same in every order.
        for one, other in combinations(elapsed, 2):
            if elapsed[one] != elapsed[other]:
                doubts.setdefault((one, other), (line, time))
    if open_doubts := [doubts[pair] for pair in combinations(first, 2) if pair in doubts]:
        line, time = min(open_doubts)
        cause = f"the order of day, month and year in {shown(time)} is ambiguous"
        raise LogError(f"{cause}. {_HOW}", line)
    return *next(iter(first.items())), has_bare_count


def _moments(text: str, line: int) -> dict[str, datetime]:
    try:
        moments = read_moment(text := text.strip())
    except Ambiguous:
        cause = f"the time {shown(text)} could be seconds, milliseconds or a spreadsheet's days"
        raise LogError(f"{cause}. {_HOW}", line) from None
    if not moments:
        raise LogError(f"{shown(text)} is not a date and time. {_HOW}", line)
    if not has_seconds(text):
        raise LogError(
            f"{shown(text)} has no seconds, so a minute's requests would all be sent at once. "
            f"A spreadsheet may have dropped them. {_HOW}",
            line,
        )
    return moments


def _read_mooncake(source: Source) -> Iterator[TraceRequest]:
    for line, (timestamp, input_length, output_length, ids) in _rows(source, _MOONCAKE):
        at_ms = _number("timestamp", timestamp, line)
        if not 0 <= at_ms < _LATEST_MS:
            raise LogError(f"timestamp is {shown(timestamp)}, not a number of milliseconds", line)
        input_tokens = _count("input_length", input_length, line)
        output_tokens = _count("output_length", output_length, line)
        block_ids = _block_ids(ids, input_tokens, line)
        yield TraceRequest(at_ms / 1000, input_tokens, output_tokens, block_ids)


def _block_ids(value: Any, input_tokens: int, line: int) -> tuple[int, ...]:
    if type(value) is not list:
        raise LogError(f"hash_ids is {shown(value)}, not a list. Write [] if it is unknown", line)
    # Other traces use these field names with another block size, and would replay all wrong.
    blocks = input_tokens / BLOCK_TOKENS
    if value and not math.floor(blocks) <= len(value) <= math.ceil(blocks):
        cause = f"{len(value)} hash_ids don't fit an input_length of {input_tokens}"
        raise LogError(f"{cause}. There must be one for every {BLOCK_TOKENS} tokens", line)
    return tuple(item if type(item) is int else _block_id(item, line) for item in value)


def _block_id(value: Any, line: int) -> int:
    with suppress(ValueError):
        return int(str(value).removesuffix(".0"))
    raise LogError(f"hash_ids holds {shown(value)}, which is not a whole number", line)


def _count(name: str, value: Any, line: int, mark: str | None = None) -> int:
    number = _number(name, value, line, mark)
    if not 0 <= number <= MOST_TOKENS or number % 1:
        raise LogError(f"{name} is {shown(value)}, not a count of tokens", line)
    return int(number)


def _number(name: str, value: Any, line: int, mark: str | None = None) -> float:
    """NaN, which fails every check of range, for what is no number."""
    if type(value) is not str:
        return value if type(value) in (int, float) else math.nan
    try:
        return read_number(value, mark)
    except ValueError:
        return math.nan
    except Ambiguous:
        cause = f"{name} is {shown(value)}, which has either decimals or a thousands separator"
        raise LogError(f"{cause}. Save it without separators", line) from None
