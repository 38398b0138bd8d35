"""Picks a few named series out of a Prometheus text page.

A full parser spends milliseconds on an engine's histograms, and this runs on the relay's event
loop. So one regular expression skips every line that nobody asked for.
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

_QUOTED = r'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
_LABEL = re.compile(rf'(?<!\w)(\w++)\s*=\s*"({_QUOTED})"')
_LABELS_AND_VALUE = rf'(?:[ \t]*\{{((?:[^"}}\n]++|"{_QUOTED}")*+)\}}[ \t]*|[ \t]+)(\S+)'


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


class SeriesPicker:
    """Finds the series with the given whole names, which are listed under their common prefix."""

    def __init__(self, names_by_prefix: Mapping[str, Iterable[str]]) -> None:
        names = "|".join(
            f"{prefix}(?:{'|'.join(endings)})" for prefix, endings in names_by_prefix.items()
        )
        # A literal newline is searched for much faster than the ^ of multi-line mode.
        self._pattern = re.compile(rf"\n({names}){_LABELS_AND_VALUE}".encode())

    def pick(self, text: bytes) -> dict[str, list[Sample]]:
        """The samples by name. One that is negative, infinite or not a number is left out."""
        found: dict[str, list[Sample]] = {}
        for name, labels, number in self._pattern.findall(b"\n" + text):
            try:
                value = float(number)
            except ValueError:
                continue
            if 0 <= value < math.inf:
                found.setdefault(name.decode(), []).append(Sample(_parse_labels(labels), value))
        return found


@lru_cache(maxsize=1024)  # every scrape repeats the same few label sets
def _parse_labels(text: bytes) -> Mapping[str, str]:
    return dict(_LABEL.findall(text.decode(errors="replace")))
