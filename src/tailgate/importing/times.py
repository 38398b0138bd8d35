"""A column of moments. The order of day and month is settled for the column as a whole."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal

import polars as pl

from tailgate.importing.names import MS_PER
from tailgate.importing.problems import LogError, Remarks, shown
from tailgate.spelling import DATE_ORDERS, UNIX_UNITS, WrittenTime, midnight, split_time

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SPREADSHEET_DAYS_TO_EPOCH = 25_569
_ISO = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
# Fewer digits before an exponent mean that a spreadsheet has rounded the time away.
_NUMERIC = r"^(?:\d{1,20}(?:[.,]\d+)?|\d[.,]\d{9,}[eE]\+?\d\d?)$"
_is_iso, _is_numeric = re.compile(_ISO).match, re.compile(_NUMERIC, re.ASCII).match
# Without those that several places use, such as BST, CST and IST.
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4, "CET": 1}
_ZONE_HOURS |= {"CEST": 2, "EET": 2, "EEST": 3, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9}
_ZONE = re.compile(rf"(?<= )(?:{'|'.join(_ZONE_HOURS)})\b")


class TimeUnitNeeded(Exception):
    pass


def _split(text: str) -> WrittenTime | None:
    return split_time(_ZONE.sub(lambda zone: f"{_ZONE_HOURS[zone[0]]:+03}", text))


def date_order_of(chunks: Iterable[tuple[pl.Series, pl.Series]]) -> str:
    """From lines and their texts. Raises LogError where two orders fit and disagree."""
    dates: dict[str, tuple[int, str]] = {}
    for lines, texts in chunks:
        spelled = ~(texts.str.contains(_ISO) | texts.str.contains(_NUMERIC)).fill_null(True)
        for line, text in zip(lines.filter(spelled), texts.filter(spelled), strict=True):
            if written := _split(text):
                dates.setdefault(written.date, (line, text))
    fits = {order: sum(midnight(d, order) is not None for d in dates) for order in DATE_ORDERS}
    best = [order for order, count in fits.items() if count == max(fits.values())]
    for date, (line, text) in dates.items():
        if len({midnight(date, order) for order in best}) > 1:
            choices = " or ".join(f"--date-order {order}" for order in best)
            raise LogError(
                f"the order of day, month and year in {shown(text)} is ambiguous; pass {choices}",
                line,
            )
    return best[0]


class Times:
    def __init__(self, unit: str | None, order: str, zone: tzinfo | None, remarks: Remarks) -> None:
        self._unit, self._order, self._zone, self._remarks = unit, order, zone, remarks

    def read(self, text: str) -> int:
        """In Unix microseconds. Raises ValueError or TimeUnitNeeded."""
        try:
            moment = self._moment(text)
            if moment.tzinfo is None:
                moment = self._in_zone(moment)
        except OverflowError:
            raise ValueError from None
        if not 1970 <= moment.year < 2200:
            raise ValueError
        return (moment - _EPOCH) // _MICROSECOND

    def _moment(self, text: str) -> datetime:
        if _is_numeric(text):
            return self._from_number(Decimal(text.replace(",", ".")))
        if _is_iso(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        written = _split(text)
        if written is None or (day := midnight(written.date, self._order)) is None:
            raise ValueError
        moment = _EPOCH + timedelta(seconds=day) + timedelta(seconds=written.seconds)
        return moment if written.has_zone else moment.replace(tzinfo=None)

    def _from_number(self, number: Decimal) -> datetime:
        if self._unit == "days":
            ms = round(float(number - _SPREADSHEET_DAYS_TO_EPOCH) * MS_PER["days"])
            return (_EPOCH + timedelta(milliseconds=ms)).replace(tzinfo=None)
        if self._unit:
            return _EPOCH + int(number * round(MS_PER[self._unit] * 1e6) / 1000) * _MICROSECOND
        per_second = UNIX_UNITS.get(number.adjusted() + 1)
        if per_second is None:
            raise TimeUnitNeeded
        return _EPOCH + int(number * 10**6 / per_second) * _MICROSECOND

    def _in_zone(self, moment: datetime) -> datetime:
        if self._zone is None:
            self._remarks.note("Times without a zone were read as UTC; --tz ZONE says otherwise.")
            return moment.replace(tzinfo=UTC)
        first = moment.replace(tzinfo=self._zone)
        if first.utcoffset() != first.replace(fold=1).utcoffset():
            self._remarks.note(
                f"The clocks of {self._zone} changed on {moment:%Y-%m-%d}. Times in the hour that "
                "was repeated or skipped were read as before the change."
            )
        return first
