"""An inquiry in the terminal. The verdict comes last, where the eye is."""

from collections.abc import Iterator
from datetime import tzinfo

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tailgate.record import Record
from tailgate.views import request_words as words
from tailgate.views.clock import time_of_day
from tailgate.views.request_facts import facts_of, outcome_of
from tailgate.views.request_inquiry import Inquiry
from tailgate.views.request_stages import Waterfall, waterfall_of
from tailgate.views.terminal import plain_console
from tailgate.views.text import duration, plain

_LABEL_WIDTH = 9
_BAR_WIDTH = 32
_STYLES = {"normal": "bold green", "workload": "bold cyan", "system": "bold red"}

Line = tuple[str, str | Text]


def print_inquiry(inquiry: Inquiry, zone: tzinfo) -> None:
    console = plain_console()
    _print_records(console, inquiry, zone)
    for section in (_tries(inquiry, zone), _context(inquiry, zone), _verdict(inquiry, zone)):
        lines = list(section)
        if lines:
            console.print()
        for label, value in lines:
            text = Text(plain(value)) if isinstance(value, str) else value
            # Only a terminal needs folding; elsewhere a sentence stays one line, for grep.
            width = max(20, console.width - _LABEL_WIDTH)
            for number, part in enumerate(
                text.wrap(console, width) if console.is_terminal else [text]
            ):
                lead = (f"{'' if number else label:<{_LABEL_WIDTH}}", "dim")
                console.print(Text.assemble(lead, part), soft_wrap=True)


def _print_records(console: Console, inquiry: Inquiry, zone: tzinfo) -> None:
    records = inquiry.shown
    for number, record in enumerate(records, start=1):
        if number > 1:
            console.print()
        if len(records) > 1:
            console.print(f"Record {number} of {len(records)}")
        console.print(_headline(record), soft_wrap=True)
        console.print()
        is_explained = record.record_id == inquiry.record.record_id
        waterfall = words.waterfall_beside_peers(inquiry) if is_explained else waterfall_of(record)
        if waterfall.steps:
            console.print(_table(waterfall, console.encoding.startswith("utf")))
            console.print()
        for name, value in facts_of(record, zone):
            label = (f"{name:<{_LABEL_WIDTH}}", "dim")
            console.print(Text.assemble(label, plain(value)), soft_wrap=True)


def _headline(record: Record) -> Text:
    return Text.assemble(
        (f"Request {plain(record.request_id or record.record_id)}: ", "bold"),
        (plain(outcome_of(record)), "bold green" if record.outcome == "ok" else "bold red"),
        f", status {record.status}" if record.status else "",
        f", {duration(record.total_ms)}" if record.total_ms is not None else "",
    )


def _table(waterfall: Waterfall, unicode: bool) -> Table:
    compared = any(step.peer for step in waterfall.steps)
    cells = _BAR_WIDTH - 4 * compared
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("stage", no_wrap=True)
    for heading in ("time", "share", "peers")[: 2 + compared]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True, overflow="crop")
    for step in waterfall.steps:
        stage = step.stage
        start = min(round(stage.start_ms / waterfall.total_ms * cells), cells - 1)
        width = min(round(stage.ms / waterfall.total_ms * cells), cells - start)
        block = ("█░" if unicode else "#-")[stage.is_part]
        table.add_row(
            ("  " if stage.is_part else "") + stage.name,
            Text(duration(stage.ms), "bold red" if step.grew else ""),
            f"{stage.ms / waterfall.total_ms:.0%}",
            *[duration(step.peer.ms) if step.peer else ""][:compared],
            Text(" " * start + block * width, "red" if step.grew else "cyan"),
        )
    return table


def _tries(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    if len(inquiry.tries) > 1:
        yield "tries", words.about_tries(inquiry)
        for number, each in enumerate(inquiry.tries, start=1):
            r = each.record
            took = None if r.total_ms is None else f"took {duration(r.total_ms)}"
            parts = (
                outcome_of(r),
                r.status and f"status {r.status}",
                took,
                words.about_pause(each),
            )
            said = ", ".join(part for part in parts if part)
            yield "", f"{number}. {time_of_day(r.started_at, zone)} {said}"
    if choice := words.about_choice(inquiry):
        yield "", choice


def _context(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    yield "peers", words.about_peers(inquiry)
    if client := words.about_client(inquiry):
        yield "client", client
    prompts = inquiry.neighbours.long_prompts if inquiry.neighbours else []
    beside = [*words.about_neighbours(inquiry)]
    beside += [f"{words.about_long_prompt(p)} (record {p.record_id})" for p in prompts]
    for label, sentences in (("beside", beside), ("fleet", words.about_events(inquiry, zone))):
        for number, sentence in enumerate(sentences):
            yield "" if number else label, sentence


def _verdict(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    said = inquiry.explanation
    for spot in said.blind_spots:
        yield "unknown", words.about_blind_spot(spot)
    style = _STYLES.get(said.verdict, "bold")
    yield "verdict", Text(said.verdict, style)
    yield "", Text(plain(said.headline), "bold")
    for number, part in enumerate(words.parts_of(said)):
        yield "" if number else "time", f"{duration(part.ms):>9} {part.share:>4.0%}  {part.name}"
    for finding in said.findings:
        estimated = " (estimated)" if finding.estimated else ""
        yield (
            "cause",
            Text.assemble((finding.cause, "bold"), estimated, ": ", plain(finding.summary)),
        )
        if when := words.about_fault(finding, zone):
            yield "when", when
        yield "evidence", finding.evidence
        yield "fix", finding.fix
