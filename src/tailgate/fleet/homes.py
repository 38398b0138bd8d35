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
        self._known: Lru[int] = Lru(_REMEMBERED)  # positions among all members

    def position(self, key: int, among: Sequence[Replica]) -> int:
        if among != self._members:
            return self._highest(key, among)
        position = self._known.get(key)
        if position is None:
            position = self._highest(key, among)
            self._known.put(key, position)
        return position

    def _highest(self, key: int, among: Sequence[Replica]) -> int:
        multipliers = self._multipliers
        scores = [multipliers.get(replica, 0) * key & _MASK for replica in among]
        return scores.index(max(scores))
