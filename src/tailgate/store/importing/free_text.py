"""Tells names from free text. Other logs have prompts and error text under any of our names."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import polars as pl

from tailgate.record import JSON_COLUMNS, LONGEST_LABEL
from tailgate.store.importing.columns import Column
from tailgate.store.importing.names import PEOPLE

_MOST_WORDS = 4
_MOST_WORDS_IF_MAPPED = 13
_CODE = re.compile(r"[\w.:/+-]{1,64}|tools reordered|message \d+", re.ASCII)
_ID = re.compile(r"[!-~]+")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces. Three letters count as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,3}}|[^\s{_UNSPACED}]+")
_SENTENCE = re.compile(r"[\n\r\u3002\uff01\uff0c\uff1f]|[?!](\s|$)|\s.*\.$")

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


def _test_for(column: Column, is_export: bool) -> Callable[[str], object]:
    field = column.field
    if column.by_flag:
        return lambda text: len(_WORD.findall(text)) <= _MOST_WORDS_IF_MAPPED
    if field in _CODES or field == "prefix":
        return _CODE.fullmatch
    if is_export and field not in ("record_id", "trace_id", *PEOPLE):
        return bool  # the gateway stores whatever a client or the settings call these
    if field in _IDS:
        return _ID.fullmatch
    most_words = 1 if field == "template" else _MOST_WORDS
    return lambda text: len(_WORD.findall(text)) <= most_words and not _SENTENCE.search(text)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _texts_in([*part] if isinstance(part, tuple) else part)
