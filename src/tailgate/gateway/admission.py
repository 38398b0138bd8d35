"""Waiting for a slot."""

import asyncio
from time import monotonic

from tailgate.fleet.lease import Demand, Lease
from tailgate.fleet.pool import NoReplica, Pool, QueueFull
from tailgate.gateway.refusal import Refusal
from tailgate.reason import Reason

_TRY_AGAIN = [(b"retry-after", b"1")]


class Admission:
    """A lease is kept here from the moment it is granted, so no way of ending can lose it."""

    def __init__(self) -> None:
        self.lease: Lease | None = None
        self.wait_s = 0.0
        self._woken: asyncio.Future[None] | None = None

    async def acquire(self, pool: Pool, demand: Demand, deadline: float) -> Lease:
        self.lease = None
        began = monotonic()
        try:
            waiter = pool.request(demand, began, self._wake)
        except NoReplica:
            raise _no_replica(pool, demand) from None
        except QueueFull:
            size = pool.settings.routing.queue_size
            why = f"every replica is at its limit and {size} requests wait (routing.queue_size)"
            raise _overloaded(pool, Reason.QUEUE_FULL, why) from None
        if waiter is not None:
            self._woken = asyncio.get_running_loop().create_future()
            patience_s = min(pool.settings.routing.queue_timeout, deadline - began)
            try:
                await asyncio.wait([self._woken], timeout=patience_s)
            finally:
                pool.queue.remove(waiter)
                self.wait_s += monotonic() - began
            if self.lease is None and not self._woken.done():
                why = f"no slot came free within {patience_s:.3g} s (routing.queue_timeout)"
                raise _overloaded(pool, Reason.QUEUE_TIMEOUT, why)
        if self.lease is None:
            raise _no_replica(pool, demand)
        return self.lease

    def interrupt(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _wake(self, lease: Lease | None) -> None:
        self.lease = lease
        self.interrupt()


def _no_replica(pool: Pool, demand: Demand) -> Refusal:
    why = f"pool {pool.name} has no replica that takes requests; see /status on the admin port"
    if demand.only is not None:
        why = f"replica {demand.only.name} is terminating"
    return Refusal(Reason.NO_REPLICA, why, _TRY_AGAIN)


def _overloaded(pool: Pool, reason: Reason, why: str) -> Refusal:
    routing = pool.settings.routing
    details = {
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "mode": routing.mode,
    }
    limits = f"mode {routing.mode} allows {pool.effective_limit} per replica"
    return Refusal(reason, f"{why}; {limits}", _TRY_AGAIN, details)
