"""`tailgate check`."""

import typer

from tailgate.cli import options
from tailgate.config import Sources


def check(
    upstream: options.Upstreams = None,
    config: options.Config = None,
    listen: options.Listen = None,
    admin_listen: options.AdminListen = None,
    records: options.Records = None,
    access_log: options.AccessLog = None,
) -> None:
    """Check the settings and the replicas.

    Also names the engine flags that would add measurements, and every outbound destination.
    """
    import asyncio

    from tailgate.cli.check_report import report

    sources = Sources(config, tuple(upstream or ()), listen, admin_listen, records, access_log)
    if not asyncio.run(report(sources)):
        raise typer.Exit(1)
