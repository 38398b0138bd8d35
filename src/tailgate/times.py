"""The day in a time that someone typed.

Times and zones as people type them.

A general date parser guesses at what it can't tell, and a wrong guess here finds the wrong
requests. So whatever has two readings is refused, with both named.
"""

import os
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.spelling import DATE_ORDERS, UNIX_UNITS, midnight

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_FILLER = re.compile(r"\b(at|on|of|around)\b|,")


def parse_day(words: str, today: date) -> date:
    """From lower-case words. Without a year, the latest such day.

    Raises ValueError if they name no day, and ConfigError if they could name two.
    """
    words = _FILLER.sub(" ", words).strip()
    if ":" in words:  # a clock time that went wrong
        raise ValueError(words)
    if words in _DAYS_AGO:
        return today - timedelta(_DAYS_AGO[words])
    for number, name in enumerate(_WEEKDAYS):
        if words in (name, name[:3]):
            return today - timedelta((today.weekday() - number) % 7)
    readings = sorted({day for order in DATE_ORDERS if (day := _reading(words, order, today))})
    if len(readings) > 1:
        raise ConfigError(f"is ambiguous; write {' or '.join(map(str, readings))}")
    if not readings:
        raise ValueError(words)
    return readings[0]


def _reading(words: str, order: str, today: date) -> date | None:
    if whole := _date(words, order):
        return whole
    recent = (_date(f"{words} {year}", order) for year in (today.year, today.year - 1))
    return next((day for day in recent if day and day <= today), None)


def _date(words: str, order: str) -> date | None:
    seconds = midnight(words, order)
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).date()


_LONGEST_TEXT = 100
_YEARS = range(1900, 3000)
_EPOCH_UNITS = UNIX_UNITS | {9: 1}
_UNIT_WORD = re.compile(r"(?<![a-z])(?=(.))(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|day|week)s?\b")
_AGO = re.compile(r"(?:(?:now ?)?- ?|last )?((?:[\d.]+ ?[a-z]+ ?)+?|[\d.]+)(?: ago)?")
_OFFSET = re.compile(r"(?:utc|gmt)? ?([+-])(\d\d?):?([0-5]\d)?")
_CLOCK = re.compile(
    r"(?:(?<=\d)[t:_]|(?<![\w:.+/-]))(?P<hour>\d\d?)(?=:| ?[ap]\.?m)(?::(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?(?![\d:])(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r" ?(?P<zone>(?:utc|gmt)?[+-]\d\d?:?(?:\d\d)?|z\b|utc|gmt|[a-z]+/[\w/+-]+)?"
)


class Span(NamedTuple):
    """As long as its spelling is vague: `10:40` is a minute and `yesterday` a day."""

    start: datetime
    end: datetime


def parse_zone(name: str | None) -> tzinfo:
    """The machine's zone if there is no name. Raises ConfigError."""
    if not (name and name.strip()):
        return _machine_zone()
    key = "_".join(name.lower().split())
    if key in ("utc", "gmt", "z"):
        return UTC
    if (offset := _OFFSET.fullmatch(key.replace("_", ""))) and int(offset[2]) < 24:
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(ahead if offset[1] == "+" else -ahead)
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    for known in available_timezones():
        if known.lower() == key:
            return ZoneInfo(known)
    raise ConfigError(f"{name[:60]!r} is no time zone; write Europe/Paris, UTC or +02:00")


def zone_name(zone: tzinfo) -> str:
    return getattr(zone, "key", None) or datetime.now(zone).tzname() or "UTC"


def parse_moment(text: str, zone: tzinfo, now: datetime) -> datetime:
    """A time, or a duration before `now`. Raises ConfigError."""
    return parse_span(text, zone, now).start


def parse_span(text: str, zone: tzinfo, now: datetime) -> Span:
    """In UTC. Without a day, the latest such time. Raises ConfigError."""
    words = " ".join(text.split())
    try:
        if len(words) > _LONGEST_TEXT:
            raise ValueError(words)
        instant = _instant(words, now.astimezone(UTC))
        span = Span(instant, instant) if instant else _on_the_calendar(words.lower(), zone, now)
        if span.start.year not in _YEARS:
            raise ValueError(words)
    except ConfigError as error:
        raise ConfigError(f"{words!r}: {error}") from None
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{words[:60]!r} is no time; write 10:40, yesterday 10:40, 2026-03-01T10:40 or 2h"
        ) from None
    return span


def parse_period(
    since: str | None, until: str | None, zone: tzinfo, now: datetime, names: tuple[str, str]
) -> tuple[datetime | None, datetime | None]:
    """Raises ConfigError, in which the two go by `names`."""

    def moment(name: str, text: str | None) -> datetime | None:
        try:
            return None if text is None else parse_moment(text, zone, now)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None

    start, end = moment(names[0], since), moment(names[1], until)
    if start and end and start >= end:
        with suppress(ConfigError):  # at 10:30, "10:00 until 11:00" doesn't end yesterday
            end = parse_moment(f"today {until}", zone, now)
        if start >= end:
            raise ConfigError(f"{names[0]} {since!r} is not before {names[1]} {until!r}")
    return start, end


def _machine_zone() -> tzinfo:
    setting = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    name = str(Path(setting).resolve()) if setting.startswith("/") else setting
    with suppress(KeyError, ValueError, OSError):
        key = name.rpartition("zoneinfo/")[2]
        return UTC if key in ("", "UTC", "Etc/UTC") else ZoneInfo(key)
    from dateutil.tz import tzlocal  # a copied zone file, or a rule such as CET-1CEST

    return tzlocal()


def _instant(words: str, now: datetime) -> datetime | None:
    if words.lower() == "now":
        return now
    if re.fullmatch(r"\d\d?\.\d\d", words):
        raise ConfigError(f"is ambiguous; write {words.replace('.', ':')}, or {words}s for ago")
    if re.fullmatch(r"[\d.]+ ?M( ago)?", words):
        raise ConfigError("could be minutes or months; write 6m or 180d")
    if (number := re.fullmatch(r"@?((\d{8,})(?:\.\d+)?)", words)) is not None:
        per_second = _EPOCH_UNITS.get(len(number[2]))
        return datetime.fromtimestamp(float(number[1]) / per_second, UTC) if per_second else None
    if ago := _AGO.fullmatch(_UNIT_WORD.sub(r"\1", words.lower())):
        with suppress(ValueError):
            parts = re.findall(r"[\d.]+ ?[a-z]*", ago[1])
            return now - timedelta(seconds=sum(map(parse_duration, parts)))
    return None


def _on_the_calendar(words: str, zone: tzinfo, now: datetime) -> Span:
    if re.match(r"\d{8}t\d{4}", words):
        words = datetime.fromisoformat(words.upper()).isoformat().lower()
    clock = _CLOCK.search(words)
    if clock is None:
        day = parse_day(words, now.astimezone(zone).date())
        midnights = (datetime.combine(day + timedelta(days), time(), zone) for days in (0, 1))
        return Span(*(midnight.astimezone(UTC) for midnight in midnights))
    zone = parse_zone(clock["zone"]) if clock["zone"] else zone
    today, (of_day, length) = now.astimezone(zone).date(), _time_of_day(clock)
    if rest := f"{words[: clock.start()]} {words[clock.end() :]}".strip():
        day = parse_day(rest, today)
    else:
        day = today - timedelta(days=datetime.combine(today, of_day, zone) > now.astimezone(UTC))
    start = _only_reading(day, of_day, zone)
    return Span(start, start + length)


def _time_of_day(clock: re.Match[str]) -> tuple[time, timedelta]:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    microseconds = int((clock["fraction"] or "").ljust(6, "0")[:6])
    of_day = time(hour, int(clock["minute"] or 0), int(clock["second"] or 0), microseconds)
    seconds = 0 if clock["fraction"] else 1 if clock["second"] else 60 if clock["minute"] else 3600
    return of_day, timedelta(seconds=seconds)


def _only_reading(day: date, of_day: time, zone: tzinfo) -> datetime:
    first = datetime.combine(day, of_day, zone)
    second = first.replace(fold=1)
    exists = first.astimezone(UTC).astimezone(zone).time() == of_day
    if exists and first.utcoffset() == second.utcoffset():
        return first.astimezone(UTC)
    readings = dict.fromkeys(each.isoformat(timespec="seconds") for each in (first, second))
    raise ConfigError(
        f"is ambiguous, as daylight saving {'repeats' if exists else 'skips'} that hour in "
        f"{zone_name(zone)}; write {' or '.join(readings)}"
    )
