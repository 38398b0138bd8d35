"""Settles what only whole columns can say: the decimal mark and the order of day and month."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import tzinfo

import polars as pl

from tailgate.frame import SCHEMA
from tailgate.importing.cells import Reader, known_texts
from tailgate.importing.columns import Column
from tailgate.importing.names import MOMENTS
from tailgate.importing.numbers import marks_implied, marks_shown, only
from tailgate.importing.problems import Remarks
from tailgate.importing.table import LINE, Table
from tailgate.importing.times import Times, date_order_of


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user says about a file."""

    maps: list[Column] = field(default_factory=list)
    labels: dict[str, str | bool] = field(default_factory=dict)  # for rows that lack their own
    zone: tzinfo | None = None
    date_order: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    needs_tokens: bool = True


def cells_of(chunk: pl.DataFrame, column: Column) -> pl.Series:
    def named(name: str) -> pl.Series:  # a JSON key may be absent from a whole chunk
        return chunk.get_column(name, default=pl.repeat(None, chunk.height, eager=True))

    if column.clock is None:
        return named(column.name)
    return known_texts(named(column.name)) + " " + known_texts(named(column.clock))


def make_readers(
    table: Table, columns: dict[str, Column], is_export: bool, hints: Hints, remarks: Remarks
) -> list[Reader]:
    marks = {} if hints.decimal else _decimal_marks(table, columns)
    readers = []
    for name, column in columns.items():
        times = None
        if name in MOMENTS:
            texts = ((c[LINE], known_texts(cells_of(c, column))) for c in table.chunks)
            order = hints.date_order or date_order_of(texts)
            times = Times(column.unit, order, hints.zone, remarks)
        mark = hints.decimal or marks.get(name)
        readers.append(Reader(column, is_export, table.delimiter is not None, mark, times))
    return readers


def _decimal_marks(table: Table, columns: dict[str, Column]) -> dict[str, str | None]:
    """A column's own values come first, then the other columns', then the format's custom."""
    numeric = [name for name in columns if name in SCHEMA and SCHEMA[name].is_numeric()]
    shown: dict[str, set[str]] = defaultdict(set)
    implied: set[str] = set()
    has_bare: set[str] = set()
    used: dict[str, set[str]] = defaultdict(set)
    for chunk in table.chunks:
        for name in numeric:
            if (cells := cells_of(chunk, columns[name])).dtype == pl.String:
                texts = cells.unique().str.replace(r"[^\d]+$", "").str.strip_chars("$ ")
                shown[name] |= marks_shown(texts)
                if SCHEMA[name] == pl.Int64:
                    implied |= marks_implied(texts)
                if texts.str.contains(r"^[1-9]\d{0,2}$").any():
                    has_bare.add(name)
                used[name] |= {mark for mark in ".," if texts.str.find(f"[{mark}]").count()}
    in_file = set().union(*shown.values()) or implied
    # 1.234 beside 987 may be thousands, but a column of nothing else has three decimals.
    # In seconds so does 1,234, or every request would have taken over a quarter of an hour.
    custom = {
        name: marks
        for name, marks in used.items()
        if name not in has_bare
        and (columns[name].unit == "s" or (marks == {"."} and table.delimiter != ";"))
    }
    return {name: only(shown[name] or in_file or custom.get(name, ())) for name in numeric}
