"""What is left of a prompt once its text is dropped: a chain of keyed hashes.

One hash runs over the whole prompt, and we keep its value at fixed checkpoints. Two prompts share a
prefix as far as their checkpoints agree. Held against the earlier request that it should have
matched, its `Precedent`, a prompt also shows which part changed and about where.
"""

import hashlib
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
from cachetools import LRUCache

# "system", "tools", "messages", "prompt" or a parameter's name, with the items it holds.
Part = tuple[str, Sequence[bytes]]

HEAD = ("system", "tools")
BODY = ("messages", "prompt")
DIGEST_SIZE = 8
MAX_BYTES = 2 << 20  # of a prompt that are hashed
_MAX_STORED = 32  # checkpoints in a Record
# The routing key covers this much of the first message. That reaches past an opening that many
# prompts share, and still lies within most first turns.
_ROUTING_BYTES = 4096
_STEP_BYTES = 256 * 1024  # hashed before the event loop gets a turn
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
# `_CUTTERS[n]` splits a text at its first n checkpoints in one call, which beats slicing.
_CUTTERS = [
    struct.Struct("".join(f"{end - start}s" for start, end in pairwise((0, *_GRID[:count]))))
    for count in range(bisect_left(_GRID, 8192))
]

_TOOLS_REORDERED = "tools reordered"

_MAX_NEW_MESSAGES = 12  # that one turn may add and still be tied to the turn before
_MIN_ANCHOR_BYTES = 96  # "ok" and "thanks" are part of many conversations
_OUTLINE_BYTES = 1100  # of memory, as measured, apart from digests and items
_ITEM_BYTES = 16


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
        if len(entries) <= _MAX_STORED:
            return entries
        return [*_choice_among(tuple(self.ranks))(entries)]


@lru_cache(1024)
def _choice_among(ranks: tuple[int, ...]) -> "itemgetter[Any]":
    """Picks the checkpoints that a Record keeps: the best ranks, and of those the latest."""
    latest_first = range(len(ranks) - 1, -1, -1)
    return itemgetter(*sorted(sorted(latest_first, key=ranks.__getitem__)[:_MAX_STORED]))


class Fingerprinter:
    """Takes fingerprints under one key, without which they say nothing about the text."""

    def __init__(self, key: bytes) -> None:
        # BLAKE2b takes keys of up to 64 bytes; ours may be any length.
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(key).digest(), digest_size=DIGEST_SIZE)
        # System prompts and tools recur, so their digests are kept, by Python's hash of them.
        self._heads: LRUCache[int, list[bytes]] = LRUCache(_REMEMBERED_HEADS)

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
                routing.update(items[0][:_ROUTING_BYTES])
            if kind not in HEAD and kind not in BODY:
                for at in range(0, len(data), _STEP_BYTES):
                    update(data[at : at + _STEP_BYTES])  # A parameter has no checkpoints.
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
                        self._heads[so_far] = digests[-passed - 1 :]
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


class Outline(msgspec.Struct, frozen=True, gc=False):
    """What is kept of a request to compare later ones with."""

    sections: tuple[Section, ...]
    digests: bytes
    memory_bytes: int


class Precedent(msgspec.Struct, frozen=True, gc=False):
    """The earlier request that a prompt continues, or else the last of its template."""

    outline: Outline
    repeated_bytes: int  # how much of the new prompt would be cached had nothing changed


class Change(msgspec.Struct, frozen=True):
    """The part in which a prompt first differs from its precedent, and about how far in."""

    part: str
    offset: int | None


class Precedents:
    """The latest request of each conversation and of each template."""

    def __init__(self, max_bytes: int) -> None:
        weight = attrgetter("memory_bytes")
        self._by_conversation: LRUCache[int, Outline] = LRUCache(max_bytes * 3 // 4, weight)
        self._by_template: LRUCache[int, Outline] = LRUCache(max_bytes // 4, weight)

    def find(self, model: str, template: str, prints: Fingerprints) -> Precedent | None:
        if body := prints.body:
            end = body.end
            last = len(body.item_sizes) - 1
            for position in range(last, max(last - _MAX_NEW_MESSAGES, -1), -1):
                if outline := self._by_conversation.get(_anchor(model, body, position)):
                    return Precedent(outline, end)
                end -= body.item_sizes[position] + 1
        outline = self._by_template.get(hash((model, template)))
        return Precedent(outline, prints.head_size) if outline else None

    def remember(self, model: str, template: str, prints: Fingerprints) -> None:
        digests, body = b"".join(prints.digests), prints.body
        items = sum([len(section.item_sizes) for section in prints.sections])
        memory_bytes = _OUTLINE_BYTES + len(digests) + _ITEM_BYTES * items
        outline = Outline(prints.sections, digests, memory_bytes)
        if memory_bytes > self._by_template.maxsize:  # The cache would raise.
            return
        self._by_template[hash((model, template))] = outline
        if body and sum(body.item_sizes[-2:]) >= _MIN_ANCHOR_BYTES:
            self._by_conversation[_anchor(model, body, len(body.item_sizes) - 1)] = outline


def _anchor(model: str, body: Section, position: int) -> int:
    """Two messages in a row identify a conversation, whatever happened to the ones before."""
    return hash((model, body.item_hashes[position], position and body.item_hashes[position - 1]))


def _find_change(prints: Fingerprints, precedent: Precedent) -> Change | None:
    """The first difference inside what the prompt repeats. New content after that is no change."""
    earlier = {section.kind: section for section in precedent.outline.sections}
    kinds = {section.kind for section in prints.sections}
    for kind in earlier:
        if kind not in kinds and kind not in BODY:
            return Change(kind, None)
    for section in prints.sections:
        before = earlier.get(section.kind)
        if section.kind in BODY:
            return _changed_message(prints, precedent, section, before) if before else None
        if before is not None and before.item_hashes == section.item_hashes:
            continue
        if before is None or section.kind not in HEAD:
            return Change(section.kind, None)
        offset = _divergence(prints, precedent.outline, section.start, section.end)
        reordered = sorted(before.item_hashes) == sorted(section.item_hashes)
        return Change(_TOOLS_REORDERED if reordered else section.kind, offset)
    return None


def _changed_message(
    prints: Fingerprints, precedent: Precedent, body: Section, before: Section
) -> Change | None:
    position = _common_length(body.item_hashes, before.item_hashes)
    start = body.start + sum(body.item_sizes[:position]) + position
    if start >= precedent.repeated_bytes or position == len(body.item_sizes):
        return None
    offset = _divergence(prints, precedent.outline, start, start + body.item_sizes[position])
    return Change(f"message {position + 1}", offset)


def _common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _divergence(prints: Fingerprints, outline: Outline, start: int, end: int) -> int:
    """Midway between the last checkpoint shared and the first that isn't, counted from `start`."""
    low, high = start, end
    for offset, digest in zip(prints.offsets, prints.digests, strict=True):
        if digest not in outline.digests:
            high = max(start, min(offset, end))
            break
        low = max(start, min(offset, end))
    return (low + high) // 2 - start


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """A request's prompt, as routing and the cache index see it."""

    model: str
    template: str
    size: int  # bytes of text, on the scale of `PrefixTracker.warm`
    routing_key: int  # 64 bits, the same for each turn of a conversation and in every process
    prints: Fingerprints
    precedent: Precedent | None

    @property
    def head_key(self) -> int:
        """Like `routing_key`, for the system prompt and tools alone. There must be some."""
        return int.from_bytes(self.prints.digests[self.checkpoints(self.prints.head_size) - 1])

    def stored(self) -> list[tuple[int, str]]:
        """The Record's `prefix`."""
        return self.prints.stored()

    def checkpoints(self, length: int) -> int:
        """How many fingerprints lie within the first `length` bytes."""
        return bisect_right(self.prints.offsets, length)

    def digest_at(self, length: int) -> bytes:
        """The last fingerprint within the first `length` bytes; empty if there is none."""
        count = self.checkpoints(length)
        return self.prints.digests[count - 1] if count else b""

    def shared_bytes(self, other: "Prompt") -> int:
        """The length of the prefix that both have, up to their last common checkpoint."""
        ours, theirs = self.prints.digests, other.prints.digests
        both = range(min(len(ours), len(theirs)))
        equal = bisect_left(both, True, key=lambda depth: ours[depth] != theirs[depth])
        return self.prints.offsets[equal - 1] if equal else 0

    def change(self, share: float) -> Change | None:
        """What kept `share` of the prompt from being a prefix of an earlier one, if anything."""
        if self.precedent and self.precedent.repeated_bytes >= share * self.size:
            return _find_change(self.prints, self.precedent)
        return None
