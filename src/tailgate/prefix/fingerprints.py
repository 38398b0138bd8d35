"""Chained, keyed fingerprints of a prompt's prefixes."""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any

import msgspec

from tailgate.prefix.lru import Lru

# "system", "tools", "messages", "prompt" or a parameter's name, with the items it holds.
Part = tuple[str, Sequence[bytes]]

HEAD = ("system", "tools")
BODY = ("messages", "prompt")
DIGEST_SIZE = 8
MAX_BYTES = 2 << 20
MAX_STORED = 32
# Past the block that all prompts of a trace may begin with, within most first turns.
ROUTING_BYTES = 4096
_STEP_BYTES = 256 * 1024
_REMEMBERED_HEADS = 128

# Checkpoints, counted from the start of each part so that a long system prompt doesn't blur what
# follows it: every 32 bytes up to 256, then four to each doubling.
_GRID = (
    *range(32, 256, 32),
    *(quarters << shift for shift in range(6, 20) for quarters in (4, 5, 6, 7)),
)
# Which checkpoints a Record keeps first. Rounder ones win, so that any two records have some in
# common: 0 for a part's end, 1 for a power of two, then half and quarter steps.
_GRID_RANKS = tuple(4 if at < 256 else (at // (at & -at)).bit_length() for at in _GRID)
# Each cuts off the pieces up to one of the early checkpoints, all in one call.
_CUTTERS = [
    struct.Struct("".join(f"{end - start}s" for start, end in pairwise((0, *_GRID[:count]))))
    for count in range(bisect_left(_GRID, 8192))
]


class Section(msgspec.Struct, frozen=True, gc=False):
    """The shape of one part. Item hashes are Python's own keyed ones, and never leave memory."""

    kind: str
    start: int
    end: int
    item_sizes: Sequence[int]
    item_hashes: Sequence[int]


class Fingerprints(msgspec.Struct, frozen=True, gc=False):
    """`digests[i]` stands for the model, the parameters and the first `offsets[i]` bytes."""

    offsets: list[int]
    digests: list[bytes]
    ranks: list[int]
    sections: tuple[Section, ...]
    size: int
    routing_key: int
    body: Section | None  # the messages, or the prompt
    head_size: int  # bytes of system prompt and tools

    def stored(self) -> list[tuple[int, str]]:
        """The Record's `prefix`. The last entry is the whole prompt."""
        entries = [*zip(self.offsets, map(bytes.hex, self.digests), strict=True)]
        if len(entries) <= MAX_STORED:
            return entries
        return [*_choice_among(tuple(self.ranks))(entries)]


@lru_cache(1024)
def _choice_among(ranks: tuple[int, ...]) -> "itemgetter[Any]":
    latest_first = range(len(ranks) - 1, -1, -1)
    return itemgetter(*sorted(sorted(latest_first, key=ranks.__getitem__)[:MAX_STORED]))


class Fingerprinter:
    def __init__(self, key: bytes) -> None:
        # BLAKE2b takes keys of up to 64 bytes; ours may be any length.
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(key).digest(), digest_size=DIGEST_SIZE)
        self._heads: Lru[list[bytes]] = Lru(_REMEMBERED_HEADS)  # their digests, by Python's hash

    def digest(self, data: bytes) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(data)
        return keyed.digest()

    def read(self, model: str, parts: Sequence[Part]) -> Fingerprints:
        found: list[Fingerprints] = []
        for _ in self._read(model, parts, found):
            pass
        return found[0]

    def read_in_steps(
        self, model: str, parts: Sequence[Part]
    ) -> Generator[None, None, Fingerprints]:
        """Yields after each stretch of hashing that is long enough to matter."""
        found: list[Fingerprints] = []
        yield from self._read(model, parts, found)
        return found[0]

    def _read(self, model: str, parts: Sequence[Part], found: list[Fingerprints]) -> Iterator[None]:
        """The result goes in `found`, since catching a generator's costs a microsecond."""
        chain = self._keyed.copy()
        update = chain.update
        update(model.encode(errors="replace"))
        offsets: list[int] = []
        digests: list[bytes] = []
        ranks: list[int] = []
        sections = []
        routing, body = chain, None
        size = 0
        so_far = hash(model)
        for kind, items in parts:
            update(b"\xff" + kind.encode() + b"\xff")  # 0xff and 0xfe occur in no UTF-8 text
            data = memoryview(b"\xfe".join(items))[: MAX_BYTES - size]
            start = size
            layout = f"{len(items)}q"  # packing is twice as fast as filling an array from a list
            sizes = array("q", struct.pack(layout, *map(len, items)))
            hashes = array("q", packed := struct.pack(layout, *map(hash, items)))
            so_far = hash((so_far, kind, packed))
            if kind in BODY and items:
                routing = chain.copy()
                routing.update(items[0][:ROUTING_BYTES])
            if kind not in HEAD and kind not in BODY:
                for at in range(0, len(data), _STEP_BYTES):
                    update(data[at : at + _STEP_BYTES])  # it voids what follows, and takes no room
                    yield
            elif data:
                passed = bisect_left(_GRID, len(data))
                recurs = kind in HEAD and len(data) <= _STEP_BYTES
                if recurs and (known := self._heads.get(so_far)):
                    update(data)
                    digests += known
                else:
                    yield from _checkpoints(chain, data, passed, digests)
                    if recurs:
                        self._heads.put(so_far, digests[-passed - 1 :])
                offsets += map(start.__add__, _GRID[:passed]) if start else _GRID[:passed]
                ranks += _GRID_RANKS[:passed]
                size += len(data)
                offsets.append(size)
                ranks.append(0)
            sections.append(Section(kind, start, size, sizes, hashes))
            if body is None and kind in BODY:
                body = sections[-1]
        routing_key = int.from_bytes(routing.digest())
        head_size = body.start if body else size
        found.append(
            Fingerprints(
                offsets, digests, ranks, tuple(sections), size, routing_key, body, head_size
            )
        )


def _checkpoints(
    chain: hashlib.blake2b, data: memoryview, passed: int, digests: list[bytes]
) -> Iterator[None]:
    """Adds the data to the chain, with a digest at each checkpoint passed and at its end."""
    update, digest = chain.update, chain.digest
    small = min(passed, len(_CUTTERS) - 1)
    for piece in _CUTTERS[small].unpack_from(data):
        update(piece)
        digests.append(digest())
    done = _CUTTERS[small].size
    for cut in (*_GRID[small:passed], len(data)):
        update(data[done:cut])
        digests.append(digest())
        done = cut
        if cut > _STEP_BYTES:
            yield
