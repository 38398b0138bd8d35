"""Which stored record an engine's span belongs to. A trace may hold many requests and attempts."""

import re
from collections import Counter
from collections.abc import Sequence

from tailgate.record import Record

_CLOCK_SKEW_S = 0.25
_ENGINE_PREFIX = re.compile(r"^(?:chatcmpl|cmpl|embd|resp|msg)[-_]")


def pair_up(spans: Sequence[Record], stored: Sequence[Record]) -> list[tuple[Record, Record]]:
    """(span, record) for those of one trace that can only be each other's."""
    by_id = {span.record_id: [r for r in stored if _names_final(span, r)] for span in spans}
    claimed = {record.record_id for found in by_id.values() if len(found) == 1 for record in found}
    free = [record for record in stored if record.record_id not in claimed]
    pairs = []
    for span in spans:
        found = by_id[span.record_id]
        if not found and any(_names_any_attempt(span, record) for record in stored):
            continue  # an attempt that failed, whose times are not the record's
        if len(found) != 1:
            found = [record for record in found or free if _during_final(span, record)]
        if not found and len(spans) == len(stored) == 1 and _could_be(span, stored[0]):
            found = list(stored)
        if len(found) == 1:
            pairs.append((span, found[0]))
    suitors = Counter(record.record_id for _, record in pairs)
    return [(span, record) for span, record in pairs if suitors[record.record_id] == 1]


def _sent_ids(span: Record) -> set[str]:
    """vLLM wraps the ID it was sent, and numbers the prompts of a completions call."""
    whole = span.upstream_request_id or ""
    forms = {whole, _ENGINE_PREFIX.sub("", whole)}
    return forms | {form.removesuffix("-0") for form in forms if whole.startswith(("cmpl", "embd"))}


def _names_final(span: Record, record: Record) -> bool:
    earlier = max((record.attempts or 1) - 1, 0)
    names = {record.upstream_request_id, f"{record.request_id}-{record.record_id[-8:]}{earlier}"}
    return not _sent_ids(span).isdisjoint(names if earlier else names | {record.request_id})


def _names_any_attempt(span: Record, record: Record) -> bool:
    suffixed = f"{record.request_id}-{record.record_id[-8:]}"
    return (record.attempts or 1) > 1 and any(
        name == record.request_id or name.startswith(suffixed) for name in _sent_ids(span)
    )


def _during_final(span: Record, record: Record) -> bool:
    """Both began and ended when the record's last attempt did, as far as two clocks can say."""
    before = (record.upload_ms, record.gateway_ms, record.wait_ms, record.retry_ms)
    start_ms = (span.started_at - record.started_at).total_seconds() * 1000
    end_ms, slack_ms = start_ms + (span.total_ms or 0), _CLOCK_SKEW_S * 1000
    began = start_ms >= sum(filter(None, before)) - slack_ms
    return began and abs(end_ms - (record.total_ms or 0)) <= slack_ms


def _could_be(span: Record, record: Record) -> bool:
    """With nothing else in the trace, only evidence keeps the two apart."""
    ids = (span.upstream_request_id or "", record.upstream_request_id or "")
    return (record.attempts or 1) == 1 and not all(map(_ENGINE_PREFIX.match, ids))
