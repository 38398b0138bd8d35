"""`tailgate report`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.output_files import check_outputs, write_output
from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError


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

    from tailgate.views.report import load_report, print_report, report_html, report_json
    from tailgate.views.report.page import load_drawing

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
