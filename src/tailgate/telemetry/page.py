"""Metric series as a scrape's text, a slice at a time.

prometheus_client takes several microseconds a line, and a large fleet has tens of thousands. So it
encodes one series of each family, as a form that all the others fill in.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tailgate.telemetry.series import Exemplar, Family, Histogram, Labels

_LINES_PER_TURN = 100
OPENMETRICS_END = b"# EOF\n"
_TO_FIELDS = str.maketrans({"{": "{{", "}": "}}", "<": "{", ">": "}"})

_number: Callable[[float], str] = lru_cache(maxsize=1024)(floatToGoString)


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


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _after_value(exemplar: Exemplar) -> str:
    ids, seconds = exemplar
    labels = ",".join([f'{name}="{_escaped(value)}"' for name, value in ids.items()])
    return f" # {{{labels}}} {_number(seconds)}"


async def in_turns(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yields to the loop now and then: rendered at once, a fleet would stall every stream."""
    gathered, lines = [], 0
    for piece in pieces:
        gathered.append(piece)
        lines += piece.count(b"\n")
        if lines >= _LINES_PER_TURN:
            yield b"".join(gathered)
            gathered, lines = [], 0
            await asyncio.sleep(0)
    yield b"".join(gathered)
