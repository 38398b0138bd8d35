"""The requests that one side of `tailgate compare` names: a file, or filters."""

import os
import re
from dataclasses import replace
from datetime import datetime, tzinfo
from pathlib import Path

import polars as pl

from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError
from tailgate.diagnosis.comparison import COMPARED_COLUMNS
from tailgate.store.importing.log import read_log
from tailgate.store.importing.readers import Hints
from tailgate.store.moments import parse_period
from tailgate.store.selection import Selection

_SELECTED = ("run", "replica", "model", "app", "template", "pool")  # the store filters by these
_LABELS = (*_SELECTED, "source", "gateway", "mode", "request_class", "cache")
_KEYS = (*_LABELS, "since", "until")
_COLUMNS = list(dict.fromkeys((*COMPARED_COLUMNS, *_LABELS)))
_TERM = re.compile(r"\s*(\w+)\s*(!?=)\s*(.*?)\s*", re.S)


def read_side(
    text: str, shared: Selection, zone: tzinfo, now: datetime, source: StoreFlags
) -> pl.DataFrame:
    """Raises ConfigError, also if there are no such requests."""
    if os.path.lexists(text):
        try:
            log = read_log(Path(text), Hints(zone=zone, needs_tokens=False))
        except ConfigError as error:
            advice = " (a flag of `tailgate import`: import the file, then compare by filter)"
            raise ConfigError(f"{error}{advice if ' --' in str(error) else ''}") from None
        frame, place = log.frame(shared, _COLUMNS), "this file"
    elif "=" in text:
        selection, tests = _parse_filters(text, shared, zone, now)
        frame, place = (
            source.store.frame(selection, _COLUMNS).filter(True, *tests),
            source.store.name,
        )
    else:
        raise ConfigError(f"{text!r} is neither a file nor a filter such as run=NAME")
    if frame.is_empty():
        flags = " within the filter flags" if shared != Selection() else ""
        raise ConfigError(f"{text!r}: {place} has no such requests{flags}")
    return frame


def _parse_filters(
    text: str, shared: Selection, zone: tzinfo, now: datetime
) -> tuple[Selection, list[pl.Expr]]:
    """What the store can select, and the tests that remain."""
    equal: dict[str, str] = {}
    tests = []
    for term in re.split(r",(?=\s*\w+\s*!?=)", text.rstrip(", ")):  # a value may hold a comma
        found = _TERM.fullmatch(term)
        if not found or (key := found[1].lower()) not in _KEYS or not found[3].isprintable():
            raise ConfigError(f"{term!r}: write KEY=VALUE or KEY!=VALUE, with {', '.join(_KEYS)}")
        if not found[3] or key in equal or (found[2] == "!=" and key not in _LABELS):
            raise ConfigError(f"{text!r}: give {key} one value, as {key}=VALUE")
        if found[2] == "!=":
            # A request that reached no replica is not one of the other replicas'.
            differs = pl.col(key).ne if key == "replica" else pl.col(key).ne_missing
            tests.append(differs(pl.lit(found[3])))
        else:
            equal[key] = found[3]
    period = equal.pop("since", None), equal.pop("until", None)
    since, until = parse_period(*period, zone, now, ("since", "until"))
    selection = replace(
        shared,
        since=max(filter(None, (since, shared.since)), default=None),
        until=min(filter(None, (until, shared.until)), default=None),
        **{key: value for key, value in equal.items() if key in _SELECTED} | shared.equal,
    )
    return selection, [*tests, *(pl.col(key) == value for key, value in equal.items())]
