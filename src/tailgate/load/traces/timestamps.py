"""Reads a column of dates and times as a whole, since one cell can't say which is the month.

General date parsers guess at each cell alone, which can move a request by months unnoticed.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from tailgate.load.traces.request import LineError, excerpt

_HOW = "Write it like 2023-11-16 18:15:46.680."
_MOMENT = re.compile(
    r"(?P<date>.+?)(?: at |t|[ _,]+)(?P<hour>\d\d?)(?P<colon>[:.])(?P<minute>[0-5]\d)"
    r"(?:(?P=colon)(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)? ?"
    r"(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_UNIX_UNITS = {10: 1, 13: 10**3, 16: 10**6, 19: 10**9}  # per second, by the number of digits
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_UNMISTAKABLE = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%b %d %y")
_DATE_ORDERS = (
    (*_UNMISTAKABLE, "%d %m %Y", "%d %m %y", "%d %b %y"),
    (*_UNMISTAKABLE, "%m %d %Y", "%m %d %y", "%d %b %y"),
    (*_UNMISTAKABLE, "%y %m %d"),
)


class Cell(NamedTuple):
    line: int
    text: str


class _Moment(NamedTuple):
    date: str | None  # None for Unix time
    seconds: float  # from that date's midnight in UTC
    has_zone: bool


def read_times(cells: Sequence[Cell]) -> list[float]:
    """Seconds from the first cell."""
    if not cells:
        return []
    moments = [_read_moment(cell) for cell in cells]
    for cell, moment in zip(cells, moments, strict=True):
        if moment.has_zone != moments[0].has_zone:
            raise LineError(
                cell.line,
                f"only one of this time and that on line {cells[0].line} has a time zone. "
                "Give one for all times or for none.",
            )

    attempts = [_midnights(moments, formats) for formats in _DATE_ORDERS]
    readings = [days for days in attempts if len(days) == len(cells)]
    if not readings:
        line, text = cells[max(map(len, attempts))]
        raise LineError(
            line, f"{excerpt(text)} has a date that is invalid, or unlike the others. {_HOW}"
        )
    # Only the gaps matter, so a trace of one day reads the same in every order.
    for cell, days in zip(cells, zip(*readings, strict=True), strict=True):
        if len(set(days)) > 1:
            raise LineError(
                cell.line,
                f"the order of day, month and year in {excerpt(cell.text)} is ambiguous. {_HOW}",
            )
    first = moments[0].seconds
    return [
        day + (moment.seconds - first) for day, moment in zip(readings[0], moments, strict=True)
    ]


def _read_moment(cell: Cell) -> _Moment:
    text = " ".join(cell.text.lower().split())
    if number := re.fullmatch(r"(\d+)([.,]\d+)?", text):
        if len(number[1]) not in _UNIX_UNITS:
            raise LineError(
                cell.line,
                f"the time {excerpt(cell.text)} could be seconds, milliseconds or a spreadsheet's "
                f"days. {_HOW}",
            )
        return _Moment(None, float(text.replace(",", ".")) / _UNIX_UNITS[len(number[1])], True)
    found = _MOMENT.fullmatch(text) if len(text) < 100 else None
    if not found or int(found["hour"]) > (12 if found["half"] else 23):
        raise LineError(cell.line, f"{excerpt(cell.text)} is not a date and time. {_HOW}")
    if not found["second"]:
        raise LineError(
            cell.line,
            f"{excerpt(cell.text)} has no seconds, so a minute's requests would all be sent at "
            f"once. A spreadsheet may have dropped them. {_HOW}",
        )
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"].startswith("p") else 0)
    seconds = hour * 3600 + int(found["minute"]) * 60 + float(found["second"].replace(",", "."))
    if found["sign"]:
        offset = int(found["zone_hours"]) * 3600 + int(found["zone_minutes"] or 0) * 60
        seconds += offset if found["sign"] == "-" else -offset
    return _Moment(found["date"], seconds, bool(found["zone"] or found["sign"]))


def _midnights(moments: Sequence[_Moment], formats: tuple[str, ...]) -> list[float]:
    """Each date in seconds from the first, up to the first one that fits none of the formats."""
    midnights = []
    for moment in moments:
        midnight = 0.0 if moment.date is None else _midnight(moment.date, formats)
        if midnight is None:
            break
        midnights.append(midnight)
    return [midnight - midnights[0] for midnight in midnights]


@lru_cache(maxsize=1024)
def _midnight(date: str, formats: tuple[str, ...]) -> float | None:
    date = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", _WEEKDAY_OR_ORDINAL.sub("", date))
    parts = re.findall(r"\d+|[^\W\d]+", date)
    plain = " ".join(part if part.isdecimal() else part[:3] for part in parts)
    for form in formats:
        with suppress(ValueError):
            return datetime.strptime(plain, form).replace(tzinfo=UTC).timestamp()
    return None
