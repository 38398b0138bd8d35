"""Two sides and their verdict, in the terminal."""

from datetime import tzinfo

from rich.table import Table
from rich.text import Text

from tailgate.diagnosis.comparison.results import Comparison, Metric, Side
from tailgate.views.terminal import plain_console
from tailgate.views.text import counted, duration, plain

_LEVELS = {"p50": " P50", "p95": " P95", "p99": " P99", "same_request": ", each"}
_NAMES = {
    f"{time}_{level}_ms": name + words
    for time, name in (("total", "total time"), ("ttft", "TTFT"), ("tpot", "TPOT"))
    for level, words in _LEVELS.items()
} | {"error_rate": "errors", "requests_per_s": "requests/s", "output_tokens_per_s": "tokens/s"}
_RESULTS = {
    "worse": ("worse", "bold red"),
    "better": ("better", "bold green"),
    "too_few_requests": ("too few", "dim"),
}


def print_comparison(result: Comparison, names: tuple[str, str], zone: tzinfo) -> None:
    console = plain_console()
    style = _RESULTS.get(result.verdict, ("", "bold"))[1]
    console.print(Text(_headline(result), style))
    for warning in result.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), plain(warning)))
    console.print()
    for letter, name, side in zip("AB", names, (result.a, result.b), strict=True):
        console.print(f"{letter}  {plain(name)}: {_describe(side, zone)}", soft_wrap=True)
    console.print()
    console.print(_table(result))
    console.print()
    console.print(Text(" ".join(_footnotes(result)), "dim"))


def _headline(result: Comparison) -> str:
    def changes(kind: str) -> str:
        return ", ".join(_finding(metric) for metric in result.metrics if metric.result == kind)

    if result.verdict == "insufficient_data":
        return "Too few requests succeeded to compare times: each side needs at least 10."
    if result.verdict == "better":
        return f"B is better: {changes('better')}."
    if result.verdict == "worse":
        gains = changes("better")
        return f"B is worse: {changes('worse')}." + (f" It is better in {gains}." if gains else "")
    for metric in map(result.metric, ("total_p95_ms", "total_p50_ms")):
        if metric.high is not None and metric.high > 0:
            most = _change(metric, metric.high)
            return f"No difference shown. Up to {most} in {_NAMES[metric.name]} is not ruled out."
    return "No difference shown."


def _finding(metric: Metric) -> str:
    name, change = _NAMES[metric.name], _change(metric, metric.change)
    if metric.pairs is None:
        return f"{name} {change}"
    slower = f"{metric.slower:,} of {metric.pairs:,} slower"
    return f"{name.partition(',')[0]} {change} for the same request ({slower})"


def _describe(side: Side, zone: tzinfo) -> str:
    text = counted(side.requests, "request")
    if side.failed:
        text += f" ({', '.join(f'{count:,} {how}' for how, count in side.failed.items())})"
    if side.first and side.last:
        first, last = side.first.astimezone(zone), side.last.astimezone(zone)
        day = "" if first.date() == last.date() else f"{last:%Y-%m-%d} "
        text += f", {first:%Y-%m-%d %H:%M:%S} to {day}{last:%H:%M:%S %Z}"
    return text


def _table(result: Comparison) -> Table:
    table = Table("", box=None, pad_edge=False)
    for heading in ("A", "B", "change", "interval"):
        table.add_column(heading, justify="right")
    table.add_column()
    for metric in result.metrics:
        if metric.a is None and metric.b is None:
            continue
        interval = ""
        if metric.blocks:
            interval = f"{_change(metric, metric.low, '')} to {_change(metric, metric.high)}"
            interval = "unbounded" if metric.low is None and metric.high is None else interval
        change = "" if metric.change is None else _change(metric, metric.change)
        table.add_row(
            _NAMES[metric.name],
            *(_value(metric, value) for value in (metric.a, metric.b)),
            change + ("*" if metric.at_equal_tokens else " "),
            interval,
            Text(*_RESULTS.get(metric.result, ("", ""))),
        )
    return table


def _value(metric: Metric, value: float | None) -> str:
    if value is None:
        return "-"
    if metric.name.endswith("_ms"):
        return duration(value)
    return f"{value:.2%}" if metric.name == "error_rate" else f"{value:,.{2 * (value < 100)}f}"


def _change(metric: Metric, change: float | None, points: str = " points") -> str:
    if change is None:
        return "?"
    if metric.name == "error_rate":
        return f"{change * 100:+.1f}{points}"
    return f"{change:+,.0%}" if abs(change) >= 0.1 else f"{change:+.1%}"


def _footnotes(result: Comparison) -> list[str]:
    notes = []
    if any(metric.at_equal_tokens for metric in result.metrics):
        notes.append("* At equal token counts.")
    if result.same_traffic:
        notes.append('B replays A, so "each" is the median change of a request against itself.')
    blocks = "the same blocks of time" if result.paired else "blocks of time"
    notes.append(
        f"Times are those of requests that succeeded. The intervals of times and errors come from "
        f"{blocks}, and hold together with 95% confidence. A change counts from "
        f"{result.min_change * 100:g}%; one in throughput never does. To know P99 of total time "
        f"within 10%, a side needs at least {result.requests_for_p99:,} requests."
    )
    return notes
