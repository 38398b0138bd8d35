"""`tailgate check`."""

import typer

from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.gateway_flags import GatewayFlags


@with_flag_groups
def check(flags: GatewayFlags) -> None:
    """Check the settings and the replicas.

    Also names the engine flags that would add measurements, and every outbound destination.
    """
    import asyncio

    from tailgate.cli.check_report import report

    if not asyncio.run(report(flags.sources)):
        raise typer.Exit(1)
