"""Times, names and amounts, as both the terminal and the page spell them."""

import math
from datetime import datetime

from tailgate.diagnosis.results import Finding
from tailgate.diagnosis.sections.cache_templates import Template
from tailgate.views.report.contents import Report
from tailgate.views.text import duration, number, percent

VERDICTS = {"system": "System", "workload": "Workload", "insufficient_data": "Too little data"}
LABELS = {
    "gateway": "gateway",
    "admission": "wait for a slot",
    "retries": "failed attempts",
    "queue": "engine queue",
    "first_token": "wait for first token",
    "decode": "decode",
    "client": "wait for the client",
    "finish": "finish",
    "unsplit": "upstream, undivided",
    "total_ms": "total time",
    "ttft_ms": "first token (TTFT)",
    "tpot_ms": "per token (TPOT)",
    "input_tokens": "input tokens",
    "uncached_tokens": "uncached input tokens",
    "output_tokens": "output tokens",
    "inflight": "others on the replica",
    "requests_per_s": "requests per second",
    "slowdown": "time for the same work",
    "miss_share": "cache misses",
    "late_share": "share far slower than the rest",
    "failed_share": "failures",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "total": "total time",
}
_ENGINES = {"vllm": "vLLM", "llamacpp": "llama.cpp", "sglang": "SGLang", None: "engine"}
_NOTICED_GAIN = 0.95
TIMES = "\N{MULTIPLICATION SIGN}"


def amount(measure: str, value: float) -> str:
    if measure.endswith("_ms"):
        return duration(value)
    if measure.endswith("_share"):
        return percent(value)
    return f"{value:.2f}{TIMES}" if measure == "slowdown" else number(value)


def money(value: float) -> str:
    """The prices name no currency."""
    if abs(value) >= 0.1 or not value:
        return f"{value:,.2f}"
    return f"{value:.{1 - math.floor(math.log10(abs(value)))}f}"


def seconds(value: float) -> str:
    """An estimate, so with few digits."""
    if value >= 7200:
        return f"{value / 3600:,.1f} h"
    return f"{value:.0f} s" if 10 <= value < 120 else duration(value * 1000)


def clock(report: Report, moment: datetime) -> str:
    """As exact as the report's period calls for."""
    first, last = ((at or moment).astimezone(report.zone) for at in (report.since, report.until))
    local = moment.astimezone(report.zone)
    day = "" if first.date() == last.date() == local.date() else f"{local.day} {local:%b} "
    brief = (last - first).total_seconds() < 1800
    return day + f"{local:%H:%M:%S}" if brief else day + f"{local:%H:%M}"


def period(report: Report) -> str:
    if report.times_made_up:
        return "times made up, as a log had none"
    if not report.since or not report.until:
        return ""
    first, last = report.since.astimezone(report.zone), report.until.astimezone(report.zone)
    time = "%H:%M:%S" if (last - first).total_seconds() < 1800 else "%H:%M"
    day = "" if first.date() == last.date() else f"{last.day} {last:%b %Y}, "
    return f"{first.day} {first:%b %Y}, {first:{time}} to {day}{last:{time} %Z}"


def scope(report: Report) -> list[str]:
    """What the report is about."""
    filters = dict(report.filters)
    for name in {"since", "until"} & filters.keys():
        at = datetime.fromisoformat(filters[name]).astimezone(report.zone)
        filters[name] = "" if report.requests else f"{at:%Y-%m-%d %H:%M %Z}"
    chosen = [f"{name} {value}" for name, value in filters.items() if value]
    source = report.store or "aggregates only, names replaced"
    return [part for part in (period(report), *chosen, *engines(report), source) if part]


def engines(report: Report) -> list[str]:
    names = (f"{_ENGINES.get(e.engine, e.engine)} {e.version or ''}" for e in report.engines)
    return [listed([name.strip() for name in names])]


def when(report: Report, finding: Finding) -> str:
    if finding.began is None:
        return ""
    began = clock(report, finding.began)
    if finding.ended:
        return f"from {began} to {clock(report, finding.ended)}"
    if "until" in report.filters:
        return f"since {began}, and still going on at the end of the period"
    return f"since {began}, and still going on" if finding.ongoing else f"since {began}"


def harm(finding: Finding) -> str:
    """The time that it cost, and what a fix would gain."""
    sentences = []
    if finding.lost_s:
        sentences.append(f"It cost {seconds(finding.lost_s)} in all.")
    gains = [
        f"{name.upper()} from {duration(gain.now_ms)} to about {rough(gain.without_ms)}"
        for name, gain in (finding.gain or {}).items()
        if gain.without_ms < _NOTICED_GAIN * gain.now_ms
    ]
    if gains:
        sentences.append(f"A fix would take {listed(gains)}.")
    elif finding.gain and finding.lost_s:
        percentiles = listed([name.upper() for name in finding.gain], joint="or")
        sentences.append(f"A fix would hardly move {percentiles} of total time.")
    return " ".join(sentences)


def rough(ms: float) -> str:
    """An estimate, so with two digits."""
    return f"{float(f'{ms / 1000:.2g}'):g} s" if ms >= 1000 else f"{float(f'{ms:.2g}'):g} ms"


def where(report: Report, finding: Finding) -> list[tuple[str, str]]:
    place = finding.where
    named = {name: getattr(place, name) for name in ("replica", "app", "user", "template")}
    if len(report.models) > 1:
        named["model"] = place.model
    parts = [*named.items(), *(place.labels or {}).items()]
    parts.append(("requests with", place.trait))
    if finding.began is None:  # otherwise `when` says it
        times = (("from", place.since), ("to", place.until))
        parts += [(word, clock(report, at)) for word, at in times if at]
    return [(name, value) for name, value in parts if value is not None]


def model_name(model: str | None) -> str:
    return model or "no model named"


def template_name(template: Template) -> str:
    return {None: "no template", "none": "no system prompt"}.get(
        template.template, template.template or ""
    )


def template_facts(report: Report, template: Template) -> str:
    """An ID such as t-3f9c0a17be tells nobody which prompt it is."""
    facts = [f"app {template.app}" if template.app else None, template.model]
    facts.append(f"about {float(f'{template.input_tokens_p50:.2g}'):,.0f} tokens")
    if template.first_seen:
        facts.append(f"seen from {clock(report, template.first_seen)}")
    return ", ".join(fact for fact in facts if fact)


def listed(parts: list[str], most: int = 3, joint: str = "and") -> str:
    if len(parts) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1} more"]
    return f"{', '.join(parts[:-1])} {joint} {parts[-1]}" if len(parts) > 1 else "".join(parts)


def sentence(clause: str) -> str:
    """Only a plain word is capitalised: a clause may begin with a name."""
    word = clause.partition(" ")[0]
    start = clause[0].upper() if word.isalpha() else clause[:1]
    return start + clause[1:] + ("" if clause.endswith(".") else ".")
