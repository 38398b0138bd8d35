"""Records and fleet events as table rows, and back."""

import contextlib
import math
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tailgate.record import COLUMNS, JSON_COLUMNS, FleetEvent, Record, format_time
from tailgate.store.errors import StoreError

Row = Sequence[Any]

_JSON_POSITIONS = tuple(COLUMNS.index(name) for name in JSON_COLUMNS)
_TIME_POSITION = COLUMNS.index("started_at")


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]  # the first is the unique ID
    time: str
    expires: str = "true"  # SQL for the rows that retention and a full disk may delete

    @property
    def key(self) -> str:
        return self.columns[0]

    @property
    def listed(self) -> str:
        return ", ".join(f'"{name}"' for name in self.columns)

    def within(self, names: Iterable[str]) -> "Table":
        known = set(names)
        return replace(self, columns=tuple(name for name in self.columns if name in known))


# An imported export keeps its `source`, and an older store's imports have nothing else to show.
_NOT_IMPORTED = "imported_from IS NULL AND coalesce(source, '') <> 'import'"
RECORDS = Table("records", (*COLUMNS, "imported_from"), "started_at", _NOT_IMPORTED)
EVENTS = Table("fleet_events", FleetEvent.__struct_fields__, "at")
TABLES = (RECORDS, EVENTS)


def rows_by_table(
    items: Sequence[Record | FleetEvent], imported_from: str | None = None
) -> list[tuple[Table, list[Row]]]:
    records: list[Row] = [to_row(item, imported_from) for item in items if isinstance(item, Record)]
    events: list[Row] = [
        (item.event_id, format_time(item.at), *msgspec.structs.astuple(item)[2:])
        for item in items
        if isinstance(item, FleetEvent)
    ]
    return [(RECORDS, records), (EVENTS, events)]


def to_row(record: Record, imported_from: str | None = None) -> list[Any]:
    row = [*msgspec.structs.astuple(record)[: len(COLUMNS)], imported_from]
    row[_TIME_POSITION] = format_time(record.started_at)
    for position in _JSON_POSITIONS:
        if row[position] is not None:
            try:
                row[position] = msgspec.json.encode(row[position]).decode()
            except UnicodeEncodeError:
                row[position] = None
    return row


def storable(text: str) -> str:
    """Without lone surrogates, which no database takes."""
    return text.encode(errors="replace").decode()


def cleaned(row: Row) -> list[Any]:
    """With what a database can't hold replaced, so that the rest of the row is kept."""
    return [_cleaned(value) for value in row]


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else None
    return value if isinstance(value, float) and math.isfinite(value) else None


def from_row(row: sqlite3.Row | Mapping[str, Any]) -> Record:
    fields = dict(row)
    try:
        return _record(fields)
    except (msgspec.MsgspecError, TypeError):  # someone's own SQL wrote it
        return _readable_part(fields)


def _record(fields: Mapping[str, Any]) -> Record:
    decoded = {
        name: msgspec.json.decode(value) if name in JSON_COLUMNS else value
        for name, value in fields.items()
        if value is not None
    }
    return msgspec.convert(decoded, Record, strict=False)


def _readable_part(fields: Mapping[str, Any]) -> Record:
    kept = {name: fields[name] for name in ("record_id", "started_at")}
    for name, value in fields.items():
        with contextlib.suppress(msgspec.MsgspecError, TypeError):
            _record(kept | {name: value})
            kept[name] = value
    try:
        return _record(kept)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the record {kept['record_id']!r} cannot be read: {error}") from None


def event_from_row(row: sqlite3.Row | Mapping[str, Any]) -> FleetEvent:
    fields = dict(row)
    try:
        return msgspec.convert(fields | {"gateway": fields["gateway"] or ""}, FleetEvent)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the event {fields['event_id']!r} cannot be read: {error}") from None
