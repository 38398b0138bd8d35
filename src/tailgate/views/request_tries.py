"""Records under one request ID as a client's tries, and which of them the complaint is about."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.record import Record

_LONGEST_BACKOFF = timedelta(minutes=10)  # after that, the ID was merely used again
_MOST_TRIES = 20  # more than that, and the client sends one ID with everything
_NOT_THE_SYSTEMS_FAULT = ("ok", "client_error", "cancelled")


@dataclass(frozen=True)
class Try:
    record: Record
    start_ms: float  # from the start of the first try
    pause_ms: float | None  # since the try before ended; negative if that was still open


def ended_at(record: Record) -> datetime:
    return record.started_at + timedelta(milliseconds=record.total_ms or 0)


def ms_between(start: datetime, end: datetime) -> float:
    return (end - start) / timedelta(milliseconds=1)


def waited_ms(tries: Sequence[Try]) -> float:
    return max(each.start_ms + (each.record.total_ms or 0) for each in tries)


def calls_among(records: Sequence[Record]) -> list[list[Try]]:
    """Each call's tries, from records that are oldest first."""
    calls: list[list[Try]] = []
    latest: dict[str, list[Try]] = {}
    for record in records:
        # Without real times, nothing shows that one record followed another.
        shared_id = None if is_made_up(record.started_at) else record.request_id
        key = shared_id or record.record_id
        tries = latest.get(key)
        if tries and record.started_at - ended_at(tries[-1].record) <= _LONGEST_BACKOFF:
            start_ms = ms_between(tries[0].record.started_at, record.started_at)
            pause_ms = ms_between(ended_at(tries[-1].record), record.started_at)
            tries.append(Try(record, start_ms, pause_ms))
        else:
            latest[key] = [Try(record, 0.0, None)]
            calls.append(latest[key])
    apart = [[Try(each.record, 0.0, None)] for call in calls if call[_MOST_TRIES:] for each in call]
    return [call for call in calls if not call[_MOST_TRIES:]] + apart


def costliest(calls: Sequence[list[Try]]) -> Record:
    """Of the call that the system failed, or else took longest, the try that cost the most.

    A failed try also cost the pause after it.
    """
    tries = max(
        calls,
        key=lambda call: (call[-1].record.outcome not in _NOT_THE_SYSTEMS_FAULT, waited_ms(call)),
    )
    pauses = [max(0.0, each.pause_ms or 0) for each in tries[1:]] + [0.0]
    costs = [
        (each.record.total_ms or 0) + (pause if each.record.outcome != "ok" else 0)
        for each, pause in zip(tries, pauses, strict=True)
    ]
    return tries[costs.index(max(costs))].record
