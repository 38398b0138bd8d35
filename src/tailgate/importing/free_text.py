"""Tells names from free text. Other logs have prompts and error text under any of our names."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import polars as pl

from tailgate.importing.columns import Column
from tailgate.importing.names import PEOPLE
from tailgate.record import JSON_COLUMNS, LONGEST_LABEL

_MOST_WORDS = 4
_MOST_WORDS_IF_MAPPED = 13
_CODE = re.compile(r"[\w.:/+-]{1,64}|tools reordered|message \d+", re.ASCII)
_ID = re.compile(r"[!-~]+")
# Scripts without spaces. Four Chinese characters count as a word, and so do eight of those that
# spell sounds: Thai, Lao, Burmese, Khmer and Japanese kana.
_CHINESE = "\u3400-\u9fff"
_SOUNDS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
_WORD = re.compile(rf"[{_CHINESE}]{{1,4}}|[{_SOUNDS}]{{1,8}}|[^\s{_CHINESE}{_SOUNDS}]+")
# `Yahoo!` and `Acme Inc.` are names, so those marks end a sentence only after three words.
_SENTENCE = re.compile(r"[\n\r\u3002\uff01\uff0c\uff1f]|\?(\s|$)|\s.*\s.*[.!]$")

_CODES = (
    *("operation", "dialect", "finish_reason", "error_reason", "miss_reason", "changed_part"),
    *("mode", "engine"),
)
_IDS = ("record_id", "request_id", "upstream_request_id", "trace_id")


def is_free_text(values: pl.Series, column: Column, is_export: bool) -> pl.Series:
    """For each value of a text field."""
    fits = _test_for(column, is_export)
    is_json = column.field in JSON_COLUMNS
    free = [
        value
        for value in values.drop_nulls().unique().to_list()
        for text in (_texts_in(msgspec.json.decode(value)) if is_json else (value,))
        if text and not (len(text) <= LONGEST_LABEL and fits(text))
    ]
    return values.is_in(pl.Series(free, dtype=pl.String).implode()).fill_null(False)


def is_mostly_free_text(values: pl.Series, column: Column) -> bool:
    """Then its short values are no names either. A name counts once, however often it occurs."""
    distinct = values.drop_nulls().unique()
    return 2 * is_free_text(distinct, column, is_export=False).sum() >= len(distinct) > 0


def _test_for(column: Column, is_export: bool) -> Callable[[str], object]:
    field = column.field
    if column.by_flag:
        return lambda text: _words(text) <= _MOST_WORDS_IF_MAPPED
    if field in _CODES or field == "prefix":
        return _CODE.fullmatch
    if is_export and field not in ("record_id", "trace_id", *PEOPLE):
        return bool  # the gateway stores whatever a client or the settings call these
    if field in _IDS:
        return _ID.fullmatch
    most_words = 1 if field == "template" else _MOST_WORDS
    return lambda text: _words(text) <= most_words and not _SENTENCE.search(text)


def _words(text: str) -> int:
    """A symbol that stands alone, as in `Risk & Fraud`, is none."""
    return sum(any(map(str.isalnum, word)) for word in _WORD.findall(text))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _texts_in([*part] if isinstance(part, tuple) else part)
