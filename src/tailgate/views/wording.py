"""A report and an incident in words, which the terminal and the pages share."""

import math
from datetime import datetime, timedelta, tzinfo

from tailgate.diagnosis.results import Finding
from tailgate.record import Incident
from tailgate.report.cache import (
    UNAVOIDABLE,
    Cache,
    Chains,
    Drop,
    Misses,
    Template,
    UnreadWrites,
    Why,
)
from tailgate.report.contents import ModelSection, Report, Sample
from tailgate.report.latency import Histogram, MixRow, ReplicaRow, Scatter, StageComparison, Switch
from tailgate.report.measures import Attainment, Cost, Synthetic
from tailgate.report.trends import (
    LEAST_MINUTES,
    TIMEOUT_REQUESTS,
    WORKLOAD,
    Change,
    Shift,
    Timeline,
)
from tailgate.text import counted, describe_change, duration, number, percent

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
_REASONS = {
    "first_seen": ("the content was new", None),
    "too_short": ("the prompt is under the minimum that is cached", None),
    "never_caches": ("this model or engine never hits", "Turn on prefix caching."),
    "prefix_changed": ("the prefix changed", "Move what changes to the end of the prompt."),
    "no_breakpoint": (
        "no cache_control marker covers the prefix",
        "Put cache_control on the last block that repeats.",
    ),
    "expired": ("the prefix was idle past its TTL", "Reuse it sooner, or ask for a longer TTL."),
    "evicted": ("the prefix was evicted", "Add KV memory or replicas."),
    "replica_restarted": ("the replica restarted", "Give the pool a warmup file."),
    "other_replica": (
        "the prefix was warm on another machine",
        "Route with policy: prefix. At a provider, split a hot prefix with a cache key.",
    ),
    "unknown": (
        "the same bytes were sent and nothing explains it",
        "Check whether the chat template writes a date or rewrites earlier turns.",
    ),
}
_PATTERNS = {
    "one_edit": "the prefix was edited once",
    "every_call": "the prefix changes on every call",
    "recurring": "the prefix changes again and again",
}
TIMES = "\N{MULTIPLICATION SIGN}"

_NOTICED_GAIN = 0.95  # of a percentile
_FEW = 0.02  # of the requests
_NEARLY_ALL = 0.95
_NOTABLE = 1.25  # a factor
_CLEARLY_MORE, _BEYOND_CHANCE = 1.5, 4  # a factor, and standard errors
_A_LARGE_COUNT = 100_000
_OFTEN_MISSES, _OFTEN_SHARE = 15, 0.1
_SECONDS_MATTER_UNDER = timedelta(minutes=30)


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
    brief = last - first < _SECONDS_MATTER_UNDER
    return day + f"{local:%H:%M:%S}" if brief else day + f"{local:%H:%M}"


def period(report: Report) -> str:
    if report.times_made_up:
        return "times made up, as a log had none"
    if not report.since or not report.until:
        return ""
    first, last = report.since.astimezone(report.zone), report.until.astimezone(report.zone)
    time = "%H:%M:%S" if last - first < _SECONDS_MATTER_UNDER else "%H:%M"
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
    return [part for part in (period(report), *chosen, _engines(report), source) if part]


def _engines(report: Report) -> str:
    names = (f"{_ENGINES.get(e.engine, e.engine)} {e.version or ''}" for e in report.engines)
    return listed([name.strip() for name in names])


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


def sample(section: Sample) -> str:
    """A count N from the sample is right within 2 * sqrt(N / share), nineteen times in twenty."""
    error = percent(2 / math.sqrt(_A_LARGE_COUNT * section.share))
    slos = "SLOs, " if section.slos_are_exact else ""
    return (
        f"This period is large. The findings, the timeline, cost, {slos}and the counts by model, "
        "replica and app are of all requests, and each model's percentiles are within "
        f"{section.percentile_error:.1%}. The other figures come from a random "
        f"{percent(section.share)} of the requests: a count of {_A_LARGE_COUNT:,} there is within "
        f"{error}, and one of {_A_LARGE_COUNT // 100:,} within ten times that. Chains and unread "
        "cache writes are of the latest requests. A shorter period is exact."
    )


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
        if growth <= _NEARLY_ALL * extra:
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


def replica_faults(report: Report, model: ModelSection) -> dict[str, Finding]:
    """The worst finding on each replica. A share of slow requests alone may be chance."""
    return {
        finding.where.replica: finding
        for finding in reversed(report.findings)
        if finding.kind == "system"
        and finding.where.replica is not None
        and finding.where.model in (None, model.model)
    }


def replica_rows(report: Report, model: ModelSection) -> list[ReplicaRow]:
    """Those at fault first, then by name, so that no healthy one heads the list by chance."""
    faults, rows = replica_faults(report, model), model.details.replicas if model.details else []
    return sorted(rows, key=lambda row: (row.replica not in faults, row.replica))


def replicas(report: Report, model: ModelSection) -> str:
    rows, faults = replica_rows(report, model), replica_faults(report, model)
    if len(rows) == 1:
        return "One replica served them all, so there is none to compare it with."
    told = [fault(report, faults[row.replica]) for row in rows if row.replica in faults]
    if not told:
        return f"No finding points at one of these {len(rows)} replicas."
    return f"{' '.join(told[:3])} The columns are of the whole period."


def fault(report: Report, finding: Finding) -> str:
    return sentence(", ".join(filter(None, (finding.summary, when(report, finding)))))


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


def _stands_out(row: MixRow, usual: float, rest: float) -> bool:
    """Against the `usual` slow share of the `rest`. Chance is judged by the smaller group."""
    fewer = min(row.requests, rest)
    by_chance = (max(usual, 1 / fewer) / fewer) ** 0.5
    return bool(row.slow_share >= max(_CLEARLY_MORE * usual, usual + _BEYOND_CHANCE * by_chance))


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
            f"A safe timeout takes {TIMEOUT_REQUESTS:,} healthy requests of real users, over at "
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


def overall(section: Cache) -> str:
    dropped = sum(bool(template.drop) for template in section.templates)
    drops = f"{dropped} templates fell below their own baselines"
    if dropped < 2:
        drops = f"{'One' if dropped else 'No'} template fell below its own baseline"
    rates = (
        f"{percent(section.hit_rate)} of input tokens were cached, and "
        f"{percent(section.hit_share)} of requests hit."
    )
    untimed = section.templates and not section.templates[0].first_seen
    return rates if untimed else f"{rates} {drops}."


def needs_attention(section: Cache) -> list[Template]:
    """Those that dropped, and those that often miss for a reason that has a fix."""

    def often(template: Template) -> bool:
        fixable = template.misses * template.why.share if template.why and fix(template.why) else 0
        return fixable >= max(_OFTEN_MISSES, _OFTEN_SHARE * template.requests)

    return [template for template in section.templates if template.drop or often(template)]


def template(report: Report, section: Template) -> str:
    text = f"Hit rate {percent(section.hit_rate)}."
    if drop := section.drop:
        until = f", until {clock(report, drop.until)}" if drop.until else ""
        text = (
            f"Hit rate fell from {percent(drop.baseline)} to {percent(drop.hit_rate)} "
            f"at {clock(report, drop.since)}{until}."
        )
    misses = drop or section
    if misses.why and misses.why.share >= _NEARLY_ALL:
        text += f" {sentence(why(misses.why))}"
    elif misses.why:
        text += f" In {percent(misses.why.share)} of misses {why(misses.why)}."
    return text + (f" That cost {lost(misses)}." if lost(misses) else "")


def why(found: Why) -> str:
    text = _PATTERNS[found.pattern] if found.pattern else reason(found.reason)
    if found.changed_part:
        text += f" ({describe_change(found.changed_part, found.changed_offset)})"
    return text


def reason(name: str | None) -> str:
    return _REASONS.get(name or "", ("no reason is known", None))[0]


def fix(found: Why | None) -> str | None:
    if found is None or found.pattern == "one_edit":
        return None
    return _REASONS.get(found.reason, ("", None))[1]


def lost(misses: Drop | Template | Misses) -> str:
    parts = [f"about {seconds(misses.lost_s)} of waiting"] if misses.lost_s else []
    return listed(parts + ([f"{money(misses.lost_money)} in charges"] if misses.lost_money else []))


def latency(section: Cache) -> str:
    if len(section.latency) > 1 and section.latency[0].model == section.latency[1].model:
        hit, miss = (row.ttft_ms and row.ttft_ms.p50 for row in section.latency[:2])
        if hit and miss:
            return f"The first token takes {duration(hit)} on a hit and {duration(miss)} on a miss."
    return "A hit is a request with at least half of its input cached."


def misses(section: Cache) -> str:
    fixable = [row for row in section.misses if row.reason and row.reason not in UNAVOIDABLE]
    if not fixable:
        known = all(row.reason for row in section.misses)
        return "No miss could have been avoided." if known else "The records give no reasons."
    top = max(fixable, key=lambda row: (row.lost_s or 0, row.misses))
    cost = f", which cost {lost(top)}" if lost(top) else ""
    return f"In {counted(top.misses, 'miss', 'misses')} {reason(top.reason)}{cost}."


def unread(section: UnreadWrites) -> str:
    if not section.unread:
        return f"All {section.writes:,} cache writes were read again."
    text = f"{section.unread:,} of {counted(section.writes, 'cache write')} went unread"
    if section.unread_tokens:
        text += f": {section.unread_tokens:,} tokens"
    if section.wasted_money:
        text += f", at a premium of {money(section.wasted_money)}"
    return text + (f". Most came from {section.template}." if section.template else ".")


def chain_length(chains: Chains) -> str:
    return f"{chains.least_calls} " + (
        f"to {chains.most_calls}" if chains.most_calls else "or more"
    )


def chains(section: Cache) -> str:
    if not section.chains:
        return "Too few sessions have several calls. Send x-session-id with each call of a chain."
    usual = max(section.chains, key=lambda row: row.sessions * row.least_calls)
    return (
        f"Of the sessions with {chain_length(usual)} calls, {percent(usual.later_cold)} meet a "
        "cold call after their first."
    )


def cost(section: Cost) -> str:
    if not section.models:
        return "No request has both a price and the token counts that it needs."
    text = f"These requests cost {money(section.total)}"
    if (saved := section.saved_by_cache) and saved > 0:
        text += f"; caching saved {money(saved)}, or {percent(saved / (saved + section.total))}"
    elif saved:
        text += f"; caching added {money(-saved)}, as writes cost more than reads saved"
    if section.unpriced_requests:
        text += f". Left out: {section.unpriced_requests:,} without a price or token counts"
    return f"{text}."


def attained(section: Attainment) -> str:
    """With enough digits to tell it from the target."""
    return f"{int(section.attainment * 10_000 + 1e-9) / 100:g}%"


def limits(section: Attainment) -> str:
    kept = [f"{LABELS[name]} {duration(ms)}" for name, ms in section.limits_ms.items()]
    return ", ".join(kept) or "no failure"


def slo(section: Attainment) -> str:
    state = "kept" if section.attainment >= section.target else "missed"
    text = (
        f"{section.request_class} {state} its SLO: {attained(section)} against a target of "
        f"{section.target * 100:g}%, with {section.budget_used:,.0%} of the error budget used"
    )
    if section.missed_by:
        top = max(section.missed_by, key=lambda name: section.missed_by[name])
        text += ". Most misses " + ("failed" if top == "failed" else f"are on {LABELS[top]}")
    return sentence(text)


def moment(at: datetime, zone: tzinfo, now: datetime) -> str:
    local = at.astimezone(zone)
    is_today = local.date() == now.astimezone(zone).date()
    return f"{local:%H:%M}" if is_today else f"{local.day} {local:%b %H:%M}"


def lasted(length: timedelta) -> str:
    total_s = max(length.total_seconds(), 1)
    for unit, unit_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if total_s >= 2 * unit_s:
            return f"{total_s / unit_s:.0f} {unit}"
    return f"{total_s:.0f} s"


def incident_headline(incident: Incident, zone: tzinfo, now: datetime, is_watched: bool) -> str:
    began, end = moment(incident.began, zone, now), incident.ended or incident.closed_at
    if end:
        return sentence(f"{incident.summary}, for {lasted(end - incident.began)} from {began}")
    going_on = "still going on" if is_watched else "not over when last seen"
    return sentence(f"{incident.summary}, since {began}, {going_on}")


def incident_gain(incident: Incident) -> str:
    """The highest percentile that a fix brings down, if there is one."""
    for name, gain in sorted((incident.gain or {}).items(), reverse=True):
        if gain["without_ms"] < _NOTICED_GAIN * gain["now_ms"]:
            change = f"from {rough(gain['now_ms'])} to about {rough(gain['without_ms'])}"
            falls = "would have fallen" if incident.ended or incident.closed_at else "falls"
            return f"Without the fault, {name.upper()} {falls} {change}."
    return ""


def incident_harm(incident: Incident) -> str:
    lost = f", which lost {seconds(incident.lost_s)} in all" if incident.lost_s else ""
    return f"{counted(incident.requests, 'request')} harmed{lost}"


def incident_place(incident: Incident) -> dict[str, str]:
    named = {name: getattr(incident, name) for name in ("model", "replica", "app")}
    place = named | incident.place | (incident.place.get("labels") or {})
    return {name: value for name, value in place.items() if isinstance(value, str)}
