"""Metrics that are read from the fleet and the settings at each scrape, not from records.

Metrics of the two ports' connections, read at each scrape.

Where each Record goes: metrics, the store, spans and the access log.

A gateway put together from its settings, and given new ones while it runs.
"""

import asyncio
import hmac
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from tailgate.config import ConfigError, Secrets, Settings, Sources, load_secrets, load_settings
from tailgate.errors import StoreError
from tailgate.fleet.fleet import Fleet
from tailgate.fleet.replica import Replica, check_pools
from tailgate.gateway.app import Gateway
from tailgate.gateway.exchange import Relay
from tailgate.gateway.headers import Identities, Pseudonyms, time_ordered_id
from tailgate.gateway.overload import LoopLag
from tailgate.gateway.request import LargeBodies
from tailgate.gateway.services import Services
from tailgate.gateway.upstreams import Upstreams
from tailgate.record import FleetEvent, Record
from tailgate.store.location import fingerprint_key_beside, is_postgres, local_store
from tailgate.store.sqlite import Retention, StoreWriter, find_by_id
from tailgate.telemetry.exporters import (
    Batcher,
    SpanSender,
    Tracing,
    tracing_from_environment,
    write_access_log,
)
from tailgate.telemetry.metrics import Metrics
from tailgate.telemetry.series import Labels

if TYPE_CHECKING:
    from tailgate.store.forwarder import Forwarder


Read = Callable[[Replica], float | None]
Values = Iterator[tuple[Labels, float]]
_BY_REPLICA = ("pool", "replica")
_EXPECTED_MODELS = 4  # an engine lists its base model first, and may have many adapters


def _signal(name: str) -> Read:
    return lambda replica: getattr(replica.fresh_signals(monotonic()), name, None)


_OF_REPLICA: dict[str, tuple[str, Read]] = {
    "inflight_requests": ("Requests at the replica now.", lambda r: r.inflight),
    "replica_healthy": ("1 if it takes requests.", lambda r: r.state == "healthy"),
    "replica_limit": ("Requests that it may have at once.", lambda r: r.limit),
    "gpu_usage_ratio": ("GPU use, from DCGM.", lambda r: r.gpu_usage),
    "engine_running_requests": ("Requests that the engine runs.", _signal("running")),
    "engine_waiting_requests": ("Requests that wait for a slot or memory.", _signal("waiting")),
    "engine_deferred_requests": ("Requests that wait for something else.", _signal("deferred")),
    "engine_kv_usage_ratio": ("Share of the KV cache in use.", _signal("kv_usage")),
    "engine_preemptions_total": ("The engine's preemptions.", _signal("preemptions")),
    "engine_generated_tokens_total": ("The engine's output tokens.", _signal("generated_tokens")),
    "engine_prefix_cache_hits_total": ("The engine's prefix cache hits.", _signal("prefix_hits")),
    "engine_prefix_cache_queries_total": ("And its queries.", _signal("prefix_queries")),
    "engine_queued_seconds_total": ("The engine's summed queue time.", _signal("queue_time_sum")),
    "engine_dequeued_requests_total": ("The requests in that sum.", _signal("queue_time_count")),
}


def add_fleet_metrics(metrics: Metrics, relay: Relay) -> None:
    fleet = relay.services.fleet

    def by_replica(read: Read) -> Values:
        for pool in fleet.pools:
            for replica in pool.replicas:
                if (value := read(replica)) is not None:
                    yield (pool.name, replica.name), value

    def stalled() -> Values:
        now = monotonic()
        counts = Counter(a.replica for a in relay.attempts_under_way() if a.is_stalled(now))
        return by_replica(counts.__getitem__)

    def queued() -> Values:
        return (((pool.name,), len(pool.queue)) for pool in fleet.pools)

    def slo_targets() -> Values:
        slos = relay.services.settings.slos.by_class()
        return (((name,), slo.target) for name, slo in slos.items())

    def expect_series() -> None:
        listed = (
            (pool.name, replica.name, model)
            for pool in fleet.pools
            for replica in pool.replicas
            for model in islice(
                replica.server.models or pool.settings.named_models, _EXPECTED_MODELS
            )
        )
        classes = tuple(relay.services.settings.slos.by_class())
        metrics.expect(tuple(fleet.keepers), classes, listed)

    metrics.before_scrape = expect_series
    doc = "The share of a class's requests that should meet its SLO."
    metrics.read_at_scrape("tailgate_slo_target_ratio", doc, ("class",), slo_targets)
    for name, (doc, read) in _OF_REPLICA.items():
        metrics.read_at_scrape(f"tailgate_{name}", doc, _BY_REPLICA, partial(by_replica, read))
    doc = "Streams that have been silent for over timeouts.stall."
    metrics.read_at_scrape("tailgate_stalled_streams", doc, _BY_REPLICA, stalled)
    metrics.read_at_scrape("tailgate_queued_requests", "In the admission queue.", ("pool",), queued)


def add_port_metrics(metrics: Metrics, gateway: Gateway) -> None:
    ports = {"data": gateway.data.occupancy, "admin": gateway.admin.occupancy}
    metrics.read_at_scrape(
        "tailgate_connections",
        "Open connections that count towards the port's limit.",
        ("port",),
        lambda: [((name,), len(port.placed)) for name, port in ports.items()],
    )
    metrics.read_at_scrape(
        "tailgate_connection_limit",
        "The limit in force.",
        ("port",),
        lambda: [((name,), port.limit) for name, port in ports.items()],
    )
    metrics.read_at_scrape(
        "tailgate_connections_refused_total",
        "Connections that were refused or closed at a limit. They leave no record.",
        ("port", "reason"),
        lambda: [
            ((name, reason), count)
            for name, port in ports.items()
            for reason, count in port.closed.items()
        ],
    )


log = logging.getLogger("tailgate")

_BAD_NEWS = ("ejected", "failing", "discovery_failed", "settings_rejected", "warmup_failed")
_FLUSH_DEADLINE_S = 5.0
_STANDARD_OUTPUT = 1


class Outputs:
    def __init__(self, settings: Settings, store: Path, tracing: Tracing | None, name: str) -> None:
        self.metrics = Metrics(tracing is not None)
        asker = f"{name}:{settings.listen.port}"  # a machine may run several gateways
        self._retention = Retention(asker, None)
        self._forwarder = forwarder = _forwarder_for(settings, store, Retention(asker, None))
        self._writer = StoreWriter(store, waits_for_room=True)
        self.lookup = forwarder.lookup if forwarder else partial(find_by_id, store)
        self.configure(settings)
        self._records: Batcher[Record | FleetEvent] = Batcher(
            "records",
            self._writer.write,
            passing=(StoreError,),
            chore=self._tend_store,
            counted=Record,
        )
        self._spans: Batcher[Record] | None = None
        if tracing is not None:
            send = SpanSender(tracing, name).send
            self._spans = Batcher("spans", send, capacity=4096, interval_s=1.0)
        self._log = Batcher("access_log", partial(write_access_log, _STANDARD_OUTPUT))
        self.metrics.read_at_scrape(
            "tailgate_dropped_total",
            "Requests whose record, spans or log line were lost.",
            ("kind",),
            lambda: [((batcher.name,), self._dropped(batcher)) for batcher in self._batchers],
        )
        if forwarder:
            self.metrics.read_at_scrape(
                "tailgate_spool_backlog_records",
                "Records in the spool that PostgreSQL doesn't have yet.",
                (),
                lambda: [((), forwarder.backlog)],
            )
            forwarder.start()

    def configure(self, settings: Settings) -> None:
        records = settings.records
        setting_s = records.retention if "retention" in records.model_fields_set else None
        self._retention.setting_s = setting_s
        self._logs_requests = settings.access_log
        if self._forwarder:
            self._forwarder.retention.setting_s = setting_s

    def _dropped(self, batcher: Batcher[Any]) -> int:
        if batcher is self._records and self._forwarder:
            return batcher.dropped + self._forwarder.refused + self._writer.expired_unforwarded
        return batcher.dropped

    @property
    def _batchers(self) -> Sequence[Batcher[Any]]:
        return [batcher for batcher in (self._records, self._spans, self._log) if batcher]

    def emit(self, record: Record) -> None:
        self._records.put(record)
        if self._spans and record.transient and record.transient.sampled:
            self._spans.put(record)
        if self._logs_requests:
            self._log.put(record)
        self.metrics.observe(record)

    def emit_event(self, event: FleetEvent) -> None:
        self._records.put(event)
        self.metrics.observe_event(event)
        where = "".join(f"{name}: " for name in (event.pool, event.replica) if name)
        level = logging.WARNING if event.kind in _BAD_NEWS else logging.INFO
        why = f": {event.reason}" if event.reason else ""
        log.log(level, "%s%s%s", where, event.kind.replace("_", " "), why)

    def _tend_store(self) -> None:
        if self._forwarder:
            self._forwarder.count_backlog()
        if self._retention.is_due:
            self._writer.apply(self._retention)

    def flush_and_close(self) -> None:
        deadline = time.monotonic() + _FLUSH_DEADLINE_S
        for batcher in self._batchers:
            batcher.close()
        written = self._records.join(deadline)
        if self._forwarder:
            self._forwarder.close(deadline)
        for batcher in self._batchers:
            if batcher is not self._records:
                batcher.join(deadline)
        if written:
            self._writer.close()


def _forwarder_for(settings: Settings, spool: Path, retention: Retention) -> "Forwarder | None":
    if not is_postgres(settings.records.url):
        return None
    from tailgate.store.forwarder import Forwarder  # psycopg costs memory

    return Forwarder(settings.records.url, spool, retention)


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
