"""The one type that every trace format is read into.

Reads a column of dates and times as a whole, since one cell can't say which is the month.

General date parsers guess at each cell alone, which can move a request by months unnoticed.

The Azure format: CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens.

The Mooncake format: JSON Lines of timestamp, input_length, output_length and hash_ids.

Opens a trace, whatever saved it, and tells its format from its content.
"""

import csv
import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import combinations, islice
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

from tailgate.spelling import (
    CSV_DELIMITERS,
    DATE_ORDERS,
    UNIX_UNITS,
    midnight,
    name_key,
    split_time,
    text_encoding,
)

BLOCK_TOKENS = 512
MOST_TOKENS = 10_000_000  # beyond any context window, so a larger count is some other number


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at_s: float  # from the trace's first request
    input_tokens: int
    output_tokens: int
    # One per BLOCK_TOKENS of the prompt: equal leading ids mean a shared prefix. Empty if unknown.
    block_ids: tuple[int, ...] = ()


class TraceError(Exception):
    """Its message names the place, the cause and the fix."""


class LineError(TraceError):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {cause}")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else text[:50] + "..."


_HOW = "Write it like 2023-11-16 18:15:46.680."


class Cell(NamedTuple):
    line: int
    text: str


class _Moment(NamedTuple):
    date: str | None  # None for Unix time
    seconds: float  # from that date's midnight in UTC
    has_zone: bool


class Times:
    """It is shown every cell and then settled, before it reads any. It keeps only the first."""

    def __init__(self) -> None:
        self._first: tuple[int, _Moment] | None = None
        self._orders = [*DATE_ORDERS]  # those in which every date so far is one
        self._differ_at: dict[tuple[str, str], Cell] = {}
        self._last_date: str | None = ""

    def see(self, cell: Cell) -> None:
        moment = _read_moment(cell)
        line, first = self._first = self._first or (cell.line, moment)
        if moment.has_zone != first.has_zone:
            raise LineError(
                cell.line,
                f"only one of this time and that on line {line} has a time zone. "
                "Give one for all times or for none.",
            )
        if moment.date == self._last_date:
            return
        self._last_date = moment.date
        days = {order: _days_s(first, moment, order) for order in self._orders}
        self._orders = [order for order in days if days[order] is not None]
        if not self._orders:
            cause = "has a date that is invalid, or unlike the others"
            raise LineError(cell.line, f"{excerpt(cell.text)} {cause}. {_HOW}")
        # Only the gaps matter, so a trace of one day reads the same in every order.
        for one, other in combinations(self._orders, 2):
            if days[one] != days[other]:
                self._differ_at.setdefault((one, other), cell)

    def settle(self) -> None:
        pairs = self._differ_at.keys() & set(combinations(self._orders, 2))
        if cell := min((self._differ_at[pair] for pair in pairs), default=None):
            raise LineError(
                cell.line,
                f"the order of day, month and year in {excerpt(cell.text)} is ambiguous. {_HOW}",
            )

    def seconds(self, cell: Cell) -> float:
        """From the first cell."""
        moment = _read_moment(cell)
        _, first = self._first or (cell.line, moment)
        return (_days_s(first, moment, self._orders[0]) or 0.0) + (moment.seconds - first.seconds)


def _read_moment(cell: Cell) -> _Moment:
    text = " ".join(cell.text.lower().split())
    if number := re.fullmatch(r"(\d+)([.,]\d+)?", text):
        if len(number[1]) not in UNIX_UNITS:
            raise LineError(
                cell.line,
                f"the time {excerpt(cell.text)} could be seconds, milliseconds or a spreadsheet's "
                f"days. {_HOW}",
            )
        return _Moment(None, float(text.replace(",", ".")) / UNIX_UNITS[len(number[1])], True)
    written = split_time(text)
    if written is None:
        raise LineError(cell.line, f"{excerpt(cell.text)} is not a date and time. {_HOW}")
    if not written.has_seconds:
        raise LineError(
            cell.line,
            f"{excerpt(cell.text)} has no seconds, so a minute's requests would all be sent at "
            f"once. A spreadsheet may have dropped them. {_HOW}",
        )
    return _Moment(written.date, written.seconds, written.has_zone)


def _days_s(first: _Moment, moment: _Moment, order: str) -> float | None:
    """From the first one's date to the other's. None if either is no date in that order."""
    start, end = (0.0 if m.date is None else midnight(m.date, order) for m in (first, moment))
    return None if start is None or end is None else end - start


_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_DECIMAL = re.compile(r"\+?\d{1,12}(?:[.,]\d+)?(?:[eE]\+?\d{1,2})?")


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    delimiter: str
    keys: list[str]  # up to the last named column


def read_azure(lines: Callable[[], Iterator[str]]) -> Iterator[TraceRequest]:
    """Goes through the lines twice, as only a whole column says how its cells are to be read."""
    if not any(map(str.strip, lines())):
        return
    header = _find_header(lines())
    time, *counts = (header.keys.index(name_key(name)) for name in _COLUMNS)
    times, has_bare_number = Times(), dict.fromkeys(counts, False)
    for line, row in _rows(lines(), header):
        times.see(Cell(line, row[time]))
        for position in counts:
            has_bare_number[position] |= row[position].isdecimal()
    times.settle()
    for line, row in _rows(lines(), header):
        input_tokens, output_tokens = (
            _count(name, Cell(line, row[position]), has_bare_number[position])
            for name, position in zip(_COLUMNS[1:], counts, strict=True)
        )
        yield TraceRequest(times.seconds(Cell(line, row[time])), input_tokens, output_tokens)


def _find_header(lines: Iterable[str]) -> _Header:
    wanted = [name_key(name) for name in _COLUMNS]
    for number, line in enumerate(islice(lines, 50), 1):
        for delimiter in CSV_DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            keys = [name_key(cell) for cell in cells]
            if len(set(wanted) & set(keys)) < 2:
                continue  # a title, or the wrong delimiter
            for name, key in zip(_COLUMNS, wanted, strict=True):
                if keys.count(key) != 1:
                    cause = "two columns are" if key in keys else "no column is"
                    raise LineError(number, f"{cause} named {name}. There must be exactly one.")
            while not keys[-1]:
                keys.pop()
            return _Header(number, delimiter, keys)
    raise TraceError(
        f"is neither CSV with a header row of {', '.join(_COLUMNS)}, nor Mooncake JSON Lines."
    )


def _rows(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    # Line ends are put back so that a quoted cell of two lines doesn't read as one number.
    body = (line.rstrip(" ") + "\n" for line in islice(lines, header.line, None))
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = len(header.keys)
    while True:
        number = header.line + reader.line_num + 1
        try:
            row = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            raise LineError(number, "a quotation mark is unmatched or misplaced.") from None
        if not any(row) or (row[0].startswith("#") and not any(map(str.isdigit, row[1:]))):
            continue
        if [name_key(cell) for cell in row[:width]] == header.keys:
            continue  # the header again, where two files were joined
        if any(row[width:]):
            raise LineError(
                number,
                f"there are more cells than the header's {width}. "
                f"Quote any value that holds {header.delimiter!r}.",
            )
        yield number, row + [""] * (width - len(row))


def _count(name: str, cell: Cell, column_has_bare_number: bool) -> int:
    line, text = cell
    count = None
    if grouped := _GROUPED.fullmatch(text):
        count = Decimal(grouped[1].replace(grouped[2], ""))
        # A number format with three decimals would leave no bare number in the column.
        if re.fullmatch(r"\d+[.,]\d+", text) and not column_has_bare_number:
            raise LineError(
                line,
                f"{name} is {text!r}, which has either decimals or a thousands separator. "
                "Save the column as plain whole numbers.",
            )
    elif _DECIMAL.fullmatch(text):
        count = Decimal(text.replace(",", "."))
    if count is None or count > MOST_TOKENS or count % 1:
        raise LineError(line, f"{name} is {excerpt(text)}, not a count of tokens.")
    return int(count)


_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_LATEST_MS = 1e14


class _Pairs(list[tuple[str, Any]]):
    """A JSON object that still shows a repeated key."""


def read_mooncake(lines: Iterable[str]) -> Iterator[TraceRequest]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "//")):
            try:
                yield _read_request(*_read_fields(line))
            except ValueError as error:
                raise LineError(number, error) from None


def _read_fields(line: str) -> list[Any]:
    if line.startswith("["):
        raise ValueError("this is a JSON array. Put one request on each line: jq -c '.[]' FILE")
    try:
        pairs = json.loads(line, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, _Pairs):
        # Not quoted: a file of prompts may have been taken for a trace.
        raise ValueError("this is not one whole JSON object. Write one request on each line.")
    keyed = [(name_key(key), value) for key, value in pairs]
    fields = []
    for name in _FIELDS:
        wanted = name_key(name)
        values = [value for key, value in keyed if key == wanted]
        if len(values) != 1:
            state = "is given twice" if values else "is missing"
            raise ValueError(f"{name} {state}. Each request needs {', '.join(_FIELDS)}.")
        fields += values
    return fields


def _read_request(timestamp: Any, input_length: Any, output_length: Any, ids: Any) -> TraceRequest:
    at_ms = _number(timestamp)
    if not 0 <= at_ms < _LATEST_MS:
        raise ValueError(f"timestamp is {excerpt(timestamp)}, not a number of milliseconds.")
    input_tokens = _tokens("input_length", input_length)
    output_tokens = _tokens("output_length", output_length)
    return TraceRequest(at_ms / 1000, input_tokens, output_tokens, _block_ids(ids, input_tokens))


def _tokens(name: str, value: Any) -> int:
    number = _number(value)
    if not 0 <= number <= MOST_TOKENS or number % 1:
        raise ValueError(f"{name} is {excerpt(value)}, not a count of tokens.")
    return int(number)


def _block_ids(value: Any, input_tokens: int) -> tuple[int, ...]:
    if type(value) is not list:
        raise ValueError(f"hash_ids is {excerpt(value)}, not a list. Write [] if it is unknown.")
    ids = tuple(item if type(item) is int else _block_id(item) for item in value)
    # Other traces use these field names with another block size, and would replay all wrong.
    blocks = input_tokens / BLOCK_TOKENS
    if ids and not math.floor(blocks) <= len(ids) <= math.ceil(blocks):
        raise ValueError(
            f"{len(ids)} hash_ids don't fit an input_length of {input_tokens}. "
            f"There must be one for every {BLOCK_TOKENS} tokens."
        )
    return ids


def _block_id(value: Any) -> int:
    if type(value) is str and re.fullmatch(r"-?[0-9]{1,40}", value):
        return int(value)
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    raise ValueError(f"hash_ids holds {excerpt(value)}, which is not a whole number.")


def _number(value: Any) -> float:
    """NaN, which fails every range check, for anything else. Quoted "1.000" could be 1000."""
    if type(value) is str and re.fullmatch(r"\s*[0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?\s*", value):
        return float(value)
    return value if type(value) in (int, float) else math.nan


LARGEST_FILE = 256 * 2**20
LONGEST_LINE = 2**20
_BLOCK = 2**20
_PASTED_FENCE = re.compile(r"```\w*\s*")
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"PK\x03\x04": "is a workbook or a ZIP archive. Save it as CSV, or unpack it.",
    b"PAR1": "is a Parquet file. Convert it to CSV or JSON Lines.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the trace with `git lfs pull`.",
}


def read_trace(path: str | Path) -> list[TraceRequest]:
    """Every request in order of arrival, the first at 0 s, or TraceError."""
    return from_zero(sorted(requests_in(path), key=attrgetter("at_s")))


def from_zero(requests: Sequence[TraceRequest]) -> list[TraceRequest]:
    start = requests[0].at_s
    return [replace(request, at_s=round(request.at_s - start, 6)) for request in requests]


def requests_in(path: str | Path) -> Iterator[TraceRequest]:
    """In the file's order and holding none, with times from some start. Raises TraceError."""
    try:
        with _opened(Path(path)) as text:
            lines = partial(_lines, text)
            is_json = any(line.lstrip().startswith(("{", "[{")) for line in islice(lines(), 50))
            requests = read_mooncake(lines()) if is_json else read_azure(lines)
            if (first := next(requests, None)) is None:
                raise TraceError("holds no requests.")
            yield first
            yield from requests
    except OSError as error:
        raise TraceError(f"{path}: cannot be read ({error.strerror}).") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with ExitStack() as files:
        file: IO[bytes] = files.enter_context(path.open("rb"))
        if not path.is_file():  # a pipe can't be read twice
            pipe, file = file, files.enter_context(tempfile.TemporaryFile())
            while file.tell() <= LARGEST_FILE and (block := pipe.read(_BLOCK)):
                file.write(block)
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        start = file.read(max(map(len, _NOT_TEXT)))
        for mark, cause in _NOT_TEXT.items():
            if start.startswith(mark):
                raise TraceError(cause)
        if size > LARGEST_FILE:
            raise TraceError(
                f"is larger than {LARGEST_FILE >> 20} MiB. Take its beginning: "
                "head -n 500000 FILE > PART"
            )
        # A byte of some legacy code page is harmless in a title, and an error in any value we read.
        yield files.enter_context(io.TextIOWrapper(file, text_encoding(start), errors="replace"))


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise LineError(
                number, f"this is over {LONGEST_LINE >> 20} MiB. Write one request on each line."
            )
        # Files that were joined have a mark at each seam. DOS tools end a file with Ctrl-Z.
        line = line.lstrip("\ufeff").rstrip("\n\x1a")
        yield "" if _PASTED_FENCE.fullmatch(line) else line
