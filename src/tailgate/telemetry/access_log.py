"""One JSON line per request."""

import os
from collections.abc import Sequence

import msgspec

from tailgate.record import Record, format_time

FIELDS = (
    *("request_id", "record_id", "trace_id", "pool", "replica", "model", "operation", "app"),
    *("status", "outcome", "error_reason", "attempts", "input_tokens", "cached_tokens"),
    *("output_tokens", "wait_ms", "ttft_ms", "tpot_ms", "stalls", "total_ms"),
)


def access_line(record: Record) -> bytes:
    fields = {name: getattr(record, name) for name in FIELDS}
    return msgspec.json.encode({"started_at": format_time(record.started_at), **fields}) + b"\n"


def write_access_log(descriptor: int, records: Sequence[Record]) -> None:
    write_all(descriptor, b"".join(map(access_line, records)))


def write_all(descriptor: int, data: bytes) -> None:
    # Not sys.stdout: a thread stuck in a full pipe would hold its lock while Python exits.
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]
