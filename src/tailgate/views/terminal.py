"""A report, a search, a comparison and a warm-up in the terminal.

Users' names pass through `plain`, and nothing in them is read as markup.
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tailgate.diagnosis.results import Finding
from tailgate.report.contents import Details, ModelSection, Report
from tailgate.report.find import Found, day_and_time, time_of_day
from tailgate.report.latency import ReplicaRow
from tailgate.text import counted, duration, duration_or_dash, number, percent, plain
from tailgate.views import wording

if TYPE_CHECKING:  # comparing loads SciPy, which `find` and `explain` must not wait for
    from tailgate.report.compare import Comparison, Metric, Side

_WIDEST = 100
_MOST_ROWS = 5
_MOST_TOLD = 3  # events or templates
_TONES = {"system": "red", "workload": "cyan", "insufficient_data": "yellow"}

_HEADINGS = ("started", "total", "lost", "TTFT", "tokens", "replica", "request")
_NUMBER_COLUMNS = range(1, 5)

_LEVELS = {"p50": " P50", "p95": " P95", "p99": " P99", "same_request": ", each"}
_NAMES = {
    f"{time}_{level}_ms": name + ending
    for time, name in (("total", "total time"), ("ttft", "TTFT"), ("tpot", "TPOT"))
    for level, ending in _LEVELS.items()
} | {"error_rate": "errors", "requests_per_s": "requests/s", "output_tokens_per_s": "tokens/s"}
_RESULTS = {
    "worse": ("worse", "bold red"),
    "better": ("better", "bold green"),
    "too_few_requests": ("too few", "dim"),
}

_COLD_HINT = (
    "A replica stays cold if prefix caching is off, the requests don't all fit in its cache, or a "
    "prompt is under one block (a provider's minimum; for Anthropic, without cache_control)."
)


def plain_console(soft_wrap: bool = False) -> Console:
    return Console(highlight=False, markup=False, emoji=False, soft_wrap=soft_wrap)


def aligned(rows: Sequence[Sequence[str]], to_the_right: Container[int] = ()) -> list[str]:
    """A table that never crops or folds a cell, so that IDs and names can be copied."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(place: int, cell: str) -> str:
        room = " " * (widths[place] - cell_len(cell))
        return room + cell if place in to_the_right else cell + room

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]


def print_report(report: Report, explain: Callable[[str], str] | None = None) -> None:
    """`explain` gives the command that explains a record, by its ID."""
    console = plain_console()
    console.width = min(console.width, _WIDEST)
    with console.capture() as captured:
        for block in _blocks(report):
            console.print(block)
            console.print()
        if report.slowest:  # on one line, to be pasted
            record_id = report.slowest[0].record_id
            usual = ["tailgate", "explain", record_id, "--records", report.store or ""]
            command = explain(record_id) if explain else shlex.join(usual)
            console.print(Text.assemble((f"{'next':9}", "dim"), plain(command)), soft_wrap=True)
    text = "\n".join(line.rstrip() for line in captured.get().rstrip().split("\n"))
    text = text.replace(wording.TIMES, "x") if not console.encoding.startswith("utf") else text
    print(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def _blocks(report: Report) -> Iterator[RenderableType]:
    counts = [counted(report.requests, "request")]
    if report.is_detailed:
        counts += [f"{report.slow:,} slow", f"{report.failed:,} failed"]
    scope = plain(", ".join(counts) + "; " + "; ".join(wording.scope(report)))
    yield Text.assemble(
        (plain(report.headline), f"bold {_TONES[report.verdict]}"), "\n", (scope, "dim")
    )
    if report.sample:
        yield _facts([("sample", wording.sample(report.sample))])
    if report.synthetic:
        yield _facts([("tests", wording.synthetic(report.synthetic))])
    for place, finding in enumerate(report.findings, start=1):
        yield _finding(report, place, finding)
    if any(model.total_ms for model in report.models):
        yield _percentiles(report.models)
    for model in report.models:
        if model.details and (facts := list(_model_facts(report, model, model.details))):
            title = wording.model_name(model.model) if len(report.models) > 1 else None
            yield _facts([("model", title), *facts] if title else facts)
            if len(model.details.replicas) > 1:
                yield _replicas(wording.replica_rows(report, model))
    if facts := list(_shared_facts(report)):
        yield _facts(facts)
    if report.timeouts:
        yield Text.assemble(
            ("Suggested timeouts. ", "bold"),
            wording.timeouts(report),
            "\n\n" + report.timeouts.yaml.rstrip(),
        )


def _finding(report: Report, place: int, finding: Finding) -> Table:
    card = Table.grid()
    card.add_column(overflow="fold")
    card.add_row(
        Text.assemble(
            (f"{place}. {finding.cause}", f"bold {_TONES[finding.kind]}"),
            (f" ({finding.kind}, {percent(finding.share)} of slow requests): ", "dim"),
            plain(finding.summary),
        )
    )
    where = ", ".join(" ".join(pair) for pair in wording.where(report, finding))
    evidence = finding.evidence + (" Partly estimated." if finding.estimated else "")
    rows = [
        ("where", where),
        ("when", wording.when(report, finding)),
        ("harm", wording.harm(finding)),
    ]
    rows += [("evidence", evidence), ("fix", finding.fix)]
    card.add_row(Padding(_facts([row for row in rows if row[1]]), (0, 0, 0, 3)))
    return card


def _model_facts(
    report: Report, model: ModelSection, details: Details
) -> Iterator[tuple[str, str]]:
    if details.scatter:
        yield "length", wording.scatter(details.scatter)
    if details.histogram:
        yield "shape", wording.histogram(details.histogram)
    if details.ttft_histogram and details.ttft_histogram.switch:
        yield "TTFT", wording.histogram(details.ttft_histogram)
    for stages in details.stages[:1]:
        whose = "slowed by the system" if stages.of == "system_slow" else "slow"
        when = "" if report.times_made_up else " of the same minutes"
        lead = f"{stages.slow_requests:,} {whose}, against normal ones{when}."
        yield "stages", f"{lead} {wording.stages(stages)}"
    if any(len(rows) > 1 for rows in details.mix.values()):
        yield "mix", wording.mix(details.mix)
    if details.change:
        yield "change", wording.change(report, details.change)
    if len(details.replicas) > 1:
        yield "replicas", wording.replicas(report, model)


def _shared_facts(report: Report) -> Iterator[tuple[str, str]]:
    if report.timeline:
        yield "timing", wording.timeline(report, report.timeline)
        if events := report.timeline.events[-_MOST_TOLD:]:
            latest = (
                f"{wording.clock(report, e.at)} {e.replica or ''} {e.kind.replace('_', ' ')}"
                for e in events
            )
            told = "; ".join(" ".join(event.split()) for event in latest)
            yield "events", f"{report.timeline.event_count:,} in the fleet. The latest: {told}."
    yield from _cache_facts(report)
    if report.cost:
        yield "cost", wording.cost(report.cost)
    for attainment in report.slos:
        yield "SLO", wording.slo(attainment)
    for spot in report.blind_spots:
        yield "unseen", f"{wording.sentence(spot.missing)} {spot.effect} {spot.turn_on}"


def _cache_facts(report: Report) -> Iterator[tuple[str, str]]:
    if cache := report.cache:
        yield "cache", wording.overall(cache)
        for template in wording.needs_attention(cache)[:_MOST_TOLD]:
            name = f"{wording.template_name(template)} ({wording.template_facts(report, template)})"
            fix = wording.fix((template.drop or template).why) or ""
            yield "template", f"{name}. {wording.template(report, template)} {fix}"
        for row in cache.latency:
            if times := row.ttft_ms or row.total_ms:
                of = f" of {wording.model_name(row.model)}" if len(report.models) > 1 else ""
                levels = " / ".join(
                    duration_or_dash(ms) for ms in (times.p50, times.p95, times.p99)
                )
                measure = "TTFT" if row.ttft_ms else "total time"
                name = {"hit": "hits", "miss": "misses"}[row.cache]
                yield name, f"{row.requests:,}{of}; {measure} P50 / P95 / P99 {levels}"
        if cache.misses:
            yield "reasons", wording.misses(cache)
        if cache.unread_writes:
            yield "writes", wording.unread(cache.unread_writes)
        if cache.chains:
            yield "chains", wording.chains(cache)
    if report.cache_note:
        yield "cache", report.cache_note


def _percentiles(models: Sequence[ModelSection]) -> Table:
    rows = []
    for model in models[:_MOST_ROWS]:
        name = wording.model_name(model.model) if model.model or len(models) > 1 else ""
        for measure in ("total_ms", "ttft_ms", "tpot_ms"):
            if times := getattr(model, measure):
                rows.append(
                    [
                        name,
                        wording.LABELS[measure],
                        *map(duration_or_dash, (times.p50, times.p95, times.p99)),
                    ]
                )
                name = ""
    return _table(["model", "", "P50", "P95", "P99"], rows, _more(models, "model"), names=2)


def _replicas(replicas: Sequence[ReplicaRow]) -> Table:
    rows = [
        [
            row.replica,
            f"{row.requests:,}",
            percent(row.slow_share),
            *map(duration_or_dash, (row.ttft_p50_ms, row.ttft_p95_ms)),
            *(number(n) if n else "-" for n in (row.stream_tokens_per_s, row.output_tokens_per_s)),
        ]
        for row in replicas[:_MOST_ROWS]
    ]
    heads = ["replica", "requests", "slow", "TTFT P50", "TTFT P95", "tokens/s", "all streams"]
    return _table(heads, rows, _more(replicas, "replica"))


def _more(rows: Sequence[object], noun: str) -> str | None:
    left = len(rows) - _MOST_ROWS
    return f"and {counted(left, f'more {noun}')}, in --html and --json" if left > 0 else None


def _table(heads: list[str], rows: list[list[str]], caption: str | None, names: int = 1) -> Table:
    """Without the columns of which nothing is known."""
    table = Table(box=None, pad_edge=False, header_style="dim", caption_justify="left")
    table.caption = caption
    shown = [place for place in range(len(heads)) if any(row[place].strip("-") for row in rows)]
    for place in shown:
        table.add_column(
            heads[place],
            justify="left" if place < names else "right",
            no_wrap=place > 0,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(plain(row[place])) for place in shown))
    return table


def _facts(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", min_width=8, no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in rows:
        table.add_row(name, Text(plain(text)))
    return table


def print_found(found: Found, explain_command: Callable[[str], str]) -> None:
    console = plain_console(soft_wrap=True)
    stops = f" The list stops at {len(found.matches):,}." * (found.count > len(found.matches))
    console.print(plain(found.summary) + stops)
    if not found.matches:
        return
    rows = _found_rows(found)
    headings, *lines = aligned([_HEADINGS, *rows], _NUMBER_COLUMNS)
    indent = " " * (max(len(row[0]) for row in (_HEADINGS, *rows)) + 2)
    console.print(Text("\n" + headings, "dim"))
    for match, line in zip(found.matches, lines, strict=True):
        console.print(line)
        if match.marks or match.cause:
            app = f" (app {plain(match.record.app)})" if match.record.app else ""
            cause = (match.cause or "") + (": " if match.cause and match.marks else "")
            marks = plain(", ".join(match.marks))
            console.print(Text.assemble(indent, (cause, "bold red"), (marks, "yellow"), app))
    command = explain_command(found.matches[0].record.record_id)
    console.print(Text.assemble("\nMore on the first one:\n  ", (plain(command), "bold")))


def _found_rows(found: Found) -> list[tuple[str, ...]]:
    records = [match.record for match in found.matches]
    one_day = len({record.started_at.astimezone(found.zone).date() for record in records}) == 1
    short = one_day and found.searched and (found.searched.end - found.searched.start).days < 1
    return [
        (
            (time_of_day if short else day_and_time)(r.started_at, found.zone),
            *map(duration_or_dash, (r.total_ms, match.lost_ms, r.ttft_ms)),
            "-" if r.output_tokens is None else f"{r.output_tokens:,}",
            plain(r.replica or "-"),
            plain(r.request_id or r.record_id),
        )
        for match, r in zip(found.matches, records, strict=True)
    ]


def print_comparison(result: Comparison, names: tuple[str, str], zone: tzinfo) -> None:
    console = plain_console()
    style = _RESULTS.get(result.verdict, ("", "bold"))[1]
    console.print(Text(_verdict(result), style))
    for warning in result.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), plain(warning)))
    console.print()
    for letter, name, side in zip("AB", names, (result.a, result.b), strict=True):
        console.print(f"{letter}  {plain(name)}: {_side(side, zone)}", soft_wrap=True)
    console.print()
    console.print(_comparison_table(result))
    console.print()
    console.print(Text(" ".join(_footnotes(result)), "dim"))


def _verdict(result: Comparison) -> str:
    def changes(kind: str) -> str:
        return ", ".join(_difference(metric) for metric in result.metrics if metric.result == kind)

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


def _difference(metric: Metric) -> str:
    name, change = _NAMES[metric.name], _change(metric, metric.change)
    if metric.pairs is None:
        return f"{name} {change}"
    slower = f"{metric.slower:,} of {metric.pairs:,} slower"
    return f"{name.partition(',')[0]} {change} for the same request ({slower})"


def _side(side: Side, zone: tzinfo) -> str:
    text = counted(side.requests, "request")
    if side.failed:
        text += f" ({', '.join(f'{count:,} {how}' for how, count in side.failed.items())})"
    if side.first and side.last:
        first, last = side.first.astimezone(zone), side.last.astimezone(zone)
        day = "" if first.date() == last.date() else f"{last:%Y-%m-%d} "
        text += f", {first:%Y-%m-%d %H:%M:%S} to {day}{last:%H:%M:%S %Z}"
    return text


def _comparison_table(result: Comparison) -> Table:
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
