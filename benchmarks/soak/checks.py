"""What must hold. Each check takes what was observed, and yields a line for each breach."""

import re
from collections import Counter

from benchmarks.soak.faults import LANES, OVERFLOW
from benchmarks.soak.plans import BY_NAME
from benchmarks.soak.runs import is_owed_a_record

# One object kept for every tenth request is a leak. Resident memory also moves with the allocator.
MOST_BLOCKS_PER_REQUEST = 0.1
MOST_BYTES_PER_REQUEST = 100
MOST_LOST_S = 1.0  # of records, when a gateway is killed
_BREAKS = ("truncated", "first_token_timeout", "idle_timeout", "response_timeout")
_NOTICED_WITHIN_S = 1.0
_TURNS_TO_NOTICE = 4  # of the gateway's event loop, which are long on a starved machine


def _saw(observed, what):
    return (seen for seen in observed.seen if seen.saw == what)


def _with_rows(observed):
    rows = {row.request_id: row for row in observed.spool}
    return ((seen, rows[seen.marker]) for seen in observed.seen if seen.marker in rows)


def _told(seen):
    details = " ".join(str(part) for part in (seen.status, seen.code, seen.replica) if part)
    return f"{seen.marker} ({seen.kind.name}) saw {seen.saw} {details}".rstrip()


def _with_their_records(observed, requests):
    rows = {row.request_id: row for row in observed.spool}
    return (f"{_told(seen)}; its record is {rows.get(seen.marker)}" for seen in requests)


def every_request_ends(observed):
    return _with_their_records(observed, _saw(observed, "unended"))


def no_wrong_byte(observed):
    return map(_told, _saw(observed, "wrong_bytes"))


def no_broken_stream_looks_complete(observed):
    """A stream is cut with an error event, unless its client had stopped reading."""
    yield from map(_told, _saw(observed, "hidden_break"))
    for seen, row in _with_rows(observed):
        unannounced = seen.saw == "broken" and seen.kind.stream and seen.code is None
        if unannounced and row.error_reason != "client_not_reading":
            yield f"{_told(seen)}, with no error event"


def only_a_failing_replica_harms_requests(observed):
    harmed = (seen for seen in observed.seen if seen.saw not in (seen.kind.sees, "whole"))
    unexplained = (s for s in harmed if not any(fault.explains(s) for fault in observed.faults))
    return _with_their_records(observed, unexplained)


def _once_or_counted(observed, found, kind):
    owed = {seen.marker for seen in observed.seen if is_owed_a_record(seen)}
    yield from (f"{marker} is there {count} times" for marker, count in found.items() if count > 1)
    yield from (f"{marker} belongs to no request" for marker in found.keys() - owed)
    if (missing := len(owed - found.keys())) != observed.dropped[kind]:
        yield f"{missing} are missing, and {observed.dropped[kind]} were counted as dropped"


def one_record_or_a_counted_drop(observed):
    return _once_or_counted(observed, Counter(row.request_id for row in observed.spool), "records")


def one_span_or_a_counted_drop(observed):
    return _once_or_counted(observed, observed.spans, "spans")


def one_log_line_or_a_counted_drop(observed):
    return _once_or_counted(observed, observed.access_log, "access_log")


def postgres_has_what_the_spool_has(observed):
    return differences(observed.spool, observed.postgres)


def differences(spool, postgres):
    here, there = Counter(spool), Counter(postgres)
    yield from (f"{row.request_id} is only in the spool" for row in here - there)
    yield from (f"{row.request_id} is only in PostgreSQL" for row in there - here)


def records_agree_with_clients(observed):
    differing = (seen for seen, row in _with_rows(observed) if not agrees(seen, row))
    return _with_their_records(observed, differing)


def every_fault_hit_requests(observed):
    wanted = {name for lane in LANES for name in lane} | ({OVERFLOW} if observed.warm else set())
    wanted |= PHASES.keys() | BY_NAME.keys()
    hit = {fault.name for fault in observed.faults if fault.hit}
    hit |= {s.kind.name for s in observed.seen if s.saw == s.kind.sees} - PHASES.keys()
    hit |= {
        seen.kind.name
        for seen, row in _with_rows(observed)
        if seen.kind.name in PHASES and PHASES[seen.kind.name](row)
    }
    return (f"{name} hit none" for name in sorted(wanted - hit))


def resources_return(observed):
    before = observed.before
    for later in filter(None, (observed.warm, observed.after)):
        when = f"after {later.requests} requests"
        for name, count in later.counts.items():
            if count > before.counts[name]:
                yield f"{name}: {count} {when}, {before.counts[name]} at first"
        for label, value in sorted(later.label_values - before.label_values):
            yield f"series: {label}={value} is left {when}"


def growth(earlier, later):
    """Resident bytes and Python's blocks, per request."""
    requests = later.requests - earlier.requests
    grown = (later.resident_bytes - earlier.resident_bytes, later.blocks - earlier.blocks)
    return tuple(amount / requests for amount in grown)


def memory_is_flat(observed):
    if observed.warm is not None:
        resident, blocks = growth(observed.warm, observed.after)
        if resident > MOST_BYTES_PER_REQUEST:
            yield f"resident memory grows by {resident:.0f} bytes a request"
        if blocks > MOST_BLOCKS_PER_REQUEST:
            yield f"Python keeps {blocks:.2f} more blocks a request"


def the_gateway_stays_calm(observed):
    yield from re.findall(r"(?m)^(?:\S+ \S+ (?:ERROR|CRITICAL) |Traceback).*", observed.log)
    if observed.exit_code != 0:
        yield f"on SIGTERM it exited with {observed.exit_code}"


CHECKS = (
    every_request_ends,
    no_wrong_byte,
    no_broken_stream_looks_complete,
    only_a_failing_replica_harms_requests,
    one_record_or_a_counted_drop,
    one_span_or_a_counted_drop,
    one_log_line_or_a_counted_drop,
    postgres_has_what_the_spool_has,
    records_agree_with_clients,
    every_fault_hit_requests,
    resources_return,
    memory_is_flat,
    the_gateway_stays_calm,
)


def the_store_opens(killed):
    return (kill.integrity for kill in killed.kills if kill.integrity != "ok")


def at_most_the_last_second_is_missing(killed):
    for number, kill in enumerate(killed.kills, 1):
        if (oldest := max(kill.lost_s, default=0)) > MOST_LOST_S:
            yield f"kill {number} lost a record of {oldest:.2f} s before"
        if kill.answered == len(kill.lost_s):
            yield f"kill {number} came before any record was stored"


def a_restart_loses_and_doubles_nothing(killed):
    counts = Counter(row.request_id for row in killed.file)
    yield from (f"{marker} is there {count} times" for marker, count in counts.items() if count > 1)
    yield from (f"{marker} is gone" for marker in killed.kept - counts.keys())
    if killed.postgres is not None:
        yield from differences(killed.file, killed.postgres)


def no_cut_stream_looks_complete(killed):
    return (seen.marker for seen in killed.seen if seen.saw == "hidden_break")


KILL_CHECKS = (
    the_store_opens,
    at_most_the_last_second_is_missing,
    a_restart_loses_and_doubles_nothing,
    no_wrong_byte,
    no_cut_stream_looks_complete,
)


def _is_cancelled(row, why="client_left"):
    return (row.outcome, row.error_reason) == ("cancelled", why)


# How the record of each misbehaving client shows that it got to the phase that it aimed at.
PHASES = {
    "leaves_in_upload": lambda row: _is_cancelled(row) and row.upload_ms is None,
    "leaves_queued": lambda row: _is_cancelled(row) and not row.attempts and row.wait_ms,
    "leaves_connecting": lambda row: _is_cancelled(row) and row.attempts and not row.connect_ms,
    "leaves_before_head": lambda row: _is_cancelled(row) and row.connect_ms and not row.status,
    "leaves_unstreamed": lambda row: _is_cancelled(row) and row.connect_ms and not row.stream,
    "leaves_before_token": lambda row: _is_cancelled(row) and row.status and not row.chunks,
    "leaves_mid_stream": lambda row: _is_cancelled(row) and row.chunks,
    "leaves_after_finish": lambda row: row.outcome == "ok",
    "stops_uploading": lambda row: row.error_reason == "upload_timeout",
    "stops_reading": lambda row: _is_cancelled(row, "client_not_reading"),
    "reads_slowly": lambda row: row.outcome == "ok" and row.client_blocked_ms,
    "queues": lambda row: row.outcome == "ok" and row.wait_ms,
}


def agrees(seen, row):
    if seen.status is not None and (seen.status, seen.replica) != (row.status, row.replica):
        return False
    if seen.code is not None and seen.code != row.error_reason:
        return False
    match seen.saw:
        case "whole":
            return row.outcome == "ok"
        case "replica_error":
            return row.outcome == ("client_error" if seen.status == 400 else "upstream_error")
        case "gateway_error":
            own_doing = seen.replica is None
            return row.outcome in (("rejected",) if own_doing else ("upstream_error", *_BREAKS))
        case "broken":
            return row.outcome in _BREAKS or _is_cancelled(row, "client_not_reading")
        case "left":
            return _agrees_with_leaving(seen, row)
    return True  # what it saw is a failure of its own


def _agrees_with_leaving(seen, row):
    """Something else may have ended it first, but nothing may end it long after."""
    ended = row.started_at + (row.total_ms - _TURNS_TO_NOTICE * row.loop_lag_ms) / 1000
    if ended > max(seen.ended, row.started_at) + _NOTICED_WITHIN_S:
        return False
    return (row.outcome == "ok") == seen.finished
