"""Which column holds which field: by `--map`, or else by its name."""

import difflib
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tailgate.config import ConfigError
from tailgate.frame import SCHEMA
from tailgate.importing.names import (
    DURATIONS,
    FIELDS,
    MOMENTS,
    UNIT_WORDS,
    Meaning,
    is_content,
    meaning_of,
    unit_in,
)
from tailgate.importing.problems import LogError
from tailgate.spelling import name_key

_MOST_LISTED = 30


@dataclass(frozen=True)
class Column:
    field: str
    name: str  # empty: the field is left unknown
    unit: str | None = None
    by_flag: bool = False
    clock: str | None = None  # the column with the time of day, where `name` has only the date


def parse_maps(flags: Sequence[str]) -> list[Column]:
    """Each is FIELD=COLUMN or FIELD=COLUMN:UNIT. Raises ConfigError."""
    columns: dict[str, Column] = {}
    for flag in flags:
        field, equals, name = (part.strip() for part in flag.partition("="))
        if not equals:
            raise ConfigError(f"--map {flag}: write FIELD=COLUMN, such as total_ms=latency:s")
        if field not in FIELDS or field == "source":
            close = [name] if name in FIELDS else difflib.get_close_matches(field, FIELDS, 1)
            hint = f"did you mean {close[0]}=...?" if close else "docs/record.md lists them"
            raise ConfigError(f"--map {flag}: {field!r} is no field that can be mapped; {hint}")
        if field in columns:
            raise ConfigError(f"--map {flag}: {field} is mapped twice")
        unit = None
        if field in DURATIONS + MOMENTS and name.rpartition(":")[2].lower() in UNIT_WORDS:
            before, colon, word = name.rpartition(":")
            name, unit = (before, UNIT_WORDS[word.lower()]) if colon else (name, None)
        if is_content(name) and field in SCHEMA and SCHEMA[field].to_python() is str:
            raise ConfigError(f"--map {flag}: prompts and answers are never stored")
        columns[field] = Column(field, name, unit, by_flag=True)
    return list(columns.values())


def map_flag(column: Column) -> str:
    return f"--map {shlex.quote(f'{column.field}={column.name}')}"


def could_be_used(name: str, maps: Sequence[Column]) -> bool:
    asked = {name_key(part) for column in maps for part in (column.name, *column.name.split("+"))}
    return meaning_of(name) is not None or name_key(name) in asked - {""}


def choose_columns(
    names: Sequence[str], maps: Sequence[Column], needs_tokens: bool
) -> dict[str, Column]:
    chosen = {column.field: _resolve(column, names) for column in maps if column.name}
    taken = {name for column in chosen.values() for name in (column.name, column.clock)}
    candidates: dict[str, list[tuple[Meaning, str]]] = defaultdict(list)
    for name in names:
        meaning = meaning_of(name)
        if meaning and name not in taken and all(meaning.field != m.field for m in maps):
            candidates[meaning.field].append((meaning, name))
    for field, found in candidates.items():
        chosen[field] = _best(field, found)
    missing = {}
    if needs_tokens and "output_tokens" not in [*chosen, *(column.field for column in maps)]:
        missing["the output tokens"] = "--map output_tokens=COLUMN"
    if "total_ms" not in chosen and not {"started_at", "ended_at"} <= chosen.keys():
        missing["the total time"] = "--map total_ms=COLUMN:ms (or :s, for seconds)"
    if missing:
        raise LogError(
            f"no column is known to hold {' or '.join(missing)}; pass "
            f"{' '.join(missing.values())}. The columns are {listed(names)}"
        )
    return {field: chosen[field] for field in FIELDS if field in chosen}


def listed(names: Iterable[str]) -> str:
    names = [name if len(name) <= 80 and name.count(" ") < 6 else "..." for name in names]
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _resolve(column: Column, names: Sequence[str]) -> Column:
    def find(asked: str) -> str | None:
        alike = [name for name in names if name_key(name) == name_key(asked)]
        return asked if asked in names else alike[0] if len(alike) == 1 else None

    name, clock = find(column.name), None
    if name is None and column.field in MOMENTS and "+" in column.name:
        date, clock = map(find, column.name.split("+", 1))
        name = date if clock else None
    if name is None:
        raise LogError(
            f"--map {column.field}: there is no column {column.name!r}"
            + (", or its unit is not ns, us, ms, s or min" if ":" in column.name else "")
            + f". The columns are {listed(names)}"
        )
    return Column(column.field, name, column.unit or unit_in(name), True, clock)


def _best(field: str, found: list[tuple[Meaning, str]]) -> Column:
    found.sort(key=lambda pair: (pair[0].rank[1] >= 0, pair[0].rank))
    meaning, name = found[0]
    by_key = {name_key(other): other for _, other in found}
    if name_key(name) == "time" and "date" in by_key:
        return Column(field, by_key["date"], clock=name)
    is_measure = field in DURATIONS or field.endswith("_tokens")
    for other, rival in found[1:] if is_measure else ():
        if other.rank == meaning.rank or (
            meaning.rank[1] >= 0 and other.rank[0] == meaning.rank[0]
        ):
            raise LogError(
                f"both {name!r} and {rival!r} could be {field}; choose with --map {field}=COLUMN"
            )
    return Column(field, name, meaning.unit)
