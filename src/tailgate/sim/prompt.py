"""A prompt as an engine's cache sees it: a length and a chain of block hashes."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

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
