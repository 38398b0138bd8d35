"""A column's cells as values of its field: numbers, times, words and names.

Plain cells are read in bulk and the rest one by one. A cell such as 1,234 or 01/02/2026 has two
readings, so the whole file is asked first which is meant, and then the user.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any, get_args, get_type_hints

import msgspec
import polars as pl
from babel import Locale
from babel.numbers import parse_decimal

from tailgate.frame import SCHEMA
from tailgate.importing.columns import (
    DURATIONS,
    FAILURE,
    MOMENTS,
    MS_PER,
    PEOPLE,
    UNIT_WORDS,
    Column,
    LogError,
    names_a_success,
    shown,
)
from tailgate.importing.tables import LINE, Chunks, Remarks
from tailgate.record import JSON_COLUMNS, LONGEST_LABEL, Outcome, Record
from tailgate.times import DATE_ORDERS, UNIX_UNITS, readings

SOURCES = ["gateway", "import", "load", "span", "warmup"]
LONGEST_MS = 30 * MS_PER["days"]
LARGEST_COUNT = 2**31 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
YEARS = range(1970, 2200)

_UNKNOWN = ["", "-", "--", "\u2013", "\u2014", "null", "(null)", "nil", "nan", "na", "n/a", "#n/a"]
_UNKNOWN += ["<na>", "\\n", "undefined", "nat", "none"]
_SHARES = ("kv_usage", "kv_usage_max", "gpu_usage", "engine_hit_rate")
_JSON = {
    name: msgspec.json.Decoder(get_type_hints(Record)[name], strict=False) for name in JSON_COLUMNS
}
_LONGEST_TEXT = 100  # that is tried as a number or a time

# By their decimal mark. India groups digits in twos.
_LOCALES = {".": (Locale("en"), Locale("en", "IN")), ",": (Locale("de"),)}
_EITHER = r"^\+?[1-9]\d{0,2}[.,]\d{3}(?:\D*)$"  # decimals or thousands
_SPACED_GROUP = re.compile(r"(?<=\d)[ \u00a0\u2009\u202f'\u2019_](?=\d{3}(?!\d))")
_WITH_UNIT = re.compile(r"([\d.,'\s]*\d)\s*([^\W\d_]+)\s*")
_STOPWATCH = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")

_MICROSECOND = timedelta(microseconds=1)
_SPREADSHEET_DAYS_TO_EPOCH = 25_569
_NO_DATE = datetime(1, 1, 1)  # noqa: DTZ001
_ISO = re.compile(r"^(?:\d{4}-\d\d-\d\d[T ]\d\d:\d\d|\d{8}[T_ -]\d{6})")
# Fewer digits before an exponent mean that a spreadsheet has rounded the time away.
_NUMERIC = re.compile(r"^(?:\d{1,20}(?:[.,]\d+)?|\d[.,]\d{9,}[eE]\+?\d\d?)$", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}(?:[\s.,'\u2019]\d{3}){3,}(?:[.,]\d+)?")  # a spreadsheet's Unix time
_SECONDS = r"([0-5]\d(?:[.,]\d+)?)"
_CLOCK = re.compile(rf"(?<!\d)(\d\d?):([0-5]\d)(?::{_SECONDS})?")
_DOTTED_CLOCK = re.compile(rf"(?<= )(\d\d?)\.([0-5]\d)(?:\.{_SECONDS})?$")  # as Finns write it


def _words(**spellings: str) -> dict[str, str]:
    return {word: value for value, words in spellings.items() for word in (value, *words.split())}


_YES, _NO = "true t yes y 1 1.0 wahr vrai", "false f no n 0 0.0 falsch faux"
_BOOLEANS = {word: word in _YES.split() for word in f"{_YES} {_NO}".split()}
_OUTCOMES = {outcome: outcome for outcome in get_args(Outcome)} | _words(
    ok="success succeeded successful completed complete done finished true"
    " debug default info warn warning",  # the levels of a log
    upstream_error="false fatal critical",
    cancelled="canceled aborted abort incomplete",
    response_timeout="timeout timed_out",
)
_WORDS = {
    "outcome": _OUTCOMES | _words(ok=_YES, upstream_error=_NO),
    "status": _OUTCOMES | {"0": "upstream_error"},  # 0 is for no answer at all
    "source": {source: source for source in SOURCES},
    "cache": _words(hit=_YES, miss=_NO, unknown=""),
    "thinking": _words(on=f"{_YES} enabled", off=f"{_NO} disabled none")
    | {level: level for level in ("minimal", "low", "medium", "high", "xhigh", "max")},
}
_NO_ERROR = {*_NO.split(), "ok", "success", "no error", "no_error", "200"}
_EMPTY_JSON = re.compile(r'[{\[](?:"[^"]*":|null|false|[\s"0,{}\[\]])*')
_FAILED_WORD = re.compile(rf"(?:[a-z]+[_.]){{0,2}}(?:{FAILURE})\S*|[a-z]+(?:error|exception)")
_STATUS = re.compile(r"(?:HTTP )?([1-9]\d\d)(?:[.,]0+| [A-Za-z -]+)?")
_NAMED_STATUS = re.compile(
    r"(?:^|\b(?:HTTP(?: Error)?|code|status)[ :=]+)([45]\d\d)(?!\d| ?m?s\b)", re.IGNORECASE
)
# The last are the exceptions of OpenAI's and Anthropic's clients, and of LiteLLM.
_BY_PHRASE = {status.phrase: status.value for status in HTTPStatus if status >= 400} | {
    "BadRequestError": 400,
    "AuthenticationError": 401,
    "PermissionDeniedError": 403,
    "NotFoundError": 404,
    "RateLimitError": 429,
}
_PHRASE = re.compile(rf"(?:^(?:\w+\.)?|\b[45]\d\d )({'|'.join(_BY_PHRASE)})\b")

_MOST_WORDS, _MOST_WORDS_IF_MAPPED = 4, 13
_CODES = (
    *("operation", "dialect", "finish_reason", "error_reason", "miss_reason", "changed_part"),
    *("mode", "engine", "prefix"),
)
_IDS = ("record_id", "request_id", "upstream_request_id", "trace_id")
_CODE = re.compile(r"[\w.:/+-]{1,64}|tools reordered|message \d+", re.ASCII)
_ID = re.compile(r"[!-~]+")
# Scripts without spaces. Four Chinese characters count as a word, and so do eight of those that
# spell sounds: Thai, Lao, Burmese, Khmer and Japanese kana.
_CHINESE = "\u3400-\u9fff"
_SOUNDS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
_WORD = re.compile(rf"[{_CHINESE}]{{1,4}}|[{_SOUNDS}]{{1,8}}|[^\s{_CHINESE}{_SOUNDS}]+")
# `Yahoo!` and `Acme Inc.` are names, so those marks end a sentence only after three words.
_SENTENCE = re.compile(r"[\n\r\u3002\uff01\uff0c\uff1f]|\?(\s|$)|\s.*\s.*[.!]$")


class Ambiguous(Exception):
    """A cell has two readings. The message ends a sentence, and may hold {flag} and {field}."""


@dataclass(frozen=True)
class Reader:
    """Reads one column, with what the whole file and the user have settled about it."""

    column: Column
    remarks: Remarks
    is_export: bool  # then text is taken as it is
    mark: str | None = None  # the decimal mark
    date_order: str = DATE_ORDERS[0]
    zone: tzinfo | None = None

    def read(self, chunk: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        """The values, and which cells hold none. Raises LogError for what needs a flag."""
        cells, lines, field = cells_of(chunk, self.column), chunk[LINE], self.column.field
        kind = SCHEMA.get(field, pl.String())
        if field in MOMENTS and isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
            return cells.dt.epoch("us"), lines.is_null()
        if kind.is_numeric() and field != "status":
            return self._numbers(cells, lines)
        if self.is_verbatim:
            return cells.cast(pl.String), lines.is_null()
        texts = known_texts(cells, keep="none" if field == "thinking" else None)
        if field in MOMENTS:
            values = self._each(texts, lines, self._microseconds, pl.Int64())
        elif kind == pl.Boolean:
            values = self._each(texts, lines, lambda text: _BOOLEANS[text.lower()], kind)
        elif field in _JSON:
            values = self._each(texts, lines, partial(_checked_json, field), pl.String())
        elif field in _WORDS:
            values = self._each(texts, lines, partial(read_word, field), pl.String())
        else:
            values = self._names(texts, lines)
        return values, values.is_null() & texts.is_not_null()

    @property
    def is_verbatim(self) -> bool:
        field = self.column.field
        is_checked = field in (*_JSON, "outcome", "source", "cache")
        return self.is_export and SCHEMA.get(field) == pl.String and not is_checked

    @property
    def keeps_text(self) -> bool:
        """Whether the cells' own text would be stored, and not a word of ours for it."""
        field = self.column.field
        return SCHEMA.get(field) == pl.String and field not in (*_WORDS, "gaps")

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
        if field in _WORDS:
            return f"a value of {field}"
        by_type = {int: "a count", float: "a number", bool: "true or false"}
        return by_type.get(SCHEMA.get(field, pl.String()).to_python(), "a short name")

    def _each(
        self, texts: pl.Series, lines: pl.Series, read: Callable[[str], Any], kind: pl.DataType
    ) -> pl.Series:
        values: dict[str | None, Any] = {None: None}
        for text in texts.drop_nulls().unique(maintain_order=True).to_list():
            try:
                values[text] = read(text)
            except (KeyError, ValueError, OverflowError, RecursionError):
                values[text] = None
            except Ambiguous as error:
                question = str(error).format(flag=self.column.flag, field=self.column.field)
                cause = f"{self.column.name} is {shown(text)}, which {question}"
                raise LogError(cause, lines.filter(texts == text)[0]) from None
        return pl.Series([values[text] for text in texts.to_list()], dtype=kind)

    def _numbers(self, cells: pl.Series, lines: pl.Series) -> tuple[pl.Series, pl.Series]:
        field, unit = self.column.field, self.column.unit
        if cells.dtype.is_numeric():
            plain = cells.cast(pl.Float64).fill_nan(None)
            given = plain.is_not_null()
        else:
            texts = known_texts(cells)
            given = texts.is_not_null()
            if self.mark != ".":
                texts = texts.set(texts.str.contains(_EITHER).fill_null(False), None)
            if self.mark == ",":
                texts = texts.str.replace(r"^(\d+),(\d+)$", "$1.$2")
            plain = texts.cast(pl.Float64, strict=False).fill_nan(None)
        read: Callable[[str], float] = partial(_read_amount, mark=self.mark)
        if field in DURATIONS:
            read = partial(_read_duration_ms, unit=unit, mark=self.mark)
            plain = plain * MS_PER[unit] if unit else plain.clear(plain.len())
        if (rest := given & plain.is_null()).any():
            others = known_texts(cells).set(~rest, None)
            plain = plain.fill_null(self._each(others, lines, read, pl.Float64()))
        if field == "replica_age_s":
            plain = (plain / 1000).round(9)
        elif field in DURATIONS and (unit != "ms" or self.column.by_format):
            plain = plain.round(6)  # 1.1 s is 1100 ms, not 1100.0000000000002
        if self.is_export:
            fits = plain.is_finite() & (plain.abs() < float(2**63))
        else:
            most = LONGEST_MS if field in DURATIONS else 1 if field in _SHARES else LARGEST_COUNT
            fits = plain.is_between(0, most)
        if SCHEMA[field] == pl.Int64:
            fits &= plain == plain.floor()
        fits = fits.fill_null(False)
        return plain.set(~fits, None).cast(SCHEMA[field]), given & ~fits

    def _names(self, texts: pl.Series, lines: pl.Series) -> pl.Series:
        if self.column.field in PEOPLE:
            return texts
        if (damaged := texts.str.contains("\ufffd", literal=True)).any():
            cause = f"{self.column.name} is not in the encoding of the rest of the file"
            raise LogError(f"{cause}; name one with --encoding", lines.filter(damaged)[0])
        return texts.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)

    def _microseconds(self, text: str) -> int:
        moment = read_moment(text, self.column.unit)[self.date_order]
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.zone or UTC)
            if self.zone is None:
                self.remarks.note(
                    "Times without a zone were read as UTC; --tz ZONE says otherwise."
                )
            elif moment.utcoffset() != moment.replace(fold=1).utcoffset():
                self.remarks.note(
                    f"The clocks of {self.zone} changed on {moment:%Y-%m-%d}. Times in the hour "
                    "that was repeated or skipped were read as before the change."
                )
        return (moment - EPOCH) // _MICROSECOND


def cells_of(chunk: pl.DataFrame, column: Column) -> pl.Series:
    """Several columns are a day and its time, or else signs of an error."""
    absent = pl.repeat(None, chunk.height, eager=True)  # a JSON key may be missing from a chunk
    first, *more = (chunk.get_column(key, default=absent) for key in column.sources)
    if column.field == "error":
        errors = [
            _errors(known_texts(cells)).alias(str(n)) for n, cells in enumerate([first, *more])
        ]
        return pl.DataFrame(errors).min_horizontal()  # a status sorts before "yes"
    return known_texts(first) + " " + known_texts(more[0]) if more else first


def known_texts(cells: pl.Series, keep: str | None = None) -> pl.Series:
    """Trimmed, with null for every spelling of nothing."""
    if cells.dtype.is_float():  # pandas saves whole numbers so, where some are missing
        cells = cells.cast(pl.String).str.strip_suffix(".0")
    texts = cells.cast(pl.String).str.strip_chars()
    unknown = texts.str.to_lowercase().is_in([word for word in _UNKNOWN if word != keep])
    return texts.set(unknown.fill_null(False), None)


def decimal_marks(chunks: Chunks, columns: Iterable[Column]) -> dict[str, str]:
    """By field, where the file settles it: first by a column's own values, then by the others'."""
    numeric = [c for c in columns if SCHEMA.get(c.field, pl.String()).is_numeric()]
    proven: dict[str, set[str]] = defaultdict(set)
    of_seconds: dict[str, set[str]] = defaultdict(set)
    by_counts: set[str] = set()
    for chunk in chunks:
        for column in numeric:
            if (cells := cells_of(chunk, column)).dtype != pl.String:
                continue
            texts = cells.unique().str.replace(r"[^\d]+$", "").str.strip_chars("$ ")
            either = texts.filter(is_either := texts.str.contains(_EITHER))
            others = texts.filter(texts.str.contains(r"\d[.,]\d") & ~is_either)
            for shape in others.str.replace_all("[1-9]", "1").unique():
                if len(found := _number_readings(shape)) == 1:
                    proven[column.field].update(found)
            if SCHEMA[column.field] == pl.Int64:  # a count has no fraction, so 1,234 is thousands
                groups = either.filter(~either.str.ends_with("000")).str.extract("([.,])").unique()
                by_counts.update("," if group == "." else "." for group in groups)
            elif column.unit == "s":
                # As thousands, a column of only 1.500 and the like would have every request take
                # over a quarter of an hour. Beside a bare 987, either mark could be meant.
                has_bare = texts.str.contains(r"^[1-9]\d{0,2}$").any()
                of_seconds[column.field].update(".," if has_bare else either.str.extract("([.,])"))
    in_file = set().union(*proven.values()) or by_counts
    marks = {c.field: proven[c.field] or in_file or of_seconds[c.field] for c in numeric}
    return {field: min(found) for field, found in marks.items() if len(found) == 1}


def read_number(text: str, mark: str | None) -> float:
    """`mark` settles what the text leaves open. Raises ValueError or Ambiguous."""
    if text.isdecimal():
        return float(text)
    found = _number_readings(text, mark or "") or _number_readings(text)
    if len(set(found.values())) > 1:
        raise Ambiguous(
            "has either decimals or a thousands separator; pass --decimal . or --decimal ,"
        )
    if not found:
        raise ValueError(text)
    return found.popitem()[1]


def _number_readings(text: str, marks: str = ".,") -> dict[str, float]:
    text = (
        _SPACED_GROUP.sub("", text.strip().removeprefix("+")) if len(text) < _LONGEST_TEXT else ""
    )
    found = {}
    for mark in marks:
        for locale in _LOCALES[mark]:
            with suppress(ValueError, ArithmeticError):
                found[mark] = float(parse_decimal(text, locale, strict=True))
                break
    return found


def _read_amount(text: str, mark: str | None) -> float:
    number = read_number(text.removesuffix("%").strip("$\u20ac\u00a3 "), mark)
    return number / 100 if text.endswith("%") else number


def _read_duration_ms(text: str, unit: str | None, mark: str | None) -> float:
    """A unit in the cell, as in 1.2s or 1m3s, comes before the column's."""
    if watch := _STOPWATCH.fullmatch(text):
        seconds = float(watch[3].replace(",", "."))
        return (int(watch[1]) * 3600 + int(watch[2]) * 60 + seconds) * 1000
    if text[-1].isalpha():
        parts = _WITH_UNIT.findall(text) if len(text) < _LONGEST_TEXT else []
        if not parts or _WITH_UNIT.sub("", text):
            raise ValueError(text)
        return sum(read_number(n, mark) * MS_PER[UNIT_WORDS[word.lower()]] for n, word in parts)
    if unit is None and any(_number_readings(text).values()):
        raise Ambiguous("has no unit; pass {flag}:s for seconds or {flag}:ms (also us, ns, min)")
    return read_number(text, mark) * MS_PER[unit or "ms"]


def date_order(chunks: Chunks, column: Column) -> str:
    """The order that fits the most dates. Raises LogError where two fit and disagree."""
    fits = dict.fromkeys(DATE_ORDERS, 0)
    first_of: dict[tuple[tuple[str, Any], ...], tuple[int, str]] = {}  # for each written date
    for chunk in chunks:
        texts = known_texts(cells_of(chunk, column))
        written = ~texts.str.contains(f"{_ISO.pattern}|{_NUMERIC.pattern}").fill_null(True)
        for line, text in zip(chunk[LINE].filter(written), texts.filter(written), strict=True):
            days = tuple((order, at.date()) for order, at in _written_readings(text).items())
            first_of.setdefault(days, (line, text))
    for days in first_of:
        fits.update({order: fits[order] + 1 for order, _ in days})
    best = [order for order in DATE_ORDERS if fits[order] == max(fits.values())]
    for days, (line, text) in first_of.items():
        if len({dict(days).get(order) for order in best}) > 1:
            choices = " or ".join(f"--date-order {order}" for order in best)
            cause = f"the order of day, month and year in {shown(text)} is ambiguous"
            raise LogError(f"{cause}; pass {choices}", line)
    return best[0]


def read_moment(text: str, unit: str | None = None) -> dict[str, datetime]:
    """By each order of day and month that fits; naive unless it has a zone. Raises Ambiguous."""
    moment = None
    with suppress(ValueError, OverflowError):
        if _NUMERIC.match(text):
            moment = _numeric_moment(Decimal(text.replace(",", ".")), unit)
        elif _GROUPED.fullmatch(text):
            moment = _numeric_moment(Decimal(str(read_number(text, None))), unit)
        elif _ISO.match(text):
            moment = datetime.fromisoformat(text)
    found = dict.fromkeys(DATE_ORDERS, moment) if moment else _written_readings(text)
    return {order: moment for order, moment in found.items() if moment.year in YEARS}


def has_seconds(text: str) -> bool:
    clock = _CLOCK.search(text) or _DOTTED_CLOCK.search(text)
    return clock is None or clock[3] is not None


def _numeric_moment(number: Decimal, unit: str | None) -> datetime:
    if unit == "days":
        ms = round(float(number - _SPREADSHEET_DAYS_TO_EPOCH) * MS_PER["days"])
        return (EPOCH + timedelta(milliseconds=ms)).replace(tzinfo=None)
    if unit:
        return EPOCH + int(number * round(MS_PER[unit] * 1e6) / 1000) * _MICROSECOND
    if (per_second := UNIX_UNITS.get(number.adjusted() + 1)) is None:
        raise Ambiguous(
            "is no Unix time of today; pass {flag}:s or :ms if it counts from some start, "
            ":days for a spreadsheet's dates, or --map {field}= to do without"
        )
    return EPOCH + int(number * 10**6 / per_second) * _MICROSECOND


def _written_readings(text: str) -> dict[str, datetime]:
    """dateutil is slow, so it reads each hour once, and the minutes and seconds are added."""
    clock = _CLOCK.search(text) or _DOTTED_CLOCK.search(text)
    if clock is None or len(text) > _LONGEST_TEXT:
        return {}
    past = timedelta(minutes=int(clock[2]), seconds=float((clock[3] or "0").replace(",", ".")))
    hour = _hour_readings(f"{text[: clock.start()]}{clock[1]}:00:00{text[clock.end() :]}")
    return {order: moment + past for order, moment in hour.items() if moment.year in YEARS}


@lru_cache(maxsize=4096)
def _hour_readings(text: str) -> dict[str, datetime]:
    return readings(text, _NO_DATE)


def read_word(field: str, text: str) -> str:
    """Our word for a log's. A `status` is an HTTP status, or else an outcome. Raises KeyError."""
    word = text.lower().replace(" ", "_")
    if field == "status" and (code := _STATUS.fullmatch(text)):
        return code[1]
    if field == "thinking" and re.fullmatch(r"[1-9]\d+", text):
        return "on"  # a budget of tokens
    if field in ("status", "outcome") and word not in _WORDS[field] and is_failure(text):
        return "upstream_error"
    return _WORDS[field][word]


def is_failure(text: str) -> bool:
    """Whether it is a word such as THROTTLED, upstream_timeout or RateLimitError."""
    return _FAILED_WORD.fullmatch(text.lower().replace(" ", "_")) is not None


def field_that_fails(name: str, text: str) -> str | None:
    """The field as which a cell of an unused column would say that its request failed."""
    if (code := _STATUS.fullmatch(text)) and code[1][0] in "45":
        return "status"
    is_denied = names_a_success(name) and text.lower() in _NO.split()
    return "outcome" if is_denied or is_failure(text) else None


def status_in(error: str) -> int | None:
    """The HTTP status that an error's message or type names."""
    if code := _NAMED_STATUS.search(error):
        return int(code[1])
    return _BY_PHRASE[phrase[1]] if (phrase := _PHRASE.search(error)) else None


def _errors(texts: pl.Series) -> pl.Series:
    """The HTTP status that each names, or else "yes" or null. Its text may quote a prompt."""

    def read(text: str) -> str | None:
        if text.lower() in _NO_ERROR or _EMPTY_JSON.fullmatch(text):
            return None
        return str(status_in(text) or "yes")

    found = {text: read(text) for text in texts.drop_nulls().unique()}
    return pl.Series([found.get(text) for text in texts.to_list()], dtype=pl.String)


def _checked_json(field: str, text: str) -> str:
    return msgspec.json.encode(_JSON[field].decode(text)).decode()


def is_free_text(values: pl.Series, column: Column, is_export: bool = False) -> pl.Series:
    """For each value of a text field. Other logs have prompts under any of our names."""
    is_json = column.field in JSON_COLUMNS
    free = [
        value
        for value in values.drop_nulls().unique().to_list()
        for text in (_texts_in(msgspec.json.decode(value)) if is_json else (value,))
        if text and not is_name(text, column, is_export)
    ]
    return values.is_in(pl.Series(free, dtype=pl.String).implode()).fill_null(False)


def is_name(text: str, column: Column, is_export: bool = False) -> bool:
    field = column.field
    if len(text) > LONGEST_LABEL:
        return False
    if column.by_flag:
        return _count_words(text) <= _MOST_WORDS_IF_MAPPED
    if field in _CODES:
        return bool(_CODE.fullmatch(text))
    if is_export and field not in ("record_id", "trace_id", *PEOPLE):
        return True  # the gateway stores whatever a client or the settings call these
    if field in _IDS:
        return bool(_ID.fullmatch(text))
    # Some programs name a trace after its prompt, and a format takes the app from that name.
    is_one_word = field == "template" or (field == "app" and column.by_format)
    return _count_words(text) <= (1 if is_one_word else _MOST_WORDS) and not _SENTENCE.search(text)


def _count_words(text: str) -> int:
    """A symbol that stands alone, as in `Risk & Fraud`, is none."""
    return sum(any(map(str.isalnum, word)) for word in _WORD.findall(text))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(part)
