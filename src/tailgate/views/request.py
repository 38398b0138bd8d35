"""An inquiry in words: first the sentences that its page shares, then the terminal's layout.

In the terminal the verdict comes last, because that is where the eye is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from itertools import accumulate

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tailgate.diagnosis.results import BlindSpot, Explanation, Finding, is_made_up
from tailgate.record import Record
from tailgate.report.find import time_of_day
from tailgate.report.request import (
    Inquiry,
    LongPrompt,
    Run,
    Step,
    Try,
    Waterfall,
    ms_between,
    waterfall_of,
)
from tailgate.text import counted, describe_change, duration, duration_or_dash, plain
from tailgate.times import zone_name
from tailgate.views.terminal import plain_console

SHOWN_GAP = 0.005  # of a run's time, from which a gap between calls gets a row
_WORTH_A_LINE = 0.02  # of a request's time
_NARROWEST = 20
_LABEL_WIDTH = 9
_BAR_WIDTH, _RUN_BAR_WIDTH = 28, 24
_STYLES = {"normal": "bold green", "workload": "bold cyan", "system": "bold red"}

Line = tuple[str, str | Text]


def facts_of(record: Record, zone: tzinfo) -> list[tuple[str, str]]:
    return [(name, value) for name, value in _facts(record, zone) if value]


def outcome_of(record: Record) -> str:
    explained = record.error_reason not in (None, "", record.outcome)
    return record.outcome + (f" ({record.error_reason})" if explained else "")


def _listed(*parts: tuple[str, object]) -> str:
    return ", ".join(form.format(value) for form, value in parts if value is not None)


def _time(ms: float | None) -> str | None:
    return None if ms is None else duration(ms)


def _cache(record: Record) -> str:
    if record.miss_reason is None:
        return record.cache if record.cache in ("hit", "miss") else ""
    where = record.changed_part and describe_change(record.changed_part, record.changed_offset)
    result = "miss" if record.cache == "miss" else "miss, by its fingerprints"
    return f"{result}: {record.miss_reason}" + (f" ({where})" if where else "")


def _facts(r: Record, zone: tzinfo) -> Iterator[tuple[str, str]]:
    started = f"{r.started_at.astimezone(zone):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    yield "started", "" if is_made_up(r.started_at) else f"{started} {zone_name(zone)}"
    labels = ", ".join(f"{name}={value}" for name, value in (r.replica_labels or {}).items())
    yield (
        "served",
        _listed(("model {}", r.model), ("replica {}", r.replica), ("pool {}", r.pool))
        + (f" ({labels})" if labels else ""),
    )
    yield (
        "asked",
        _listed(
            ("{}", r.dialect),
            ("{}", {True: "streamed", False: "not streamed", None: None}[r.stream]),
            ("app {}", r.app),
            ("template {}", r.template),
            ("thinking {}", r.thinking),
            ("max_tokens {}", r.max_tokens),
            ("client retry {}", r.client_retry or None),
        ),
    )
    yield (
        "tokens",
        _listed(
            ("{} in", r.input_tokens),
            ("{} cached", r.cached_tokens),
            ("{} out", r.output_tokens),
            ("{} reasoning", r.reasoning_tokens or None),
            ("finish reason {}", r.finish_reason),
        ),
    )
    yield "cache", _cache(r)
    yield (
        "pace",
        _listed(
            ("first token (TTFT) {}", _time(r.ttft_ms)),
            ("per token (TPOT) {}", _time(r.tpot_ms)),
            ("longest gap {}", _time(r.max_gap_ms)),
        ),
    )
    yield (
        "delays",
        _listed(
            ("stalls: {}", r.stalls or None),
            ("{} of hidden reasoning or tool calls", _time(r.held_ms or None)),
            ("{} held up by the client", _time(r.client_blocked_ms or None)),
        ),
    )
    for failed in r.failed_attempts or ():
        yield "failed", f"{failed.replica}: {failed.reason} after {duration(failed.ms)}"
    yield (
        "load",
        _listed(
            ("{} other requests on the replica", r.inflight),
            ("limit {}", r.limit and f"{r.limit} (mode {r.mode})"),
            ("engine running {}", r.engine_running),
            ("waiting {}", r.engine_waiting),
            ("KV cache {:.0%}", r.kv_usage),
            ("GPU {:.0%}", r.gpu_usage),
            ("preemptions {}", r.replica_preemptions or None),
            ("gateway loop lag {}", _time(r.loop_lag_ms)),
        ),
    )
    yield "record", r.record_id
    yield "trace", r.trace_id or ""
    yield "upstream", r.upstream_request_id or ""


@dataclass(frozen=True)
class Part:
    """Of a request's total time."""

    name: str
    ms: float
    start: float  # the shares of the parts before it
    share: float


def parts_of(said: Explanation) -> list[Part]:
    """The healthy time and each cause's claim. Empty if no cause has a claim worth a line."""
    total_ms = (said.healthy_ms or 0) + sum(said.claims_ms.values())
    claims = {name: ms for name, ms in said.claims_ms.items() if ms >= _WORTH_A_LINE * total_ms}
    if not claims or said.verdict != "system":
        return []
    times = {"healthy" if said.expected_ms else "the rest": said.healthy_ms or 0, **claims}
    if (small_ms := total_ms - sum(times.values())) >= _WORTH_A_LINE * total_ms / 2:
        times["smaller causes"] = small_ms
    starts = accumulate(times.values(), initial=0.0)
    return [
        Part(name, ms, start_ms / total_ms, ms / total_ms)
        for (name, ms), start_ms in zip(times.items(), starts, strict=False)
    ]


def about_fault(finding: Finding, zone: tzinfo) -> str | None:
    """When the fault that the request is part of began and ended."""
    if finding.began is None or finding.requests == 1:
        return None
    began = time_of_day(finding.began, zone)
    if finding.ended:
        return f"from {began} to {time_of_day(finding.ended, zone)}"
    return f"since {began}, and not over when this request ended"


def waterfall_beside_peers(inquiry: Inquiry) -> Waterfall:
    peer = inquiry.peers.median if inquiry.peers else None
    outside_ms = None if inquiry.client_timed == "run" else inquiry.outside_ms
    return waterfall_of(inquiry.record, peer, outside_ms)


def about_peers(inquiry: Inquiry) -> str:
    peers = inquiry.peers
    if peers is None:
        return "no other request of this model to compare with"
    return f"{duration(peers.median.total_ms or 0)} in all, {peers.description}"


def about_client(inquiry: Inquiry) -> str | None:
    if inquiry.client_ms is None:
        return None
    seen, outside_ms = duration(inquiry.client_ms), inquiry.outside_ms
    if outside_ms is None:
        return f"measured {seen}, but the record has no total time to set beside that"
    inside = duration(inquiry.client_ms - outside_ms)
    if inquiry.client_timed == "run":
        if outside_ms <= 0:
            return (
                f"measured {seen}, which is read as the time of several calls. The whole run spans "
                f"{inside}, so nothing is blamed on the way to the client"
            )
        return (
            f"measured {seen}, which is read as the whole run. Its calls span {inside}; the other "
            f"{duration(outside_ms)} came before the first or after the last, in the agent's own "
            "code, its tools or the network"
        )
    if outside_ms < 0:
        return (
            f"measured {seen}, which is less than the gateway's own {inside}, so it is left out. "
            "It may be in seconds, or the time to the first token, or the client gave up early"
        )
    parts = f"measured {seen}: {inside} as the gateway saw it, and {duration(outside_ms)} outside"
    if inquiry.run:
        parts += ". That is read as this call alone, and not the whole run"
    if inquiry.tries[1:] and inquiry.client_timed == "call":
        own_ms = (inquiry.record.total_ms or 0) + outside_ms
        return f"{parts}. The verdict leaves out the other tries, and so takes {duration(own_ms)}"
    return parts


def about_run(run: Run) -> str:
    text = f"{counted(len(run.steps), 'call')} in {duration(run.total_ms)}"
    if run.between_ms:
        text += (
            f": {duration(run.total_ms - run.between_ms)} in calls and {duration(run.between_ms)} "
            "between them, in the agent's own code and tools"
        )
    if harmed := [step.lost_ms for step in run.steps if step.lost_ms]:
        text += f". {len(harmed):,} of the calls lost {duration(sum(harmed))} to faults"
    if len(run.shown) < len(run.steps):
        text += f". Only the {len(run.shown)} that cost most are shown"
    return text


def about_step(step: Step) -> str:
    failure = step.record.outcome != "ok" and outcome_of(step.record)
    lost = step.lost_ms and f"lost {duration(step.lost_ms)}"
    retry = step.record.client_retry and f"client retry {step.record.client_retry}"
    return ", ".join(part for part in (step.cause, lost, failure, retry) if part) or "normal"


def about_tries(inquiry: Inquiry) -> str:
    retries = counted(len(inquiry.tries) - 1, "client retry", "client retries")
    return f"{retries}; the user waited {duration(inquiry.waited_ms)} in all"


def about_pause(each: Try) -> str:
    if each.pause_ms is None:
        return ""
    if each.pause_ms < 0:
        return f"sent {duration(-each.pause_ms)} before the previous try ended"
    return f"sent {duration(each.pause_ms)} after the previous try ended"


def separate_records(inquiry: Inquiry) -> list[Record]:
    """Those that share the ID, but are no try of the same call."""
    tries = {each.record.record_id for each in inquiry.tries}
    return [record for record in inquiry.shown if record.record_id not in tries]


def about_choice(inquiry: Inquiry) -> str | None:
    """Why the verdict is for this record, where there were several."""
    ids = [each.record.record_id for each in inquiry.tries]
    place = f"try {ids.index(inquiry.record.record_id) + 1} of {len(ids)}"
    if inquiry.run and not separate_records(inquiry):
        steps = [step.record.record_id for step in inquiry.run.steps]
        number = steps.index(inquiry.record.record_id) + 1
        worst = ", which fared worst" if len(inquiry.records) > len(ids) else ""
        return f"This is about call {number} of the run's {len(steps):,}{worst}."
    if separate_records(inquiry):
        name = inquiry.record.request_id
        if not name or any(other.request_id == name for other in separate_records(inquiry)):
            name = f"record {inquiry.record.record_id}"
        shown, count = len(inquiry.shown), len(inquiry.records)
        return (
            f"The ID is shared by separate requests. This is about the one that fared worst: {name}"
            + (f", {place}." if ids[1:] else ".")
            + (f" Only {shown} of its {count:,} records are shown." if shown < count else "")
        )
    if ids[1:]:
        return f"This is about {place}" + (", which cost the most." if inquiry.records[1:] else ".")
    return None


def about_neighbours(inquiry: Inquiry) -> Iterator[str]:
    near = inquiry.neighbours
    if near is None:
        return
    if near.requests:
        yield (
            f"{counted(near.requests, 'other request')} on this replica, at most "
            f"{near.most_at_once:,} at once; {near.slow:,} too slow for their work"
        )
    else:
        yield "no other recorded request on this replica"
    if near.elsewhere:
        yield (
            f"{counted(near.elsewhere, 'request')} on the model's other replicas; "
            f"{near.slow_elsewhere:,} too slow for their work"
        )
    if near.long_prompt_count > len(near.long_prompts):
        yield f"{near.long_prompt_count:,} long prompts, of which these are the longest"


def about_long_prompt(prompt: LongPrompt) -> str:
    app = f" from app {prompt.app}" if prompt.app else ""
    tokens = f"{prompt.uncached_tokens:,} uncached tokens"
    return f"a long prompt{app}, {tokens}, {_relative(prompt.at_ms)}"


def about_events(inquiry: Inquiry, zone: tzinfo) -> Iterator[str]:
    for event in inquiry.events:
        what = " ".join(filter(None, (event.replica, event.kind.replace("_", " "))))
        when = _relative(ms_between(inquiry.record.started_at, event.at))
        why = f": {event.reason}" if event.reason else ""
        yield f"{what} at {time_of_day(event.at, zone)}, {when}{why}"


def about_blind_spot(spot: BlindSpot) -> str:
    return f"The records lack {spot.missing}. {spot.effect} {spot.turn_on}"


def _relative(ms: float) -> str:
    return f"{duration(abs(ms))} {'before' if ms < 0 else 'after'} this request began"


def print_inquiry(inquiry: Inquiry, zone: tzinfo) -> None:
    console = plain_console()
    if inquiry.run:
        console.print(Text.assemble(("Run: ", "bold"), about_run(inquiry.run), "\n"))
        console.print(_run_table(console, inquiry.run, inquiry.record))
        console.print()
    _print_records(console, inquiry, zone)
    for section in (_tries(inquiry, zone), _context(inquiry, zone), _verdict(inquiry, zone)):
        lines = list(section)
        if lines:
            console.print()
        for label, value in lines:
            text = Text(plain(value)) if isinstance(value, str) else value
            # Only a terminal needs folding; elsewhere a sentence stays one line, for grep.
            width = max(_NARROWEST, console.width - _LABEL_WIDTH)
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
        waterfall = waterfall_beside_peers(inquiry) if is_explained else waterfall_of(record)
        if waterfall.rows:
            console.print(_stage_table(console, waterfall))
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


def _run_table(console: Console, run: Run, explained: Record) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("call", "at", "time"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True, overflow="crop")
    table.add_column("cause")
    cells, whole_ms = _RUN_BAR_WIDTH, run.total_ms or 1
    for step in run.shown:
        if step.gap_ms >= SHOWN_GAP * whole_ms:
            gap = _bar(console, step.start_ms - step.gap_ms, step.gap_ms, whole_ms, cells, True)
            table.add_row("", "", duration(step.gap_ms), gap, "between calls", style="dim")
        took_ms, colour = step.record.total_ms, "red" if step.lost_ms else "cyan"
        bar = _bar(console, step.start_ms, max(took_ms or 0, whole_ms / cells), whole_ms, cells)
        table.add_row(
            "> " * (step.record.record_id == explained.record_id) + str(step.number),
            f"{step.start_ms / 1000:.1f} s",
            duration_or_dash(took_ms),
            Text(bar, colour),
            plain(about_step(step)),
        )
    return table


def _stage_table(console: Console, waterfall: Waterfall) -> Table:
    compared = any(row.peer for row in waterfall.rows)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("stage", no_wrap=True)
    for heading in ("time", "share", "peers")[: 2 + compared]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True, overflow="crop")
    for row in waterfall.rows:
        stage = row.stage
        bar = _bar(console, stage.start_ms, stage.ms, waterfall.total_ms, _BAR_WIDTH, stage.is_part)
        table.add_row(
            ("  " if stage.is_part else "") + stage.name,
            Text(duration(stage.ms), "bold red" if row.grew else ""),
            f"{stage.ms / waterfall.total_ms:.0%}",
            *[duration(row.peer.ms) if row.peer else ""][:compared],
            Text(bar, "red" if row.grew else "cyan"),
        )
    return table


def _bar(
    console: Console, start_ms: float, ms: float, whole_ms: float, cells: int, faint: bool = False
) -> str:
    start = min(round(start_ms / whole_ms * cells), cells - 1)
    width = min(round(ms / whole_ms * cells), cells - start)
    return " " * start + ("█░" if console.encoding.startswith("utf") else "#-")[faint] * width


def _tries(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    if len(inquiry.tries) > 1:
        yield "tries", about_tries(inquiry)
        for number, each in enumerate(inquiry.tries, start=1):
            r = each.record
            took = None if r.total_ms is None else f"took {duration(r.total_ms)}"
            parts = (
                outcome_of(r),
                r.status and f"status {r.status}",
                took,
                about_pause(each),
            )
            said = ", ".join(part for part in parts if part)
            yield "", f"{number}. {time_of_day(r.started_at, zone)} {said}"
    if choice := about_choice(inquiry):
        yield "", choice


def _context(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    yield "peers", about_peers(inquiry)
    if client := about_client(inquiry):
        yield "client", client
    prompts = inquiry.neighbours.long_prompts if inquiry.neighbours else []
    beside = [*about_neighbours(inquiry)]
    beside += [f"{about_long_prompt(p)} (record {p.record_id})" for p in prompts]
    for label, sentences in (("beside", beside), ("fleet", about_events(inquiry, zone))):
        for number, sentence in enumerate(sentences):
            yield "" if number else label, sentence


def _verdict(inquiry: Inquiry, zone: tzinfo) -> Iterator[Line]:
    said = inquiry.explanation
    for spot in said.blind_spots:
        yield "unknown", about_blind_spot(spot)
    style = _STYLES.get(said.verdict, "bold")
    yield "verdict", Text(said.verdict, style)
    yield "", Text(plain(said.headline), "bold")
    for number, part in enumerate(parts_of(said)):
        yield "" if number else "time", f"{duration(part.ms):>9} {part.share:>4.0%}  {part.name}"
    for finding in said.findings:
        estimated = " (estimated)" if finding.estimated else ""
        yield (
            "cause",
            Text.assemble((finding.cause, "bold"), estimated, ": ", plain(finding.summary)),
        )
        if when := about_fault(finding, zone):
            yield "when", when
        yield "evidence", finding.evidence
        yield "fix", finding.fix
