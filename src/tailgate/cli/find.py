"""`tailgate find`."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_errors import reading_flag
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.store.moments import parse_span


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

    from tailgate.cli.fingerprints import fingerprints_of
    from tailgate.views.find import find_requests
    from tailgate.views.find_terminal import print_found

    fingerprint = partial(fingerprints_of, source.each)
    found = find_requests(source.store, span, selection, zone, fingerprint, window_s, limit)
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        print_found(found, partial(source.explain_command, tz=filters.tz))
