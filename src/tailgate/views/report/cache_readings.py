"""The cache section in words."""

from tailgate.diagnosis.sections.cache import Cache, Chains
from tailgate.diagnosis.sections.cache_misses import UNAVOIDABLE, Misses, Why
from tailgate.diagnosis.sections.cache_templates import Drop, Template
from tailgate.diagnosis.sections.cache_writes import UnreadWrites
from tailgate.views.report.contents import Report
from tailgate.views.report.words import clock, listed, money, seconds, sentence
from tailgate.views.text import counted, describe_change, duration, percent

_OFTEN_MISSES, _OFTEN_SHARE = 15, 0.1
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
    if misses.why and misses.why.share >= 0.95:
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
