"""Rendezvous hashing: every gateway gives a key the same home, and few move when replicas do."""

import hashlib
from collections.abc import Sequence

from tailgate.fleet.replica import Replica
from tailgate.prefix import Lru

_MASK = 2**64 - 1
_REMEMBERED = 4096


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Homes:
    def __init__(self, members: Sequence[Replica]) -> None:
        self._members = members
        self._multipliers = {replica: stable_hash(replica.name) | 1 for replica in members}
        self._known: Lru[Replica] = Lru(_REMEMBERED)

    def home(self, key: int) -> Replica:
        """Among all members."""
        if (replica := self._known.get(key)) is None:
            scores = [multiplier * key & _MASK for multiplier in self._multipliers.values()]
            replica = self._members[scores.index(max(scores))]
            self._known.put(key, replica)
        return replica

    def position(self, key: int, among: Sequence[Replica]) -> int:
        if len(among) == 1:
            return 0
        if self._members and (home := self.home(key)) in among:
            return among.index(home)
        multipliers = self._multipliers
        scores = [multipliers.get(replica, 0) * key & _MASK for replica in among]
        return scores.index(max(scores))
