"""The one type that every trace format is read into."""

from dataclasses import dataclass

BLOCK_TOKENS = 512
MOST_TOKENS = 10_000_000  # beyond any context window, so a larger count is some other number


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at_s: float  # from the trace's first request
    input_tokens: int
    output_tokens: int
    # One per BLOCK_TOKENS of the prompt: equal leading ids mean a shared prefix. Empty if unknown.
    block_ids: tuple[int, ...] = ()


class TraceError(Exception):
    """Its message names the place, the cause and the fix."""


class LineError(TraceError):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {cause}")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else text[:50] + "..."
