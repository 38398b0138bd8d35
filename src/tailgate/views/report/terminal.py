"""The report in a terminal: the verdict, the findings, and a reading of each section."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tailgate.diagnosis.results import Finding
from tailgate.diagnosis.sections.breakdowns import ReplicaRow
from tailgate.diagnosis.sections.model import Details, ModelSection
from tailgate.views.report import cache_readings, objective_readings, readings, words
from tailgate.views.report.contents import Report
from tailgate.views.terminal import plain_console
from tailgate.views.text import counted, duration_or_dash, number, percent, plain

_WIDEST = 100
_MOST_ROWS = 5
_TONES = {"system": "red", "workload": "cyan", "insufficient_data": "yellow"}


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
    text = text.replace(words.TIMES, "x") if not console.encoding.startswith("utf") else text
    print(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def _blocks(report: Report) -> Iterator[RenderableType]:
    counts = [counted(report.requests, "request")]
    if report.is_detailed:
        counts += [f"{report.slow:,} slow", f"{report.failed:,} failed"]
    scope = plain(", ".join(counts) + "; " + "; ".join(words.scope(report)))
    yield Text.assemble(
        (plain(report.headline), f"bold {_TONES[report.verdict]}"), "\n", (scope, "dim")
    )
    if report.synthetic:
        yield _facts([("tests", readings.synthetic(report.synthetic))])
    for place, finding in enumerate(report.findings, start=1):
        yield _finding(report, place, finding)
    if any(model.total_ms for model in report.models):
        yield _percentiles(report.models)
    for model in report.models:
        if model.details and (facts := list(_model_facts(report, model.details))):
            title = words.model_name(model.model) if len(report.models) > 1 else None
            yield _facts([("model", title), *facts] if title else facts)
            if len(model.details.replicas) > 1:
                yield _replicas(model.details.replicas)
    if facts := list(_shared_facts(report)):
        yield _facts(facts)
    if report.timeouts:
        yield Text.assemble(
            ("Suggested timeouts. ", "bold"),
            readings.timeouts(report),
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
    where = ", ".join(" ".join(pair) for pair in words.where(report, finding))
    evidence = finding.evidence + (" Partly estimated." if finding.estimated else "")
    rows = [("where", where), ("when", words.when(report, finding)), ("harm", words.harm(finding))]
    rows += [("evidence", evidence), ("fix", finding.fix)]
    card.add_row(Padding(_facts([row for row in rows if row[1]]), (0, 0, 0, 3)))
    return card


def _model_facts(report: Report, details: Details) -> Iterator[tuple[str, str]]:
    if details.scatter:
        yield "length", readings.scatter(details.scatter)
    if details.histogram:
        yield "shape", readings.histogram(details.histogram)
    if details.ttft_histogram and details.ttft_histogram.switch:
        yield "TTFT", readings.histogram(details.ttft_histogram)
    for stages in details.stages[:1]:
        whose = "slowed by the system" if stages.of == "system_slow" else "slow"
        when = "" if report.times_made_up else " of the same minutes"
        lead = f"{stages.slow_requests:,} {whose}, against normal ones{when}."
        yield "stages", f"{lead} {readings.stages(stages)}"
    if any(len(rows) > 1 for rows in details.mix.values()):
        yield "mix", readings.mix(details.mix)
    if details.change:
        yield "change", readings.change(report, details.change)
    if len(details.replicas) > 1:
        yield "replicas", readings.replicas(details.replicas)


def _shared_facts(report: Report) -> Iterator[tuple[str, str]]:
    if report.timeline:
        yield "timing", readings.timeline(report, report.timeline)
        if events := report.timeline.events[-3:]:
            latest = (
                f"{words.clock(report, e.at)} {e.replica or ''} {e.kind.replace('_', ' ')}"
                for e in events
            )
            told = "; ".join(" ".join(event.split()) for event in latest)
            yield "events", f"{report.timeline.event_count:,} in the fleet. The latest: {told}."
    yield from _cache_facts(report)
    if report.cost:
        yield "cost", objective_readings.cost(report.cost)
    for attainment in report.slos:
        yield "SLO", objective_readings.slo(attainment)
    for spot in report.blind_spots:
        yield "unseen", f"{words.sentence(spot.missing)} {spot.effect} {spot.turn_on}"


def _cache_facts(report: Report) -> Iterator[tuple[str, str]]:
    if cache := report.cache:
        yield "cache", cache_readings.overall(cache)
        for template in cache_readings.needs_attention(cache)[:3]:
            name = f"{words.template_name(template)} ({words.template_facts(report, template)})"
            fix = cache_readings.fix((template.drop or template).why) or ""
            yield "template", f"{name}. {cache_readings.template(report, template)} {fix}"
        for row in cache.latency:
            if times := row.ttft_ms or row.total_ms:
                of = f" of {words.model_name(row.model)}" if len(report.models) > 1 else ""
                levels = " / ".join(
                    duration_or_dash(ms) for ms in (times.p50, times.p95, times.p99)
                )
                measure = "TTFT" if row.ttft_ms else "total time"
                name = {"hit": "hits", "miss": "misses"}[row.cache]
                yield name, f"{row.requests:,}{of}; {measure} P50 / P95 / P99 {levels}"
        if cache.misses:
            yield "reasons", cache_readings.misses(cache)
        if cache.unread_writes:
            yield "writes", cache_readings.unread(cache.unread_writes)
        if cache.chains:
            yield "chains", cache_readings.chains(cache)
    if report.cache_note:
        yield "cache", report.cache_note


def _percentiles(models: Sequence[ModelSection]) -> Table:
    rows = []
    for model in models[:_MOST_ROWS]:
        name = words.model_name(model.model) if model.model or len(models) > 1 else ""
        for measure in ("total_ms", "ttft_ms", "tpot_ms"):
            if times := getattr(model, measure):
                rows.append(
                    [
                        name,
                        words.LABELS[measure],
                        *map(duration_or_dash, (times.p50, times.p95, times.p99)),
                    ]
                )
                name = ""
    return _table(["model", "", "P50", "P95", "P99"], rows, _more(models, "model"), names=2)


def _replicas(replicas: Sequence[ReplicaRow]) -> Table:
    rows = [
        [
            *(
                row.replica,
                f"{row.requests:,}",
                percent(row.slow_share),
                duration_or_dash(row.ttft_p50_ms),
            ),
            duration_or_dash(row.ttft_p95_ms),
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
