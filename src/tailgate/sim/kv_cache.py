"""One rank's KV memory: a fixed number of blocks that doubles as the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tailgate.sim.request import MissReason

# The fate of between one and two times this many lost blocks is remembered.
_HISTORY_BLOCKS = 500_000


class KvCache:
    """Each block is empty, private to a request, shared under its hash, or idle but still cached.

    Idle blocks count as free, and the one idle for longest is overwritten first.
    """

    def __init__(self, blocks: int, ttl_s: float | None = None) -> None:
        self.capacity = blocks
        self._ttl_s = ttl_s
        self._empty = blocks
        self._users: dict[int, int] = {}
        self._idle_since: OrderedDict[int, float] = OrderedDict()
        self._lost: dict[int, MissReason] = {}
        self._lost_earlier: dict[int, MissReason] = {}

    @property
    def free(self) -> int:
        return self._empty + len(self._idle_since)

    def holds(self, block: int, now: float) -> bool:
        self._expire(now)
        return block in self._users or block in self._idle_since

    def reserve(self, prefix: Sequence[int], blocks: int, now: float) -> int | None:
        """Take `blocks` blocks, reusing the cached start of `prefix`.

        Returns how many were reused, or None, with nothing taken, if there is no room.
        """
        self._expire(now)
        users, idle = self._users, self._idle_since
        hits = in_use = 0
        for block in prefix:
            if block in users:
                in_use += 1
            elif block not in idle:
                break
            hits += 1
        if blocks - in_use > self.free:
            return None
        for block in prefix[:hits]:
            if idle.pop(block, None) is None:
                users[block] += 1
            else:
                users[block] = 1
        self.allocate(blocks - hits, now)
        return hits

    def allocate(self, blocks: int, now: float) -> None:
        """Take private blocks. The caller has checked `free`."""
        if blocks > self._empty:
            self._expire(now)
            pop = self._idle_since.popitem
            self._lose([pop(last=False)[0] for _ in range(blocks - self._empty)], "evicted")
        self._empty -= blocks

    def share(self, hashes: Iterable[int]) -> None:
        """Offer private blocks, now computed, to other requests."""
        users = self._users
        for block in hashes:
            if block in users:
                users[block] += 1
                self._empty += 1
            else:
                users[block] = 1
                if self._idle_since.pop(block, None) is not None:
                    self._empty += 1

    def release(self, shared: Sequence[int], private: int, now: float) -> None:
        self._empty += private
        users, idle = self._users, self._idle_since
        # Tail first, so that a prompt's start, which more prompts share, outlives its end.
        for block in reversed(shared):
            others = users.pop(block) - 1
            if others:
                users[block] = others
            else:
                idle[block] = now

    def explain_miss(self, missing: Iterable[int]) -> tuple[MissReason, int]:
        """Why the first of these blocks is absent, and how many in a row were once held."""
        first: MissReason | None = None
        once_held = 0
        for block in missing:
            reason = self._lost.get(block) or self._lost_earlier.get(block)
            if reason is None:
                break
            first = first or reason
            once_held += 1
        return first or "never_held", once_held

    def wipe(self, now: float) -> None:
        """Lose the cache with the process. Every request has released its blocks."""
        self._expire(now)
        self._lose(list(self._idle_since), "restarted")
        self._idle_since.clear()

    def _expire(self, now: float) -> None:
        if self._ttl_s is None:
            return
        expired = []
        for block, since in self._idle_since.items():
            if now - since < self._ttl_s:
                break
            expired.append(block)
        for block in expired:
            del self._idle_since[block]
        self._lose(expired, "expired")

    def _lose(self, blocks: list[int], reason: MissReason) -> None:
        self._empty += len(blocks)
        if len(self._lost) >= _HISTORY_BLOCKS:
            self._lost_earlier, self._lost = self._lost, {}
        self._lost.update(dict.fromkeys(blocks, reason))
