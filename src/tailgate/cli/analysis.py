"""The flags of the commands that read records: report, find, explain, compare, export and ui.

Each command imports its work when it runs, so that `explain` waits for no plotting or web code.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from tailgate.cli.flags import (
    Filters,
    StoreFlags,
    check_outputs,
    fingerprints_of,
    reading_flag,
    with_flag_groups,
    write_output,
)
from tailgate.config import Address, ConfigError, Settings
from tailgate.config.units import parse_address, parse_duration
from tailgate.store.query import Selection
from tailgate.text import counted, plain

if TYPE_CHECKING:
    import polars as pl
    from fastapi import FastAPI

    from tailgate.views.web import Access

_WRITTEN_WITHIN_S = 0.5  # a request that has just ended is still in the gateway's batch
_LOOK_AGAIN_S = 0.05
_LONGEST_PLAN_S = 120  # in the UI, where others wait for their turn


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
        str | None,
        typer.Option(metavar="TIME", help="10:40, yesterday 10:40, 10:40-10:45, 2h ago."),
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this user, by name or fingerprint.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this session, likewise.")
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="How far to look before and after TIME. [default: 30s; none for a range]",
        ),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Show so many.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    filters: Filters,
    source: StoreFlags,
) -> None:
    """List the requests that were open around a time, the most harmed first."""
    if around is None and not (filters.since or user or session):
        raise ConfigError("say when, as in --around 10:40; or give --since, --user or --session")

    from tailgate.report.find import Search, find_requests, span_around
    from tailgate.views.terminal import print_found

    zone = filters.zone
    with reading_flag("--window"):
        window_s = None if window is None else parse_duration(window)
    with reading_flag("--around"):
        span = None if around is None else span_around(around, window_s, zone, datetime.now(UTC))
    selection = replace(filters.selection(), user=user, session=session)
    search = Search(span=span, selection=selection, limit=limit)
    found = find_requests(source.store, search, zone, partial(fingerprints_of, source.each))
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        print_found(found, partial(source.explain_command, tz=filters.tz))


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
    """Show where the time of a request or an agent's run went, why, and what to change."""
    from tailgate.frame import to_frame
    from tailgate.report.request import inquire, look_up, no_such_id, parse_client_ms
    from tailgate.store.frames import is_selected
    from tailgate.views.request import print_inquiry

    with reading_flag("--client-ms"):
        seen_ms = None if client_ms is None else parse_client_ms(client_ms)
    selection, store = filters.selection(), source.store
    deadline = time.monotonic() + _WRITTEN_WITHIN_S
    while not (answer := look_up(store, any_id))[1] and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN_S)
    stored_id, found = answer
    if stored_id != any_id.strip():
        print(plain(f"Read as the ID {stored_id}"), file=sys.stderr)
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
    from tailgate.report.compare import parse_change
    from tailgate.views.terminal import print_comparison

    least, now = parse_change(min_change), datetime.now(UTC)
    before, after = (_side(text, source, filters, now) for text in (a, b))
    result = compare_frames(before, after, least)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        print_comparison(result, (a, b), filters.zone)
    raise typer.Exit(int(result.verdict == "worse"))


def _side(text: str, source: StoreFlags, filters: Filters, now: datetime) -> "pl.DataFrame":
    """An argument of `compare` is a file, or else filters on the store."""
    from tailgate.importing.importer import Hints, read_log
    from tailgate.report.compare import SIDE_COLUMNS, select_side

    shared, zone = filters.selection(), filters.zone
    if os.path.lexists(text):
        try:
            log = read_log(Path(text), Hints(zone=zone, needs_tokens=False))
        except ConfigError as error:
            advice = " (a flag of `tailgate import`: import the file, then compare by filter)"
            raise ConfigError(f"{error}{advice if ' --' in str(error) else ''}") from None
        frame, place = log.frame(shared, SIDE_COLUMNS), "this file"
    elif "=" in text:
        frame, place = select_side(source.store, text, shared, zone, now), source.store.name
    else:
        raise ConfigError(f"{text!r} is neither a file nor a filter such as run=NAME")
    if frame.is_empty():
        flags = " within the filter flags" if shared != Selection() else ""
        raise ConfigError(f"{text!r}: {place} has no such requests{flags}")
    return frame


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


@dataclass(frozen=True, kw_only=True)
class UiFlags:
    """Where the pages are served and who may see them, for `ui` and `watch`."""

    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where.")] = "127.0.0.1:8090"
    token_env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The variable that holds the token. [default: admin_token_env]"
        ),
    ] = None
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback with no token.")
    ] = False

    @property
    def address(self) -> Address:
        with reading_flag("--listen"):
            return parse_address(self.listen)

    def access(self, settings: Settings) -> "Access":
        from tailgate.views.web import access_to

        return access_to(self.address, settings, self.token_env, self.allow_unauthenticated)

    def app(self, source: StoreFlags, filters: Filters) -> "FastAPI":
        from tailgate.plan.planner import make_plan
        from tailgate.views.pages import Pages
        from tailgate.views.web import ui_app

        access = self.access(source.settings)
        filters.selection()  # refuses a bad one now, and not on each page
        fingerprint = partial(fingerprints_of, source.each)
        in_time = partial(make_plan, longest_s=_LONGEST_PLAN_S)
        pages = Pages(source.store, fingerprint, source.settings, in_time)
        defaults = {name: value for name, value in asdict(filters).items() if value}
        return ui_app(pages, access, defaults)


@with_flag_groups
def ui(*, flags: UiFlags, filters: Filters, source: StoreFlags) -> None:
    """Show incidents, reports and single requests in a browser."""
    from tailgate.views.web import serve_alone

    app = flags.app(source, filters)
    guard = "; it asks for the token" if flags.access(source.settings).token else ""

    def announce(url: str) -> None:
        print(f"tailgate ui shows {source.store.name} at {url}{guard}", flush=True)

    serve_alone(app, flags.address, announce)
