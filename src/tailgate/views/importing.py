"""How a log was read, and what came of importing it."""

from collections.abc import Iterator
from pathlib import Path

from tailgate.importing.adding import Added
from tailgate.importing.columns import listed
from tailgate.importing.log import Log
from tailgate.text import plain

_PASSED_OVER = {
    "totals": "row{s} of totals",
    "footnote": "footnote{s}",
    "comment": "comment{s}",
    "message": "line{s} of messages",
    "no request": "row{s} with no duration, tokens or status",
    "other span": "span{s} other than llm_request",
}


def print_reading(file: Path, log: Log) -> None:
    for line in _reading(file, log):
        print(plain(line))


def print_added(added: Added, store: str) -> None:
    line = f"Added {_count(added.new, 'record{s}')} to {store}"
    print(plain(line + (f"; {added.known:,} already there." if added.known else ".")))
    if added.replaced:
        print(f"They replace {added.replaced:,} that were read from this file with other flags.")
    if added.filled:
        print(f"Filled queue_ms and prefill_ms of {_count(added.filled, 'stored record{s}')}.")
    if added.unmatched:
        print(
            f"Left out {_count(added.unmatched, 'span{s}')} of stored traces: "
            "of failed attempts, or fitting no single record."
        )


def _reading(file: Path, log: Log) -> Iterator[str]:
    what = "span{s}" if log.is_spans else "exported record{s}" if log.is_export else "request{s}"
    line = f"Read {_count(log.rows, what)} from {file}"
    if log.period and log.has_times:
        line += ", {:%Y-%m-%d %H:%M:%S} to {:%Y-%m-%d %H:%M:%S} UTC".format(*log.period)
    yield line + "."
    if log.rows and not (log.is_whole_export or log.is_spans):
        width = max(map(len, log.columns))
        for field, column in log.columns.items():
            name = column.name + (f" + {column.clock}" if column.clock else "")
            how = {"user": "fingerprint", "session": "fingerprint", "error": "only whether set"}
            detail = column.unit or how.get(field)
            yield f"  {field:{width}}  from {name}" + (f" ({detail})" if detail else "")
    if log.ignored:
        yield f"  Ignored, and not stored: {listed(log.ignored)}"
    remarks = log.remarks
    for kind, count in (+remarks.passed_over).items():
        yield f"Left out {_count(count, _PASSED_OVER[kind])}."
    if remarks.first_bad:
        line_number, cause = remarks.first_bad
        skipped = _count(remarks.bad_rows, "bad row{s}")
        yield f"Skipped {skipped}, the first at {remarks.place} {line_number}: {cause}."
    yield from remarks.notes
    if log.rows and not log.has_times:
        yield (
            "The file has no timestamp, so the times are made up: 1970-01-01 and on, a second "
            "apart in the file's order. Rates and times of day mean nothing. If a column has the "
            "time, pass --map started_at=COLUMN."
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun.format(s='s' * (number != 1))}"
