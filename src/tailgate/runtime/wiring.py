"""A gateway put together from its settings: the relay, its fleet, and where its records go.

Nothing here touches the process, so it can run inside another program.
"""

import asyncio
import hmac
import logging
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from tailgate.config import ConfigError, Secrets, Settings, Sources, load_secrets, load_settings
from tailgate.errors import StoreError
from tailgate.fleet.fleet import Fleet, check_pools
from tailgate.fleet.replica import Replica
from tailgate.gateway.app import Relay, RelayApp
from tailgate.gateway.exchange import send_warmup
from tailgate.gateway.headers import Identities, Pseudonyms, time_ordered_id
from tailgate.gateway.request import LargeBodies
from tailgate.gateway.timing import LoopLag
from tailgate.gateway.upstreams import Services, Upstreams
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

log = logging.getLogger("tailgate")

_BAD_NEWS = ("ejected", "failing", "discovery_failed", "settings_rejected", "warmup_failed")
_FLUSH_DEADLINE_S = 5.0
_STANDARD_OUTPUT = 1
_EXPECTED_MODELS = 4  # an engine lists its base model first, and may have many adapters
_BY_REPLICA = ("pool", "replica")

Read = Callable[[Replica], float | None]
Values = Iterator[tuple[Labels, float]]


def create_app(
    settings: Settings | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    environ: Mapping[str, str] = os.environ,
) -> RelayApp:
    """The relay as a FastAPI app, to run under any ASGI server or to mount in another app.

    `settings` is a `Settings`, a mapping with the keys of a settings file, or that file's path.
    Unless it is a `Settings`, the `TAILGATE_*` variables count too. Bad settings raise ConfigError.
    Those variables, keys and proxies are read from `environ`; `OTEL_*` always from the process.

    Nothing is opened until the app's lifespan begins. A host must enter that for it:

        relay = tailgate.create_app("tailgate.yaml")
        app = FastAPI(lifespan=relay.lifespan)
        app.mount("/llm", relay)
        app.mount("/tailgate", relay.admin)  # /metrics, /readyz, /status and /requests
    """
    sources = Sources(environ=environ)
    if isinstance(settings, Mapping):
        sources = Sources(values=settings, environ=environ)
    elif isinstance(settings, str | os.PathLike):
        sources = Sources(Path(settings), environ=environ)
    valid = settings if isinstance(settings, Settings) else load_settings(sources, need_pools=False)
    _check_embeddable(valid)
    secrets = _checked_secrets(valid, sources)
    return RelayApp(lambda: Wiring(valid, secrets, sources).running())


def _check_embeddable(settings: Settings) -> None:
    if not settings.pools:
        raise ConfigError("pools: is empty; list a pool in the settings, or set TAILGATE_UPSTREAM")
    # `serve` takes a loopback address as a guard, but the host's address is unknown here.
    keyed = next((pool for pool in settings.pools if pool.key_source), None)
    if keyed and not (settings.client_keys_env or settings.allow_unauthenticated):
        raise ConfigError(
            f"pool {keyed.name}: would let anyone who reaches the app use its key; set "
            "client_keys_env, or allow_unauthenticated: true if your middleware checks its callers"
        )


def checked_settings(sources: Sources, running: Settings | None = None) -> tuple[Settings, Secrets]:
    settings = load_settings(sources, running=running)
    return settings, _checked_secrets(settings, sources)


def _checked_secrets(settings: Settings, sources: Sources) -> Secrets:
    try:
        check_pools(settings)
        return load_secrets(settings, sources.environ)
    except ConfigError as error:
        raise ConfigError(f"{sources.file}: {error}" if sources.file else error) from None


class Wiring:
    """Making one opens the store and starts its threads, and the end of `running` closes them."""

    def __init__(self, settings: Settings, secrets: Secrets, sources: Sources) -> None:
        self.sources = sources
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
            lookup=outputs.lookup,
            exposition=outputs.metrics.exposition,
        )
        self.services.fleet.send_warmup = partial(send_warmup, self.services)
        self.relay = Relay(self.services)
        _add_fleet_metrics(outputs.metrics, self.relay)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Relay]:
        """The app's lifespan. Requests that are still open at its end are stopped and recorded."""
        services = self.services
        try:
            await services.fleet.start(services.settings)
            services.loop_lag.start()
            yield self.relay
        finally:
            self.relay.stop_all()
            await self.relay.until_idle()
            services.loop_lag.stop()
            await services.fleet.stop()
            await services.upstreams.aclose()
            await asyncio.to_thread(self.outputs.flush_and_close)

    def reload(self) -> None:
        """Applies all of the new settings, or none of them."""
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


class Outputs:
    """Where each Record goes: metrics, the store, spans and the access log."""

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
        deadline = monotonic() + _FLUSH_DEADLINE_S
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


def _signal(name: str) -> Read:
    return lambda replica: getattr(replica.fresh_signals(monotonic()), name, None)


_OF_REPLICA: dict[str, tuple[str, Read]] = {
    "inflight_requests": ("Requests at the replica now.", lambda r: r.inflight),
    "replica_healthy": ("1 if it takes requests.", lambda r: r.state == "healthy"),
    "replica_limit": ("Requests that it may have at once.", lambda r: r.limit),
    "replica_slowness_ratio": ("Times its peers' time for a token.", lambda r: r.pace.slowness),
    "gpu_usage_ratio": ("GPU use, from DCGM.", lambda r: r.gpu_usage),
    "engine_running_requests": ("Requests that the engine runs.", _signal("running")),
    "engine_waiting_requests": ("Requests that wait for a slot or memory.", _signal("waiting")),
    "engine_deferred_requests": ("Requests that wait for something else.", _signal("deferred")),
    "engine_kv_usage_ratio": ("Share of the KV cache in use.", _signal("kv_usage")),
    "engine_preemptions_total": ("The engine's preemptions.", _signal("preemptions")),
    "engine_generated_tokens_total": ("The engine's output tokens.", _signal("generated_tokens")),
    "engine_prefix_cache_hits_total": ("The engine's prefix cache hits.", _signal("prefix_hits")),
    "engine_prefix_cache_queries_total": ("Prefix cache queries.", _signal("prefix_queries")),
    "engine_queued_seconds_total": ("The engine's summed queue time.", _signal("queue_time_sum")),
    "engine_dequeued_requests_total": (
        "Requests that left its queue.",
        _signal("queue_time_count"),
    ),
}


def _add_fleet_metrics(metrics: Metrics, relay: Relay) -> None:
    """Adds the metrics that are read from the fleet and the settings at each scrape."""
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
        metrics.expect(tuple(fleet.supervisors), classes, listed)

    metrics.before_scrape = expect_series
    doc = "The share of a class's requests that should meet its SLO."
    metrics.read_at_scrape("tailgate_slo_target_ratio", doc, ("class",), slo_targets)
    for name, (doc, read) in _OF_REPLICA.items():
        metrics.read_at_scrape(f"tailgate_{name}", doc, _BY_REPLICA, partial(by_replica, read))
    doc = "Streams that have been silent for over timeouts.stall."
    metrics.read_at_scrape("tailgate_stalled_streams", doc, _BY_REPLICA, stalled)
    metrics.read_at_scrape("tailgate_queued_requests", "In the admission queue.", ("pool",), queued)
