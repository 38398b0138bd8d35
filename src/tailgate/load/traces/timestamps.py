"""Reads a column of dates and times as a whole, since one cell can't say which is the month.

General date parsers guess at each cell alone, which can move a request by months unnoticed.
"""

import re
from itertools import combinations
from typing import NamedTuple

from tailgate.load.traces.request import LineError, excerpt
from tailgate.spelling import DATE_ORDERS, UNIX_UNITS, midnight, split_time

_HOW = "Write it like 2023-11-16 18:15:46.680."


class Cell(NamedTuple):
    line: int
    text: str


class _Moment(NamedTuple):
    date: str | None  # None for Unix time
    seconds: float  # from that date's midnight in UTC
    has_zone: bool


class Times:
    """It is shown every cell and then settled, before it reads any. It keeps only the first."""

    def __init__(self) -> None:
        self._first: tuple[int, _Moment] | None = None
        self._orders = [*DATE_ORDERS]  # those in which every date so far is one
        self._differ_at: dict[tuple[str, str], Cell] = {}
        self._last_date: str | None = ""

    def see(self, cell: Cell) -> None:
        moment = _read_moment(cell)
        line, first = self._first = self._first or (cell.line, moment)
        if moment.has_zone != first.has_zone:
            raise LineError(
                cell.line,
                f"only one of this time and that on line {line} has a time zone. "
                "Give one for all times or for none.",
            )
        if moment.date == self._last_date:
            return
        self._last_date = moment.date
        days = {order: _days_s(first, moment, order) for order in self._orders}
        self._orders = [order for order in days if days[order] is not None]
        if not self._orders:
            cause = "has a date that is invalid, or unlike the others"
            raise LineError(cell.line, f"{excerpt(cell.text)} {cause}. {_HOW}")
        # Only the gaps matter, so a trace of one day reads the same in every order.
        for one, other in combinations(self._orders, 2):
            if days[one] != days[other]:
                self._differ_at.setdefault((one, other), cell)

    def settle(self) -> None:
        pairs = self._differ_at.keys() & set(combinations(self._orders, 2))
        if cell := min((self._differ_at[pair] for pair in pairs), default=None):
            raise LineError(
                cell.line,
                f"the order of day, month and year in {excerpt(cell.text)} is ambiguous. {_HOW}",
            )

    def seconds(self, cell: Cell) -> float:
        """From the first cell."""
        moment = _read_moment(cell)
        _, first = self._first or (cell.line, moment)
        return (_days_s(first, moment, self._orders[0]) or 0.0) + (moment.seconds - first.seconds)


def _read_moment(cell: Cell) -> _Moment:
    text = " ".join(cell.text.lower().split())
    if number := re.fullmatch(r"(\d+)([.,]\d+)?", text):
        if len(number[1]) not in UNIX_UNITS:
            raise LineError(
                cell.line,
                f"the time {excerpt(cell.text)} could be seconds, milliseconds or a spreadsheet's "
                f"days. {_HOW}",
            )
        return _Moment(None, float(text.replace(",", ".")) / UNIX_UNITS[len(number[1])], True)
    written = split_time(text)
    if written is None:
        raise LineError(cell.line, f"{excerpt(cell.text)} is not a date and time. {_HOW}")
    if not written.has_seconds:
        raise LineError(
            cell.line,
            f"{excerpt(cell.text)} has no seconds, so a minute's requests would all be sent at "
            f"once. A spreadsheet may have dropped them. {_HOW}",
        )
    return _Moment(written.date, written.seconds, written.has_zone)


def _days_s(first: _Moment, moment: _Moment, order: str) -> float | None:
    """From the first one's date to the other's. None if either is no date in that order."""
    start, end = (0.0 if m.date is None else midnight(m.date, order) for m in (first, moment))
    return None if start is None or end is None else end - start
