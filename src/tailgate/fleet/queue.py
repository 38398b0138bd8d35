"""The admission queue: first come first served, interactive ahead of batch, nobody starved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from tailgate.fleet.lease import Demand, Lease

_INTERACTIVE_PER_BATCH = 4


@dataclass(eq=False, slots=True)
class Waiter:
    demand: Demand
    since: float
    wake: Callable[[Lease | None], None]  # None: no replica is left that could take it


class Queue:
    def __init__(self) -> None:
        # Dicts keep order and let a client that leaves be removed at once.
        self._retries: dict[Waiter, None] = {}
        self._interactive: dict[Waiter, None] = {}
        self._batch: dict[Waiter, None] = {}
        self.pinned: dict[Waiter, None] = {}  # also in one of those
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._retries) + len(self._interactive) + len(self._batch)

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter in self._interactive or waiter in self._batch or waiter in self._retries

    def __iter__(self) -> Iterator[Waiter]:
        """In the order of service. A retry has waited its turn already."""
        if self._overtakes >= _INTERACTIVE_PER_BATCH:
            return chain(self._retries, self._batch, self._interactive)
        return chain(self._retries, self._interactive, self._batch)

    def add(self, waiter: Waiter) -> None:
        demand = waiter.demand
        line = self._retries if demand.tried else self._batch if demand.batch else self._interactive
        line[waiter] = None
        if demand.only is not None or demand.stored:
            self.pinned[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        for line in (self._retries, self._interactive, self._batch, self.pinned):
            line.pop(waiter, None)

    def serve(self, waiter: Waiter) -> None:
        self.remove(waiter)
        overtook = self._batch and not waiter.demand.batch
        self._overtakes = self._overtakes + 1 if overtook else 0

    def longest_wait_s(self, now: float) -> float:
        lines = (self._retries, self._interactive, self._batch)
        return max((now - next(iter(line)).since for line in lines if line), default=0.0)
