"""What follows from a one-token probe of a suspected replica."""

from enum import Enum

from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Replica

_TRIAL_AFTER_S = 10.0


class Probe(Enum):
    TOKEN = "token"
    FAILED = "failed"
    IMPOSSIBLE = "impossible"  # it wants a key that only clients have, or generates no text


def frozen_after_s(pool: Pool) -> float:
    return min(pool.timeouts.frozen, pool.timeouts.first_token)


def suspicion(pool: Pool, replica: Replica, now: float) -> str | None:
    if pool.settings.observe or replica.server.is_external:
        return None
    if (replica.server.down or replica.is_leaving) and not replica.leases:
        return None
    return replica.health.suspicion(now, _is_busy(replica), frozen_after_s(pool))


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
    # A replica that works for others is only busy, whatever became of the probe.
    if (health.last_token_at if health.ejected else health.last_progress_at) > began_at:
        readmit_if_recovered(pool, replica, now)
        health.checked(now, None, _is_busy(replica))
        return
    is_news = health.verdict is None
    health.checked(now, reason, _is_busy(replica))
    if health.ejected is None or health.on_trial:
        health.ejected_at, health.on_trial = now, False
    elif probe is Probe.IMPOSSIBLE and now - health.ejected_at > _TRIAL_AFTER_S:
        health.on_trial = True
    others_well = any(r.state == "healthy" and not r.health.verdict for r in pool.replicas)
    if health.ejected is None and others_well and _may_eject(pool, replica):
        health.ejected = reason
        pool.notify("ejected", replica.name, reason)
    elif is_news:
        pool.notify("failing", replica.name, reason)
    pool.refresh(now)
    if reason == "frozen" and others_well and _is_certain(replica, probe, now):
        for lease in list(replica.leases):
            if lease.cut is not None:
                lease.cut()


def _is_busy(replica: Replica) -> bool:
    return bool(replica.leases) and any(lease.demand.generates for lease in replica.leases)


def _may_eject(pool: Pool, replica: Replica) -> bool:
    members = [other for other in pool.replicas if not other.is_leaving]
    ejected = sum(other.health.ejected is not None for other in members)
    return replica.is_leaving or 2 * (ejected + 1) <= len(members)


def _is_certain(replica: Replica, probe: Probe, now: float) -> bool:
    """Without a counter, an engine whose slots all write unstreamed answers looks frozen too."""
    signals = replica.fresh_signals(now)
    if replica.server.down or (signals and signals.generated_tokens is not None):
        return True
    return probe is Probe.FAILED and all(lease.demand.stream for lease in replica.leases)
