"""A gateway put together from its settings."""

import socket
from collections.abc import Iterator
from functools import partial
from time import monotonic

from tailgate.cli.outputs import Outputs
from tailgate.config import Sources, load_secrets, load_settings
from tailgate.fleet.fleet import Fleet
from tailgate.gateway.identity import Identities, Pseudonyms
from tailgate.gateway.loop_lag import LoopLag
from tailgate.gateway.server import Gateway
from tailgate.gateway.services import Services
from tailgate.gateway.upstreams import Upstreams
from tailgate.store.location import fingerprint_key_beside, store_path
from tailgate.store.reader import find_by_id
from tailgate.telemetry.otlp import tracing_from_environment
from tailgate.telemetry.series import Labels


class Wiring:
    def __init__(self, sources: Sources) -> None:
        settings = load_settings(sources)
        secrets = load_secrets(settings, sources.environ)
        tracing = tracing_from_environment()
        store = store_path(settings.records.url)
        name = socket.gethostname()
        upstreams = Upstreams(settings, secrets, sources.environ)
        fleet = Fleet(settings, upstreams.fetch)
        self.outputs = outputs = Outputs(settings, store, tracing, name)
        services = Services(
            name=name,
            settings=settings,
            secrets=secrets,
            fleet=fleet,
            upstreams=upstreams,
            identities=Identities(tracing.samples if tracing else None),
            pseudonyms=Pseudonyms(secrets.fingerprint_key or fingerprint_key_beside(store)),
            loop_lag=LoopLag(outputs.metrics.observe_lag),
            emit=outputs.emit,
        )
        self.gateway = Gateway(services, outputs.metrics.exposition, partial(find_by_id, store))
        for metric, doc, stalled_only in (
            ("tailgate_inflight_requests", "Requests at a replica now.", False),
            ("tailgate_stalled_streams", "Streams silent for over timeouts.stall now.", True),
        ):
            read = partial(self._under_way, stalled_only)
            outputs.metrics.read_at_scrape(metric, doc, ("pool", "replica"), read)

    def _under_way(self, stalled_only: bool) -> Iterator[tuple[Labels, float]]:
        now = monotonic()
        for pool in self.gateway.services.fleet.pools:
            for replica in pool.replicas:
                yield (pool.name, replica.name), 0 if stalled_only else replica.inflight
        for attempt in self.gateway.relay.attempts_under_way() if stalled_only else ():
            yield (attempt.replica.pool.name, attempt.replica.name), attempt.is_stalled(now)
