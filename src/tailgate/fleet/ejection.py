"""What follows from a one-token probe of a suspected replica."""

from enum import Enum

from tailgate.fleet.lease import Lease
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Replica

_TRIAL_AFTER_S = 10.0
_RECENT_S = 3.0  # longer than the time between scrapes
_DOUBT_FOR_S = 5.0
_SLOWEST_PREFILL_TOKENS_PER_S = 200


class Probe(Enum):
    TOKEN = "token"
    FAILED = "failed"
    SILENT = "silent"
    REFUSED = "refused"  # as by a pod that is finishing its requests; a dead one resets them
    IMPOSSIBLE = "impossible"  # it wants a key that only clients have, or generates no text


def frozen_after_s(pool: Pool) -> float:
    return min(pool.timeouts.frozen, pool.timeouts.first_token)


def suspicion(pool: Pool, replica: Replica, now: float) -> str | None:
    if pool.settings.observe or replica.server.is_opaque:
        return None
    if (replica.server.down or replica.is_leaving) and not replica.leases:
        return None
    silence_s = max(frozen_after_s(pool), _unseen_prefill_s(replica, now))
    return replica.health.suspicion(now, _is_busy(replica), silence_s)


def readmit_if_recovered(pool: Pool, replica: Replica, now: float) -> None:
    health = replica.health
    if health.last_token_at > health.ejected_at and (health.ejected or health.verdict):
        was, health.ejected, health.verdict, health.on_trial = health.ejected, None, None, False
        if was:
            pool.notify("readmitted", replica.name)
            pool.refresh(now)


def conclude(
    pool: Pool, replica: Replica, reason: str, probe: Probe, began_at: float, now: float
) -> None:
    health = replica.health
    if probe is Probe.TOKEN:
        health.last_token_at = now
        health.request_started(began_at)
        readmit_if_recovered(pool, replica, now)
    if reason == "stalled":  # It may only be full, which is no reason to eject it.
        health.stall_checked(now, takes_probes=probe is not Probe.IMPOSSIBLE)
        return
    if not _is_confirmed(pool, replica, reason, probe, began_at):
        if reason == "errors" and probe is Probe.IMPOSSIBLE:
            replica.avoid_until = max(replica.avoid_until, now + _DOUBT_FOR_S)
        health.checked(now, health.ejected, _is_busy(replica))
        return
    is_news = health.verdict is None
    health.checked(now, reason, _is_busy(replica))
    if health.ejected is None or health.on_trial:
        health.ejected_at, health.on_trial = now, False
    elif probe is Probe.IMPOSSIBLE and now - health.ejected_at > _TRIAL_AFTER_S:
        health.on_trial = True
    others_well = any(other.state == "healthy" for other in pool.replicas)
    if health.ejected is None and others_well and _may_eject(pool, replica):
        health.ejected = reason
        pool.notify("ejected", replica.name, reason)
    elif is_news:
        pool.notify("failing", replica.name, reason)
    pool.refresh(now)
    if reason == "frozen" and (others_well or pool.settings.fallback):
        for lease in list(replica.leases):
            if lease.cut is not None and _is_lost(lease, probe, now):
                lease.cut()


def _is_confirmed(pool: Pool, replica: Replica, reason: str, probe: Probe, began_at: float) -> bool:
    health = replica.health
    if probe is Probe.TOKEN or probe is Probe.REFUSED:
        return False
    if health.ejected:
        return health.last_token_at <= began_at
    # One that works for others is only busy or full, whatever became of the probe.
    if health.last_progress_at > began_at - (_RECENT_S if reason == "errors" else 0):
        return False
    if probe is Probe.IMPOSSIBLE:  # then nothing tells its faults from a caller's, but a long wait
        long_ago = began_at - frozen_after_s(pool) / 2
        return reason == "frozen" and any(lease.granted_at < long_ago for lease in replica.leases)
    return True


def _unseen_prefill_s(replica: Replica, now: float) -> float:
    """How long a healthy engine may be silent over its longest prompt, if no metric shows that."""
    signals = replica.fresh_signals(now)
    if signals and (signals.kv_usage is not None or signals.steps is not None):
        return 0.0
    longest = max((lease.prompt_tokens for lease in replica.leases), default=0.0)
    return longest / _SLOWEST_PREFILL_TOKENS_PER_S


def _is_busy(replica: Replica) -> bool:
    return bool(replica.leases) and any(lease.demand.generates for lease in replica.leases)


def _may_eject(pool: Pool, replica: Replica) -> bool:
    members = [other for other in pool.replicas if not other.is_leaving]
    ejected = sum(other.health.ejected is not None for other in members)
    return replica.is_leaving or 2 * (ejected + 1) <= len(members)


def _is_lost(lease: Lease, probe: Probe, now: float) -> bool:
    """Without a counter, an engine whose slots all write unstreamed answers looks frozen too."""
    signals = lease.replica.fresh_signals(now)
    if signals and signals.generated_tokens is not None:
        return True
    if probe is Probe.SILENT and (lease.replica.server.down or lease.demand.stream):
        return True
    return lease.demand.stream and not lease.has_token
