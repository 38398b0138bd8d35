"""A load test's results as one file of HTML, with plots that work offline."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from markupsafe import Markup
from matplotlib.axes import Axes

from tailgate.views.charts import (
    ACCENT,
    BAD,
    GOOD,
    MUTED,
    WARN,
    count_axis,
    duration_axis,
    inline_svg,
    new_chart,
    share_axis,
)
from tailgate.views.html import render
from tailgate.views.load import Json, facts, headline, span, tables

_MOST_POINTS = 1000  # of a series
_MOST_TICKS = 9
_LEAST_MS = 0.01  # for a log axis
_COLOURS = {"hit": GOOD, "miss": WARN, "failed": BAD}
_KEYS = {"hit": ("good", "hits"), "miss": ("warn", "misses"), "failed": ("bad", "failed")}


@dataclass(frozen=True)
class Plot:
    title: str
    reading: str
    svg: Markup
    legend: list[tuple[str, str]]


def load_page(document: Json) -> str:
    return render(
        "load.html",
        document=document,
        headline=headline(document),
        facts=facts(document),
        tables=tables(document),
        plots=list(_plots(document)),
    )


def _plots(document: Json) -> Iterator[Plot]:
    if not document["ok"]:
        return
    if document["test"] == "ttl":
        yield _idle_times(document)
    if document["test"] == "sweep":
        yield _knee(document, "total_ms", "total time")
        yield _knee(document, "ttft_ms", "first token")
    groups: dict[str, list[Json]] = {}
    for record in document["records"]:
        if record["outcome"] != "cancelled":
            kind = record["counted_as"] if record["outcome"] == "ok" else "failed"
            groups.setdefault(kind, []).append(record)
    for field, name in (("ttft_ms", "First token"), ("total_ms", "Total time")):
        if document["test"] != "ttl" or field == "ttft_ms":
            yield from _distribution(groups, field, name)
    if document["test"] != "ttl":
        yield _timeline(groups, "ttft_ms", "First token", document["started_at"])
        yield _timeline(groups, "total_ms", "Total time", document["started_at"])


def _idle_times(document: Json) -> Plot:
    figure, axes = new_chart("idle time", "first token")
    rows = document["intervals"]
    for position, row in enumerate(rows):
        times = sorted(row["ttft_ms"])
        axes.plot([position] * len(times), times, "o", color=ACCENT, alpha=0.7)
    positions = {row["idle_s"]: position for position, row in enumerate(rows)}
    legend = [("accent", "probes")]
    if None not in (bracket := document["ttl_between_s"]):
        axes.axvspan(positions[bracket[0]], positions[bracket[1]], color=WARN, alpha=0.15, lw=0)
        legend.append(("warn", "the TTL is in here"))
    if cold := document["misses"]["ttft_ms"]:
        axes.axhline(cold["p50"], color=MUTED, linestyle="--", linewidth=1)
        legend.append(("muted line", "median miss"))
    shown = list(positions.items())[:: 1 + len(rows) // _MOST_TICKS]
    axes.set_xticks([position for _, position in shown], [span(idle_s) for idle_s, _ in shown])
    axes.set_ylim(bottom=0)
    duration_axis(axes.yaxis)
    title = "First token against idle time"
    return Plot(title, "It jumps where the prefix is lost.", inline_svg(figure, title), legend)


def _knee(document: Json, field: str, name: str) -> Plot:
    figure, axes = new_chart("requests served a second", name)
    steps = [step for step in document["steps"] if step[field]]
    served = [step["requests_per_s"] for step in steps]
    legend = [("accent", "P99"), ("muted", "P50")]
    for at, colour in (("p50", MUTED), ("p99", ACCENT)):
        axes.plot(served, [step[field][at] for step in steps], "o-", color=colour, markersize=5)
    if (knee := document["knee"]) and knee[field]:
        axes.plot(knee["requests_per_s"], knee[field]["p99"], "o", color=BAD, markersize=9)
        legend.append(("bad", "the knee"))
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    count_axis(axes.xaxis)
    duration_axis(axes.yaxis)
    title = f"{name.capitalize()} against throughput"
    reading = "Past the knee, more load adds more waiting than throughput."
    return Plot(title, reading, inline_svg(figure, title), legend)


def _distribution(groups: dict[str, list[Json]], field: str, name: str) -> Iterator[Plot]:
    figure, axes = new_chart(name.lower(), "requests within it")
    legend = []
    for kind in ("hit", "miss"):
        if times := sorted(max(r[field], _LEAST_MS) for r in groups.get(kind, ()) if r[field]):
            points = [(ms, rank / len(times)) for rank, ms in enumerate(times, 1)]
            points = [(times[0], 0), *points[:: -1 - len(points) // _MOST_POINTS][::-1]]
            axes.step(*zip(*points, strict=True), where="post", color=_COLOURS[kind])
            legend.append(_KEYS[kind])
    if legend:
        axes.set_xscale("log")
        axes.set_ylim(0, 1.02)
        duration_axis(axes.xaxis)
        share_axis(axes.yaxis)
        title = f"{name}: hits and misses"
        yield Plot(title, "Of the requests that succeeded.", inline_svg(figure, title), legend)


def _timeline(groups: dict[str, list[Json]], field: str, name: str, started_at: str) -> Plot:
    figure, axes = new_chart("seconds into the run", name.lower())
    for kind, records in groups.items():
        _scatter(axes, records, field, datetime.fromisoformat(started_at), _COLOURS[kind])
    axes.set_ylim(bottom=0)
    count_axis(axes.xaxis)
    duration_axis(axes.yaxis)
    title = f"{name} over the run"
    reading = "A steady climb means that the load is more than the target can serve."
    return Plot(title, reading, inline_svg(figure, title), [_KEYS[kind] for kind in groups])


def _scatter(axes: Axes, records: list[Json], field: str, start: datetime, colour: str) -> None:
    """Thinned evenly from the slowest down, so that the slowest always shows."""
    timed = [(record[field] or record["total_ms"] or 0, record["started_at"]) for record in records]
    shown = sorted(timed, reverse=True)[:: 1 + len(timed) // _MOST_POINTS]
    seconds = [(datetime.fromisoformat(at) - start).total_seconds() for _, at in shown]
    axes.plot(seconds, [ms for ms, _ in shown], "o", color=colour, markersize=3, alpha=0.7)
