"""Text encodings, dates, times and names as people and their programs save them."""

import codecs
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

CSV_DELIMITERS = ",;\t|"
UNIX_UNITS = {10: 1, 13: 10**3, 16: 10**6, 19: 10**9}  # per second, by the number of digits

_UNMISTAKABLE = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%b %d %y")
DATE_ORDERS = {
    "dmy": (*_UNMISTAKABLE, "%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": (*_UNMISTAKABLE, "%m %d %Y", "%m %d %y", "%d %b %y"),
    "ymd": (*_UNMISTAKABLE, "%y %m %d"),
}
_MOMENT = re.compile(
    r"(?P<date>.+?)(?: at |t|[ _,]+|(?<=/\d{4}):)(?P<hour>\d\d?)(?P<colon>[:.])(?P<minute>[0-5]\d)"
    r"(?:(?P=colon)(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)? ?"
    r"(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
    r"(?(sign)(?: utc)?)"
)
_YEAR_LAST = re.compile(r"^(.+?) (\d\d?:\d\d.*) (\d{4})$")  # as `date` and C's ctime print it
_COMPACT = re.compile(r"^(\d{8})[t_ -](\d\d)(\d\d)(\d\d)")
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_ENCODING_BY_MARK = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class WrittenTime(NamedTuple):
    """The date stays text, since one cell can't say which is the month."""

    date: str
    seconds: float  # from that date's midnight; in UTC if it has a zone
    has_zone: bool
    has_seconds: bool


def text_encoding(start: bytes) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if start.startswith(mark):
            return encoding
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8"


def name_key(name: str) -> str:
    """The same for OutputTokens, output_tokens and Output Tokens."""
    return "".join(filter(str.isalnum, name)).lower()


def is_fingerprint(name: str | None) -> bool:
    """Whether it is spelled like a stored user or session."""
    return re.fullmatch(r"[0-9a-f]{24}", name or "") is not None


def split_time(text: str) -> WrittenTime | None:
    found = _MOMENT.fullmatch(_regular(text)) if len(text) < 100 else None
    if not found or int(found["hour"]) > (12 if found["half"] else 23):
        return None
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"].startswith("p") else 0)
    second = float((found["second"] or "0").replace(",", "."))
    seconds = hour * 3600 + int(found["minute"]) * 60 + second
    if found["sign"]:
        offset = int(found["zone_hours"]) * 3600 + int(found["zone_minutes"] or 0) * 60
        seconds += offset if found["sign"] == "-" else -offset
    has_zone = bool(found["zone"] or found["sign"])
    return WrittenTime(found["date"], seconds, has_zone, bool(found["second"]))


def _regular(text: str) -> str:
    """With the whole date first, and colons in the time of day."""
    text = _YEAR_LAST.sub(r"\1 \3 \2", " ".join(text.lower().split()))
    return _COMPACT.sub(r"\1t\2:\3:\4", text)


@lru_cache(maxsize=4096)
def midnight(date: str, order: str) -> float | None:
    """In Unix seconds, or None if it is no date in that order."""
    date = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", _WEEKDAY_OR_ORDINAL.sub("", date))
    parts = re.findall(r"\d+|[^\W\d]+", date)
    plain = " ".join(part if part.isdecimal() else part[:3] for part in parts)
    for form in DATE_ORDERS[order]:
        with suppress(ValueError):
            return datetime.strptime(plain, form).replace(tzinfo=UTC).timestamp()
    return None
