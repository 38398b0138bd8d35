"""What kind of engine is simulated: its speed, its capacity and its habits."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self


class SettingError(ValueError):
    """A setting that cannot work. `name` is its field."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """One replica. Capacities are per rank. docs/simulator.md gives the step-time formula."""

    model: str = "sim"

    ttft_ms: float = 20.0  # First token of a tiny prompt on an idle engine.
    tpot_ms: float = 10.0  # A step that decodes one short sequence.
    batch_ms: float = 0.1  # Added to a step by each further sequence it decodes.
    context_ms: float = 0.04  # Added per 1,000 tokens that those sequences attend to.
    prefill_ms: float = 40.0  # Added per 1,000 prompt tokens computed.
    attention_ms: float = 0.6  # Added for those, per 1,000 tokens that precede them.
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

    @property
    def kv_blocks(self) -> int:
        return self.kv_tokens // self.block_size

    @property
    def context_limit(self) -> int:
        """Most tokens in one request. A request alone must fit, or it would never finish."""
        return min(self.max_model_len, self.kv_blocks * self.block_size)


_MAX_SIGMA = 3
_MAY_BE_ZERO = frozenset(
    {"ttft_ms", "tpot_ms", "batch_ms", "context_ms", "prefill_ms", "attention_ms"}
    | {"jitter", "length_spread"}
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
