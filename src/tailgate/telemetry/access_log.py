"""One JSON line per request."""

import os
from collections.abc import Sequence
from operator import attrgetter

import msgspec

from tailgate.record import Record, format_time

FIELDS = (
    *("request_id", "record_id", "trace_id", "pool", "replica", "model", "operation", "app"),
    *("status", "outcome", "error_reason", "attempts", "input_tokens", "cached_tokens"),
    *("output_tokens", "wait_ms", "ttft_ms", "tpot_ms", "stalls", "total_ms"),
)
_Line = msgspec.defstruct("_Line", ("started_at", *FIELDS))
_values_of = attrgetter(*FIELDS)


def access_line(record: Record) -> bytes:
    return msgspec.json.encode(_Line(format_time(record.started_at), *_values_of(record))) + b"\n"


def write_access_log(descriptor: int, records: Sequence[Record]) -> None:
    write_all(descriptor, b"".join(map(access_line, records)))


def write_all(descriptor: int, data: bytes) -> None:
    # Not sys.stdout: a thread stuck in a full pipe would hold its lock while Python exits.
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]
