"""A gateway put together from its settings, and given new ones while it runs."""

import asyncio
import hmac
import os
import socket
from datetime import UTC, datetime

from tailgate.cli.fleet_metrics import add_fleet_metrics
from tailgate.cli.outputs import Outputs
from tailgate.cli.port_metrics import add_port_metrics
from tailgate.config import ConfigError, Secrets, Settings, Sources, load_secrets, load_settings
from tailgate.fleet.fleet import Fleet
from tailgate.fleet.pool_checks import check_pools
from tailgate.fleet.replica import Replica
from tailgate.gateway.identity import Identities, Pseudonyms, time_ordered_id
from tailgate.gateway.large_bodies import LargeBodies
from tailgate.gateway.loop_lag import LoopLag
from tailgate.gateway.server import Gateway
from tailgate.gateway.services import Services
from tailgate.gateway.upstreams import Upstreams
from tailgate.record import FleetEvent
from tailgate.store.location import fingerprint_key_beside, local_store
from tailgate.telemetry.otlp import tracing_from_environment


def checked_settings(sources: Sources, running: Settings | None = None) -> tuple[Settings, Secrets]:
    settings = load_settings(sources, running=running)
    try:
        check_pools(settings)
        return settings, load_secrets(settings, sources.environ)
    except ConfigError as error:
        raise ConfigError(f"{sources.file}: {error}" if sources.file else error) from None


class Wiring:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        settings, secrets = checked_settings(sources)
        tracing = tracing_from_environment()
        store = local_store(settings.records)
        name = socket.gethostname()
        upstreams = Upstreams(sources.environ)
        upstreams.configure(settings, secrets)
        self.outputs = outputs = Outputs(settings, store, tracing, name)
        key = secrets.fingerprint_key or fingerprint_key_beside(store)
        self.services = Services(
            name=name,
            settings=settings,
            secrets=secrets,
            fleet=Fleet(upstreams.fetch, key, self._report, self._forget),
            upstreams=upstreams,
            identities=Identities(tracing.samples if tracing else None),
            pseudonyms=Pseudonyms(key),
            large_bodies=LargeBodies(key),
            loop_lag=LoopLag(outputs.metrics.observe_lag),
            # Derived, so that a load test outlasts a restart and can span gateways with one key.
            local_token=hmac.new(key, b"admin token", "sha256").hexdigest().encode(),
            emit=outputs.emit,
        )
        self.gateway = Gateway(self.services, outputs.metrics.exposition, outputs.lookup)
        add_fleet_metrics(outputs.metrics, self.gateway.relay)
        add_port_metrics(outputs.metrics, self.gateway)

    def reload(self) -> None:
        """All of the new settings, or none of them."""
        services = self.services
        try:
            settings, secrets = checked_settings(self.sources, running=services.settings)
            services.upstreams.configure(settings, secrets)
        except ConfigError as error:
            services.settings_error = f"{error}. The settings from before stay in force"
            self._report("settings_rejected", None, None, services.settings_error)
            return
        services.settings, services.secrets, services.settings_error = settings, secrets, None
        services.fleet.configure(settings)
        self.outputs.configure(settings)
        self._report("settings_reloaded", None, None, None)

    def _report(self, kind: str, pool: str | None, replica: str | None, why: str | None) -> None:
        event = FleetEvent(
            event_id=time_ordered_id(os.urandom(10).hex()),
            at=datetime.now(UTC),
            gateway=self.services.name,
            kind=kind,
            pool=pool,
            replica=replica,
            reason=why,
        )
        self.outputs.emit_event(event)

    def _forget(self, gone: Replica) -> None:
        names = (gone.server.pool.name, gone.name)
        self._drop_series(*names)
        # A request that failed there may run on elsewhere, and counts its retry when it ends.
        settings = self.services.settings
        longest_s = max(settings.timeouts_of(pool).response for pool in settings.pools)
        asyncio.get_running_loop().call_later(longest_s + 1, self._drop_series, *names)

    def _drop_series(self, pool_name: str, name: str) -> None:
        pool = self.services.fleet.pool_named(pool_name)
        if pool is None:
            self.outputs.metrics.drop_series(pool=pool_name)
        elif all(replica.name != name for replica in pool.replicas):
            self.outputs.metrics.drop_series(pool=pool_name, replica=name)
