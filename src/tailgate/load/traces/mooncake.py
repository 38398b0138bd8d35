"""The Mooncake format: JSON Lines of timestamp, input_length, output_length and hash_ids."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tailgate.load.traces.request import (
    BLOCK_TOKENS,
    MOST_TOKENS,
    LineError,
    TraceRequest,
    excerpt,
)
from tailgate.spelling import name_key

_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_LATEST_MS = 1e14


class _Pairs(list[tuple[str, Any]]):
    """A JSON object that still shows a repeated key."""


def read_mooncake(lines: Iterable[str]) -> Iterator[TraceRequest]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "//")):
            try:
                yield _read_request(*_read_fields(line))
            except ValueError as error:
                raise LineError(number, error) from None


def _read_fields(line: str) -> list[Any]:
    if line.startswith("["):
        raise ValueError("this is a JSON array. Put one request on each line: jq -c '.[]' FILE")
    try:
        pairs = json.loads(line, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, _Pairs):
        # Not quoted: a file of prompts may have been taken for a trace.
        raise ValueError("this is not one whole JSON object. Write one request on each line.")
    keyed = [(name_key(key), value) for key, value in pairs]
    fields = []
    for name in _FIELDS:
        wanted = name_key(name)
        values = [value for key, value in keyed if key == wanted]
        if len(values) != 1:
            state = "is given twice" if values else "is missing"
            raise ValueError(f"{name} {state}. Each request needs {', '.join(_FIELDS)}.")
        fields += values
    return fields


def _read_request(timestamp: Any, input_length: Any, output_length: Any, ids: Any) -> TraceRequest:
    at_ms = _number(timestamp)
    if not 0 <= at_ms < _LATEST_MS:
        raise ValueError(f"timestamp is {excerpt(timestamp)}, not a number of milliseconds.")
    input_tokens = _tokens("input_length", input_length)
    output_tokens = _tokens("output_length", output_length)
    return TraceRequest(at_ms / 1000, input_tokens, output_tokens, _block_ids(ids, input_tokens))


def _tokens(name: str, value: Any) -> int:
    number = _number(value)
    if not 0 <= number <= MOST_TOKENS or number % 1:
        raise ValueError(f"{name} is {excerpt(value)}, not a count of tokens.")
    return int(number)


def _block_ids(value: Any, input_tokens: int) -> tuple[int, ...]:
    if type(value) is not list:
        raise ValueError(f"hash_ids is {excerpt(value)}, not a list. Write [] if it is unknown.")
    ids = tuple(item if type(item) is int else _block_id(item) for item in value)
    # Other traces use these field names with another block size, and would replay all wrong.
    blocks = input_tokens / BLOCK_TOKENS
    if ids and not math.floor(blocks) <= len(ids) <= math.ceil(blocks):
        raise ValueError(
            f"{len(ids)} hash_ids don't fit an input_length of {input_tokens}. "
            f"There must be one for every {BLOCK_TOKENS} tokens."
        )
    return ids


def _block_id(value: Any) -> int:
    if type(value) is str and re.fullmatch(r"-?[0-9]{1,40}", value):
        return int(value)
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    raise ValueError(f"hash_ids holds {excerpt(value)}, which is not a whole number.")


def _number(value: Any) -> float:
    """NaN, which fails every range check, for anything else. Quoted "1.000" could be 1000."""
    if type(value) is str and re.fullmatch(r"\s*[0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?\s*", value):
        return float(value)
    return value if type(value) in (int, float) else math.nan
