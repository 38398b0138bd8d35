"""Puts a log that has been checked into the store."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from tailgate.errors import StoreError
from tailgate.importing.log import Log
from tailgate.importing.matching import pair_up
from tailgate.importing.names import PEOPLE
from tailgate.importing.origin import Origin
from tailgate.importing.readers import Hints
from tailgate.importing.spans import is_from_span
from tailgate.record import JSON_COLUMNS, Record
from tailgate.spelling import is_fingerprint
from tailgate.store.records import RecordStore

Fingerprint = Callable[[str], str | None]
_SPANS_AT_ONCE = 5000
# Changing these would give rows that were imported before new IDs.
_IDENTIFYING = (
    *("request_id", "trace_id", "pool", "replica", "model", "app", "user", "session", "run"),
    *("status", "outcome", "input_tokens", "output_tokens", "ttft_ms", "total_ms"),
)


@dataclass
class Added:
    new: int = 0
    known: int = 0  # in the store already
    replaced: int = 0  # from the same file, read with other flags
    filled: int = 0  # stored records that got their engine's times
    unmatched: int = 0  # spans in a stored trace that fit no one record


def add_log(
    log: Log, origin: Origin, hints: Hints, store: RecordStore, fingerprint: Fingerprint | None
) -> Added:
    """In batches, so that a gateway on the same store is never locked out for long."""
    added = Added()
    batches = _records(log, fingerprint)
    flags = f"{hints!r} {fingerprint and fingerprint('which key')}"
    try:
        added.replaced = sum(map(store.remove_import, origin.read_otherwise(flags)))
        for batch in _unclaimed_spans(batches, store, added) if log.is_spans else batches:
            new = store.add(batch, origin.name(flags))
            added.new += new
            added.known += len(batch) - new
    except StoreError as error:
        done = f"{added.new:,} records were added before that"
        raise StoreError(f"{error}. {done}; importing again adds only the rest") from None
    return added


class _Ids:
    """From what a row says and how often the file has said it before, not from how it is saved."""

    def __init__(self, log: Log) -> None:
        self._has_times = log.has_times
        self._file = b""
        self._seen: dict[bytes, int] = {}

    def assign(self, row: dict[str, Any]) -> str:
        ms = round(row["started_at"].timestamp() * 1000) if self._has_times else 0
        text = msgspec.json.encode([ms, *map(row.get, _IDENTIFYING)])
        if not (self._has_times or row.get("request_id")):
            # Two logs of bare numbers share rows by chance. Their first rows tell them apart.
            self._file = self._file or text
            text += self._file
        digest = hashlib.blake2b(text, digest_size=10).digest()
        earlier = self._seen[digest] = self._seen.get(digest, -1) + 1
        if earlier:
            digest = hashlib.blake2b(b"%b%d" % (digest, earlier), digest_size=10).digest()
        return f"{ms:012x}{digest.hex()}"  # sorts by time, as the gateway's do


def _records(log: Log, fingerprint: Fingerprint | None) -> Iterator[list[Record]]:
    def stored_as(who: str) -> str | None:
        if "record_id" in log.columns and is_fingerprint(who):  # an export with columns cut out
            return who
        return fingerprint(who) if fingerprint else None

    ids = _Ids(log)
    for frame in log.frames:
        columns = {s.name: s.to_list() for s in frame if s.null_count() < s.len()}
        for name in columns.keys() & JSON_COLUMNS:
            columns[name] = [text and msgspec.json.decode(text) for text in columns[name]]
        for name in columns.keys() & PEOPLE if log.names_people else ():
            stored = {who: stored_as(who) for who in set(columns[name]) if who}
            columns[name] = list(map(stored.get, columns[name]))
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        for row in rows:
            row["record_id"] = row.get("record_id") or ids.assign(row)
        yield msgspec.convert(rows, list[Record])


def _unclaimed_spans(
    batches: Iterator[list[Record]], store: RecordStore, added: Added
) -> Iterator[list[Record]]:
    """Fills the records whose traces the spans are in, and yields the spans of other traces."""
    traces: dict[str, dict[str, Record]] = defaultdict(dict)
    for span in chain.from_iterable(batches):
        added.known += span.record_id in traces[span.trace_id or ""]
        traces[span.trace_id or ""][span.record_id] = span
    for start in range(0, len(trace_ids := list(traces)), _SPANS_AT_ONCE):
        some = trace_ids[start : start + _SPANS_AT_ONCE]
        stored = defaultdict(list)
        for record in store.by_traces(some):
            if not is_from_span(record):
                stored[record.trace_id or ""].append(record)
        pairs = [pair for t in stored for pair in pair_up(list(traces[t].values()), stored[t])]
        times = [(record.record_id, span.queue_ms, span.prefill_ms) for span, record in pairs]
        filled = store.fill_engine_times(times)
        added.filled += filled
        added.known += len(pairs) - filled
        added.unmatched += sum(len(traces[trace]) for trace in stored) - len(pairs)
        yield [span for trace in some if trace not in stored for span in traces[trace].values()]
