"""Metric series for one thread, and their text for a scrape.

prometheus_client locks at every count, and takes several microseconds to write a line, of which a
large fleet has tens of thousands. So we keep the counts ourselves, and have the library write one
series of each family, as a form that all the others fill in. Tests hold the result to its own.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import add
from typing import Literal

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]
Exemplar = tuple[dict[str, str], float]  # IDs, and seconds

_LINES_PER_TURN = 100
_BYTES_PER_WRITE = 64 * 1024
OPENMETRICS_END = b"# EOF\n"
# A form is written with <0> for a field, since its braces belong to the labels.
_TO_FIELDS = str.maketrans({"{": "{{", "}": "}}", "<": "{", ">": "}"})

_number: Callable[[float], str] = lru_cache(maxsize=1024)(floatToGoString)

OTHER = "other"
MOST_VALUES = 100  # of one label that clients choose
IDLE_S = 3600.0  # a value that is unused for so long is dropped
_MOST_CANDIDATES = 1000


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
        """Remove the series that have all of these label values."""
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
        buckets.counts = list(map(add, buckets.counts, counts))
        buckets.total += total_ms / 1000

    def point_to(self, key: Labels, ms: float, ids: dict[str, str]) -> None:
        """Set an exemplar for a value that was counted in bulk."""
        buckets = self.buckets.get(key) or self._begin(key)
        buckets.exemplars[bisect_left(self.bounds, ms / 1000)] = (ids, ms / 1000)

    def label_sets(self) -> list[Labels]:
        return list(self.buckets)

    def _remove(self, key: Labels) -> None:
        del self.buckets[key]


@dataclass
class _Only(Collector):
    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return (self.metric,)


class Format:
    """One of the text formats that a scraper may ask for."""

    def __init__(self, encode: Callable[[Collector], bytes], is_openmetrics: bool) -> None:
        self._encode = encode
        self.is_openmetrics = is_openmetrics
        self._forms: dict[Family, tuple[bytes, str]] = {}

    def of_metric(self, metric: Metric) -> bytes:
        return self._encode(_Only(metric)).removesuffix(OPENMETRICS_END)

    def of_family(self, family: Family) -> Iterator[bytes]:
        """Its header, then each series. One may be dropped in between."""
        if family not in self._forms:
            self._forms[family] = self._header_and_form(family)
        header, form = self._forms[family]
        yield header
        for key in reversed(family.label_sets()):
            if values := self._values(family, key):
                yield form.format(*map(_escaped, key), *values).encode()

    def _header_and_form(self, family: Family) -> tuple[bytes, str]:
        """The form takes a series' label values, and then each of its lines' values."""
        metric = Metric(family.name.removesuffix("_total"), family.doc, family.kind)
        header = self.of_metric(metric)
        labels = {label: f"<{position}>" for position, label in enumerate(family.labels)}
        if isinstance(family, Histogram):
            for bound in (*map(_number, family.bounds), "+Inf"):
                metric.add_sample(f"{family.name}_bucket", labels | {"le": bound}, 0)
            metric.add_sample(f"{family.name}_count", labels, 0)
            metric.add_sample(f"{family.name}_sum", labels, 0)
        else:
            metric.add_sample(family.name, labels, 0)
        lines = self.of_metric(metric).removeprefix(header).decode().splitlines()
        form = "".join(
            f"{line.rpartition(' ')[0]} <{position}>\n"
            for position, line in enumerate(lines, start=len(labels))
        )
        return header, form.translate(_TO_FIELDS)

    def _values(self, family: Family, key: Labels) -> list[str] | None:
        if not isinstance(family, Histogram):
            is_kept = key in family.series or key in family.expected
            return [_number(family.series.get(key, 0))] if is_kept else None
        if (buckets := family.buckets.get(key)) is None:
            return None
        values = list(map(_number, accumulate(buckets.counts)))
        values += (values[-1], _number(buckets.total))
        if self.is_openmetrics:
            for position, exemplar in buckets.exemplars.items():
                values[position] += _after_value(exemplar)
        return values


@lru_cache(maxsize=1024)
def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _after_value(exemplar: Exemplar) -> str:
    ids, seconds = exemplar
    labels = ",".join([f'{name}="{_escaped(value)}"' for name, value in ids.items()])
    return f" # {{{labels}}} {_number(seconds)}"


async def in_turns(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yields to the loop now and then: rendered at once, a fleet would stall every stream."""
    gathered, lines = bytearray(), 0
    for piece in pieces:
        gathered += piece
        lines += piece.count(b"\n")
        if lines >= _LINES_PER_TURN:
            if len(gathered) >= _BYTES_PER_WRITE:
                yield bytes(gathered)
                gathered.clear()
            lines = 0
            await asyncio.sleep(0)
    yield bytes(gathered)


class LabelValues:
    """Keeps the values that clients choose from growing the number of series without bound.

    A value becomes a label after an `ok` request, while there is room. Some engines answer to any
    model name, so success alone doesn't prove a value real. When there is no room, one that comes
    back or is vouched for takes the place of one seen only once.
    """

    def __init__(self, on_removed: Callable[[str], None]) -> None:
        self._on_removed = on_removed
        self._last_seen: dict[str, float] = {}
        self._seen_once: OrderedDict[str, None] = OrderedDict()
        self._unvouched: OrderedDict[str, None] = OrderedDict()
        self._candidates: OrderedDict[str, None] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return len(self._last_seen) >= MOST_VALUES

    def label(self, value: str | None, ok: bool, now: float, vouched: bool = False) -> str:
        if value is None or value == OTHER:
            return OTHER
        if value in self._last_seen:
            if ok:
                self._seen_once.pop(value, None)
        elif not (ok and self._admit(value, vouched)):
            return OTHER
        self._last_seen[value] = now
        return value

    def remove_idle(self, now: float) -> None:
        for value, seen in list(self._last_seen.items()):
            if now - seen > IDLE_S:
                self._remove(value)

    def _admit(self, value: str, vouched: bool) -> bool:
        came_back = value in self._candidates
        if self.is_full:
            weaker = self._seen_once or (self._unvouched if vouched else None)
            if not (weaker and (vouched or came_back)):
                self._candidates[value] = None
                if len(self._candidates) > _MOST_CANDIDATES:
                    self._candidates.popitem(last=False)
                return False
            self._remove(next(iter(weaker)))
        self._candidates.pop(value, None)
        if not vouched:
            self._unvouched[value] = None
            if not came_back:
                self._seen_once[value] = None
        return True

    def _remove(self, value: str) -> None:
        del self._last_seen[value]
        self._seen_once.pop(value, None)
        self._unvouched.pop(value, None)
        self._on_removed(value)
