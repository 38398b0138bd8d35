"""Metrics that are read from the fleet and the settings at each scrape, not from records."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from time import monotonic

from tailgate.fleet.replica import Replica
from tailgate.gateway.relay import Relay
from tailgate.telemetry.metrics import Metrics
from tailgate.telemetry.series import Labels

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
