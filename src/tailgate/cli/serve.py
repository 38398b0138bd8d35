"""`tailgate serve`."""

from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.gateway_flags import GatewayFlags


@with_flag_groups
def serve(flags: GatewayFlags) -> None:
    """Run the gateway."""
    from tailgate.cli.process import run_gateway

    run_gateway(flags.sources)
