"""A mapping that forgets what was least recently used."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    def __init__(self, max_weight: int) -> None:
        self._room = max_weight
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: V, weight: int = 1) -> None:
        if replaced := self._entries.pop(key, None):
            self._room += replaced[1]
        self._entries[key] = (value, weight)
        self._room -= weight
        while self._room < 0:
            _, (_, freed) = self._entries.popitem(last=False)
            self._room += freed
