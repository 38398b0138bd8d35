"""The one reader of times and zones, as people type them and as their files hold them.

dateutil does the reading, but it guesses where it can't tell, and a wrong guess finds the wrong
requests. So it is asked once for each order of day and month, and a time with two readings is
refused with both named.
"""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import tzlocal
from dateutil import parser, tz

from tailgate.config.units import parse_duration
from tailgate.errors import ConfigError

DATE_ORDERS = ("dmy", "mdy", "ymd")
UNIX_UNITS = {10: 1, 13: 10**3, 16: 10**6, 19: 10**9}  # per second, by the number of digits

_LONGEST_TEXT = 100
_YEARS = range(1900, 3000)
_DAY = timedelta(days=1)
_LONGEST_NIGHT = timedelta(hours=12)  # of a range whose end is on the next day
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
# Letters that several zones share, such as BST, CST and IST, are left out.
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4, "CET": 1}
_ZONE_HOURS |= {"CEST": 2, "EET": 2, "EEST": 3, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9}
# A text is read with both as dateutil's default. It gave the fields on which the two agree.
_FIRST_DEFAULT, _LAST_DEFAULT = datetime(2000, 1, 1), datetime(2004, 12, 31, 23, 59, 59)  # noqa: DTZ001

_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(\d\d?):?([0-5]\d)?")
_ZONE_NAME = re.compile(r"\b[a-z]+/[a-z][\w/+-]*$")
_NUMERIC_DATE = re.compile(r"(?<![\d./:+-])(\d\d?)[./-]\d\d?(?!\d)")
# dateutil refuses nginx's colon after the year and Go's "+0100 UTC", and reads GMT+1 as GMT-1.
_NOISE = re.compile(r"(?<=/\d{4}):|[_@]|(?:GMT|UTC)(?=[+-]\d)|(?<=[+-]\d{4}) [A-Z]+$")
_DAY_WORD = re.compile(
    r"\b(today|yesterday|(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?)\b,?"
)
_FILLER = re.compile(r"\b(?:around|about|approx(?:imately)?|roughly|at|on)\b\.?|~", re.I)
_WRAPPING = " \"'`()[]\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
_DASH = re.compile(
    r"[\N{EN DASH}\N{EM DASH}\N{RIGHTWARDS ARROW}]|->|\.\.|(?<=:\d\d) ?~(?= ?\d\d?:)"
)
# An address that is typed by hand turns the plus before a timestamp's zone into a space.
_LOST_PLUS = re.compile(r"(\dT\d\d:[\d:.]+) (?=\d\d:\d\d$)")
_DOTTED_DAY = re.compile(r"(?<![\d.])(\d\d?)\.(\d\d?)\.(?!\d)")
# As in 10:4, 13pm, or two times of day, of which dateutil would keep the last.
_SLIP = re.compile(r":\d(?!\d)|(?<![\d:])(?:1[3-9]|2\d) ?[ap]m|\d:\d\d\b.*[ /]\d\d?:\d\d")
_UNIT_WORD = re.compile(r"(?<![a-z])(?=(.))(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|day|week)s?\b")
_AGO = re.compile(r"(?:(?:now ?)?- ?|last )?((?:[\d.]+ ?[a-z]+ ?)+?|[\d.]+)(?: ago)?")
_CLOCK = r"\d\d?(?::[\d:.]+(?: ?[ap]m\b)?| ?[ap]m\b)"
_CLOCK_ONLY = re.compile(
    rf"{_CLOCK} ?(?P<zone>z|{'|'.join(_ZONE_HOURS)}|[a-z]+/\S+|(?:utc|gmt)?(?:[+-][\d:]+)?)", re.I
)
_BEFORE_NOON = re.compile(r"(?<![\w:+-])(?:\d|1[01])(?::\d\d)+(?![\d:]| ?[ap]m\b)", re.I)
_TO = r" (?:to|until|till|and|-) "
_RANGE = re.compile(
    rf"(?:from |between )?(.+?)"
    rf"(?:{_TO}|(?:(?<=:\d\d)|(?<=[ap]m)) ?- ?(?={_CLOCK}|now)(?!.*{_TO}))(.+)",
    re.I,
)
_UNTIL_NOW = re.compile(r"(?:since|after) (.+)|(?:the )?(?:last|past) (\d.*|minute|hour|day)", re.I)
# In a whole timestamp, such an ending is a zone west of Greenwich and not the end of a range.
_WESTERN_TIMESTAMP = re.compile(r"[^:]*(?:\dt[\d:.]+| \d\d?:\d\d:[\d.]+) ?-\d\d:[03]0", re.I)


class Span(NamedTuple):
    """As long as its spelling is vague: `10:40` is a minute and `yesterday` a day."""

    start: datetime
    end: datetime


def parse_zone(name: str | None) -> tzinfo:
    """The machine's zone if there is no name. Raises ConfigError."""
    if not (name and name.strip()):
        try:
            return tzlocal.reload_localzone()
        except ZoneInfoNotFoundError:  # TZ holds a rule, such as CET-1CEST, and not a name
            return tz.tzlocal()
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
    key: str = getattr(zone, "key", None) or ""
    is_a_place = "/" in key and not key.startswith("Etc/")
    return key if is_a_place else datetime.now(zone).tzname() or "UTC"


def readings(text: str, default: datetime) -> dict[str, datetime]:
    """What a date and time means in each order of day, month and year that fits it.

    `default` gives what the text leaves out. A reading is naive unless the text has a zone.
    """
    text = _NOISE.sub(" ", text.upper()).replace("A.M.", "AM").replace("P.M.", "PM")
    numeric = _NUMERIC_DATE.search(text)
    found = {}
    for order in DATE_ORDERS:
        leads = order[0] if numeric else None
        with suppress(ValueError, ArithmeticError):
            moment = parser.parse(
                text, default=default, dayfirst=leads == "d", yearfirst=leads == "y", tzinfos=_ahead
            )
            # dateutil falls back to another order without saying so.
            first = {"d": moment.day, "m": moment.month, "y": moment.year % 100}[order[0]]
            if not numeric or first == int(numeric[1]):
                moment.utcoffset()  # raises ValueError beyond 24 hours
                found[order] = moment
    return found


def _ahead(letters: str | None, seconds: int | None) -> int | None:
    """A zone's seconds ahead of UTC. By itself, dateutil drops letters that it doesn't know."""
    if seconds is not None or letters is None:
        return seconds
    if letters not in _ZONE_HOURS:
        raise ValueError(letters)
    return _ZONE_HOURS[letters] * 3600


def parse_moment(text: str, zone: tzinfo, now: datetime) -> datetime:
    """A time, or a duration before `now`. Raises ConfigError."""
    return parse_span(text, zone, now).start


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
        if _CLOCK_ONLY.fullmatch(until or ""):  # at 10:30, "10:00 until 11:00" ends today
            end = moment(names[1], f"today {until}") or end
        if start >= end:
            raise ConfigError(f"{names[0]} {since!r} is not before {names[1]} {until!r}")
    return start, end


def is_range(text: str) -> bool:
    return _ends_of(text) is not None


def parse_search(text: str, zone: tzinfo, now: datetime) -> Span:
    """A time to look around, or a range such as `10:40-10:45`. Raises ConfigError."""
    if re.fullmatch(r"\d{1,7}|\d{9}", number := text.strip()):  # more likely an ID than seconds
        raise ConfigError(f"{number!r} is only a number; write 10:40, or {number}s ago")
    if (ends := _ends_of(text)) is None:
        return parse_span(text, zone, now)
    first, last = ends
    zone = _own_zone(last) or _own_zone(first) or zone
    dated = re.fullmatch(rf"({_CLOCK}) (.+)", last, re.I)
    if dated and _CLOCK_ONLY.fullmatch(first) and not _CLOCK_ONLY.fullmatch(last):
        first, last = f"{first} {dated[2]}", dated[1]  # as in "10:40-10:45 yesterday"
    starts = [first]
    if re.search(r"\d ?pm", last, re.I) and _BEFORE_NOON.search(first):
        # "9:40-9:45pm" begins in the evening, and "11:50-1pm" doesn't.
        starts.insert(0, _BEFORE_NOON.sub(r"\g<0>pm", first))
    for spelling in starts:
        start, (end, its_end) = parse_moment(spelling, zone, now), parse_span(last, zone, now)
        if its_end - end > _LONGEST_NIGHT:  # "monday to tuesday" takes in Tuesday
            end = its_end
        if _CLOCK_ONLY.fullmatch(last):  # then it is on the day of the start, or in its night
            end = parse_moment(f"{start.astimezone(zone).date()} {last}", zone, now)
            end += _DAY * (end < start and end + _DAY - start <= _LONGEST_NIGHT)
        if start < end:
            return Span(start, end)
    raise ConfigError(f"{text!r} ends before it begins; for a zone, write UTC-5 or -0500")


def _ends_of(text: str) -> tuple[str, str] | None:
    words = _tidied(text)
    if recent := _UNTIL_NOW.fullmatch(words):
        length = recent[2] and (recent[2] if recent[2][0].isdigit() else f"1 {recent[2]}")
        return recent[1] or length, "now"
    return _both_ends(words)


def _both_ends(words: str) -> tuple[str, str] | None:
    if len(words) > _LONGEST_TEXT or _WESTERN_TIMESTAMP.fullmatch(words):
        return None
    found = _RANGE.fullmatch(words)
    return (found[1], found[2]) if found else None


def _own_zone(text: str) -> tzinfo | None:
    """The zone after its time of day, which holds for the other end of a range too."""
    found = re.search(rf"(?<![\d:+-]){_CLOCK_ONLY.pattern}$", text, re.I)
    if not (found and (name := found["zone"])):
        return None
    hours = _ZONE_HOURS.get(name.upper())
    return parse_zone(name) if hours is None else timezone(timedelta(hours=hours))


def _tidied(text: str) -> str:
    """Without what a chat, a log line or another keyboard adds to a time."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    words = " ".join(_FILLER.sub(" ", _DASH.sub(" - ", text)).split())
    return _LOST_PLUS.sub(r"\1+", words.strip(_WRAPPING))


def parse_span(text: str, zone: tzinfo, now: datetime) -> Span:
    """In UTC. Without a day, the latest such time. Raises ConfigError."""
    typed = " ".join(text.split())
    words = _tidied(typed)
    try:
        if len(words) > _LONGEST_TEXT:
            raise ValueError(words)
        if _both_ends(words):
            raise ConfigError("is a range; write one time, and a zone as UTC-5 or -0500")
        instant = _instant(words, now.astimezone(UTC))
        span = Span(instant, instant) if instant else _on_the_calendar(words.lower(), zone, now)
        if span.start.year not in _YEARS:
            raise ValueError(words)
    except ConfigError as error:
        raise ConfigError(f"{typed!r}: {error}") from None
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{typed[:60]!r} is no time; write 10:40, yesterday 10:40, 2026-03-01T10:40 or 2h"
        ) from None
    return span


def _instant(words: str, now: datetime) -> datetime | None:
    """`now`, a Unix time, or a duration ago."""
    if words.lower() == "now":
        return now
    if re.fullmatch(r"\d\d?\.\d\d", words):
        raise ConfigError(f"is ambiguous; write {words.replace('.', ':')}, or {words}s for ago")
    if re.fullmatch(r"[\d.]+ ?M( ago)?", words):
        raise ConfigError("could be minutes or months; write 6m or 180d")
    if number := re.fullmatch(r"@?((\d{8,})(?:\.\d+)?)", words):
        per_second = (UNIX_UNITS | {9: 1}).get(len(number[2]))
        return datetime.fromtimestamp(float(number[1]) / per_second, UTC) if per_second else None
    if ago := _AGO.fullmatch(_UNIT_WORD.sub(r"\1", words.lower())):
        with suppress(ValueError):
            parts = re.findall(r"[\d.]+ ?[a-z]*", ago[1])
            return now - timedelta(seconds=sum(map(parse_duration, parts)))
    return None


def _on_the_calendar(words: str, zone: tzinfo, now: datetime) -> Span:
    if _SLIP.search(words):
        raise ValueError(words)
    if named := _ZONE_NAME.search(words):
        zone, words = parse_zone(named[0]), words[: named.start()]
    day_word = _DAY_WORD.search(words)
    words = _DOTTED_DAY.sub(r"\1/\2", _DAY_WORD.sub(" ", words)).strip()
    first, last = readings(words, _FIRST_DEFAULT), readings(words, _LAST_DEFAULT)
    pairs = [(first[order], last[order]) for order in first if order in last]
    if day_word and not words:
        pairs = [(_FIRST_DEFAULT, _LAST_DEFAULT)]
    if not pairs:
        raise ValueError(words)

    early, late = pairs[0]
    zone = early.tzinfo or zone
    today, has_clock = now.astimezone(zone).date(), early.hour == late.hour
    if (early.date(), late.date()) != (_FIRST_DEFAULT.date(), _LAST_DEFAULT.date()):
        day = _only_date(pairs, today)
    elif day_word:
        day = _named_day(day_word[1], today)
    elif has_clock:
        day = today - _DAY * (datetime.combine(today, early.time(), zone) > now.astimezone(UTC))
    else:
        raise ValueError(words)

    if not has_clock:
        return Span(*(datetime.combine(d, time(), zone).astimezone(UTC) for d in (day, day + _DAY)))
    start = _only_moment(day, early.time(), zone)
    vague_s = 60 * (late.minute - early.minute) + late.second - early.second + 1
    return Span(
        start, start + timedelta(seconds=0 if re.search(r":\d\d[.,]\d", words) else vague_s)
    )


def _only_date(pairs: list[tuple[datetime, datetime]], today: date) -> date:
    """Without a year, the latest such day."""
    days = set()
    for early, late in pairs:
        if (early.month, early.day) == (late.month, late.day):
            is_past = (early.month, early.day) <= (today.month, today.day)
            year = early.year if early.year == late.year else today.year - (not is_past)
            days.add(date(year, early.month, early.day))
    if len(days) > 1:
        raise ConfigError(f"is ambiguous; write {' or '.join(map(str, sorted(days)))}")
    (day,) = days  # raises ValueError if the day or the month is missing
    return day


def _named_day(word: str, today: date) -> date:
    if word in ("today", "yesterday"):
        return today - _DAY * (word == "yesterday")
    return today - _DAY * ((today.weekday() - _WEEKDAYS.index(word[:3])) % len(_WEEKDAYS))


def _only_moment(day: date, of_day: time, zone: tzinfo) -> datetime:
    first = datetime.combine(day, of_day, zone)
    second = first.replace(fold=1)
    exists = first.astimezone(UTC).astimezone(zone).time() == of_day
    if exists and first.utcoffset() == second.utcoffset():
        return first.astimezone(UTC)
    both = dict.fromkeys(each.isoformat(timespec="seconds") for each in (first, second))
    raise ConfigError(
        f"is ambiguous, as daylight saving {'repeats' if exists else 'skips'} that hour in "
        f"{zone_name(zone)}; write {' or '.join(both)}"
    )
