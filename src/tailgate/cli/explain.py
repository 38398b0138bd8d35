"""`tailgate explain`."""

import json
import sys
import time
from itertools import compress
from typing import Annotated

import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_errors import reading_flag
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.store_flags import StoreFlags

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
    from tailgate.store.frame_selection import is_selected
    from tailgate.views.request_inquiry import inquire, no_such_id, parse_client_ms
    from tailgate.views.request_terminal import print_inquiry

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
