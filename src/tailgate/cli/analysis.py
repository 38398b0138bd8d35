"""`tailgate report`.

`tailgate find`.

`tailgate explain`.

The requests that one side of `tailgate compare` names: a file, or filters.

`tailgate compare`.

`tailgate export`.

`tailgate ui`.
"""

import json
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import UTC, datetime, tzinfo
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl
import typer

from tailgate.cli.flags import (
    Filters,
    StoreFlags,
    check_outputs,
    reading_flag,
    with_flag_groups,
    write_output,
)
from tailgate.config import Address, ConfigError, Settings, load_secrets
from tailgate.config.units import parse_address, parse_duration
from tailgate.importing.importer import Hints, read_log
from tailgate.report.compare import COMPARED_COLUMNS
from tailgate.store.query import Selection
from tailgate.text import counted, plain
from tailgate.times import parse_period, parse_span


@with_flag_groups
def report(
    *,
    source: StoreFlags,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as one page, with charts.")
    ] = None,
    aggregate_only: Annotated[
        bool,
        typer.Option("--aggregate-only", help="Leave out IDs, single requests and real names."),
    ] = False,
    names: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the key to the names that --aggregate-only hid."),
    ] = None,
    filters: Filters,
    with_tests: Annotated[
        bool | None,
        typer.Option(
            "--with-tests/--without-tests",
            help="Show load tests and warm-ups. [default: only if there is no real traffic]",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Say why the slow requests of a period were slow, and what to change."""
    selection, settings = filters.selection(), source.settings
    if names and not aggregate_only:
        raise ConfigError("--names is the key to the names that --aggregate-only hides; give both")
    check_outputs({"--html": html, "--names": names}, source.files)

    from tailgate.report.build import load_report
    from tailgate.report.contents import report_json
    from tailgate.views.html import load_drawing, report_html
    from tailgate.views.terminal import print_report

    with ThreadPoolExecutor(1) as meanwhile:
        if html:
            meanwhile.submit(load_drawing)
        found = load_report(
            source.store, selection, filters.zone, aggregate_only, settings, with_tests
        )
    if names:
        write_output(names, json.dumps(found.names, indent=2) + "\n", private=True)
    if html:
        write_output(html, report_html(found))
    if as_json:
        print(json.dumps(report_json(found), indent=2, allow_nan=False))
    else:
        print_report(found, partial(source.explain_command, tz=filters.tz))
    sys.stdout.flush()
    if html:
        print(f"Wrote {html}", file=sys.stderr)
    if names:
        print(f"Wrote {names}, which holds the real names: don't send it along", file=sys.stderr)


@with_flag_groups
def find(
    *,
    around: Annotated[
        str | None, typer.Option(metavar="TIME", help="10:40, yesterday 10:40, 2h ago, now.")
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this user, by name or fingerprint.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this session, likewise.")
    ] = None,
    window: Annotated[
        str, typer.Option(metavar="DURATION", help="How far to look before and after TIME.")
    ] = "30s",
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Show so many.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    filters: Filters,
    source: StoreFlags,
) -> None:
    """List the requests that were open around a time, the most harmed first."""
    if around is None and not (filters.since or user or session):
        raise ConfigError("say when, as in --around 10:40; or give --since, --user or --session")
    zone = filters.zone
    with reading_flag("--around"):
        span = None if around is None else parse_span(around, zone, datetime.now(UTC))
    with reading_flag("--window"):
        window_s = parse_duration(window)
    selection = replace(filters.selection(), user=user, session=session)

    from tailgate.cli.flags import fingerprints_of
    from tailgate.report.find import find_requests
    from tailgate.views.terminal import print_found

    fingerprint = partial(fingerprints_of, source.each)
    found = find_requests(source.store, span, selection, zone, fingerprint, window_s, limit)
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        print_found(found, partial(source.explain_command, tz=filters.tz))


_WRITTEN_WITHIN_S = 0.5  # a request that has just ended is still in the gateway's batch


@with_flag_groups
def explain(
    *,
    any_id: Annotated[
        str, typer.Argument(metavar="ID", help="A request, upstream, record or trace ID.")
    ],
    source: StoreFlags,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    client_ms: Annotated[
        str | None,
        typer.Option(metavar="N", help="The total time that the client measured, in ms."),
    ] = None,
    filters: Filters,
) -> None:
    """Show where one request's time went, why, and what to change."""
    from tailgate.frame import to_frame
    from tailgate.report.request import inquire, no_such_id, parse_client_ms
    from tailgate.store.frames import is_selected
    from tailgate.views.request import print_inquiry

    with reading_flag("--client-ms"):
        seen_ms = None if client_ms is None else parse_client_ms(client_ms)
    selection, store = filters.selection(), source.store
    deadline = time.monotonic() + _WRITTEN_WITHIN_S
    while not (found := store.by_id(any_id.strip())) and time.monotonic() < deadline:
        time.sleep(0.05)
    chosen = list(compress(found, to_frame(found).select(is_selected(selection)).to_series()))
    if not chosen:
        why = "the filters leave out every record with this ID" if found else None
        print(f"tailgate: {why or no_such_id(store, any_id)}", file=sys.stderr)
        raise typer.Exit(1)
    inquiry = inquire(store, chosen, seen_ms)
    if as_json:
        print(json.dumps(inquiry.to_json(), indent=2))
    else:
        print_inquiry(inquiry, filters.zone)


_SELECTED = ("run", "replica", "model", "app", "template", "pool")  # the store filters by these
_LABELS = (*_SELECTED, "source", "gateway", "mode", "request_class", "cache")
_KEYS = (*_LABELS, "since", "until")
_COLUMNS = list(dict.fromkeys((*COMPARED_COLUMNS, *_LABELS)))
_TERM = re.compile(r"\s*(\w+)\s*(!?=)\s*(.*?)\s*", re.S)


def read_side(
    text: str, shared: Selection, zone: tzinfo, now: datetime, source: StoreFlags
) -> pl.DataFrame:
    """Raises ConfigError, also if there are no such requests."""
    if os.path.lexists(text):
        try:
            log = read_log(Path(text), Hints(zone=zone, needs_tokens=False))
        except ConfigError as error:
            advice = " (a flag of `tailgate import`: import the file, then compare by filter)"
            raise ConfigError(f"{error}{advice if ' --' in str(error) else ''}") from None
        frame, place = log.frame(shared, _COLUMNS), "this file"
    elif "=" in text:
        selection, tests = _parse_filters(text, shared, zone, now)
        frame, place = (
            source.store.frame(selection, _COLUMNS).filter(True, *tests),
            source.store.name,
        )
    else:
        raise ConfigError(f"{text!r} is neither a file nor a filter such as run=NAME")
    if frame.is_empty():
        flags = " within the filter flags" if shared != Selection() else ""
        raise ConfigError(f"{text!r}: {place} has no such requests{flags}")
    return frame


def _parse_filters(
    text: str, shared: Selection, zone: tzinfo, now: datetime
) -> tuple[Selection, list[pl.Expr]]:
    """What the store can select, and the tests that remain."""
    equal: dict[str, str] = {}
    tests = []
    for term in re.split(r",(?=\s*\w+\s*!?=)", text.rstrip(", ")):  # a value may hold a comma
        found = _TERM.fullmatch(term)
        if not found or (key := found[1].lower()) not in _KEYS or not found[3].isprintable():
            raise ConfigError(f"{term!r}: write KEY=VALUE or KEY!=VALUE, with {', '.join(_KEYS)}")
        if not found[3] or key in equal or (found[2] == "!=" and key not in _LABELS):
            raise ConfigError(f"{text!r}: give {key} one value, as {key}=VALUE")
        if found[2] == "!=":
            # A request that reached no replica is not one of the other replicas'.
            differs = pl.col(key).ne if key == "replica" else pl.col(key).ne_missing
            tests.append(differs(pl.lit(found[3])))
        else:
            equal[key] = found[3]
    period = equal.pop("since", None), equal.pop("until", None)
    since, until = parse_period(*period, zone, now, ("since", "until"))
    selection = replace(
        shared,
        since=max(filter(None, (since, shared.since)), default=None),
        until=min(filter(None, (until, shared.until)), default=None),
        **{key: value for key, value in equal.items() if key in _SELECTED} | shared.equal,
    )
    return selection, [*tests, *(pl.col(key) == value for key, value in equal.items())]


@with_flag_groups
def compare(
    *,
    a: Annotated[
        str,
        typer.Argument(
            metavar="A",
            help="Before: a `load --json` file, an export, or filters such as run=a, "
            "'replica!=x' or since=2h,until=1h.",
        ),
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="After, given in any of these ways.")],
    min_change: Annotated[
        str, typer.Option(metavar="PERCENT", help="The smallest change that counts.")
    ] = "5%",
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    source: StoreFlags,
    filters: Filters,
) -> None:
    """Say whether B is slower than A, beyond chance. Exits with 1 if it is worse."""
    from tailgate.report.compare import compare as compare_frames
    from tailgate.views.terminal import print_comparison

    least, shared, now = _share(min_change), filters.selection(), datetime.now(UTC)
    before, after = (read_side(text, shared, filters.zone, now, source) for text in (a, b))
    result = compare_frames(before, after, least)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        print_comparison(result, (a, b), filters.zone)
    raise typer.Exit(int(result.verdict == "worse"))


def _share(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(%?)", text.strip())
    if not found or (not found[2] and 0 < float(found[1]) <= 1):  # 0.1 may mean 10% or 0.1%
        raise ConfigError(f"--min-change {text!r}: write a percentage, such as 10%")
    return float(found[1]) / 100


@with_flag_groups
def export(
    *,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Ends in .parquet, .csv or .jsonl (also .gz).")
    ],
    source: StoreFlags,
    filters: Filters,
) -> None:
    """Write records to a Parquet, CSV or JSON Lines file."""
    from tailgate.store.records import export_records

    selection, store = filters.selection(), source.store
    count = export_records(store.batches(selection), file)
    if count:
        print(plain(f"Exported {counted(count, 'record')} to {file}"))
    else:
        why = "yet" if selection == Selection() else "that match the filters"
        print(plain(f"Exported no records to {file}: {store.name} has none {why}"))


_LAST_PAGES_S = 2


@with_flag_groups
def ui(
    *,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where.")] = "127.0.0.1:8090",
    token_env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The variable that holds the token. [default: admin_token_env]"
        ),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback with no token.")
    ] = False,
    filters: Filters,
    source: StoreFlags,
) -> None:
    """Serve the report in a browser, with filters and search."""
    with reading_flag("--listen"):
        address = parse_address(listen)
    settings = source.settings
    token = _token(settings, token_env, address, allow_unauthenticated)
    filters.selection()  # refuses a bad one now, and not on each page

    from tailgate.cli.flags import fingerprints_of
    from tailgate.net.server import bind
    from tailgate.views.web import Access, Pages, ui_app

    pages = Pages(source.store, partial(fingerprints_of, source.each), settings)
    defaults = {name: value for name, value in asdict(filters).items() if value}
    site = ui_app(pages, Access(token, address.is_loopback), defaults)
    with bind(address, "listen") as listener:
        guard = "; it asks for the token" if token else ""
        url = f"http://{Address(*listener.getsockname()[:2])}"
        _serve(site, listener, f"tailgate ui shows {pages.store.name} at {url}{guard}")


def _token(
    settings: Settings, named: str | None, address: Address, open_to_all: bool
) -> bytes | None:
    variable = named or (None if open_to_all else settings.admin_token_env)
    if address.is_loopback and not named and not os.environ.get(variable or ""):
        return None  # the gateway's settings, read on a laptop that lacks its secrets
    if variable is None and not open_to_all:
        raise ConfigError(
            f"--listen {address} is not loopback, so others could read the records; pass "
            "--token-env NAME, or --allow-unauthenticated"
        )
    only_the_token = Settings().model_copy(update={"admin_token_env": variable})
    try:
        return load_secrets(only_the_token, os.environ).admin_token
    except ConfigError as error:
        said = str(error).replace("admin_token_env", "--token-env") if named else error
        raise ConfigError(said) from None


def _serve(site: Any, listener: socket.socket, announcement: str) -> None:
    import uvicorn

    server = uvicorn.Server(
        uvicorn.Config(
            site,
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,  # queries hold users' names
            server_header=False,
            timeout_graceful_shutdown=_LAST_PAGES_S,
        )
    )
    for number in (signal.SIGINT, signal.SIGTERM):  # or uvicorn would die of the signal at its end
        signal.signal(number, server.handle_exit)
    print(announcement, flush=True)
    server.run([listener])
