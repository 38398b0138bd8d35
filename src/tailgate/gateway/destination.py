"""Which pool a request is for, and what it needs from it."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tailgate.fleet.fleet import Fleet, ModelsUnknown, is_ours
from tailgate.fleet.lease import Demand
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import RANK_HEADER
from tailgate.fleet.replica import Replica
from tailgate.gateway.gate import not_forwarded
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.routes import Route, forwards, is_listed
from tailgate.reason import Reason
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import setting
from tailgate.wire.responses import RESPONSES

_STORED_RESPONSE = re.compile(r"/responses/([^/]+)")
_STORED_OBJECT = re.compile(r"/v1(beta)?/[^/]+/[^/]")
_NAMED_MODEL = re.compile(r"/models/(.+)")
_NAMES_SHOWN = 20


@dataclass(slots=True)
class Destination:
    pool: Pool
    only: Replica | None = None  # the one replica that must serve
    is_meant: bool = True  # False if it is a guess, which the client's credentials don't follow
    is_stored: bool = False  # the request names something that one server keeps
    likely: Replica | None = None  # where this process saw that made
    otherwise: "Destination | None" = None  # if no replica of this pool has it
    may_be_outside: bool = False  # a pool that isn't searched may have it


def choose_destination(inbound: Inbound, fleet: Fleet) -> Destination:
    model = inbound.call.asked.model
    if inbound.route is Route.MODEL_LIST and (named := _NAMED_MODEL.search(inbound.path)):
        model = named[1]
    candidates = fleet.pools if model is None else [_pool_serving(model, fleet)]
    pools = [pool for pool in candidates if forwards(pool.settings, inbound.route, inbound.path)]
    if not pools:
        raise not_forwarded(inbound)
    if name := inbound.label(b"x-tailgate-replica"):
        return Destination(*_pinned(name, pools))
    response_id = _stored_response_id(inbound)
    if response_id and (maker := fleet.maker_of(response_id)) and maker[0] in pools:
        return Destination(maker[0], is_stored=True, likely=maker[1])
    if response_id and len(candidates) > 1 and (search := _search_for_response(inbound, pools)):
        return search
    found = Destination(pools[0]) if len(candidates) == 1 else _without_a_model(inbound, pools)
    found.is_stored = bool(response_id) or _names_other_stored_object(inbound)
    return found


def _search_for_response(inbound: Inbound, pools: list[Pool]) -> Destination | None:
    """The one pool that lists the path, if there is one, and then each engine pool of ours."""
    claiming = [pool for pool in pools if is_listed(pool.settings, inbound.path)]
    meant = claiming if len(claiming) == 1 else []
    guessed = [pool for pool in pools if pool not in meant and pool.serving and is_ours(pool)]
    unsearched = not meant and any(not is_ours(pool) for pool in pools)
    search = None
    for pool in reversed(meant + guessed):
        search = Destination(
            pool,
            is_meant=pool in meant,
            is_stored=True,
            otherwise=search,
            may_be_outside=unsearched,
        )
    return search


def _without_a_model(inbound: Inbound, pools: list[Pool]) -> Destination:
    """Nothing says whose key or data this is, so it never goes outside on a guess."""
    claiming = [pool for pool in pools if is_listed(pool.settings, inbound.path)]
    if len(claiming) == 1:
        return Destination(claiming[0])
    inside = [pool for pool in pools if is_ours(pool)]
    if inside and (inside == pools or inbound.route is Route.INFERENCE):
        return Destination(inside[0], is_meant=False)
    raise ambiguous_pool()


def ambiguous_pool() -> Refusal:
    why = (
        "the request names no model, so its pool is unknown; list its path in one pool's "
        "`routes`, or send x-tailgate-replica"
    )
    return Refusal(Reason.AMBIGUOUS_POOL, why)


def demand_on(pool: Pool, inbound: Inbound) -> Demand:
    call, prompt = inbound.call, None
    if call.dialect is not None and call.fields is not None:
        parts, prints = inbound.fingerprinted or (
            prompt_parts(call.dialect.name, call.fields),
            None,
        )
        inbound.fingerprinted = None  # it holds a copy of the prompt
        template = inbound.label(b"x-tailgate-template")
        prompt = pool.tracker.read(call.asked.model or "", parts, template, prints)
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
    try:
        if pool := fleet.pool_for(model):
            return pool
    except ModelsUnknown as unknown:
        why = f"pool {unknown} has not listed its models and may be the one; set its `models`"
        raise Refusal(Reason.NO_REPLICA, why, [(b"retry-after", b"1")]) from None
    globs = [glob for pool in fleet.pools for glob in pool.settings.models or ()]
    served = _some(sorted({*fleet.models(), *globs}))
    why = f"no pool serves {model!r}; the models are: {served}"
    if any(fnmatchcase(model, glob) for glob in globs):
        why += ". It is named like a model of our own, so no provider's wildcard takes it"
    raise Refusal(Reason.MODEL_NOT_FOUND, why)


def _pinned(name: str, pools: list[Pool]) -> tuple[Pool, Replica]:
    open_pools = [pool for pool in pools if pool.settings.routing.allow_pinning]
    if not open_pools:
        why = "x-tailgate-replica is not accepted, as routing.allow_pinning is false"
        raise Refusal(Reason.PINNING_NOT_ALLOWED, why)
    known = {r.name: (pool, r) for pool in reversed(open_pools) for r in pool.replicas}
    if name not in known:
        why = f"x-tailgate-replica: no replica {name!r}; there are: {_some(sorted(known))}"
        raise Refusal(Reason.UNKNOWN_REPLICA, why)
    return known[name]


def _stored_response_id(inbound: Inbound) -> str | None:
    call = inbound.call
    if call.dialect is RESPONSES and call.fields is not None:
        response_id = setting(call.fields, "previous_response_id")
    else:
        response_id = (in_path := _STORED_RESPONSE.search(inbound.path)) and in_path[1]
    is_named = call.dialect is RESPONSES or inbound.route is Route.REST_OF_API
    return response_id if is_named and isinstance(response_id, str) else None


def _names_other_stored_object(inbound: Inbound) -> bool:
    call = inbound.call
    if call.dialect is RESPONSES and call.fields is not None:
        return setting(call.fields, "conversation") is not None
    return inbound.route is Route.REST_OF_API and _STORED_OBJECT.search(inbound.path) is not None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"
