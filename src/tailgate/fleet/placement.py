"""Which replicas may have what a request names: its model, or something stored.

What this process remembers only saves time. A replica that lacks the thing says so without doing
any work, and the request goes on to the next. So all gateways find it, also after a restart.
"""

from collections.abc import Sequence

from tailgate.fleet.lease import Demand, Lease
from tailgate.fleet.replica import Replica
from tailgate.fleet.server import Server
from tailgate.prefix import Lru

_ASK_AGAIN_AFTER_S = 60.0
_REMEMBERED_MODELS = 1000


class Placement:
    def __init__(self) -> None:
        self.models_differ = False
        self._missed_at: Lru[dict[str, float]] = Lru(_REMEMBERED_MODELS)  # by model and server

    def set_members(self, replicas: Sequence[Replica]) -> None:
        self.models_differ = len({frozenset(r.server.models) for r in replicas}) > 1

    def matters_to(self, demand: Demand) -> bool:
        return self.models_differ or bool(self._missed_at.get(hash(demand.model)))

    def note_not_found(self, demand: Demand, server: Server, now: float) -> None:
        demand.was_not_found = True
        if not demand.stored:
            missed = self._recent_misses(demand, now) | {server.name: now}
            self._missed_at.put(hash(demand.model), missed)

    def may_serve(
        self, demand: Demand, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        if not self.matters_to(demand):
            return replicas
        listing = [r for r in replicas if demand.model in r.server.models]
        if demand.was_not_found:
            # A list that is a second old is believed, or each typo would visit every replica.
            unsure = [r for r in replicas if not r.server.lists_promptly]
            return _untried(demand, listing) or _untried(demand, unsure)
        missed = self._recent_misses(demand, now)
        if not listing:
            return [r for r in replicas if r.server.name not in missed] or replicas
        beside = listing[0].server.models.keys()  # An adapter is listed beside its base model.
        return [
            r
            for r in replicas
            if demand.model in r.server.models
            or (
                r.server.may_load_adapters
                and r.server.name not in missed
                and not beside.isdisjoint(r.server.models.keys())
            )
        ]

    def _recent_misses(self, demand: Demand, now: float) -> dict[str, float]:
        missed = self._missed_at.get(hash(demand.model)) or {}
        for name in [name for name, at in missed.items() if now - at > _ASK_AGAIN_AFTER_S]:
            del missed[name]
        return missed


def may_say_not_here(lease: Lease, status: int) -> bool:
    """By an answer's status alone."""
    demand = lease.demand
    if demand.stored:
        return status in (400, 404)
    can_move = demand.only is None and not lease.replica.server.is_opaque
    return status == 404 and demand.model is not None and can_move


def says_not_here(lease: Lease, status: int, body: bytes) -> bool:
    if not may_say_not_here(lease, status):
        return False
    if status == 400:
        return b"previous_response_not_found" in body  # as OpenAI and Azure put it
    return lease.demand.stored or b"model" in body.lower()  # A missing route is a 404 too.


def replicas_to_search(
    demand: Demand, serving: Sequence[Replica], everyone: Sequence[Replica]
) -> list[Replica]:
    """For something stored. Its server is asked even if it takes no other requests."""
    present = _untried(demand, [r for r in everyone if not (r.superseded or r.server.departed)])
    if demand.likely in present:
        return [demand.likely]
    up = [r for r in present if not r.server.down]
    found = _untried(demand, serving) or [r for r in up if not r.health.ejected] or up
    return [r for r in found if demand.model in r.server.models] or found


def _untried(demand: Demand, replicas: Sequence[Replica]) -> list[Replica]:
    """A server's ranks share its adapters and its store, so one of them speaks for all."""
    asked = {replica.server for replica in demand.tried}
    return [replica for replica in replicas if replica.server not in asked]
