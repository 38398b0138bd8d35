"""CSV and its relatives: finds the header under any title, and leaves out what is no request."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import polars as pl

from tailgate.importing.names import UNIT_WORDS, unit_in
from tailgate.importing.problems import LogError, Remarks
from tailgate.importing.table import LINE, ROWS_AT_ONCE, Table, Wanted
from tailgate.spelling import CSV_DELIMITERS

_LONGEST_CELL = 64 * 2**20
_LONGEST_FOOTER = 10
_TOTALS = re.compile(
    r"(grand |sub)?total[se]?|sum(me|ma)?|gesamt\w*|average|avg|mean|median|min|max|count", re.I
)
_DECORATION = re.compile(r"[-=+:| ]*|```\w*")

Row = tuple[int, list[str]]


def read_delimited(
    head: Sequence[str], lines: Iterator[str], wanted: Wanted, remarks: Remarks
) -> Table:
    csv.field_size_limit(_LONGEST_CELL)  # a prompt may fill one
    header_line, delimiter, header = _find_header(head, wanted)
    names = [" ".join(name.split()) for name in header]
    below = "".join(head[header_line : header_line + 1]).split(delimiter)
    units = [cell.strip(' "()[]\r\n').lower() for cell in below]
    if not UNIT_WORDS.keys().isdisjoint(units) and not re.search(r"\d", "".join(units)):
        names = [
            f"{name} ({unit})" if unit in UNIT_WORDS and not unit_in(name) else name
            for name, unit in zip_longest(names, units, fillvalue="")
        ]
        header_line += 1
    while not names[-1]:
        names.pop()
    used = {name: position for position, name in enumerate(names) if name and wanted(name)}
    for name in used:
        if names.count(name) > 1:
            raise LogError(f"two columns are named {name!r}; rename one", header_line)

    table = Table(dict.fromkeys(filter(None, names)), delimiter=delimiter)
    rows = _rows(islice(lines, header_line, None), header_line, delimiter, header, remarks)
    rows = _fitted(_without_footer(rows, remarks), len(names), delimiter, remarks)
    narrow = ((line, *[cells[position] for position in used.values()]) for line, cells in rows)
    schema = {LINE: pl.Int64} | dict.fromkeys(used, pl.String)
    while chunk := list(islice(narrow, ROWS_AT_ONCE)):
        table.chunks.append(pl.DataFrame(list(zip(*chunk, strict=True)), schema, orient="col"))
    return table


def _find_header(head: Sequence[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The row with the most known names, or failing that the first of the widest."""
    found = []
    for number, line in enumerate(head, 1):
        for delimiter in CSV_DELIMITERS:
            text = line[:100_000].lstrip("#").rstrip("\r\n")
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            named = [" ".join(cell.split()) for cell in cells if cell.strip()]
            if named and not any(re.fullmatch(r"[\d.,:/ TZ+-]+", name) for name in named):
                known = sum(map(wanted, set(named)))
                rank = (known if len(named) > 1 else 0, len(named), -number)
                found.append((rank, (number, delimiter, cells)))
    best = max(found, key=lambda candidate: candidate[0], default=None)
    if (
        best is None
        or (best[0][1] < 2 and not wanted(best[1][2][0]))
        or any("\0" in name for name in best[1][2])
    ):
        raise LogError("is neither JSON, Parquet nor CSV with a header row that names its columns")
    return best[1]


def _rows(
    lines: Iterator[str], before: int, delimiter: str, header: list[str], remarks: Remarks
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cause = "a quotation mark is unmatched or misplaced"
            if before + reader.line_num > line:  # the rows that it swallowed can't be counted
                raise LogError(cause, line) from None
            remarks.bad(line, cause)
            continue
        if cells != header and not all(_DECORATION.fullmatch(cell.strip()) for cell in cells):
            if cells[0].startswith("#") and _words(cells):
                remarks.passed_over["comment"] += 1
            else:
                yield line, cells


def _words(cells: list[str]) -> bool:
    """Whether a row is prose: none of its later cells is a number."""
    return not any(re.fullmatch(r"[\d., ]*\d *", cell) for cell in cells[1:])


def _without_footer(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    """Only the file's last rows can be totals or notes: an app may be called Total."""
    held: list[tuple[str, Row]] = []
    labels: set[str] = set()  # that requests have begun with
    for row in rows:
        first = next(cell for cell in row[1] if cell.strip()).strip()
        kind = None
        if first[0].isalpha() or first[0] in "(*":
            if first not in labels and _TOTALS.fullmatch(first.rstrip(": ")):
                kind = "totals"
            elif " " in first and _words(row[1]) and sum(map(bool, row[1])) < 3:
                kind = "footnote"
        if kind and len(held) < _LONGEST_FOOTER:
            held.append((kind, row))
            continue
        for _, earlier in held:
            labels.add(earlier[1][0].strip())
            yield earlier
        held.clear()
        yield row
    remarks.passed_over.update(kind for kind, _ in held)


def _fitted(rows: Iterator[Row], width: int, delimiter: str, remarks: Remarks) -> Iterator[Row]:
    for line, cells in rows:
        if len(cells) < width:
            remarks.bad(line, f"there are {len(cells)} cells, but the header has {width}")
        elif len(cells) > width and any(map(str.strip, cells[width:])):
            remarks.bad(
                line,
                f"there are more cells than the header's {width}; "
                f"quote any value that holds {delimiter!r}",
            )
        else:
            yield line, cells
