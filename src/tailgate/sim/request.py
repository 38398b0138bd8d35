"""A prompt as an engine's cache sees it: a length and a chain of block hashes.

A request to a simulated engine, and the truth about what happened to it.

The errors an engine gives, in vLLM's words where vLLM has them.

A request inside the engine: how far it has got, and what its client has been given.

How long an answer is and what it says.
"""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from random import Random
from typing import Literal, Self

from tailgate.sim.config import EngineConfig

BYTES_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Prompt:
    """`Prompt(tokens)` shares nothing with any other. Prompts can be reused across runs."""

    tokens: int
    blocks: tuple[int, ...] = ()  # One per full block; each covers everything before it too.
    block_size: int = 0

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError("a prompt needs at least one token")
        if len(self.blocks) * self.block_size > self.tokens:
            raise ValueError("a prompt's blocks cannot hold more tokens than it has")

    @classmethod
    def from_text(cls, text: str | bytes, block_size: int, salt: str = "") -> Self:
        data = text.encode() if isinstance(text, str) else text
        stride = block_size * BYTES_PER_TOKEN
        digest = blake2b(salt.encode(), digest_size=8).digest()
        blocks = []
        for end in range(stride, len(data) + 1, stride):
            digest = blake2b(digest + data[end - stride : end], digest_size=8).digest()
            blocks.append(int.from_bytes(digest))
        return cls(count_tokens(data), tuple(blocks), block_size)

    @classmethod
    def from_ids(
        cls, ids: Iterable[int], tokens: int, block_size: int, tokens_per_id: int = 512
    ) -> Self:
        """From a trace in which equal leading ids mean an equal prefix."""
        chain = []
        link = 0
        for block_id in ids:
            link = hash((link, block_id))  # Unlike a string's, the same in every process.
            chain.append(link)
        known = min(tokens, len(chain) * tokens_per_id)
        ends = range(block_size, known + 1, block_size)
        blocks = tuple(hash((chain[(end - 1) // tokens_per_id], end)) for end in ends)
        return cls(tokens, blocks, block_size)


def token_ids(data: bytes) -> tuple[int, ...]:
    tokens = count_tokens(data)
    return struct.unpack(f">{tokens}I", data.ljust(tokens * BYTES_PER_TOKEN))


def count_tokens(data: bytes) -> int:
    return max(1, -(-len(data) // BYTES_PER_TOKEN))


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


BUSY = ApiError(
    503,
    "Service Unavailable",
    "The engine is currently busy and cannot accept new requests. "
    "Please try again later or on a different instance.",
)
CORE_DIED = ApiError(
    500,
    "InternalServerError",
    "EngineCore encountered an issue. See stack trace (above) for the root cause.",
    in_stream=True,
)


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "BadRequestError", message, param)


def unknown_model(asked: str, served: str) -> ApiError:
    message = f"The model `{asked}` does not exist. Valid aliases: {served}."
    return ApiError(404, "NotFoundError", message, "model")


def unknown_rank(rank: int, ranks: int) -> ApiError:
    message = f"data_parallel_rank {rank} is out of range [0, {ranks})."
    return ApiError(400, "BadRequestError", message, in_stream=True)


def too_long(prompt_tokens: int, output_tokens: int, limit: int) -> ApiError:
    return bad_request(
        f"This model's maximum context length is {limit} tokens. However, you requested "
        f"{output_tokens} output tokens and your prompt contains {prompt_tokens} input tokens. "
        "Please reduce the length of the input prompt or the number of requested output tokens.",
        "input_tokens",
    )


def injected(status: int, retry_after_s: float | None) -> ApiError:
    kind = {429: "rate_limit_error", 529: "overloaded_error"}.get(status, "api_error")
    return ApiError(status, kind, f"Simulated {status} answer.", retry_after_s=retry_after_s)


class Job:
    __slots__ = (
        "blocks", "context", "delivered", "end", "hold_tokens", "preempted_at", "prefill_left",
        "request", "room", "shared_blocks", "watched",
    )  # fmt: skip

    def __init__(self, request: Request, cacheable: bool, hold_tokens: int) -> None:
        self.request = request
        self.blocks = request.prompt.blocks if cacheable else ()
        self.context = request.prompt.tokens  # Prompt plus the tokens generated so far.
        self.end = self.context + request.output_tokens
        self.prefill_left = 0
        self.room = 0  # Tokens that its KV blocks can hold.
        self.shared_blocks = 0
        self.preempted_at: float | None = None
        self.hold_tokens = hold_tokens  # Above 1 behind a buffering hop.
        self.delivered = 0
        self.watched = request.on_tokens is not None or hold_tokens > 1

    @property
    def generated(self) -> int:
        return self.context - self.request.prompt.tokens

    def deliver(self) -> None:
        """Hand the client the tokens it has not seen, unless a hop is still collecting them."""
        request = self.request
        generated = request.truth.generated_tokens = self.generated
        fresh = generated - self.delivered
        if fresh < self.hold_tokens and self.context < self.end:
            return
        first = not self.delivered
        self.delivered = generated
        if first and request.on_first_token:
            request.on_first_token(request)
        if request.on_tokens and request.outcome in (None, "ok"):
            request.on_tokens(request, fresh)


# Four bytes each, so an answer sent back in the next turn counts as the tokens it was made of.
_WORDS = (" the", " old", " fox", " ran", " far", " and", " saw", " one", " red", " sun", " set")
_SCALE_BY_EFFORT = {"minimal": 0.1, "low": 0.3, "high": 3.0, "xhigh": 6.0, "max": 10.0}


@dataclass(frozen=True, slots=True)
class Answer:
    """Reasoning comes first. As in vLLM, a `stop` is itself a token, one with no text."""

    tokens: int
    reasoning_tokens: int
    finish_reason: Literal["stop", "length"]

    @property
    def text_tokens(self) -> int:
        return self.tokens - (self.finish_reason == "stop")


def draw_answer(
    config: EngineConfig,
    random: Random,
    *,
    max_tokens: int,
    min_tokens: int = 0,
    ignore_eos: bool = False,
    effort: str | None = None,
    thinking_budget: int | None = None,
) -> Answer:
    """`effort` is None for an answer without reasoning."""

    def draw(median: float) -> int:
        return max(1, round(random.lognormvariate(math.log(median), config.length_spread)))

    reasoning = draw(config.reasoning_tokens * _SCALE_BY_EFFORT.get(effort, 1)) if effort else 0
    if thinking_budget is not None:
        reasoning = min(reasoning, thinking_budget)
    natural = max(reasoning + max(2, draw(config.answer_tokens)), min_tokens)
    if ignore_eos or natural > max_tokens:
        return Answer(max_tokens, min(reasoning, max_tokens), "length")
    return Answer(natural, reasoning, "stop")


def word(position: int) -> str:
    return _WORDS[position % len(_WORDS)]
