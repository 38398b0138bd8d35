"""Numbers as people write them. Only the rest of the file can say what 1,234 is."""

import re
from collections.abc import Iterable

import polars as pl

from tailgate.importing.names import MS_PER, UNIT_WORDS

EITHER = r"^\+?[1-9]\d{0,2}[.,]\d{3}(?:\D*)$"  # decimals or thousands
_OTHER = {".": ",", ",": "."}
_SPACED = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"\+?(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d\d\d?)*[{group}]\d{{3}}|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in _OTHER.items()
}
_WITH_UNIT = re.compile(r"([\d.,'\s]*\d)\s*([^\W\d_]+)\s*")
_STOPWATCH = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


class MarkNeeded(Exception):
    pass


class UnitNeeded(Exception):
    pass


def marks_shown(texts: pl.Series) -> set[str]:
    """The decimal marks that these values prove."""
    marked = texts.filter(texts.str.contains(r"\d[.,]\d") & ~texts.str.contains(EITHER))
    shapes = marked.str.replace_all("[1-9]", "1").unique()
    return {mark for shape in shapes if len(found := _readings(shape)) == 1 for mark in found}


def marks_implied(counts: pl.Series) -> set[str]:
    """A count has no fraction, so its 1,234 has a thousands separator."""
    whole = counts.filter(counts.str.contains(EITHER) & ~counts.str.contains(r"000\D*$"))
    return {_OTHER[group] for group in whole.str.extract("([.,])").unique()}


def only(marks: Iterable[str]) -> str | None:
    distinct = set(marks)
    return distinct.pop() if len(distinct) == 1 else None


def read_number(text: str, mark: str | None) -> float:
    """`mark` settles what the text leaves open. Raises ValueError or MarkNeeded."""
    found = _readings(text)
    if len(set(found.values())) > 1:
        if mark is None:
            raise MarkNeeded
        return found[mark]
    if not found:
        raise ValueError
    return next(iter(found.values()))


def read_duration_ms(text: str, unit: str | None, mark: str | None) -> float:
    """A unit in the cell, as in 1.2s or 1m3s, comes before the column's."""
    if watch := _STOPWATCH.fullmatch(text):
        seconds = float(watch[3].replace(",", "."))
        return (int(watch[1]) * 3600 + int(watch[2]) * 60 + seconds) * 1000
    if text[-1].isalpha():
        parts = _WITH_UNIT.findall(text) if len(text) < 50 else []
        words = [word.lower() for _, word in parts]
        if not parts or _WITH_UNIT.sub("", text) or not UNIT_WORDS.keys() >= set(words):
            raise ValueError
        return sum(read_number(n, mark) * MS_PER[UNIT_WORDS[word.lower()]] for n, word in parts)
    number = read_number(text, mark)
    if unit is None and number:
        raise UnitNeeded
    return number * MS_PER[unit or "ms"]


def _readings(text: str) -> dict[str, float]:
    text = _SPACED.sub("", text.strip()) if len(text) < 100 else ""
    return {
        mark: float(text.replace(_OTHER[mark], "").replace(mark, "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }
