"""What is simulated: an engine's speed and capacity, a provider's cache, and faults.

A fault has a one-line spelling, such as `slow:replica=1,at=10s,for=1m,factor=3`.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

FaultKind = Literal["slow", "freeze", "crash", "core_crash", "restart", "reject", "buffer"]

_MAX_SIGMA = 3
_MAY_BE_ZERO = frozenset(
    {"ttft_ms", "tpot_ms", "batch_ms", "context_ms", "prefill_ms", "attention_ms"}
    | {"tokenize_ms", "free_tokens", "jitter", "length_spread"}
)
_FLAT: dict[str, Any] = {
    "batch_ms": 0.0,
    "context_ms": 0.0,
    "prefill_ms": 0.0,
    "attention_ms": 0.0,
    "slots": 100_000,
    "chunk_tokens": 100_000_000,
    "kv_tokens": 100_000_000,
    "prefix_caching": False,
}

_RESTART_S = 1.0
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


class SettingError(ValueError):
    """A setting that cannot work. `name` is its field."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """One replica. Capacities are per rank. With token counts in thousands, a step takes:

    tpot + batch * (decoding requests - 1) + context * (their prompts and answers so far)
    + for each prompt chunk: its length * (prefill + attention * its mean position)

    A GPU computes while it reads the weights. With `free_tokens` above 0, `prefill` is paid only
    for a step's tokens beyond that many, and then for those that it decodes too.
    """

    model: str = "sim"

    ttft_ms: float = 20.0  # First token of a tiny prompt on an idle engine.
    tpot_ms: float = 10.0  # A step that decodes one short sequence.
    tokenize_ms: float = 0.0  # Added before the queue per 1,000 prompt tokens, cached or not.
    batch_ms: float = 0.1  # Added to a step by each further sequence it decodes.
    context_ms: float = 0.04  # Added per 1,000 tokens that those sequences attend to.
    prefill_ms: float = 40.0  # Added per 1,000 prompt tokens computed.
    attention_ms: float = 0.6  # Added for those, per 1,000 tokens that precede them.
    free_tokens: float = 0.0
    jitter: float = 0.0  # Sigma of a log-normal factor on each step.

    slots: int = 256  # vLLM's --max-num-seqs.
    chunk_tokens: int = 8192  # vLLM's --max-num-batched-tokens.
    kv_tokens: int = 400_000
    block_size: int = 16
    max_model_len: int = 131_072
    max_queued: int | None = None  # Running plus waiting, over all ranks; more get a 503.
    prefix_caching: bool = True
    cache_ttl_s: float | None = None
    ranks: int = 1
    lockstep: bool = True  # Ranks step together, as those of a mixture-of-experts model must.

    answer_tokens: int = 200  # Median of drawn answer lengths.
    reasoning_tokens: int = 400  # Median of drawn reasoning lengths at medium effort.
    length_spread: float = 0.8  # Sigma of both log-normal draws.
    thinking: bool = False  # For requests that don't say.

    per_request_metrics: bool = True  # These three are vLLM's --enable-* flags.
    prompt_tokens_details: bool = True
    request_id_headers: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            if field.name in _MAY_BE_ZERO:
                if not 0 <= value < math.inf:
                    raise SettingError(field.name, f"must be 0 or more, not {value}")
            elif not 0 < value < math.inf:
                raise SettingError(field.name, f"must be above 0, not {value}")
        for name in ("jitter", "length_spread"):
            if getattr(self, name) > _MAX_SIGMA:
                raise SettingError(name, f"is a log-normal sigma and must be at most {_MAX_SIGMA}")
        if not self.model:
            raise SettingError("model", "must not be empty")
        if self.kv_tokens < self.block_size:
            raise SettingError("kv_tokens", f"must hold at least one block of {self.block_size}")
        if self.chunk_tokens < self.slots:
            raise SettingError("chunk_tokens", f"must be at least the {self.slots} slots")

    @classmethod
    def flat(cls, **settings: Any) -> Self:
        """An engine that load does not slow down, for measuring what stands in front of it."""
        return cls(**_FLAT | settings)

    def prefill_cost_ms(self, start: int, end: int) -> float:
        """What it takes to compute a prompt's tokens from `start` to `end`."""
        mean_position = (start + end) / 2
        return (end - start) / 1e3 * (self.prefill_ms + self.attention_ms * mean_position / 1e3)

    @property
    def kv_blocks(self) -> int:
        return self.kv_tokens // self.block_size

    @property
    def context_limit(self) -> int:
        """Most tokens in one request. A request alone must fit, or it would never finish."""
        return min(self.max_model_len, self.kv_blocks * self.block_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class ProviderConfig(EngineConfig):
    """Load costs nothing by default, and a prefill delays only its own request."""

    batch_ms: float = 0.0
    context_ms: float = 0.0
    attention_ms: float = 0.0
    slots: int = 100_000
    chunk_tokens: int = 100_000_000
    kv_tokens: int = 100_000_000
    max_model_len: int = 1_000_000
    per_request_metrics: bool = False

    block_size: int = 128  # Steps in which automatic caching matches.
    cache_ttl_s: float | None = 300.0
    long_cache_ttl_s: float = 3600.0  # For a breakpoint with `"ttl": "1h"`.
    min_cache_tokens: int = 1024
    spill_rpm: float | None = None  # Calls a minute that one machine takes of a prefix.
    machines: int = 16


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
        return _RESTART_S if self.kind == "restart" and self.duration is None else self.duration

    @property
    def kills(self) -> bool:
        return self.kind in ("crash", "core_crash", "restart")


def _read_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(ms|s|m|h)?", text)
    if match is None:
        raise ValueError(text)
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


# How each key of a fault is read, and what an error says it should be.
_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(
        ("at", "for", "every", "retry_after"), (_read_seconds, "a duration such as 500ms or 2m")
    ),
    **dict.fromkeys(("replica", "rank", "times", "status", "tokens"), (int, "a whole number")),
    **dict.fromkeys(("factor", "share"), (float, "a number")),
}
