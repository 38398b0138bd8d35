"""`tailgate explain`."""

import json
import sys
import time
from typing import Annotated

import typer

from tailgate.cli import options
from tailgate.config import Sources, load_settings

_WRITTEN_WITHIN_S = 0.5  # a request that has just ended is still in the gateway's batch


def explain(
    any_id: Annotated[
        str, typer.Argument(metavar="ID", help="A request, upstream, record or trace ID.")
    ],
    records: options.Records = None,
    config: options.Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the records as JSON.")] = False,
) -> None:
    """Show where one request's time went."""
    from tailgate.store.location import store_path
    from tailgate.store.reader import find_by_id
    from tailgate.views.request import print_requests

    settings = load_settings(Sources(config, records=records), need_pools=False)
    store = store_path(settings.records.url)
    deadline = time.monotonic() + _WRITTEN_WITHIN_S
    while not (found := find_by_id(store, any_id.strip())) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not found:
        print(
            f"tailgate: no record in {store} has the ID {any_id!r}. A record appears within 2 s "
            "of its request's end, and is kept for records.retention",
            file=sys.stderr,
        )
        raise typer.Exit(1)
    if as_json:
        print(json.dumps({"records": [record.to_json() for record in found]}, indent=2))
    else:
        print_requests(found)
