"""`tailgate import`: its flags, and its account of how a file was read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from tailgate.cli import flags
from tailgate.cli.flags import StoreFlags, command_line, fingerprinter, zone_of
from tailgate.errors import ConfigError
from tailgate.fleet.replica import ENGINES
from tailgate.importing.columns import listed, parse_maps
from tailgate.importing.importer import Added, Hints, Log, add_log, read_log
from tailgate.importing.tables import Origin
from tailgate.text import plain

_LABELS = ("model", "app", "replica", "pool", "run", "engine", "is_provider")
_TRUTHS = {"true": True, "false": False}
_KEPT_AS = {"user": "fingerprint", "session": "fingerprint", "error": "only whether set"}


def import_records(
    *,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="CSV, JSON, JSON Lines or Parquet; or .gz."),
    ],
    records: flags.Records = None,
    config: flags.Config = None,
    maps: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="FIELD=COLUMN[:UNIT]",
            help="A column and its unit, as in total_ms=latency:s. FIELD= leaves a field unknown.",
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="FIELD=VALUE",
            help="The model, app, replica, pool, run, engine or is_provider of rows that lack it.",
        ),
    ] = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of times without one. [default: UTC]")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, typer.Option(help="For dates like 01/02/2026.")
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="The decimal mark, for numbers like 1,234.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="If not UTF-8, UTF-16 or cp1252.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Import the other rows, and count these.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how the file is read, and store nothing.")
    ] = False,
) -> None:
    """Add a log, a benchmark's results, an export or spans to the records."""
    url = flags.only_store(records)
    source = StoreFlags(records, config)
    settings, store = source.settings, source.store
    hints = Hints(
        maps=parse_maps(maps or ()),
        labels=dict(map(_label, labels or ())),
        zone=zone_of(tz) if tz else None,
        date_order=date_order,
        decimal=decimal,
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
    )
    origin = Origin(() if dry_run else store.imports())
    log = read_log(file, hints, "--skip-bad-rows", origin)
    print(*map(plain, _how_it_was_read(file, log)), sep="\n")
    if dry_run or not log.rows:
        return
    store.add([])  # makes the store, beside which the key is kept
    fingerprint = fingerprinter(settings) if log.names_people else None
    added = add_log(log, origin, hints, store, fingerprint)
    print(*map(plain, _what_was_added(added, store.name)), sep="\n")
    shown = "URL" if "://" in (url or "") else url  # it may hold a password
    print(f"Next: {command_line('report', config=config, records=shown)}")


def _label(flag: str) -> tuple[str, str | bool]:
    field, _, value = flag.partition("=")
    if field not in _LABELS or not value or not value.isprintable():
        raise ConfigError(f"--set {flag!r}: write FIELD=VALUE, with one of {', '.join(_LABELS)}")
    if field == "engine" and value not in ENGINES:
        raise ConfigError(f"--set {flag!r}: write one of {', '.join(ENGINES)}, or is_provider=true")
    if field != "is_provider":
        return field, value
    if value.lower() not in _TRUTHS:
        raise ConfigError(f"--set {flag!r}: write true or false")
    return field, _TRUTHS[value.lower()]


def _how_it_was_read(file: Path, log: Log) -> Iterator[str]:
    what = "span{s}" if log.is_spans else "exported record{s}" if log.is_export else "request{s}"
    line = f"Read {_count(log.rows, what)} from {file}" + (f" ({log.tool})" if log.tool else "")
    if log.period and log.has_times:
        line += ", {:%Y-%m-%d %H:%M:%S} to {:%Y-%m-%d %H:%M:%S} UTC".format(*log.period)
    yield line + "."
    if log.rows and not (log.is_whole_export or log.is_spans):
        width = max(map(len, log.columns))
        for field, column in log.columns.items():
            detail = column.unit or _KEPT_AS.get(field)
            yield f"  {field:{width}}  from {column.name}" + (f" ({detail})" if detail else "")
    if log.ignored or log.tool:
        yield f"  Ignored, and not stored: {listed(log.ignored) or 'everything else'}"
    if log.runs:
        yield f"It has {_count(len(log.runs), 'run{s}')}: {listed(log.runs)}."
    remarks = log.remarks
    for noun, count in (+remarks.left_out).items():
        yield f"Left out {_count(count, noun)}."
    if remarks.first_bad:
        line_number, cause = remarks.first_bad
        skipped = _count(remarks.bad_rows, "bad row{s}")
        yield f"Skipped {skipped}, the first at {remarks.place} {line_number}: {cause}."
    yield from remarks.notes
    if log.rows and not log.has_times:
        yield (
            "The file has no timestamp, so the times are made up: 1970-01-01 and on, a second "
            "apart in the file's order. Rates and times of day mean nothing."
        ) + ("" if log.tool else " If a column has the time, pass --map started_at=COLUMN.")


def _what_was_added(added: Added, store: str) -> Iterator[str]:
    known = f"; {added.known:,} already there" if added.known else ""
    yield f"Added {_count(added.new, 'record{s}')} to {store}{known}."
    if added.replaced:
        yield f"They replace {added.replaced:,} that were read from this file with other flags."
    if added.filled:
        yield f"Filled queue_ms and prefill_ms of {_count(added.filled, 'stored record{s}')}."
    if added.unmatched:
        yield (
            f"Left out {_count(added.unmatched, 'span{s}')} of stored traces: "
            "of failed attempts, or fitting no single record."
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun.format(s='s' * (number != 1))}"
