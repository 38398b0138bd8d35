"""Metric series for one thread: no locks, and counts added in bulk."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Labels = tuple[str, ...]
Exemplar = tuple[dict[str, str], float]  # IDs, and seconds


class Family:
    """A counter or gauge: one value for each set of label values."""

    def __init__(
        self, kind: Literal["counter", "gauge", "histogram"], name: str, doc: str, labels: Labels
    ) -> None:
        self.kind = kind
        self.name = name
        self.doc = doc
        self.labels = labels
        self.series: dict[Labels, float] = {}
        # Shown as 0 until they count: `rate` misses the increment that a series appears with.
        self.expected: set[Labels] = set()

    def add(self, key: Labels, amount: float | None = 1) -> None:
        if amount is not None:
            self.series[key] = self.series.get(key, 0) + amount

    def label_sets(self) -> list[Labels]:
        return [*self.series, *self.expected.difference(self.series)]

    def drop(self, having: Mapping[str, str]) -> None:
        """The series with all of these label values."""
        if not having.keys() <= set(self.labels):
            return
        keys = self.label_sets()
        for label, value in having.items():
            position = self.labels.index(label)
            keys = [key for key in keys if key[position] == value]
        for key in keys:
            self._remove(key)

    def _remove(self, key: Labels) -> None:
        self.series.pop(key, None)
        self.expected.discard(key)


@dataclass(slots=True)
class Buckets:
    counts: list[int]
    exemplars: dict[int, Exemplar]
    total: float = 0.0


class Histogram(Family):
    def __init__(self, name: str, doc: str, labels: Labels, bounds: Sequence[float]) -> None:
        super().__init__("histogram", name, doc, labels)
        self.bounds = bounds
        self.buckets: dict[Labels, Buckets] = {}

    def _begin(self, key: Labels) -> Buckets:
        buckets = self.buckets[key] = Buckets([0] * (len(self.bounds) + 1), {})
        return buckets

    def observe(self, key: Labels, ms: float | None, ids: dict[str, str] | None = None) -> None:
        if ms is None:
            return
        buckets, seconds = self.buckets.get(key) or self._begin(key), ms / 1000
        position = bisect_left(self.bounds, seconds)
        buckets.counts[position] += 1
        buckets.total += seconds
        if ids:
            buckets.exemplars[position] = (ids, seconds)

    def observe_counts(self, key: Labels, counts: Sequence[int], total_ms: float) -> None:
        buckets = self.buckets.get(key) or self._begin(key)
        buckets.counts = [old + new for old, new in zip(buckets.counts, counts, strict=True)]
        buckets.total += total_ms / 1000

    def point_to(self, key: Labels, ms: float, ids: dict[str, str]) -> None:
        """Set an exemplar for a value that was counted in bulk."""
        buckets = self.buckets.get(key) or self._begin(key)
        buckets.exemplars[bisect_left(self.bounds, ms / 1000)] = (ids, ms / 1000)

    def label_sets(self) -> list[Labels]:
        return list(self.buckets)

    def _remove(self, key: Labels) -> None:
        del self.buckets[key]
