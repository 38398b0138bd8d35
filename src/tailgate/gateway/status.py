"""`/status`: each pool's replicas and their state."""

from itertools import islice
from time import monotonic
from typing import Any

from tailgate import __version__
from tailgate.fleet.keeper import Keeper
from tailgate.fleet.replica import Replica
from tailgate.fleet.signals import Signals
from tailgate.gateway.relay import Relay

_MODELS_SHOWN = 100


def status_of(relay: Relay) -> dict[str, Any]:
    services, now = relay.services, monotonic()
    return {
        "gateway": services.name,
        "version": __version__,
        "draining": relay.draining,
        "open_requests": relay.open_requests,
        "settings_error": services.settings_error,
        "pools": [_pool(keeper, now) for keeper in services.fleet.keepers.values()],
    }


def _pool(keeper: Keeper, now: float) -> dict[str, Any]:
    pool, routing = keeper.pool, keeper.pool.settings.routing
    return {
        "name": pool.name,
        "models": pool.settings.models or sorted(keeper.listed_models),
        "policy": "observe" if pool.settings.observe else routing.policy,
        "mode": routing.mode,
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "queued": len(pool.queue),
        "discovery_error": keeper.trouble,
        "replicas": [_replica(replica, now) for replica in pool.replicas],
    }


def _replica(replica: Replica, now: float) -> dict[str, Any]:
    server, signals, state = replica.server, replica.signals or Signals(), replica.state
    reason = server.down or replica.health.ejected or replica.health.verdict
    return {
        "name": replica.name,
        "url": str(server.origin),
        "engine": server.engine,
        "external": server.is_external,
        "ours": server.is_ours,
        "models": list(islice(server.models or server.pool.named_models, _MODELS_SHOWN)),
        "state": state,
        "healthy": state == "healthy",
        "reason": reason or (server.why_unreachable if server.tls_error else None),
        "tls_error": server.tls_error,
        "stalled": replica.health.stalled_since is not None,
        "warmup": replica.warmup,
        "labels": replica.labels,
        "inflight": replica.inflight,
        "limit": replica.limit,
        "slots": server.stated_slots or replica.slot_detector.slots,
        "avoided_for_s": round(max(0.0, replica.avoid_until - now), 1),
        "engine_running": signals.running,
        "engine_waiting": signals.waiting,
        "engine_deferred": signals.deferred,
        "advice": replica.deferrals.advice,
        "kv_usage": signals.kv_usage,
        "prefix_cache_hits": signals.prefix_hits,
        "prefix_cache_queries": signals.prefix_queries,
        "gpu_usage": replica.gpu_usage,
        "replica_age_s": None if server.is_opaque else round(now - replica.born_at, 1),
        "signals_age_ms": round((now - replica.signals_at) * 1000) if replica.signals else None,
    }
