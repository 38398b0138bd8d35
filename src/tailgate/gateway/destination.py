"""Which pool a request is for, and what it needs from it."""

import re

from tailgate.fleet.fleet import Fleet
from tailgate.fleet.lease import Demand
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import RANK_HEADER
from tailgate.fleet.replica import Replica
from tailgate.gateway.gate import not_forwarded
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.routes import Route, forwards
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import setting
from tailgate.wire.responses import RESPONSES

_STORED_RESPONSE = re.compile(r"/responses/([^/]+)")
_NAMED_MODEL = re.compile(r"/models/(.+)")
_NAMES_SHOWN = 20


def choose_destination(inbound: Inbound, fleet: Fleet) -> tuple[Pool, Replica | None]:
    """The pool, and the one replica that must serve, if there is one."""
    model = inbound.call.asked.model
    if inbound.route is Route.MODEL_LIST and (named := _NAMED_MODEL.search(inbound.path)):
        model = named[1]
    pools = fleet.pools if model is None else [_pool_serving(model, fleet)]
    pools = [pool for pool in pools if forwards(pool.settings, inbound.route, inbound.path)]
    if not pools:
        raise not_forwarded(inbound)
    if name := inbound.label(b"x-tailgate-replica"):
        return _pinned(name, pools)
    if (maker := _maker_of_stored_response(inbound, fleet)) and maker[0] in pools:
        return maker
    if len(pools) > 1:  # a body that names no model stays inside the network if it can
        pools.sort(key=lambda pool: any(r.server.is_external for r in pool.replicas))
    return pools[0], None


def demand_on(pool: Pool, inbound: Inbound) -> Demand:
    call, prompt = inbound.call, None
    if call.dialect is not None and call.fields is not None:
        parts = prompt_parts(call.dialect.name, call.fields)
        template = inbound.label(b"x-tailgate-template")
        prompt = pool.tracker.read(call.asked.model or "", parts, template)
    return Demand(
        model=call.asked.model,
        prompt=prompt,
        session=inbound.session,
        stream=bool(call.asked.stream),
        batch=inbound.request_class == "batch",
        generates=call.dialect is not None,
        rank=inbound.label(RANK_HEADER),
    )


def _pool_serving(model: str, fleet: Fleet) -> Pool:
    if pool := fleet.pool_for(model):
        return pool
    if waiting := fleet.pools_yet_to_list():
        why = f"no replica of pool {waiting[0]} has answered yet, so its models are unknown"
        raise Refusal(503, "no_replica", why, [(b"retry-after", b"1")])
    globs = [glob for pool in fleet.pools for glob in pool.settings.models or ()]
    served = _some(sorted({*fleet.models(), *globs}))
    raise Refusal(404, "model_not_found", f"no pool serves {model!r}; the models are: {served}")


def _pinned(name: str, pools: list[Pool]) -> tuple[Pool, Replica]:
    open_pools = [pool for pool in pools if pool.settings.routing.allow_pinning]
    if not open_pools:
        why = "x-tailgate-replica is not accepted, as routing.allow_pinning is false"
        raise Refusal(400, "pinning_not_allowed", why)
    known = {r.name: (pool, r) for pool in reversed(open_pools) for r in pool.replicas}
    if name not in known:
        why = f"x-tailgate-replica: no replica {name!r}; there are: {_some(sorted(known))}"
        raise Refusal(400, "unknown_replica", why)
    return known[name]


def _maker_of_stored_response(inbound: Inbound, fleet: Fleet) -> tuple[Pool, Replica] | None:
    call = inbound.call
    if call.dialect is RESPONSES and call.fields is not None:
        response_id = setting(call.fields, "previous_response_id")
    else:
        response_id = (in_path := _STORED_RESPONSE.search(inbound.path)) and in_path[1]
    return fleet.maker_of(response_id) if isinstance(response_id, str) else None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"
