"""Each section in a sentence or two, for both the terminal and the page."""

from tailgate.diagnosis.sections.breakdowns import MixRow, ReplicaRow
from tailgate.diagnosis.sections.change import WORKLOAD, Change, Shift
from tailgate.diagnosis.sections.scatter import Scatter
from tailgate.diagnosis.sections.shape import Histogram
from tailgate.diagnosis.sections.stages import StageComparison
from tailgate.diagnosis.sections.switches import Switch
from tailgate.diagnosis.sections.synthetic import Synthetic
from tailgate.diagnosis.sections.timeline import Timeline
from tailgate.diagnosis.sections.timeouts import LEAST_MINUTES, LEAST_REQUESTS
from tailgate.views.report.contents import Report
from tailgate.views.report.words import LABELS, amount, clock, listed, sentence
from tailgate.views.text import counted, duration, number, percent

_FEW = 0.02
_NOTABLE = 1.25  # a factor
_YES_OR_NO = {
    "retried": ("a retry", "no retry"),
    "stalled": ("a stall", "no stall"),
    "has_tools": ("tools", "no tools"),
    "structured_output": ("structured output", "free output"),
    "stream": ("streaming", "no streaming"),
    "images": ("images", "no images"),
}
_CHANGES = {
    "workload": "The workload changed {}, and the speed did not",
    "speed": "The speed changed {}, and the workload did not",
    "both": "Both the workload and the speed changed {}",
    "time": "The time changed {}, and without token counts nothing says why",
}


def synthetic(section: Synthetic) -> str:
    counts = {
        "load-test request": section.load_requests,
        "warm-up request": section.warmup_requests,
    }
    amounts = listed([counted(count, noun) for noun, count in counts.items() if count])
    if section.left_out:
        sentences = [f"Left out: {amounts}. They still count as load. --with-tests shows them."]
    else:
        sentences = [f"This includes {amounts}."]
    if section.runs:
        sentences.append(
            f"To see one test, pass --run and its name: {listed(section.runs, joint='or')}."
        )
    return " ".join(sentences)


def scatter(section: Scatter) -> str:
    if section.output_token_ms is None:
        return "There are too few requests to fit a healthy line."
    pace = f"the healthy line ({duration(section.output_token_ms)} per token)"
    if not section.above_line:
        return f"No request lies well above {pace}."
    share = percent(section.above_line / section.requests)
    if section.above_line < _FEW * section.requests:
        return f"All but {share} of requests lie near {pace}."
    return f"{share} of requests lie well above {pace}: their length does not explain their time."


def histogram(section: Histogram) -> str:
    if section.shape == "smooth":
        return "One smooth tail, with no separate group of slow requests."
    faster, slower = section.groups
    groups = (
        f"Two groups: {percent(faster.share)} around {duration(faster.p50_ms)}, and "
        f"{percent(slower.share)} around {duration(slower.p50_ms)}."
    )
    if not (switch := section.switch):
        return f"{groups} None of the usual switches separates them."
    return (
        f"{groups} The switch is {_switch(switch)}: {percent(switch.share_of_slower)} of the "
        f"slower group, {percent(switch.share_of_faster)} of the faster."
    )


def _switch(switch: Switch) -> str:
    if switch.name in _YES_OR_NO:
        return _YES_OR_NO[switch.name]["true" not in switch.values]
    if switch.name in ("input_tokens", "output_tokens"):
        return f"length, {int(switch.values[0] or 0):,} {LABELS[switch.name]} or more"
    name = switch.name.removeprefix("label:").replace("finish_reason", "finish reason")
    return f"{name} {listed([value or 'not set' for value in switch.values], joint='or')}"


def stages(section: StageComparison) -> str:
    extra = section.total_ms.slow - section.total_ms.normal
    grown = next((pair for pair in section.stages_ms if pair.name == section.grew_most), None)
    if grown is None:
        return "They took no longer than normal requests."
    growth = grown.slow - grown.normal
    if grown.name == "unsplit":
        text = f"They took {duration(growth)} more, with no first token to divide it"
    else:
        text = f"{LABELS[grown.name].capitalize()} grew most, by {duration(growth)}"
        if extra >= 1.05 * growth:
            text += f" of {duration(extra)} in all"
    forms = {
        "output_tokens": "{} times the output tokens",
        "uncached_tokens": "{} times the uncached input",
        "tpot_ms": "{} times the time per token",
    }
    more = [
        forms[pair.name].format(number(float(f"{pair.slow / pair.normal:.2g}")))
        for pair in section.work
        if pair.name in forms and pair.slow >= _NOTABLE * pair.normal > 0
    ]
    return f"{text}." + (f" They had {listed(more)}." if more else "")


def replicas(rows: list[ReplicaRow]) -> str:
    if len(rows) == 1:
        return "One replica served them all, so there is none to compare it with."
    worst, others = rows[0], rows[1:]
    rest = sum(r.requests for r in others)
    usual = sum(r.slow_share * r.requests for r in others) / rest
    text = f"No replica of the {len(rows)} has clearly more slow requests than the others"
    if _stands_out(worst, usual, rest):
        text = (
            f"On {worst.replica}, {percent(worst.slow_share)} of requests are slow, "
            f"against {percent(usual)} on the others"
        )
    speeds = sorted(round(row.stream_tokens_per_s) for row in rows if row.stream_tokens_per_s)
    if len(speeds) > 1:
        span = f"{speeds[0]} to {speeds[-1]}" if speeds[0] < speeds[-1] else speeds[0]
        text += f". A stream gets {span} tokens per second"
    return f"{text}."


def mix(groups: dict[str, list[MixRow]]) -> str:
    notable = []
    for name, rows in groups.items():
        overall = sum(row.slow_share * row.share for row in rows)
        for row in (row for row in rows if row.share < 1 and overall):
            of_slow = row.slow_share * row.share / overall
            usual = (overall - row.slow_share * row.share) / (1 - row.share)
            if _stands_out(row, usual, row.requests * (1 / row.share - 1)):
                notable.append((of_slow - row.share, name, row, of_slow))
    if not notable:
        return (
            "No app, template or thinking level has clearly more than its share of slow requests."
        )
    # Rounded, so that of an app and its one template the app is always named.
    _, name, row, of_slow = max(notable, key=lambda found: round(found[0], 9))
    return sentence(
        f"{name} {row.value or 'not set'} has {percent(row.share)} of the requests "
        f"and {percent(of_slow)} of the slow ones"
    )


def _stands_out(row: ReplicaRow | MixRow, usual: float, rest: float) -> bool:
    """`usual` is the slow share of the `rest` requests. The smaller group sets what chance does."""
    fewer = min(row.requests, rest)
    by_chance = (max(usual, 1 / fewer) / fewer) ** 0.5
    return bool(row.slow_share >= max(1.5 * usual, usual + 4 * by_chance))


def timeline(report: Report, section: Timeline) -> str:
    whose = "Requests slowed by the system" if section.of == "system_slow" else "Slow requests"
    if section.pattern == "unknown":
        return "There are too few slow requests to tell how they fall in time."
    if section.pattern == "random":
        return f"{whose} come at random, about {percent(section.share)} throughout."
    if section.pattern == "peak_hours":
        return (
            f"{whose} come with the traffic's peaks: {percent(section.busy_share or 0)} in the "
            f"busiest third of the time, {percent(section.quiet_share or 0)} in the quietest."
        )
    text = f"{whose} come in clusters"
    if worst := section.worst:
        share = percent(getattr(worst, section.of) / worst.requests)
        text += f": {share} at {clock(report, worst.at)}, against {percent(section.share)} overall"
    return f"{text}."


def change(report: Report, section: Change) -> str:
    when = f"since {clock(report, section.before.since)}"
    if section.what == "nothing":
        return f"Nothing changed {when}, beyond noise."
    if section.at and section.ended:
        began, ended = clock(report, section.at), clock(report, section.ended)
        when = f"briefly at {began}" if began == ended else f"from {began} to {ended}"
    elif section.at:
        when = f"at {clock(report, section.at)}"
    moved: dict[str, Shift] = {}
    for shift in sorted((s for s in section.shifts if s.changed), key=_size):
        moved[shift.measure] = shift
    # The two that moved most, and of both kinds where both changed.
    work = [shift for name, shift in moved.items() if name in WORKLOAD][::-1]
    speed = [shift for name, shift in moved.items() if name not in WORKLOAD][::-1]
    facts = [
        f"{shift_name(s)} went from {amount(s.measure, s.before)} to {amount(s.measure, s.after)}"
        for s in (work[:1] + speed[:1] if work and speed else (work + speed)[:2])
    ]
    return f"{_CHANGES[section.what].format(when)}: {listed(facts)}."


def _size(shift: Shift) -> float:
    return max(shift.before, shift.after) / max(min(shift.before, shift.after), 1e-9)


def shift_name(shift: Shift) -> str:
    return LABELS[shift.measure] + (f" P{shift.percentile}" if shift.percentile else "")


def timeouts(report: Report) -> str:
    section = report.timeouts
    if report.is_narrowed:
        return "Timeouts apply to every request, so none is suggested for a part of them."
    if section is None:
        return (
            f"A safe timeout takes {LEAST_REQUESTS:,} healthy requests of real users, over at "
            f"least {LEAST_MINUTES} minutes of traffic. This period doesn't show that many."
        )
    text = f"They lie well above the slowest of {number(section.requests)} healthy requests."
    if section.would_cut:
        text += (
            f" They would have cut {counted(section.would_cut, 'request')} that the system slowed."
        )
    if "first_token" not in section.seconds:
        text += " Too few first tokens were timed to suggest a limit for those."
    return text
