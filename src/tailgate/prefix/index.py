"""Which replica was sent which prefix, in bounded memory."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, repeat

from tailgate.prefix.fingerprints import DIGEST_SIZE, Fingerprints
from tailgate.prefix.provided import Provided

# Measured, with a dict's slack at its worst.
_USE_BYTES = 720
_ENTRY_BYTES = 150


@dataclass(slots=True, eq=False)
class Cache:
    """One replica's cache, from one start of its engine to the next."""

    replica: str
    written: float = 0  # bytes it has had to compute and store
    capacity: float = math.inf  # what this many bytes were written after is probably gone
    last_answer_at: float = -math.inf
    gone: bool = False


@dataclass(slots=True, eq=False)
class Use:
    """One request on one replica. It holds the checkpoints that no later one there has reached."""

    cache: Cache
    digests: bytes
    size: int
    at: float
    written: float  # `cache.written` at the time
    answer_bytes: float = 0
    held: int = 0
    withdrawn: bool = False
    displaced: "list[Run] | None" = field(default_factory=list)  # None once it has finished
    provided: Provided | None = None

    @property
    def in_flight(self) -> bool:
        return self.displaced is not None

    @property
    def overwritten(self) -> bool:
        return self.cache.written - self.written > self.cache.capacity

    def is_warm(self, since: float) -> bool:
        cache = self.cache
        return (
            cache.written - self.written <= cache.capacity and self.at >= since and not cache.gone
        )

    def split_digests(self) -> list[bytes]:
        return [self.digests[i : i + DIGEST_SIZE] for i in range(0, len(self.digests), DIGEST_SIZE)]


Run = tuple[int, int, Use]  # a use's first checkpoint and one past its last
Holders = dict[str, Use]
_NOBODY: Holders = {}


class WarmIndex:
    """Maps each checkpoint to the latest use of it on each replica.

    Consecutive checkpoints with the same holders share one dict, like an edge of a radix tree. So
    a system prompt that is warm on 100 replicas costs 100 steps, not 100 for each checkpoint.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._holders: dict[bytes, Holders] = {}
        self._uses: OrderedDict[Use, None] = OrderedDict()
        self.bytes_used = 0

    def matches(
        self, prints: Fingerprints, since: float = -math.inf, among: Sequence[str] | None = None
    ) -> dict[str, int]:
        """Bytes that are probably cached, by replica. Uses before `since` have expired."""
        found: dict[str, int] = {}
        for depth, holders in self._edges(prints):
            offset, following = _interval(prints, depth)
            for replica in holders if among is None else filter(holders.__contains__, among):
                if replica not in found and (use := holders[replica]).is_warm(since):
                    # One that ended before the next checkpoint is most likely an earlier turn.
                    found[replica] = use.size if use.size < following else offset
        return found

    def holders_by_depth(self, prints: Fingerprints) -> list[Holders]:
        """Who was ever sent each stretch of the prompt, the furthest stretch first."""
        return [holders for _, holders in self._edges(prints)]

    def uses_on(self, prints: Fingerprints, replica: str) -> list[tuple[int, Use]]:
        """Each stretch of the prompt that the replica was ever sent: its end and latest use."""
        stretches: list[tuple[int, Use]] = []
        deeper = None
        for depth, holders in self._edges(prints):
            use = holders.get(replica)
            if use and use is not deeper:
                deeper = use
                offset, following = _interval(prints, depth)
                end = use.size if use.size < following else (offset + following) // 2
                stretches.append((end, use))
        return stretches[::-1]

    def holders_of(self, prints: Fingerprints, length: int) -> Holders:
        """The latest use on each replica that shared about `length` bytes, however long ago."""
        depth = bisect_left(prints.offsets, length)
        if depth == len(prints.offsets):
            return _NOBODY
        certain = self._holders.get(prints.digests[depth], _NOBODY)
        nearly = self._holders.get(prints.digests[depth - 1], _NOBODY) if depth else _NOBODY
        if len(nearly) == len(certain):
            return certain
        offset, following = _interval(prints, depth - 1)
        close = length - offset < following - length
        return {
            replica: use
            for replica, use in nearly.items()
            if use.size >= length and (close or use.size < following)
        } | certain

    def note(self, prints: Fingerprints, cache: Cache, now: float) -> Use:
        use = Use(cache, b"".join(prints.digests), prints.size, now, cache.written)
        if prints.digests:
            use.displaced = self._assign(prints.digests, use)
        while self.bytes_used > self._max_bytes:
            self._remove(next(iter(self._uses)))
        return use

    def confirm(self, use: Use, now: float) -> None:
        """An engine's blocks start to age when the request ends."""
        use.at, use.written, use.displaced = now, use.cache.written, None
        use.cache.last_answer_at = now

    def withdraw(self, use: Use) -> None:
        """Undoes `note`, for an attempt that computed nothing."""
        use.withdrawn = True
        use.displaced = _standing(use.displaced or [])
        if not use.held:
            return
        self._remove(use)
        digests, replica = use.split_digests(), use.cache.replica
        for first, last, earlier in use.displaced:
            vacant = [d for d in digests[first:last] if replica not in self._holders.get(d, ())]
            if vacant:
                self._assign(vacant, earlier)

    def _edges(self, prints: Fingerprints) -> list[tuple[int, Holders]]:
        """Each run of checkpoints with the same holders, by its last one. The furthest is first."""
        edges = []
        depth = -1
        for holders, run in groupby(map(self._holders.get, prints.digests)):
            if holders is None:
                break
            depth += len(list(run))
            edges.append((depth, holders))
        return edges[::-1]

    def _assign(self, digests: Sequence[bytes], use: Use) -> list[Run]:
        replica, table = use.cache.replica, self._holders
        runs: list[tuple[int, Use | None]] = []
        assigned: list[Holders] = []
        for holders, run in groupby(map(table.get, digests, repeat(_NOBODY))):
            runs.append((len(assigned), holders.get(replica)))
            assigned += [{**holders, replica: use}] * len(list(run))
        table.update(zip(digests, assigned, strict=True))
        self._hold(use, len(digests))
        displaced = []
        last = len(digests)
        for first, earlier in reversed(runs):
            if earlier:
                self._hold(earlier, first - last)
                displaced.append((first, last, earlier))
            last = first
        return displaced

    def _remove(self, use: Use) -> None:
        replica, table = use.cache.replica, self._holders
        for digest in use.split_digests():
            holders = table.get(digest)
            if holders is None:
                continue
            if holders.get(replica) is use:
                del holders[replica]  # in place: right for every checkpoint that shares the dict
            if not holders:
                del table[digest]
        self._hold(use, -use.held)

    def _hold(self, use: Use, entries: int) -> None:
        if not use.held:
            self._uses[use] = None
            self.bytes_used += _USE_BYTES + len(use.digests)
        use.held += entries
        self.bytes_used += _ENTRY_BYTES * entries
        if not use.held:
            del self._uses[use]
            self.bytes_used -= _USE_BYTES + len(use.digests)


def _interval(prints: Fingerprints, depth: int) -> tuple[int, int]:
    return prints.offsets[depth], prints.offsets[min(depth + 1, len(prints.offsets) - 1)]


def _standing(runs: list[Run]) -> list[Run]:
    """Replaces each withdrawn use by those that it had displaced."""
    standing = []
    while runs:
        first, last, use = run = runs.pop()
        if use.withdrawn:
            clipped = ((max(a, first), min(b, last), u) for a, b, u in use.displaced or ())
            runs += [run for run in clipped if run[0] < run[1]]
        else:
            standing.append(run)
    return standing
