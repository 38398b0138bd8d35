"""A load test's results in words and tables, and in the terminal.

The headline, the facts and the tables are plain text, so the terminal and the page say the same.
"""

import sys
from dataclasses import dataclass
from statistics import median
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tailgate.text import counted, duration, number, percent, plain
from tailgate.views.terminal import plain_console

Json = dict[str, Any]

_UNKNOWN = "-"
_PERCENTILES = ("p50", "p95", "p99")
_MINUTES_FROM_S = 120


def plan_in_words(plan: Json) -> str:
    volume = plan["planned"]
    return (
        f"{plain(plan['run'])}: {plain(plan['description'])}\n"
        f"To {plain(plan['model'])} at {plain(plan['url'])}: one trial request and up to "
        f"{counted(volume['requests'], 'more', 'more')}, about {volume['input_tokens']:,} input "
        f"and {volume['output_tokens']:,} output tokens. "
        f"Nothing is sent after {span(volume['duration_s'])}."
    )


class ProgressBar:
    """It is drawn on standard error, if that is a terminal."""

    def __init__(self, total: int) -> None:
        self._ended = self._failed = 0
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            auto_refresh=False,  # its thread would hold up the sender
            redirect_stdout=False,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def count(self, failed: bool) -> None:
        self._ended += 1
        self._failed += failed

    def draw(self, sent: int) -> None:
        state = f"{sent - self._ended:,} open, {self._failed:,} failed" if sent else "trial request"
        self._progress.update(self._task, completed=self._ended, description=state, refresh=True)


def print_results(document: Json) -> None:
    console = plain_console()
    console.print(f"\n{headline(document)}\n", style="bold")
    for table in tables(document):
        drawn = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
        for position, column in enumerate(table.columns):
            heading = "\n".join(column.rsplit(" ", 1))
            drawn.add_column(heading, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*row)
        console.print(drawn, "")
    listing = Table.grid(padding=(0, 2))
    listing.add_column(style="dim", no_wrap=True)
    listing.add_column(overflow="fold")
    for name, words in facts(document):
        listing.add_row(name, words)
    for warning in document["warnings"]:
        listing.add_row("Note", plain(warning), style="yellow")
    console.print(listing)


def headline(document: Json) -> str:
    if not document["ok"]:
        return "No request succeeded."
    if not (failed := sum(document["errors"].values())):
        return _result(document)
    share = percent(failed / document["requests"])
    return f"{failed:,} of {document['requests']:,} requests failed ({share}). {_result(document)}"


def _result(document: Json) -> str:
    if document["test"] == "ttl":
        return _ttl_headline(*document["ttl_between_s"])
    if document["test"] == "sweep":
        return _sweep_headline(document)
    cold, warm = document["misses"]["ttft_ms"], document["hits"]["ttft_ms"]
    if cold and warm:
        return (
            f"The median first token takes {_time_at(cold, 'p50')} on a miss and "
            f"{_time_at(warm, 'p50')} on a hit."
        )
    if either := cold or warm:
        return (
            f"{'Uncached' if cold else 'Cached'}, the median first token takes "
            f"{_time_at(either, 'p50')} and P99 {_time_at(either, 'p99')}."
        )
    return "No answer showed a token. If the model reasons out of sight, raise --output-tokens."


def _ttl_headline(low: float | None, high: float | None) -> str:
    if low is None:
        return "No cache hit was seen, so there is no TTL to find."
    if high is None:
        return f"A prefix stays cached for at least {span(low)}. Nothing longer was measured."
    if low == 0:
        return f"An idle prefix is lost within {span(high)}."
    return f"An idle prefix is lost after between {span(low)} and {span(high)}."


def _sweep_headline(document: Json) -> str:
    step = document["knee"] or max(document["steps"], key=lambda step: step["requests_per_s"])
    figures = (
        f"{number(step['requests_per_s'])} requests a second with {number(step['concurrency'])} "
        f"at once, and a P99 of {_time_at(step['total_ms'], 'p99')}."
    )
    return f"The knee is at {figures}" if document["knee"] else f"No knee was found up to {figures}"


def facts(document: Json) -> list[tuple[str, str]]:
    found = {
        "Requests": _requests(document),
        "Throughput": _throughput(document),
        "Hit rate": _hit_rate(document),
        "Original": _original(document.get("original")),
        "Blend": _missing_blend(document),
        "Agent chain": document["ok"] and _chain(document["chain"]),
        "Timeouts": _timeouts(document),
        "Gateway gap": _spread(document["gateway_gap_ms"], "more at the client, to the first byte"),
        "Send error": _spread(document["send_error_ms"], "late, which the times include"),
    }
    return [(name, words) for name, words in found.items() if words]


def _requests(document: Json) -> str:
    errors = {name.replace("_", " "): count for name, count in document["errors"].items()}
    counts = {"ok": document["ok"], **errors, "cancelled": document["cancelled"]}
    listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    outcome = "all ok" if 0 < document["ok"] == document["requests"] else listed or "none ended"
    return f"{document['requests']:,} in {span(document['duration_s'])}; {outcome}"


def _throughput(document: Json) -> str | None:
    if document["test"] != "replay":  # the others space their requests, or have a row for each step
        return None
    tokens = document["output_tokens_per_s"]
    also = f" and {number(tokens)} output tokens" if tokens else ""
    return f"{number(document['requests_per_s'])} requests{also} a second"


def _hit_rate(document: Json) -> str | None:
    if document["hit_share"] is None:
        return None
    requests = f"{percent(document['hit_share'])} of requests"
    if document["hit_rate"] is None:
        return f"{requests}, told by {document['hits_told_by'].replace('_', ' ')}"
    most = document.get("shared_prefix_rate")
    ceiling = f" ({percent(most)} were repeats)" if most else ""
    return f"{percent(document['hit_rate'])} of input tokens{ceiling}, {requests}"


def _original(original: Json | None) -> str | None:
    if not original:
        return None
    rate = "unknown" if original["hit_rate"] is None else percent(original["hit_rate"])
    return (
        f"hit rate {rate}; P99 of its {original['ok']:,} ok requests "
        f"{_time_at(original['ttft_ms'], 'p99')} to the first token, "
        f"{_time_at(original['total_ms'], 'p99')} in all"
    )


def _missing_blend(document: Json) -> str | None:
    if document["blend"] or not document["ok"]:
        return None
    hint = {
        "cold": "; --warm adds hits",
        "sweep": "; made-up prompts get hits with --prefix-tokens",
    }
    return "needs both hits and misses" + hint.get(document["test"], "")


def _chain(chain: Json) -> str | None:
    if chain["hit_rate"] is None:
        return None
    return (
        f"if {percent(chain['hit_rate'])} of calls hit, {percent(chain['cold_call_odds'])} of "
        f"{chain['steps']}-step chains have a cold one"
    )


def _timeouts(document: Json) -> str | None:
    parts = []
    for name, what in (("ttft_ms", "to the first token"), ("total_ms", "in all")):
        if document["ok"] and (ms := document["suggested_timeout"][name]):
            bound = "over " if "p99" in document["misses"][name]["at_least"] else ""
            parts.append(f"{bound}{duration(ms)} {what}")
    return f"{', '.join(parts)}: twice the uncached P99" if parts else None


def _spread(percentiles: Json | None, meaning: str) -> str | None:
    if percentiles is None:
        return None
    return f"P50 {_time_at(percentiles, 'p50')}, P99 {_time_at(percentiles, 'p99')} {meaning}"


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: list[str]
    rows: list[list[str]]


def tables(document: Json) -> list[TextTable]:
    own = {"ttl": _intervals, "sweep": _steps}.get(document["test"])
    found = [*([own(document)] if own else []), _hits_and_misses(document)]
    return [table for table in found if table.rows]


def _hits_and_misses(document: Json) -> TextTable:
    groups = {name: document[name] for name in ("hits", "misses") if document[name]["requests"]}
    if len(groups) == 2:
        groups["all"] = document["all"]
        blend = document["blend"]
        if blend and blend["hit_rate"] != document["hit_share"]:
            groups[f"{percent(blend['hit_rate'])} hits"] = blend
    rows = [
        [
            name,
            f"{group['requests']:,}" if "requests" in group else "blend",
            *(_time_at(group[time], at) for time in ("ttft_ms", "total_ms") for at in _PERCENTILES),
            _time_at(group.get("tpot_ms"), "p50"),
        ]
        for name, group in groups.items()
    ]
    times = [f"{time} {at.upper()}" for time in ("TTFT", "total") for at in _PERCENTILES]
    return TextTable("Hits and misses", ["", "count", *times, "TPOT P50"], rows)


def _intervals(document: Json) -> TextTable:
    rows = [
        [
            span(row["idle_s"]),
            f"{row['hits']} of {row['probes']}",
            duration(median(row["ttft_ms"])) if row["ttft_ms"] else _UNKNOWN,
        ]
        for row in document["intervals"]
    ]
    return TextTable("By idle time", ["idle", "hits", "median TTFT"], rows)


def _steps(document: Json) -> TextTable:
    rows = [
        [
            number(step["concurrency"]) + (" knee" if step == document["knee"] else ""),
            f"{step['requests']:,}",
            f"{step['failed']:,}",
            *(
                _UNKNOWN if step[name] is None else number(step[name])
                for name in ("offered_per_s", "requests_per_s", "output_tokens_per_s")
            ),
            _time_at(step["ttft_ms"], "p99"),
            *(_time_at(step["total_ms"], at) for at in ("p50", "p99")),
        ]
        for step in document["steps"]
    ]
    rates = ["offered /s", "served /s", "tokens /s"]
    times = ["TTFT P99", "total P50", "total P99"]
    return TextTable("By step", ["at once", "count", "failed", *rates, *times], rows)


def span(seconds: float) -> str:
    return f"{number(seconds / 60)} min" if seconds >= _MINUTES_FROM_S else f"{number(seconds)} s"


def _time_at(percentiles: Json | None, name: str) -> str:
    if percentiles is None:
        return _UNKNOWN
    return (">" if name in percentiles["at_least"] else "") + duration(percentiles[name])
