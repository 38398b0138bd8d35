"""JSON Lines, a JSON array, or a document that holds one. Nested keys are joined with dots."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import msgspec
import polars as pl

from tailgate.importing.problems import LogError, Remarks
from tailgate.importing.spans import is_otlp, span_rows
from tailgate.importing.table import LINE, ROWS_AT_ONCE, Table, Wanted

_LISTS = ("records", "requests", "data", "results", "rows", "items", "entries", "logs")
_DEEPEST = 5
_MOST_NAMES = 2000
_TEXT_AT_ONCE = 8 * 2**20
# What `kubectl logs --prefix --timestamps` puts before a line, and the gateway's own messages.
_PREFIX = r"(?:\[pod/\S+\] )?(?:\d{4}-\S+Z )?"
_OBJECT = re.compile(rf'\s*{_PREFIX}(?=\{{\s*["}}])')
_MESSAGE = re.compile(rf"{_PREFIX}(?:[\d-]+ [\d:,]+ [A-Z]+ [\w.]+: |tailgate )|\s*(?:#|//|```)")
_BETWEEN = re.compile(r"(?:[\s,\[\]]|```\w*|(?:#|//).*)*")

Row = tuple[int, Any]


def is_json(head: Sequence[str]) -> bool:
    if re.match(r"\{|\[\s*[{\]]", _start(head)):
        return True
    objects = sum(bool(_OBJECT.match(line)) for line in head)
    others = sum(bool(line.strip()) and not _MESSAGE.match(line) for line in head) - objects
    return objects > others


def _start(head: Sequence[str]) -> str:
    return "".join(line[:200] for line in head if not _MESSAGE.match(line)).lstrip()


def read_json(head: Sequence[str], lines: Iterator[str], wanted: Wanted, remarks: Remarks) -> Table:
    table = Table()
    by_line = not re.match(r"\[\s*[{\]]", _start(head)) and any(
        _OBJECT.match(line) and line.rstrip().endswith(("}", "},")) and not line[0].isspace()
        for line in head
    )
    sized = _by_line(lines, remarks) if by_line else _document("".join(lines))
    for chunk in _in_chunks(_unwrapped(sized, table, remarks)):
        columns = _columns([row for _, row in chunk], wanted, table)
        table.chunks.append(pl.DataFrame([pl.Series(LINE, [line for line, _ in chunk]), *columns]))
    return table


def _by_line(lines: Iterator[str], remarks: Remarks) -> Iterator[tuple[int, Any, int]]:
    for number, line in enumerate(lines, 1):
        try:
            yield number, msgspec.json.decode(line), len(line)
        except (msgspec.DecodeError, RecursionError):
            start = _OBJECT.match(line)
            if _MESSAGE.match(line):
                remarks.passed_over["message"] += 1
            elif line.strip():
                try:  # the standard library also takes Python's NaN
                    text = line[start.end() if start else 0 :].strip().rstrip(",")
                    yield number, json.loads(text), len(line)
                except (ValueError, RecursionError):
                    remarks.bad(number, "this is not a whole JSON object")


def _document(text: str) -> Iterator[tuple[int, Any, int]]:
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LogError(f"this is not valid JSON: {error.msg}", error.lineno) from None
        except (ValueError, RecursionError):
            raise LogError("this JSON is too deep, or has too long a number", line) from None
        yield line, value, end - start


def _unwrapped(
    values: Iterator[tuple[int, Any, int]], table: Table, remarks: Remarks
) -> Iterator[tuple[int, Any, int]]:
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(lone := first[0][1], dict):
        listed = next((lone[key] for key in _LISTS if isinstance(lone.get(key), list)), None)
        if listed is not None:
            remarks.place = "record"
            first = [(number, row, 0) for number, row in enumerate(listed, 1)]
    for line, value, size in chain(first, values):
        if not isinstance(value, dict):
            remarks.bad(line, "this is not a JSON object")
        elif is_otlp(value):
            table.is_spans = True
            yield from ((line, row, 0) for row in span_rows(value, line, remarks))
        else:
            yield line, value, size


def _in_chunks(rows: Iterator[tuple[int, Any, int]]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    held = 0
    for line, row, size in rows:
        chunk.append((line, row))
        held += size
        if len(chunk) == ROWS_AT_ONCE or held > _TEXT_AT_ONCE:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _columns(
    rows: list[dict[str, Any]], wanted: Wanted, table: Table, path: str = ""
) -> list[pl.Series]:
    columns: dict[str, pl.Series] = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        name = _encodable(path + key)
        if len(table.names) >= _MOST_NAMES and name not in table.names and not wanted(name):
            continue
        values = [row.get(key) for row in rows]
        kinds = set(map(type, values)) - {type(None)}
        if dict in kinds and not name.endswith("replica_labels") and path.count(".") < _DEEPEST:
            inner = [value if type(value) is dict else {} for value in values]
            columns |= {s.name: s for s in _columns(inner, wanted, table, name + ".")}
            if not wanted(name):
                continue
        table.names[name] = None
        if wanted(name):
            columns[name] = _series(name, values, kinds)
    return list(columns.values())


def _series(name: str, values: list[Any], kinds: set[type]) -> pl.Series:
    try:
        if kinds <= {int, float} or kinds in ({str}, {bool}):
            return pl.Series(name, values, pl.Float64 if float in kinds else None)
    except (OverflowError, TypeError, ValueError):
        pass
    return pl.Series(name, [None if v is None else _as_text(v) for v in values], pl.String)


def _as_text(value: Any) -> str:
    try:
        return _encodable(value) if type(value) is str else msgspec.json.encode(value).decode()
    except (UnicodeError, RecursionError):
        return "?"


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
