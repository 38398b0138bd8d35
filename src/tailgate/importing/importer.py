"""Reads a file of requests, checks all of it, and only then adds it to the store.

A wrong diagnosis is worse than none. So a row that contradicts itself, a sign of failure that
would go unused, and figures that no engine can produce all stop the import.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from tailgate.errors import ConfigError, StoreError
from tailgate.frame import CACHE_KNOWN, HIT_OR_MISS, OK, SCHEMA, to_frame
from tailgate.importing import cells, formats, spans
from tailgate.importing.cells import Reader, cells_of, is_free_text, known_texts
from tailgate.importing.columns import (
    FAILURE,
    MOMENTS,
    PEOPLE,
    Column,
    LogError,
    choose_columns,
    could_be_used,
    names_a_failure,
    names_a_state,
    require,
    shown,
)
from tailgate.importing.tables import (
    LINE,
    ROWS_AT_ONCE,
    Chunks,
    Origin,
    Remarks,
    Row,
    Table,
    open_source,
    tabulate,
)
from tailgate.record import COLUMNS, JSON_COLUMNS, Record
from tailgate.store.frames import is_selected
from tailgate.store.query import Selection
from tailgate.store.records import TEXT_MARK, RecordStore

Fingerprint = Callable[[str], str | None]

_ALWAYS_MEANT = ("started_at", "total_ms", "ttft_ms", "input_tokens", "output_tokens", "error")
_IN_EVERY_EXPORT = set(COLUMNS[: COLUMNS.index("engine")])  # the first release had no more
_ROW_NUMBER = r"^\d{1,12}$"
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")
_FEWEST_TO_SUM = 3
_TRACES_AT_ONCE = 5000
# Changing these would give rows that were imported before new IDs.
_IDENTIFYING = (
    *("request_id", "trace_id", "pool", "replica", "model", "app", "user", "session", "run"),
    *("status", "outcome", "input_tokens", "output_tokens", "ttft_ms", "total_ms"),
)

# No engine keeps up 10,000 tokens a second for one stream, or needs 5 s for each token.
_FASTEST_TOKEN_MS, _SLOWEST_TOKEN_MS = 0.1, 5000
_FEWEST_TOKENS = 16  # of an answer whose pace is judged
_FEWEST_JUDGED = 5

_total, _ttft = pl.col("total_ms"), pl.col("ttft_ms")
_input, _cached, _output = (pl.col(f"{kind}_tokens") for kind in ("input", "cached", "output"))
_start, _end, _first = (pl.col(name) for name in MOMENTS)
_elapsed = (_end - _start) / 1000
_IN_WHOLE_SECONDS = _total % 1000 == 0
_CAME_AT_ONCE = (_output > 1) & (_total - _ttft < _FASTEST_TOKEN_MS * _output)
_IS_NO_REQUEST = OK & pl.all_horizontal(
    pl.col("total_ms", "ttft_ms", "input_tokens", "output_tokens", "status").is_null()
)
_CONTRADICTIONS = {
    "it has no time": _start.is_null(),
    "it ends before it starts": (_total < 0) | (_ttft < 0),
    "its first token comes after its end; check the units of both": (
        _ttft > _total + pl.when(_IN_WHOLE_SECONDS).then(1000).otherwise(10)
    ),
    "it has more cached tokens than input tokens, which must include them": _cached > _input,
    "it succeeded in no time at all; if a column says that it failed, pass --map error=COLUMN": (
        OK & (_total == 0) & (_output > 0).fill_null(True) & ~_IN_WHOLE_SECONDS.all()
    ),
}
# Each stops the import if it holds of more than that share of the answers that it can judge.
_IMPOSSIBLE = {
    "{total_ms} is far less than the time from {started_at} to {ended_at}, so it may be the time "
    "to the first token, or have another unit. Pass --map total_ms= to use those two": (
        _elapsed > 2 * _total + pl.when(_elapsed % 1000 == 0).then(1000).otherwise(100),
        0.1,
    ),
    "by {total_ms}, answers came faster than any engine makes them. It may be in seconds, or not "
    "be the whole time; pass --map total_ms=COLUMN:UNIT": (
        _total < _FASTEST_TOKEN_MS * _output,
        0.5,
    ),
    "by {total_ms} and {ttft_ms}, answers took no time after their first token. If {total_ms} is "
    "the time to the first token too, pass --map total_ms=COLUMN:UNIT. If they were not "
    "streamed, pass --map ttft_ms=": (_CAME_AT_ONCE & pl.col("stream").fill_null(True), 0.5),
    "by {total_ms}, each token took over 5 s. It may be in milliseconds; pass "
    "--map total_ms=COLUMN:UNIT, or --map output_tokens= to do without the tokens": (
        _total - _ttft.fill_null(0) > _SLOWEST_TOKEN_MS * _output,
        0.5,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user says about a file."""

    maps: list[Column] = field(default_factory=list)
    labels: dict[str, str | bool] = field(default_factory=dict)  # for rows that lack their own
    zone: tzinfo | None = None
    date_order: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    needs_tokens: bool = True


@dataclass
class Log:
    """A file, read and checked. Its frames are records that lack IDs and fingerprints."""

    remarks: Remarks
    columns: dict[str, Column] = field(default_factory=dict)  # by field
    ignored: list[str] = field(default_factory=list)
    tool: str = ""  # that wrote it, if its format is known
    runs: list[str] = field(default_factory=list)
    is_export: bool = False
    is_spans: bool = False
    frames: Chunks = field(default_factory=Chunks)
    rows: int = 0
    period: tuple[datetime, datetime] | None = None

    @property
    def has_times(self) -> bool:
        return self.is_spans or not self.columns.keys().isdisjoint(("started_at", "ended_at"))

    @property
    def is_whole_export(self) -> bool:
        """Nothing in one is derived or changed. With fewer fields, a person had a hand in it."""
        return self.is_export and self.columns.keys() >= _IN_EVERY_EXPORT

    @property
    def names_people(self) -> bool:
        return not (self.is_whole_export or self.columns.keys().isdisjoint(PEOPLE))

    def append(self, frame: pl.DataFrame, labels: dict[str, str | bool]) -> None:
        frame = frame.select(pl.col(name).cast(kind, strict=False) for name, kind in SCHEMA.items())
        if frame.height:
            self.frames.append(
                frame.with_columns(pl.col(f).fill_null(v) for f, v in labels.items())
            )
            self.rows += frame.height
            times = [*frame["started_at"].sort().gather([0, -1]), *(self.period or ())]
            self.period = min(times), max(times)

    def frame(self, selection: Selection, columns: Sequence[str]) -> pl.DataFrame:
        """As a store would give it: oldest first."""
        chunks = chain([pl.DataFrame(schema=SCHEMA)], self.frames)
        read = list(dict.fromkeys((*columns, "started_at")))
        found = pl.concat(chunk.filter(is_selected(selection)).select(read) for chunk in chunks)
        return found.sort("started_at", maintain_order=True).select(columns)


def read_log(
    path: Path, hints: Hints, skip_flag: str | None = None, origin: Origin | None = None
) -> Log:
    """Raises ConfigError, which offers `skip_flag` where that would help."""
    log = Log(remarks := Remarks())
    try:
        _read(path, hints, origin, log)
        if remarks.first_bad and not (hints.skip_bad_rows and log.rows):
            line, cause = remarks.first_bad
            if (more := remarks.bad_rows - 1) > 0:
                cause += f" ({more:,} more bad row{'s' * (more > 1)})"
            if skip_flag and log.rows:
                cause += f". Nothing was imported; {skip_flag} takes the other {log.rows:,}"
            raise LogError(cause, line)
    except LogError as error:
        place = f"{remarks.place} {error.line}: " if error.line else ""
        message = f"{path}: {place}{error}"
        raise ConfigError("".join(c if c.isprintable() else "?" for c in message)) from None
    return log


def _read(path: Path, hints: Hints, origin: Origin | None, log: Log) -> None:
    wanted = cache(lambda name: formats.is_declared(name) or could_be_used(name, hints.maps))
    declared: list[Column] = []
    with open_source(path, wanted, log.remarks, encoding=hints.encoding, origin=origin) as source:
        head, rows = formats.unwrapped(source.rows(), log.remarks)
        if head and spans.holds_spans(head[0]):
            return _read_spans(rows, hints, log)
        form = formats.format_of(head, wanted)
        source.refuse_twin_columns()
        if form:
            run = hints.labels.get("run")
            reading = formats.Reading(form, log.remarks, run if isinstance(run, str) else None)
            table = tabulate(reading.rows(rows), wanted)
            declared, log.tool, log.runs = reading.columns(), form.name, reading.runs
        else:
            table = source.table(rows)
    if not (table.names or table.chunks):
        return None
    readers = _readers(table, _columns(table, declared, hints, log), hints, log)
    log.columns = {reader.column.field: reader.column for reader in readers}
    used = {name for column in log.columns.values() for name in column.sources}
    if not log.tool:
        log.ignored = [name for name in table.names if name not in used and name[0] not in "\0^"]
    if not (log.tool or "outcome" in log.columns or any(c.field == "error" for c in hints.maps)):
        _refuse_unused_failures(table, log)
    return _read_values(table, readers, hints, log, is_delimited=source.delimiter is not None)


def _read_spans(documents: Iterable[Row], hints: Hints, log: Log) -> None:
    log.is_spans, remarks, found = True, log.remarks, []
    parents: dict[str, str] = {}
    for line, document in documents:
        converted = spans.records_from_otlp(document)
        found += converted.records
        parents |= converted.parents
        remarks.left_out["span{s} other than calls to a model"] += converted.other
        if converted.malformed:
            cause = "a span lacks its IDs or times, or has a measure that is no number"
            remarks.bad(line, cause, converted.malformed)
        if converted.withheld:
            remarks.note("Some names were left out, as they may hold prompts or error text.")
    if not (found or remarks.first_bad):
        raise LogError("has none of vLLM's llm_request spans, and no GenAI span of a model call")
    kept = spans.innermost(found, parents)
    remarks.left_out["span{s} of calls that a span further in has too"] += len(found) - len(kept)
    for start in range(0, len(kept), ROWS_AT_ONCE):
        log.append(to_frame(kept[start : start + ROWS_AT_ONCE]), hints.labels)


def _columns(table: Table, declared: list[Column], hints: Hints, log: Log) -> list[Column]:
    names = [name for name in table.names if name[0] not in "\0^"]
    columns = choose_columns(
        names, hints.maps, declared, formats.ADDED_BY_NAME if log.tool else None
    )
    # A format lacks the tokens only where all its requests failed, or its tool counted none.
    unknown = [column.field for column in hints.maps if column.field == "output_tokens"]
    if not log.tool:
        require([*columns, *unknown], names, hints.needs_tokens)

    def texts_of(name: str) -> Iterator[pl.Series]:
        return (known_texts(cells_of(chunk, columns[name])) for chunk in table.chunks)

    if {"record_id", "source", "outcome", "started_at"} <= columns.keys():
        log.is_export = any(texts.is_in(cells.SOURCES).any() for texts in texts_of("source"))
    if log.is_export:
        columns.pop("error", None)
        return list(columns.values())
    columns.pop("source", None)
    # The next file has the same row numbers, and a record's ID must be unique.
    ids = columns.get("record_id")
    if (
        ids
        and not ids.by_flag
        and any(t.str.contains(_ROW_NUMBER).any() for t in texts_of("record_id"))
    ):
        columns.setdefault("request_id", replace(ids, field="request_id"))
        del columns["record_id"]
    return list(columns.values())


def _readers(table: Table, columns: list[Column], hints: Hints, log: Log) -> list[Reader]:
    marks = {} if hints.decimal else cells.decimal_marks(table.chunks, columns)
    readers = []
    for column in columns:
        is_plain = log.is_export or column.by_format  # a program wrote it, with decimal points
        mark = hints.decimal or marks.get(column.field) or ("." if is_plain else None)
        reader = Reader(column, log.remarks, log.is_export, mark, zone=hints.zone)
        if column.field in MOMENTS:
            order = hints.date_order or cells.date_order(table.chunks, column)
            reader = replace(reader, date_order=order)
        if why := None if log.is_export else _why_ignored(reader, table):
            log.remarks.note(why)
        else:
            readers.append(reader)
    return readers


def _why_ignored(reader: Reader, table: Table) -> str | None:
    """Other logs have a `stream` that is stdout, and a `template` that is a prompt."""
    column, has_unread = reader.column, False
    if column.by_flag or column.field in (*_ALWAYS_MEANT, *PEOPLE):
        return None
    for chunk in table.chunks:
        values, unread = reader.read(chunk)
        # A name counts once, however often it occurs. Among many prompts, a short one is no name.
        distinct = values.drop_nulls().unique()
        if reader.keeps_text and 2 * is_free_text(distinct, column).sum() >= len(distinct) > 0:
            return f"{column.name} was ignored, as it {_may_be_free_text(column)}"
        if len(distinct):
            return None
        has_unread |= unread.any()
    why = f"{column.name} was ignored: none of its values is {reader.expected}."
    return why if has_unread else None


def _may_be_free_text(column: Column) -> str:
    return f"may hold prompts or error text. If it holds names of a few words, pass {column.flag}."


def _refuse_unused_failures(table: Table, log: Log) -> None:
    """Failed requests that pass for successes make a fleet look healthy, and very fast."""
    suspects = [name for name in log.ignored if names_a_failure(name) or names_a_state(name)]
    # The flag that dismisses a suspect must not dismiss the file's real errors too.
    as_now = Column("error", log.columns["error"].sources[0] if "error" in log.columns else "")
    for chunk in table.chunks if suspects else ():
        for name in (name for name in suspects if name in chunk):
            texts = known_texts(chunk[name])
            if names_a_failure(name):
                is_sign = cells_of(chunk, Column("error", name)).is_not_null()
                if is_sign.all():  # a number in every row is a setting, such as a timeout of 30
                    is_sign = ~texts.str.contains(r"^\d")
                signs = dict.fromkeys(texts.filter(is_sign), "error")
            else:
                distinct = texts.drop_nulls().unique(maintain_order=True)
                signs = {t: f for t in distinct if (f := cells.field_that_fails(name, t))}
            for text, target in signs.items():
                raise LogError(
                    f"{name} looks like a sign that this request failed. Pass "
                    f"{Column(target, name).flag} if it is, or {as_now.flag} if it isn't",
                    chunk[LINE].filter(texts == text)[0],
                )


def _read_values(
    table: Table, readers: list[Reader], hints: Hints, log: Log, is_delimited: bool
) -> None:
    sums: Counter[str] = Counter()
    judged: Counter[str] = Counter()
    timed = 0
    for chunk in table.chunks.drain():
        frame = _values(chunk, readers, log, is_delimited)
        if is_delimited and not log.is_export:
            frame = _without_sum_row(frame, sums, not table.chunks, log.remarks)
        if log.is_whole_export:
            needed = ("record_id", "started_at", "source", "outcome")
            faults = {f"it has no {name}": pl.col(name).is_null() for name in needed}
        else:
            frame, faults = _completed(frame, log), _CONTRADICTIONS
            answers = frame.filter(OK, _output >= _FEWEST_TOKENS, _total.is_not_null())
            counts = answers.select(**{why: test.sum() for why, (test, _) in _IMPOSSIBLE.items()})
            judged.update(counts.row(0, named=True), answers=answers.height)
        for cause, test in faults.items():
            if (lines := frame.filter(test)[LINE]).len():
                log.remarks.bad(lines[0], cause, lines.len())
                frame = frame.filter(~test.fill_null(False))
        timed += frame.filter(_total.is_not_null() | ~OK).height
        log.append(frame, hints.labels)
    # Our own records and a known tool's figures are what they are, unless a flag redefines them.
    if "record_id" not in log.columns and (hints.maps or not log.tool):
        _refuse_impossible(judged, log.columns)
    if log.rows and not (timed or log.is_export or log.remarks.first_bad):
        raise LogError("no row has a total time; name its column, as in --map total_ms=COLUMN:ms")


def _refuse_impossible(judged: Counter[str], columns: dict[str, Column]) -> None:
    names = defaultdict(lambda: "its times", {f: repr(c.name) for f, c in columns.items()})
    if "first_token_at" in columns:
        names.setdefault("ttft_ms", names["first_token_at"])
    for why, (_, share) in _IMPOSSIBLE.items():
        if judged[why] >= _FEWEST_JUDGED and judged[why] > share * judged["answers"]:
            cause = why.format_map(names)
            if "ttft_ms" not in columns:
                cause = cause.replace("--map ttft_ms=", "--map first_token_at=")
            raise LogError(f"in {judged[why]:,} of {judged['answers']:,} answers, {cause}")


def _values(
    chunk: pl.DataFrame, readers: list[Reader], log: Log, is_delimited: bool
) -> pl.DataFrame:
    """The good rows, with every field. Times are Unix microseconds, and `status` is text."""
    lines = chunk[LINE]
    read, bad = {LINE: lines}, lines.is_null()
    for reader in readers:
        column = reader.column
        values, unread = reader.read(chunk)
        if reader.is_verbatim and is_delimited:
            values = values.replace("", None).str.strip_prefix(TEXT_MARK)
        if reader.keeps_text and not (column.field in PEOPLE and log.names_people):
            free = is_free_text(values, column, log.is_export)
            values = values.set(free, None)
            if column.by_flag:
                unread |= free
            elif free.any():
                why = _may_be_free_text(column)
                log.remarks.note(f"Some of {column.name} was left out, as it {why}")
        if (new := unread & ~bad).any():
            value = shown(cells_of(chunk, column).filter(new)[0])
            cause = f"{column.name} is {value}, not {reader.expected}"
            if column.field in MOMENTS and not values.count():
                cause += f"; --map {column.field}= does without it"
            log.remarks.bad(lines.filter(new)[0], cause, int(new.sum()))
            bad |= new
        read[column.field] = values
    kinds = (
        SCHEMA | {"status": pl.String(), "error": pl.String()} | dict.fromkeys(MOMENTS, pl.Int64())
    )
    absent = (pl.lit(None, kind).alias(name) for name, kind in kinds.items() if name not in read)
    return pl.DataFrame(read).filter(~bad).with_columns(absent)


def _without_sum_row(
    frame: pl.DataFrame, sums: Counter[str], is_last: bool, remarks: Remarks
) -> pl.DataFrame:
    """A row of totals needs no label: it is last, and holds half of each column's sum."""
    measures = ("total_ms", "output_tokens")
    sums.update({name: frame[name].sum() for name in measures}, rows=frame.height)
    if (
        is_last
        and frame.height
        and sums["rows"] > _FEWEST_TO_SUM
        and frame["started_at"][-1] is None
    ):
        last = frame.row(-1, named=True)
        if all(last[n] and abs(2 * last[n] - sums[n]) <= 1e-3 * last[n] for n in measures):
            remarks.left_out["row{s} of totals"] += 1
            return frame.head(-1)
    return frame


def _completed(frame: pl.DataFrame, log: Log) -> pl.DataFrame:
    """With the fields that follow exactly from the others, and without what is no request."""
    is_ours = "record_id" in log.columns
    frame = frame.with_columns(
        total_ms=_total.fill_null(_elapsed),
        ttft_ms=_ttft.fill_null((_first - _start) / 1000),
        started_at=_start.fill_null(_end - (_total * 1000).cast(pl.Int64)),
        source=pl.col("source").fill_null("import"),
    )
    frame = frame.with_columns(**_status_and_outcome(is_ours))
    if log.tool:
        frame = _without_placeholders(frame)
    if _counts_cache_apart(log.columns):
        log.remarks.note("As in Anthropic's usage, cache reads and writes were added to the input.")
        written = pl.col("cache_write_tokens").fill_null(0)
        frame = frame.with_columns(_input + _cached.fill_null(0) + written)
    known = pl.when(CACHE_KNOWN).then(HIT_OR_MISS)
    frame = frame.with_columns(cache=pl.coalesce("cache", known, pl.lit("unknown")))
    if not (is_ours and "tpot_ms" in log.columns):  # where the gateway gave no TPOT, it meant to
        streamed = OK & pl.col("stream").fill_null(True) & (_ttft < _total)
        streamed &= ~(_CAME_AT_ONCE & (_output >= _FEWEST_TOKENS)).fill_null(False)
        decode = (_total - _ttft - pl.col("finish_ms").fill_null(0)).clip(0).round(6)
        frame = frame.with_columns(pl.col("decode_ms").fill_null(pl.when(streamed).then(decode)))
        # Reasoning may have been hidden, and so have come before the first token.
        plain = (pl.col("reasoning_tokens").fill_null(0) == 0) & (
            pl.col("choices").fill_null(1) == 1
        )
        tpot = pl.when(plain, _output > 1).then((pl.col("decode_ms") / (_output - 1)).round(6))
        frame = frame.with_columns(pl.col("tpot_ms").fill_null(tpot))
    requests = frame.filter(~_IS_NO_REQUEST)
    log.remarks.left_out["row{s} with no duration, tokens or status"] += len(frame) - len(requests)
    if log.has_times:
        return requests
    # A second apart from 1970 on, which nobody will take for real.
    return requests.with_columns(started_at=(pl.int_range(pl.len()) + log.rows) * 10**6)


def _without_placeholders(frame: pl.DataFrame) -> pl.DataFrame:
    """Tools write 0 for what they didn't measure, and the total for an unseen first token."""
    measures = pl.col("total_ms", "ttft_ms", "input_tokens", "cost")
    return frame.with_columns(pl.when(measures != 0).then(measures).name.keep()).with_columns(
        ttft_ms=pl.when(~_CAME_AT_ONCE.fill_null(False) & (OK | (_ttft < _total))).then(_ttft),
        # llmperf counts one token in the empty answer of a failure that it didn't time.
        output_tokens=pl.when(
            (_output > 0) | _input.is_not_null(), OK | _total.is_not_null() | (_output != 1)
        ).then(_output),
        # A tool may count the prompt with a tokenizer of its own, and the server its cached part.
        cached_tokens=pl.when(_cached <= _input).then(_cached),
        # Some give a failure no time, so it gets that of the request before it.
        started_at=pl.when(OK).then(_start).otherwise(_start.forward_fill().backward_fill()),
    )


def _status_and_outcome(is_ours: bool) -> dict[str, pl.Expr]:
    status, error, said = pl.col("status"), pl.col("error"), pl.col("outcome")
    own_code = status.cast(pl.Int64, strict=False)
    code = own_code.fill_null(error.cast(pl.Int64, strict=False))
    word = said.fill_null(pl.when(own_code.is_null(), status != "ok").then(status))
    has_failed = (word == "upstream_error") | (code >= 400) | error.is_not_null()
    has_failed |= pl.col("finish_reason").str.contains(f"^(?i:{FAILURE})")
    by_code = {code: spans.outcome_of(code) for code in range(400, 500)}
    outcome = (
        pl.when(word.is_not_null() if is_ours else word != "upstream_error")
        .then(word)
        .when(has_failed)
        .then(code.replace_strict(by_code, default="upstream_error").fill_null("upstream_error"))
        .otherwise(pl.lit("ok"))
    )
    return {"status": code, "outcome": outcome}


def _counts_cache_apart(columns: dict[str, Column]) -> bool:
    names = [columns[f].name for f in ("input_tokens", "cached_tokens") if f in columns]
    leaves = [name.rpartition(".")[2].lower() for name in names]
    return leaves == ["input_tokens", "cache_read_input_tokens"]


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

    def __init__(self, has_times: bool) -> None:
        self._has_times = has_times
        self._first_row = b""
        self._seen: dict[bytes, int] = {}

    def assign(self, row: dict[str, Any]) -> str:
        ms = round(row["started_at"].timestamp() * 1000) if self._has_times else 0
        text = msgspec.json.encode([ms, *map(row.get, _IDENTIFYING)])
        if not (self._has_times or row.get("request_id")):
            # Two logs of bare numbers share rows by chance. Their first rows tell them apart.
            self._first_row = self._first_row or text
            text += self._first_row
        digest = hashlib.blake2b(text, digest_size=10).digest()
        earlier = self._seen[digest] = self._seen.get(digest, -1) + 1
        if earlier:
            digest = hashlib.blake2b(b"%b%d" % (digest, earlier), digest_size=10).digest()
        return f"{ms:012x}{digest.hex()}"  # it sorts by time, as the gateway's do


def _records(log: Log, fingerprint: Fingerprint | None) -> Iterator[list[Record]]:
    def stored_as(who: str) -> str | None:
        if "record_id" in log.columns and _FINGERPRINT.fullmatch(who):
            return who  # from an export with columns cut out
        return fingerprint(who) if fingerprint else None

    ids = _Ids(log.has_times)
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
    for start in range(0, len(trace_ids := list(traces)), _TRACES_AT_ONCE):
        some = trace_ids[start : start + _TRACES_AT_ONCE]
        stored = defaultdict(list)
        for record in store.by_traces(some):
            if not spans.is_from_span(record):
                stored[record.trace_id or ""].append(record)
        pairs = [pair for t in stored for pair in spans.pair_up([*traces[t].values()], stored[t])]
        times = [(record.record_id, span.queue_ms, span.prefill_ms) for span, record in pairs]
        filled = store.fill_engine_times(times)
        added.filled += filled
        added.known += len(pairs) - filled
        added.unmatched += sum(len(traces[trace]) for trace in stored) - len(pairs)
        yield [span for trace in some if trace not in stored for span in traces[trace].values()]
