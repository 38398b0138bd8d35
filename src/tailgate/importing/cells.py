"""A column's values as its field's type. Plain ones are read in bulk, the rest one by one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import msgspec
import polars as pl

from tailgate.frame import SCHEMA
from tailgate.importing import vocabulary
from tailgate.importing.columns import Column, map_flag
from tailgate.importing.names import DURATIONS, MOMENTS, MS_PER, PEOPLE
from tailgate.importing.numbers import EITHER, MarkNeeded, UnitNeeded, read_duration_ms, read_number
from tailgate.importing.problems import LogError, shown
from tailgate.importing.times import Times, TimeUnitNeeded
from tailgate.record import JSON_COLUMNS, Record
from tailgate.store.records import TEXT_MARK

_UNKNOWN = ["", "-", "--", "\u2013", "\u2014", "null", "(null)", "nil", "nan", "na", "n/a", "#n/a"]
_UNKNOWN += ["<na>", "\\n", "undefined", "nat", "none"]
_LONGEST_MS = 30 * MS_PER["days"]
_MOST = 2**31 - 1
_SHARES = ("kv_usage", "kv_usage_max", "gpu_usage", "engine_hit_rate")


_OWN_READERS = {
    "thinking": vocabulary.read_thinking,
    "error": vocabulary.read_error,
    "status": vocabulary.read_status,
}
_CLOSED = ("outcome", "source", "cache")
_JSON = {
    name: msgspec.json.Decoder(get_type_hints(Record)[name], strict=False) for name in JSON_COLUMNS
}


@dataclass(frozen=True)
class Reader:
    column: Column
    is_export: bool  # its text is taken as it is
    is_delimited: bool
    mark: str | None
    times: Times | None

    def read(self, cells: pl.Series, lines: pl.Series) -> tuple[pl.Series, pl.Series]:
        """The values, and which cells hold none. Raises LogError for what needs a flag."""
        field = self.column.field
        kind = SCHEMA.get(field, pl.String())
        if field in MOMENTS and isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
            return cells.dt.epoch("us"), cells.is_null() & False
        if kind.is_numeric() and field != "status":
            return self._numbers(cells, lines)
        if self.is_export and kind == pl.String and field not in (*_JSON, *_CLOSED):
            texts = cells.cast(pl.String)
            if self.is_delimited:
                texts = texts.replace("", None).str.strip_prefix(TEXT_MARK)
            return texts, cells.is_null() & False
        texts = known_texts(cells, keep="none" if field == "thinking" else None)
        if self.times is not None:
            values = self._each(texts, lines, self.times.read, pl.Int64())
        elif kind == pl.Boolean:
            values = self._each(texts, lines, vocabulary.read_boolean, kind)
        elif read := _text_reader(field):
            values = self._each(texts, lines, read, pl.String())
        else:
            values = self._labels(texts, lines)
        return values, values.is_null() & texts.is_not_null()

    @property
    def keeps_text(self) -> bool:
        """Whether the cells' own text would be stored, and not a word of ours for it."""
        field = self.column.field
        is_translated = field in (*_OWN_READERS, *vocabulary.WORDS)
        return SCHEMA.get(field) == pl.String and not is_translated and field != "gaps"

    @property
    def expected(self) -> str:
        field = self.column.field
        if field in MOMENTS:
            return "a date and time such as 2026-03-01 10:40:05"
        if field in DURATIONS:
            return "a duration"
        if field in _SHARES:
            return "a share from 0 to 1"
        if field in _JSON:
            return "JSON as in an export"
        if field in vocabulary.WORDS or field == "status":
            return f"a value of {field}"
        by_type = {int: "a count", float: "a number", bool: "true or false"}
        return by_type.get(SCHEMA.get(field, pl.String()).to_python(), "a short name")

    def _numbers(self, cells: pl.Series, lines: pl.Series) -> tuple[pl.Series, pl.Series]:
        field, unit = self.column.field, self.column.unit
        if cells.dtype.is_numeric():
            plain = cells.cast(pl.Float64).fill_nan(None)
            given, texts = plain.is_not_null(), None
        else:
            plain = cells.cast(pl.String).cast(pl.Float64, strict=False).fill_nan(None)
            texts = known_texts(cells)
            given = texts.is_not_null()
            if self.mark != "." and self.is_delimited:
                plain = plain.set(texts.str.contains(EITHER).fill_null(False), None)
        read: Callable[[str], float] = partial(_read_amount, mark=self.mark)
        if field in DURATIONS:
            read = partial(read_duration_ms, unit=unit, mark=self.mark)
            plain = plain * MS_PER[unit] if unit else plain.clear(plain.len())
        if (rest := given & plain.is_null()).any():
            texts = (known_texts(cells) if texts is None else texts).set(~rest, None)
            plain = plain.fill_null(self._each(texts, lines, read, pl.Float64()))
        if field == "replica_age_s":
            plain = (plain / 1000).round(9)
        elif field in DURATIONS and unit != "ms":
            plain = plain.round(6)  # 1.1 s is 1100 ms, not 1100.0000000000002
        if self.is_export:
            fits = plain.is_finite() & (plain.abs() < 2**63 * 1.0)
        else:
            most = _LONGEST_MS if field in DURATIONS else 1 if field in _SHARES else _MOST
            fits = plain.is_between(0, most)
        if SCHEMA[field] == pl.Int64:
            fits &= plain == plain.floor()
        fits = fits.fill_null(False)
        return plain.set(~fits, None).cast(SCHEMA[field]), given & ~fits

    def _labels(self, texts: pl.Series, lines: pl.Series) -> pl.Series:
        if self.column.field in PEOPLE:
            return texts
        if (damaged := texts.str.contains("\ufffd", literal=True)).any():
            raise LogError(
                f"{self.column.name} is not UTF-8 text; name the file's encoding, as in "
                "--encoding cp1252",
                lines.filter(damaged)[0],
            )
        return texts.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)

    def _each(
        self, texts: pl.Series, lines: pl.Series, read: Callable[[str], Any], kind: pl.DataType
    ) -> pl.Series:
        values: dict[str | None, Any] = {None: None}
        for text in texts.drop_nulls().unique(maintain_order=True).to_list():
            try:
                values[text] = read(text)
            except (KeyError, ValueError, RecursionError):
                values[text] = None
            except (MarkNeeded, UnitNeeded, TimeUnitNeeded) as need:
                question = _question(need, self.column)
                cause = f"{self.column.name} is {shown(text)}, which {question}"
                raise LogError(cause, lines.filter(texts == text)[0]) from None
        return pl.Series([values[text] for text in texts.to_list()], dtype=kind)


def known_texts(cells: pl.Series, keep: str | None = None) -> pl.Series:
    """Trimmed, with null for every spelling of nothing."""
    if cells.dtype.is_float():  # pandas saves whole numbers so, where some are missing
        cells = cells.cast(pl.String).str.strip_suffix(".0")
    texts = cells.cast(pl.String).str.strip_chars()
    unknown = texts.str.to_lowercase().is_in([word for word in _UNKNOWN if word != keep])
    return texts.set(unknown.fill_null(False), None)


def _text_reader(field: str) -> Callable[[str], str] | None:
    if field in _JSON:
        return lambda text: msgspec.json.encode(_JSON[field].decode(text)).decode()
    if field in _OWN_READERS:
        return _OWN_READERS[field]
    return partial(vocabulary.read_word, field) if field in vocabulary.WORDS else None


def _read_amount(text: str, mark: str | None) -> float:
    number = read_number(text.removesuffix("%").strip("$\u20ac\u00a3 "), mark)
    return number / 100 if text.endswith("%") else number


def _question(need: Exception, column: Column) -> str:
    flag = map_flag(column)
    if isinstance(need, MarkNeeded):
        return "has either decimals or a thousands separator; pass --decimal . or --decimal ,"
    if isinstance(need, UnitNeeded):
        return f"has no unit; pass {flag}:s for seconds or {flag}:ms (also us, ns, min)"
    return (
        f"is no Unix time of today; pass {flag}:s or :ms if it counts from some start, "
        f":days for a spreadsheet's dates, or --map {column.field}= to do without"
    )
