"""What `tailgate plan` is asked, and what it answers, as data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from tailgate.config import ConfigError, Slo
from tailgate.config.units import parse_duration, parse_target
from tailgate.report.measures import Spread

MOST_REPLICAS = 256
LEAST_TRAFFIC, MOST_TRAFFIC = 0.01, 100
PERCENTILES = ("p50", "p95", "p99")
_TRUSTED_ERROR = 0.2


def _whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return read


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is none of {', '.join(choices)}")
        return text.lower()

    return read


def _switch(text: str) -> bool:
    return _one_of("true", "false")(text) == "true"


def _factor(text: str) -> float:
    try:
        factor = float(text.lower().removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not LEAST_TRAFFIC <= factor <= MOST_TRAFFIC:
        raise ValueError(
            f"{text!r} is not a factor from {LEAST_TRAFFIC} to {MOST_TRAFFIC}; 2 is twice as much"
        )
    return factor


def _limit(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("a limit must be above zero")
    return seconds


_Readers = Mapping[str, Callable[[str], Any]]
SETTINGS: _Readers = {
    "max_num_seqs": _whole(1, 100_000),
    "max_num_batched_tokens": _whole(16, 10_000_000),
    "kv_cache_tokens": _whole(1024, 10_000_000_000),
    "enable_prefix_caching": _switch,
    "routing.policy": _one_of("prefix", "least_load", "sticky", "round_robin"),
    "routing.mode": _one_of("throughput", "latency", "hybrid"),
    "routing.max_concurrency": _whole(1, 100_000),
}
_SLO: _Readers = {"ttft": _limit, "tpot": _limit, "total": _limit, "target": parse_target}


def _pairs(texts: Iterable[str], readers: _Readers) -> dict[str, Any]:
    values = {}
    for pair in filter(str.strip, ",".join(texts).split(",")):
        typed, equals, value = (part.strip() for part in pair.partition("="))
        name = typed.lstrip("-").replace("-", "_")  # vLLM's flags are spelled with dashes
        if name not in readers or not equals:
            raise ValueError(f"{pair.strip()!r} is not NAME=VALUE with one of {', '.join(readers)}")
        try:
            values[name] = readers[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return values


@dataclass(frozen=True, kw_only=True)
class Question:
    replicas: int | None = None  # None: as many as there were
    traffic: float = 1.0
    without: tuple[str, ...] = ()  # apps
    settings: dict[str, Any] = field(default_factory=dict)  # by their names in SETTINGS
    slo: Slo | None = field(default=None, metadata={"json": False})  # None: those of the settings
    had_replicas: int | None = None  # where the records can't tell

    @classmethod
    def parse(cls, given: Mapping[str, Sequence[str]], dashes: str = "") -> Self:
        """From what was typed for each flag or field. A mistake names it after `dashes`."""

        def read(name: str, reader: Callable[[Sequence[str]], Any]) -> Any:
            try:
                return reader(given[name]) if given.get(name) else None
            except ValueError as error:
                raise ConfigError(f"{dashes}{name}: {error}") from None

        def count(texts: Sequence[str]) -> int:
            return _whole(1, MOST_REPLICAS)(texts[-1].strip())

        return cls(
            replicas=read("replicas", count),
            traffic=read("traffic", lambda texts: _factor(texts[-1].strip())) or 1.0,
            without=tuple(dict.fromkeys(given.get("without", ()))),
            settings=read("set", lambda texts: _pairs(texts, SETTINGS)) or {},
            slo=read("slo", lambda texts: Slo(**_pairs(texts, _SLO))),
            had_replicas=read("had-replicas", count),
        )


@dataclass(frozen=True, kw_only=True)
class Times:
    """Of the requests that succeed, as in the report."""

    requests: int
    failed: int
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    total_ms: Spread | None
    slo_attainment: float | None  # of the class of requests that is furthest from its target
    holds_slo: bool | None


@dataclass(frozen=True, kw_only=True)
class Point(Times):
    traffic: float
    requests_per_s: float
    beyond_seen: bool  # the replicas run more at once than the records show


@dataclass(frozen=True, kw_only=True)
class Knee:
    traffic: float
    requests_per_s: float
    beyond_seen: bool


@dataclass(frozen=True, kw_only=True)
class Copies:
    """The fewest replicas that hold the SLO. None if even `most_tried` don't."""

    replicas: int | None
    at_worst: int | None  # at the slow end of the range
    most_tried: int


@dataclass(frozen=True, kw_only=True)
class Fact:
    name: str
    value: float | str | bool | None
    source: str  # "records", "fitted", "settings", "given" or "assumed"


@dataclass(frozen=True, kw_only=True)
class AsItWas:
    replicas: int
    recorded: Times
    replayed: Times
    error: dict[str, dict[str, float]]  # by time and percentile; 0.1 is a replay 10% too slow
    facts: list[Fact]

    @property
    def worst_error(self) -> float:
        """A P99 is left out, as it is a few requests' luck."""
        errors = (each.get(at, 0) for each in self.error.values() for at in ("p50", "p95"))
        return max(map(abs, errors), default=0)

    @property
    def is_far_off(self) -> bool:
        return self.worst_error > _TRUSTED_ERROR


@dataclass(frozen=True, kw_only=True)
class ModelPlan(Times):
    model: str | None
    replicas: int
    requests_per_s: float
    low: Times
    high: Times
    rough: bool  # the replay is far off, or a note casts as much doubt
    overloaded: bool
    beyond_seen: bool
    knee: Knee | None
    curve: list[Point]
    slos: dict[str, dict[str, float]]  # by class of request: limits in ms, and the target
    replicas_for_slo: Copies | None  # None without an SLO
    as_it_was: AsItWas
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Plan:
    store: str
    since: datetime
    until: datetime
    question: Question
    models: list[ModelPlan]
    notes: list[str]
