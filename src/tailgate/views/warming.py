"""The result of `tailgate warm` in a terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tailgate.views.terminal import aligned
from tailgate.views.text import duration, plain

_COLD_HINT = (
    "A replica stays cold if prefix caching is off, the requests don't all fit in its cache, or a "
    "prompt is under one block (a provider's minimum; for Anthropic, without cache_control)."
)


def print_warmed(replicas: Sequence[Mapping[str, Any]]) -> None:
    """`replicas` are as in the command's JSON."""
    rows = [["pool", "replica", "result", "first", "repeat", ""]]
    for replica in replicas:
        times = (duration(ms) if ms else "" for ms in (replica["first_ms"], replica["repeat_ms"]))
        cells = (replica["pool"], replica["replica"], replica["result"], *times, replica["detail"])
        rows.append([plain(cell) for cell in cells])
    print(*aligned(rows), sep="\n")
    results = Counter(replica["result"] for replica in replicas)
    print(f"\n{', '.join(f'{count} {result}' for result, count in results.items())}.")
    if results["cold"]:
        print(_COLD_HINT)
