"""Which records a command is about.

The SQL that SQLite and PostgreSQL share. Parameters are written `:name`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime

from tailgate.record import format_time
from tailgate.store.schema import storable


@dataclass(frozen=True, kw_only=True)
class Selection:
    """By `started_at`, from `since` up to but not including `until`, and by equal values."""

    since: datetime | None = None
    until: datetime | None = None
    model: str | None = None
    app: str | None = None
    template: str | None = None
    replica: str | None = None
    run: str | None = None
    pool: str | None = None
    user: str | None = None  # as stored: a fingerprint, unless it was imported
    session: str | None = None

    @property
    def equal(self) -> dict[str, str]:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in given.items() if isinstance(value, str)}


Condition = tuple[str, dict[str, str]]
EngineTimes = Sequence[tuple[str, float | None, float | None]]

IMPORTS = "SELECT DISTINCT imported_from FROM records WHERE imported_from IS NOT NULL"
FILL_ENGINE_TIMES = """
    UPDATE records
    SET queue_ms = coalesce(queue_ms, given.queue), prefill_ms = coalesce(prefill_ms, given.prefill)
    FROM {given} AS given WHERE record_id = given.id AND (
        queue_ms IS NULL AND given.queue IS NOT NULL
        OR prefill_ms IS NULL AND given.prefill IS NOT NULL
    )
"""


def between(column: str, since: datetime | None, until: datetime | None) -> Condition:
    tests, values = ["true"], {}
    for name, test, moment in (("since", ">=", since), ("until", "<", until)):
        if moment is not None:
            tests.append(f"{column} {test} :{name}")
            values[name] = format_time(moment)
    return " AND ".join(tests), values


def matching(selection: Selection) -> Condition:
    where, values = between("started_at", selection.since, selection.until)
    where += "".join(f' AND "{name}" = :{name}' for name in selection.equal)
    return where, values | {name: storable(value) for name, value in selection.equal.items()}
