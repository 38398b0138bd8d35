"""What must hold. Each check takes what was observed, and yields a line for each breach."""

import re
from collections import Counter

from benchmarks.soak.faults import LANES, OVERFLOW
from benchmarks.soak.outcomes import PHASES, agrees
from benchmarks.soak.plans import BY_NAME
from benchmarks.soak.run import is_owed_a_record

# One object kept for every tenth request is a leak. Resident memory also moves with the allocator.
MOST_BLOCKS_PER_REQUEST = 0.1
MOST_BYTES_PER_REQUEST = 100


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
