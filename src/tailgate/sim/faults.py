"""Faults and their one-line spelling, such as `slow:replica=1,at=10s,for=1m,factor=3`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

FaultKind = Literal["slow", "freeze", "crash", "core_crash", "restart", "reject", "buffer"]

_COMMON_KEYS = ("replica", "at", "for", "every", "times")
_KEYS_BY_KIND: dict[FaultKind, tuple[str, ...]] = {
    "slow": ("factor", "rank"),
    "freeze": (),
    "crash": (),
    "core_crash": (),
    "restart": (),
    "reject": ("status", "share", "retry_after"),
    "buffer": ("tokens", "share"),
}
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, None: 1}


@dataclass(frozen=True, slots=True, eq=False)
class Fault:
    kind: FaultKind
    replica: int | None = None  # Its index in a fleet; None for all.
    at: float = 0.0  # Seconds after it is injected.
    duration: float | None = None  # None: for good, except that a restart takes a second.
    every: float | None = None  # From one start to the next.
    times: int = 1
    factor: float = 3.0  # slow: multiplies step time.
    rank: int | None = None  # slow: None for all.
    status: int = 429  # reject
    retry_after: float | None = None  # reject
    share: float = 1.0  # reject, buffer: the part of the requests that is affected.
    tokens: int | None = None  # buffer: how many are collected; None for the whole answer.

    def __post_init__(self) -> None:
        rules = {
            f"the kind must be one of {', '.join(_KEYS_BY_KIND)}": self.kind in _KEYS_BY_KIND,
            "replica and rank count from 0": min(self.replica or 0, self.rank or 0) >= 0,
            "durations cannot be negative": min(self.at, self.duration or 0, self.every or 0) >= 0,
            "times must be 1 or more": self.times >= 1,
            "every and times (2 or more) go together": bool(self.every) == (self.times > 1),
            "factor must be above 0": 0 < self.factor < math.inf,
            "status must be from 400 to 599": 400 <= self.status <= 599,
            "share must be from 0 to 1": 0 <= self.share <= 1,
            "tokens must be 2 or more": self.tokens is None or self.tokens >= 2,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, options = text.partition(":")
        kind = next((kind for kind in _KEYS_BY_KIND if kind == name.strip()), None)
        if kind is None:
            raise ValueError(f"unknown kind {name!r}; use one of {', '.join(_KEYS_BY_KIND)}")
        keys = _COMMON_KEYS + _KEYS_BY_KIND[kind]
        values = {}
        for option in options.split(",") if options else ():
            key, _, value = (part.strip() for part in option.partition("="))
            if key not in keys:
                raise ValueError(f"{kind} takes {', '.join(keys)}, not {key!r}")
            read, expected = _READERS[key]
            try:
                values["duration" if key == "for" else key] = read(value)
            except ValueError:
                raise ValueError(f"{key} must be {expected}, not {value!r}") from None
        return cls(kind, **values)

    @property
    def lasts(self) -> float | None:
        return 1.0 if self.kind == "restart" and self.duration is None else self.duration

    @property
    def kills(self) -> bool:
        return self.kind in ("crash", "core_crash", "restart")


def _read_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(ms|s|m|h)?", text)
    if match is None:
        raise ValueError(text)
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(
        ("at", "for", "every", "retry_after"), (_read_seconds, "a duration such as 500ms or 2m")
    ),
    **dict.fromkeys(("replica", "rank", "times", "status", "tokens"), (int, "a whole number")),
    **dict.fromkeys(("factor", "share"), (float, "a number")),
}
