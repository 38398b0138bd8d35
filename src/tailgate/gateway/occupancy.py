"""Who has a place on a port. Nothing here runs for a request on a connection that has one."""

import resource
from collections.abc import Callable
from time import monotonic
from typing import Protocol

MOST_WITHOUT_A_PLACE = 1024  # they are there to be told so, or are health probes
MOST_HELD_BYTES = 32 * 1024 * 1024
_DESCRIPTORS_KEPT_BACK = 3072  # for those, TLS handshakes, the admin port, probes and the store
_SEARCH_EVERY_S = 0.1

REASONS = (
    *("too_many_connections", "heads_full", "head_too_large", "head_timeout", "bad_request"),
    *("too_many_pipelined", "handshake_unfinished", "gave_way"),
)


class Occupant(Protocol):
    def unused_since(self, now: float) -> float | None: ...
    def give_way(self) -> None: ...


class Occupancy:
    def __init__(self, wanted: Callable[[], int]) -> None:
        self._wanted = wanted
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors == resource.RLIM_INFINITY:
            descriptors = 1 << 30
        # A stream takes a second descriptor, towards its replica.
        self.affordable = (descriptors - min(descriptors // 3, _DESCRIPTORS_KEPT_BACK)) // 2
        self.most_without_a_place = min(descriptors // 16, MOST_WITHOUT_A_PLACE)
        self.placed: set[Occupant] = set()
        self.closed = dict.fromkeys(REASONS, 0)
        self._unplaced: dict[Occupant, None] = {}  # oldest first
        self._unused: list[Occupant] = []  # at the last search, the longest unused last
        self._search_at = 0.0
        self._held: dict[Occupant, int] = {}
        self._held_bytes = 0

    @property
    def limit(self) -> int:
        return min(self._wanted(), self.affordable)

    def enter(self, newcomer: Occupant) -> bool:
        """Whether it has a place. Nobody gives way to it until it has sent a request."""
        if len(self.placed) < self.limit:
            self.placed.add(newcomer)
            return True
        if len(self._unplaced) >= self.most_without_a_place:
            self._evict(next(iter(self._unplaced)))
        self._unplaced[newcomer] = None
        return False

    def find_place(self, occupant: Occupant) -> bool:
        """A free one, or else that of the connection that has been unused the longest."""
        if len(self.placed) >= self.limit:
            if (unused := self._longest_unused()) is None:
                return False
            self._evict(unused)
        self._unplaced.pop(occupant, None)
        self.placed.add(occupant)
        return True

    def hold(self, occupant: Occupant, size: int) -> bool:
        """Make room for a large head, or for requests read ahead, until the connection closes."""
        more = size - self._held.get(occupant, 0)
        if more <= 0:
            return True
        if self._held_bytes + more > MOST_HELD_BYTES:
            now = monotonic()
            for other in list(self._held):
                if other is not occupant and other.unused_since(now) is not None:
                    self._evict(other)
                    if self._held_bytes + more <= MOST_HELD_BYTES:
                        break
            else:
                return False
        self._held[occupant] = size
        self._held_bytes += more
        return True

    def leave(self, occupant: Occupant) -> None:
        self.placed.discard(occupant)
        self._unplaced.pop(occupant, None)
        self._held_bytes -= self._held.pop(occupant, 0)
        if not self._unplaced and len(self.placed) < len(self._unused):
            self._unused.clear()  # or it would keep closed connections alive

    def _evict(self, occupant: Occupant) -> None:
        self.closed["gave_way"] += 1
        self.leave(occupant)
        occupant.give_way()

    def _longest_unused(self) -> Occupant | None:
        now = monotonic()
        while True:
            while self._unused:
                occupant = self._unused.pop()
                if occupant in self.placed and occupant.unused_since(now) is not None:
                    return occupant
            if now < self._search_at:
                return None
            since = {o: at for o in self.placed if (at := o.unused_since(now)) is not None}
            self._unused = sorted(since, key=since.__getitem__, reverse=True)
            # A search of a full port takes milliseconds, and that of a small one next to nothing.
            self._search_at = now + min(_SEARCH_EVERY_S, len(self.placed) * 1e-5)
