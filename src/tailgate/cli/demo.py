"""`tailgate demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tailgate.cli.demonstration.scenarios import CAUSES
from tailgate.cli.flag_errors import reading_flag
from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.store.location import is_postgres, store_path

_SHORTEST_S, _LONGEST_S = 5, 600


def demo(
    fault: Annotated[
        str, typer.Option(metavar="CAUSE", help=f"What to hide: {', '.join(CAUSES)}.")
    ] = "slow_replica",
    html: Annotated[Path, typer.Option(metavar="FILE", help="The report.")] = Path(
        "tailgate-demo.html"
    ),
    records: Annotated[
        str, typer.Option(metavar="PATH", help="The store to keep. Only a demo's is replaced.")
    ] = "tailgate-demo.db",
    seed: Annotated[int, typer.Option(metavar="N", help="Sets the traffic and the victim.")] = 0,
    duration: Annotated[str, typer.Option(metavar="TIME", help="Of the traffic.")] = "45s",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Hide a fault in a simulated fleet, and diagnose it."""
    cause = fault.strip().lower().replace("-", "_")
    if cause not in CAUSES:
        raise ConfigError(f"--fault: {fault[:60]!r} is none of {', '.join(CAUSES)}")
    with reading_flag("--duration"):
        seconds = parse_duration(duration)
    if not _SHORTEST_S <= seconds <= _LONGEST_S:
        raise ConfigError(f"--duration: must be from {_SHORTEST_S}s to {_LONGEST_S // 60}m")
    if is_postgres(records):
        raise ConfigError("--records: the demo keeps a store of its own; name a new file")
    try:
        from tailgate.cli.demonstration.show import run_demo

        run_demo(cause, seconds, seed, store_path(records), html.expanduser(), as_json)
    except KeyboardInterrupt:
        print("\ntailgate: the demo was stopped", file=sys.stderr)
        raise typer.Exit(130) from None
