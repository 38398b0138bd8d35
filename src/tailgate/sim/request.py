"""A request to a simulated engine: its prompt, its answer, and the truth about what happened.

An engine never sees text. A prompt is a length and a chain of hashes, and an answer is a length.
"""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from random import Random
from typing import Literal, NamedTuple, Self

from tailgate.sim.config import EngineConfig

BYTES_PER_TOKEN = 4
_TRACE_BLOCK_TOKENS = 512  # What one ID stands for in Mooncake's traces.
MOST_BREAKPOINTS = 4  # Anthropic's limit on blocks with `cache_control`.
# Four bytes each, so an answer sent back in the next turn counts as the tokens it was made of.
_WORDS = (" the", " old", " fox", " ran", " far", " and", " saw", " one", " red", " sun", " set")
_SCALE_BY_EFFORT = {"minimal": 0.1, "low": 0.3, "high": 3.0, "xhigh": 6.0, "max": 10.0}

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
        cls,
        ids: Iterable[int],
        tokens: int,
        block_size: int,
        tokens_per_id: int = _TRACE_BLOCK_TOKENS,
    ) -> Self:
        """From a trace in which equal leading ids mean an equal prefix."""
        chain = []
        link = 0
        for block_id in ids:
            link = hash((link, block_id))  # Numbers hash alike in every process.
            chain.append(link)
        known = min(tokens, len(chain) * tokens_per_id)
        ends = range(block_size, known + 1, block_size)
        blocks = tuple(hash((chain[(end - 1) // tokens_per_id], end)) for end in ends)
        return cls(tokens, blocks, block_size)


@dataclass(frozen=True, slots=True)
class KeyedPrompt(Prompt):
    """A prompt with OpenAI's `prompt_cache_key`."""

    cache_key: str = ""


class Block(NamedTuple):
    """A tool, or a content block of the system prompt or a message."""

    text: bytes
    ttl: Literal["5m", "1h"] | None = None  # Set on a breakpoint.
    settings: bytes = b""  # Parameters that void the cache from here on, and take no tokens.


@dataclass(frozen=True, slots=True)
class MarkedPrompt(Prompt):
    """A prompt with Anthropic's breakpoints."""

    prefixes: tuple[bytes, ...] = ()  # A hash for each block and all before it.
    ends: tuple[int, ...] = ()  # The length of each of those prefixes, in tokens.
    breakpoints: tuple[tuple[int, bool], ...] = ()  # A block's index; whether its TTL is long.

    @classmethod
    def from_blocks(cls, blocks: Iterable[Block]) -> Self:
        chain, size = blake2b(digest_size=8), 0
        prefixes, ends, breakpoints = [], [], []
        for index, block in enumerate(blocks):
            chain.update(b"%b\xff%b\xff" % (block.settings, block.text))
            size += len(block.text)
            prefixes.append(chain.digest())
            ends.append(math.ceil(size / BYTES_PER_TOKEN))
            if block.ttl:
                breakpoints.append((index, block.ttl == "1h"))
        if len(breakpoints) > MOST_BREAKPOINTS:
            raise ValueError(f"At most {MOST_BREAKPOINTS} blocks may have cache_control.")
        longs = [long for _, long in breakpoints]
        if longs != sorted(longs, reverse=True):
            raise ValueError("A cache_control with ttl 1h must not come after one with ttl 5m.")
        return cls(max([1, *ends]), (), 0, tuple(prefixes), tuple(ends), tuple(breakpoints))


def count_tokens(data: bytes) -> int:
    return max(1, -(-len(data) // BYTES_PER_TOKEN))


def token_ids(data: bytes) -> tuple[int, ...]:
    tokens = count_tokens(data)
    return struct.unpack(f">{tokens}I", data.ljust(tokens * BYTES_PER_TOKEN))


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


@dataclass(frozen=True, slots=True)
class ApiError:
    """An error as vLLM words it."""

    status: int
    kind: str
    message: str
    param: str | None = None
    retry_after_s: float | None = None
    in_stream: bool = False  # Found only after a stream's 200 has gone out.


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


def too_long(prompt_tokens: int, output_tokens: int, limit: int) -> ApiError:
    return bad_request(
        f"This model's maximum context length is {limit} tokens. However, you requested "
        f"{output_tokens} output tokens and your prompt contains {prompt_tokens} input tokens. "
        "Please reduce the length of the input prompt or the number of requested output tokens.",
        "input_tokens",
    )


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


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else end - start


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
