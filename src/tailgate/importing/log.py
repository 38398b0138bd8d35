"""A whole file, read and checked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path

import polars as pl

from tailgate.config import ConfigError
from tailgate.frame import SCHEMA
from tailgate.importing.cells import Reader, known_texts
from tailgate.importing.columns import Column, choose_columns, could_be_used, map_flag
from tailgate.importing.deriving import (
    CONTRADICTIONS,
    IS_NO_REQUEST,
    derive,
    finished,
    with_every_field,
)
from tailgate.importing.files import read_table
from tailgate.importing.free_text import is_free_text, is_mostly_free_text
from tailgate.importing.names import MOMENTS, PEOPLE
from tailgate.importing.origin import Origin
from tailgate.importing.problems import LogError, Remarks, shown
from tailgate.importing.readers import Hints, cells_of, make_readers
from tailgate.importing.table import LINE, Chunks, Table
from tailgate.importing.vocabulary import SOURCES
from tailgate.record import COLUMNS
from tailgate.store.frames import is_selected
from tailgate.store.query import Selection

_ALWAYS_MEANT = ("started_at", "total_ms", "ttft_ms", "input_tokens", "output_tokens")
_IN_EVERY_EXPORT = set(COLUMNS[: COLUMNS.index("engine")])  # the first release had no more


@dataclass
class Log:
    """Its frames have the Record's fields. A foreign log's still lack IDs and fingerprints."""

    columns: dict[str, Column]
    ignored: list[str]
    is_export: bool
    is_spans: bool
    remarks: Remarks
    frames: Chunks = field(default_factory=Chunks)
    rows: int = 0
    period: tuple[datetime, datetime] | None = None

    @property
    def has_times(self) -> bool:
        return not self.columns.keys().isdisjoint(MOMENTS[:2])

    @property
    def is_whole_export(self) -> bool:
        """Nothing in one is derived or changed. With fewer fields, a person had a hand in it."""
        return self.is_export and self.columns.keys() >= _IN_EVERY_EXPORT

    @property
    def names_people(self) -> bool:
        return not (self.is_whole_export or self.columns.keys().isdisjoint(PEOPLE))

    def frame(self, selection: Selection, columns: Sequence[str]) -> pl.DataFrame:
        """As a store would give it: oldest first."""
        chunks = chain([pl.DataFrame(schema=SCHEMA)], self.frames)
        read = list(dict.fromkeys((*columns, "started_at")))
        found = pl.concat(chunk.filter(is_selected(selection)).select(read) for chunk in chunks)
        return found.sort("started_at", maintain_order=True).select(columns)


def read_log(
    path: Path, hints: Hints, skip_flag: str | None = None, origin: Origin | None = None
) -> Log:
    """Raises ConfigError, which offers `skip_flag` where that would help."""
    remarks = Remarks()
    try:
        wanted = cache(partial(could_be_used, maps=hints.maps))
        table = read_table(path, wanted, hints.encoding, remarks, origin or Origin())
        log = _read(table, hints, remarks)
        if remarks.first_bad and not (hints.skip_bad_rows and log.rows):
            line, cause = remarks.first_bad
            if (more := remarks.bad_rows - 1) > 0:
                cause += f" ({more:,} more bad row{'s' * (more > 1)})"
            if skip_flag and log.rows:
                cause += f". Nothing was imported; {skip_flag} takes the other {log.rows:,}"
            raise LogError(cause, line)
        return log
    except LogError as error:
        place = f"{remarks.place} {error.line}: " if error.line else ""
        message = f"{path}: {place}{error}"
        raise ConfigError("".join(c if c.isprintable() else "?" for c in message)) from None


def _read(table: Table, hints: Hints, remarks: Remarks) -> Log:
    if not table.chunks and (table.is_spans or not table.names):
        if table.is_spans and not remarks.first_bad:
            raise LogError("has none of vLLM's llm_request spans")
        return Log({}, [], False, table.is_spans, remarks)
    columns = choose_columns(list(table.names), hints.maps, hints.needs_tokens)
    is_export = _is_export(table, columns)
    if not is_export:
        columns.pop("source", None)
        _take_row_numbers_as_request_ids(table, columns)
    readers = make_readers(table, columns, is_export, hints, remarks)
    for reader in [] if is_export else [*readers]:
        if why := _why_ignored(reader, table):
            readers.remove(reader)
            remarks.note(why)
    columns = {reader.column.field: reader.column for reader in readers}
    used = {name for column in columns.values() for name in (column.name, column.clock)}
    ignored = [name for name in table.names if name not in used]
    log = Log(columns, ignored, is_export, table.is_spans, remarks)

    sums: Counter[str] = Counter()
    timed = 0
    for chunk in table.chunks.drain():
        frame = _values(chunk, readers, log)
        if table.delimiter and not is_export:
            frame = _without_sum_row(frame, sums, not table.chunks, remarks)
        frame = finished(_checked(frame, log))
        frame = frame.with_columns(pl.col(f).fill_null(v) for f, v in hints.labels.items())
        if frame.height:
            log.frames.append(frame)
            log.rows += frame.height
            timed += frame["total_ms"].count()
            times = [*frame["started_at"].sort().gather([0, -1]), *(log.period or ())]
            log.period = min(times), max(times)
    if log.rows and not (timed or is_export or remarks.first_bad):
        raise LogError("no row has a total time; name its column, as in --map total_ms=COLUMN:ms")
    return log


def _is_export(table: Table, columns: dict[str, Column]) -> bool:
    if not {"record_id", "source", "outcome", "started_at"} <= columns.keys():
        return False
    sources = (known_texts(cells_of(chunk, columns["source"])) for chunk in table.chunks)
    return any(source.is_in(SOURCES).any() for source in sources)


def _take_row_numbers_as_request_ids(table: Table, columns: dict[str, Column]) -> None:
    """The next file has the same numbers, and a record's ID must be unique."""
    column = columns.get("record_id")
    if column and not column.by_flag and not table.is_spans:
        ids = (known_texts(cells_of(chunk, column)) for chunk in table.chunks)
        if any(some.str.contains(r"^\d{1,12}$").any() for some in ids):
            columns.setdefault("request_id", replace(column, field="request_id"))
            del columns["record_id"]


def _why_ignored(reader: Reader, table: Table) -> str | None:
    """Other logs have a `stream` that is stdout, and a `template` that is a prompt."""
    column = reader.column
    if column.by_flag or column.field in (*_ALWAYS_MEANT, *PEOPLE):
        return None
    good = bad = 0
    for chunk in table.chunks:
        values, unread = reader.read(cells_of(chunk, column), chunk[LINE])
        good, bad = good + values.count(), bad + int(unread.sum())
        if reader.keeps_text and is_mostly_free_text(values, column):
            return f"{column.name} was ignored, as it {_maybe_free_text(column)}"
        if good:
            break
    if bad and not (good or table.is_spans):
        return f"{column.name} was ignored: none of its values is {reader.expected}."
    return None


def _maybe_free_text(column: Column) -> str:
    return (
        "may hold prompts or error text. If it holds names of a few words, "
        f"pass {map_flag(column)}."
    )


def _read_column(reader: Reader, chunk: pl.DataFrame, log: Log) -> tuple[pl.Series, pl.Series]:
    """As `Reader.read`, without free text."""
    column = reader.column
    values, unread = reader.read(cells_of(chunk, column), chunk[LINE])
    is_fingerprinted = column.field in PEOPLE and log.names_people
    if is_fingerprinted or not reader.keeps_text:
        return values, unread
    free = is_free_text(values, column, log.is_export)
    if column.by_flag:
        unread |= free
    elif free.any():
        log.remarks.note(f"Some of {column.name} was left out, as it {_maybe_free_text(column)}")
    return values.set(free, None), unread


def _values(chunk: pl.DataFrame, readers: list[Reader], log: Log) -> pl.DataFrame:
    lines = chunk[LINE]
    values, bad = {LINE: lines}, lines.is_null()
    for reader in readers:
        values[reader.column.field], unread = _read_column(reader, chunk, log)
        if (new := unread & ~bad).any():
            value = shown(cells_of(chunk, reader.column).filter(new)[0])
            cause = f"{reader.column.name} is {value}, not {reader.expected}"
            if reader.column.field in MOMENTS and not values[reader.column.field].count():
                cause += f"; --map {reader.column.field}= does without it"
            log.remarks.bad(lines.filter(new)[0], cause, int(new.sum()))
            bad |= new
    return with_every_field(pl.DataFrame(values).filter(~bad))


def _without_sum_row(
    frame: pl.DataFrame, sums: Counter[str], is_last: bool, remarks: Remarks
) -> pl.DataFrame:
    """A totals row needs no label: it is last, and holds half of each column's sum."""
    measures = ("total_ms", "output_tokens")
    sums.update({name: frame[name].sum() for name in measures}, rows=frame.height)
    if is_last and frame.height and sums["rows"] > 3 and frame["started_at"][-1] is None:
        last = frame.row(-1, named=True)
        if all(last[n] and abs(2 * last[n] - sums[n]) <= 1e-3 * last[n] for n in measures):
            remarks.passed_over["totals"] += 1
            return frame.head(-1)
    return frame


def _checked(frame: pl.DataFrame, log: Log) -> pl.DataFrame:
    if log.is_whole_export:
        needed = ("record_id", "started_at", "source", "outcome")
        faults = {f"it has no {name}": pl.col(name).is_null() for name in needed}
    else:
        frame = derive(frame, log.columns, log.is_spans, log.remarks)
        rows, frame = frame.height, frame.filter(~IS_NO_REQUEST)
        log.remarks.passed_over["no request"] += rows - frame.height
        faults = CONTRADICTIONS
        if not log.has_times:  # a second apart from 1970 on, which nobody will take for real
            frame = frame.with_columns(started_at=(pl.int_range(pl.len()) + log.rows) * 10**6)
    for cause, test in faults.items():
        if (lines := frame.filter(test)[LINE]).len():
            log.remarks.bad(lines[0], cause, lines.len())
            frame = frame.filter(~test.fill_null(False))
    return frame
