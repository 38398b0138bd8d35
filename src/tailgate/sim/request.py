"""A request to a simulated engine, and the truth about what happened to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tailgate.sim.prompt import Prompt

Outcome = Literal["ok", "cancelled", "rejected", "unreachable", "crashed"]
MissReason = Literal[
    "never_held",
    "evicted",
    "expired",
    "restarted",
    "too_short",
    "disabled",
    "no_breakpoint",
    "other_machine",
]


@dataclass(frozen=True, slots=True)
class ApiError:
    """An error as vLLM words it."""

    status: int
    kind: str
    message: str
    param: str | None = None
    retry_after_s: float | None = None
    in_stream: bool = False  # Found only after a stream's 200 has gone out.


@dataclass(slots=True)
class Truth:
    """What the engine knows. Times are seconds on its clock, and None if never reached."""

    rank: int | None = None
    arrived_at: float | None = None
    queued_at: float | None = None
    scheduled_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None
    generated_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    miss_reason: MissReason | None = None  # Why the hit ended where it did; None if it was whole.
    lost_tokens: int = 0  # Further tokens that would have hit had this rank never lost a block.
    preemptions: int = 0
    preempted_s: float = 0.0
    long_cache_write_tokens: int = 0  # At a provider, the written tokens that have the long TTL.
    # Over HTTP, how long after it was due the busy process wrote a stream's first and last token.
    first_token_late_s: float = 0.0
    last_token_late_s: float = 0.0

    @property
    def queue_s(self) -> float | None:
        return _between(self.queued_at, self.scheduled_at)

    @property
    def prefill_s(self) -> float | None:
        return _between(self.scheduled_at, self.first_token_at)

    @property
    def decode_s(self) -> float | None:
        return _between(self.first_token_at, self.finished_at)

    @property
    def ttft_s(self) -> float | None:
        return _between(self.arrived_at, self.first_token_at)

    @property
    def total_s(self) -> float | None:
        return _between(self.arrived_at, self.finished_at)


@dataclass(slots=True, eq=False)
class Request:
    """Submitted once. The callbacks run when a client would see each thing happen.

    `on_tokens` gets a count, which is 1 unless a buffering hop held tokens back. Leave it unset
    where possible: an engine that nobody watches token by token skips over steps.
    `on_finish` runs exactly once, however the request ends, and never inside `Engine.submit`.
    """

    prompt: Prompt
    output_tokens: int
    rank: int | None = None  # Pins a data-parallel rank.
    finish_reason: Literal["stop", "length"] = "stop"
    on_first_token: Callable[["Request"], object] | None = None
    on_tokens: Callable[["Request", int], object] | None = None
    on_finish: Callable[["Request"], object] | None = None

    outcome: Outcome | None = field(default=None, init=False)
    error: ApiError | None = field(default=None, init=False)
    truth: Truth = field(default_factory=Truth, init=False)


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else end - start
