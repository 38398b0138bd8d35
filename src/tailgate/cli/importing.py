"""`tailgate import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tailgate.cli import flags
from tailgate.cli.flags import StoreFlags, command_line, zone_of
from tailgate.config import ConfigError
from tailgate.fleet.replica import ENGINES

_LABELS = ("model", "app", "replica", "pool", "run", "engine", "is_provider")
_TRUTHS = {"true": True, "false": False}


def import_records(
    *,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="CSV, JSON Lines, JSON, Parquet or OTLP JSON; or .gz."),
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
        str | None, typer.Option(metavar="NAME", help="If not UTF-8 or UTF-16, such as cp1252.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Import the other rows, and count these.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how the file is read, and store nothing.")
    ] = False,
) -> None:
    """Add a log, an export or vLLM's spans to the records."""
    from tailgate.cli.flags import fingerprinter
    from tailgate.importing.adding import add_log
    from tailgate.importing.columns import parse_maps
    from tailgate.importing.log import read_log
    from tailgate.importing.origin import Origin
    from tailgate.importing.readers import Hints
    from tailgate.views.importing import print_added, print_reading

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
    print_reading(file, log)
    if dry_run or not log.rows:
        return
    store.add([])  # makes the store, beside which the key is kept
    fingerprint = fingerprinter(settings) if log.names_people else None
    print_added(add_log(log, origin, hints, store, fingerprint), store.name)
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
