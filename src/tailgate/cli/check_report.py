"""What `tailgate check` does and prints."""

import asyncio

from tailgate.config import Sources, load_secrets, load_settings
from tailgate.fleet.fleet import Fleet
from tailgate.gateway.checkup import Checkup, check_up
from tailgate.gateway.listening import server_tls
from tailgate.gateway.transport.egress import without_credentials
from tailgate.gateway.upstreams import Upstreams
from tailgate.store.location import check_usable, store_path
from tailgate.telemetry.otlp import tracing_from_environment
from tailgate.views.text import plain

_MODELS_SHOWN = 5


async def report(sources: Sources) -> bool:
    """True if every replica is usable. Bad settings raise."""
    settings = load_settings(sources)
    secrets = load_secrets(settings, sources.environ)
    tracing = tracing_from_environment()
    server_tls(settings)
    store = store_path(settings.records.url)
    check_usable(store)
    upstreams = Upstreams(settings, secrets, sources.environ)
    fleet = Fleet(settings, upstreams.fetch)
    destinations = []
    for pool in fleet.pools:
        for replica in pool.replicas:
            proxy = upstreams.proxy_for(replica)
            through = f", through the proxy {without_credentials(proxy)}" if proxy else ""
            destinations.append(f"{replica.origin}  requests of pool {pool.name}{through}")
    if tracing:
        destinations.append(f"{tracing.endpoint}  spans, OTLP over {tracing.protocol}")

    print(f"Settings are valid. Clients: {settings.listen}, admin: {settings.admin_listen}.")
    print(f"Records go to {store}. Tracing is {'on' if tracing else 'off: no OTLP endpoint'}.")
    if not settings.admin_listen.is_loopback and secrets.admin_token is None:
        print("Anyone who reaches the admin port can read records: consider admin_token_env.")
    checkups = await asyncio.gather(
        *(
            check_up(replica, upstreams.fetch, pool.timeouts.connect)
            for pool in fleet.pools
            for replica in pool.replicas
        )
    )
    await upstreams.aclose()
    for checkup in checkups:
        _print_checkup(checkup)
    print("\nOutbound destinations (there are no others):")
    for destination in destinations:
        print(f"  {destination}")
    return not any(checkup.problem for checkup in checkups)


def _print_checkup(checkup: Checkup) -> None:
    replica = checkup.replica
    state = f"FAILED: {checkup.problem}" if checkup.problem else replica.engine or "reachable"
    print(f"\nReplica {replica.name} in pool {replica.pool.name}: {state}")
    if replica.models:
        more = len(replica.models) - _MODELS_SHOWN
        shown = ", ".join(sorted(replica.models)[:_MODELS_SHOWN])
        print(f"  models    {plain(shown)}{f' and {more} more' if more > 0 else ''}")
    if checkup.measured:
        print(f"  measured  {', '.join(checkup.measured)}")
    for advice in checkup.advice:
        print(f"  note      {advice}")
