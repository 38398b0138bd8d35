"""An inquiry's sentences, which the terminal and the page share."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from itertools import accumulate

from tailgate.diagnosis.results import BlindSpot, Explanation, Finding
from tailgate.record import Record
from tailgate.views.clock import time_of_day
from tailgate.views.request_inquiry import Inquiry
from tailgate.views.request_neighbours import LongPrompt
from tailgate.views.request_stages import Waterfall, waterfall_of
from tailgate.views.request_tries import Try, ms_between
from tailgate.views.text import counted, duration

_WORTH_A_LINE = 0.02  # of a request's time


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
    return waterfall_of(inquiry.record, peer, inquiry.outside_ms)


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
    if outside_ms < 0:
        return (
            f"measured {seen}, which is less than the gateway's own {inside}, so it is left out. "
            "It may be in seconds, or the time to the first token, or the client gave up early"
        )
    parts = f"measured {seen}: {inside} as the gateway saw it, and {duration(outside_ms)} outside"
    if inquiry.tries[1:] and inquiry.client_ms >= inquiry.waited_ms:
        own_ms = (inquiry.record.total_ms or 0) + outside_ms
        return f"{parts}. The verdict leaves out the other tries, and so takes {duration(own_ms)}"
    return parts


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
