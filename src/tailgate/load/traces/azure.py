"""The Azure format: CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from tailgate.load.traces.request import (
    MOST_TOKENS,
    LineError,
    TraceError,
    TraceRequest,
    excerpt,
)
from tailgate.load.traces.timestamps import Cell, Times
from tailgate.spelling import CSV_DELIMITERS, name_key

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
