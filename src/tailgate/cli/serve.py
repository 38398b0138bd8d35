"""`tailgate serve`."""

from tailgate.cli import options
from tailgate.config import Sources


def serve(
    upstream: options.Upstreams = None,
    config: options.Config = None,
    listen: options.Listen = None,
    admin_listen: options.AdminListen = None,
    records: options.Records = None,
    access_log: options.AccessLog = None,
) -> None:
    """Run the gateway."""
    from tailgate.cli.process import run_gateway

    run_gateway(Sources(config, tuple(upstream or ()), listen, admin_listen, records, access_log))
