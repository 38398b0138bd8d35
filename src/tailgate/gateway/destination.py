"""Whether a request may go upstream at all.

Which pool a request is for, and what it needs from it.

`/v1/models` over all pools.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase

import msgspec

from tailgate.fleet.fleet import Fleet, ModelsUnknown, is_ours
from tailgate.fleet.monitor import RANK_HEADER
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Replica, RoutingRequest
from tailgate.gateway.headers import matching_key, presented_keys
from tailgate.gateway.request import (
    NEVER_FORWARDED,
    ClientRequest,
    Refusal,
    Route,
    forwards,
    is_listed,
)
from tailgate.gateway.services import Services
from tailgate.record import Reason
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import setting
from tailgate.wire.openai import RESPONSES
from tailgate.wire.prompt import prompt_parts


def check_head(inbound: ClientRequest, services: Services) -> None:
    """Everything that can be refused before the body is read."""
    _check_keys(inbound, services)
    if inbound.headers.get(b"upgrade", b"").lower() == b"websocket":
        raise Refusal(Reason.WEBSOCKET_UNSUPPORTED, "WebSockets are not relayed; use HTTP")
    if not any(forwards(pool, inbound.route, inbound.path) for pool in services.settings.pools):
        raise not_forwarded(inbound)


def check_pin(inbound: ClientRequest, replica: Replica | None) -> None:
    """A stored response may lead to an excluded replica, but a client's own choice may not."""
    chosen = b"x-tailgate-replica" in inbound.headers
    if replica and replica.excluded and chosen and not inbound.from_operator:
        why = f"replica {replica.name} is excluded; to pin it, send x-tailgate-admin-token"
        raise Refusal(Reason.PINNING_NOT_ALLOWED, why)


def _check_keys(inbound: ClientRequest, services: Services) -> None:
    if (token := inbound.headers.get(b"x-tailgate-admin-token")) is not None:
        if not services.is_admin_token(token):
            why = "x-tailgate-admin-token is not this gateway's admin token"
            raise _unauthorised(inbound, services, why)
        inbound.from_operator = True
    if (accepted := services.secrets.client_keys) is not None:
        key = matching_key(presented_keys(inbound.headers, inbound.query), accepted)
        if key is None:
            why = "the API key is missing or not one of this gateway's client keys"
            raise _unauthorised(inbound, services, why)
        inbound.app = accepted[key] or inbound.app


def _unauthorised(inbound: ClientRequest, services: Services, why: str) -> Refusal:
    inbound.forget_labels(services.identities)
    return Refusal(Reason.INVALID_API_KEY, why, [(b"www-authenticate", b"Bearer")])


def not_forwarded(inbound: ClientRequest) -> Refusal:
    why = f"{inbound.method} {inbound.path[:200]} is not forwarded"
    if inbound.method in NEVER_FORWARDED:
        why += ": `routes` does not open this method"
    elif inbound.route is Route.AMBIGUOUS:
        why += ": a path with dot segments or escaped delimiters matches no `routes`"
    elif inbound.path.startswith(("/v1/v1/", "/v1/v1beta/")):
        why += ": this SDK adds the version itself, so take /v1 off its base URL"
    else:
        why += "; to allow it, add the path to the pool's `routes`"
    return Refusal(Reason.ROUTE_NOT_ALLOWED, why)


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


def choose_destination(inbound: ClientRequest, fleet: Fleet) -> Destination:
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


def _search_for_response(inbound: ClientRequest, pools: list[Pool]) -> Destination | None:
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


def _without_a_model(inbound: ClientRequest, pools: list[Pool]) -> Destination:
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


def demand_on(pool: Pool, inbound: ClientRequest) -> RoutingRequest:
    call, prompt = inbound.call, None
    if call.dialect is not None and call.fields is not None:
        parts, prints = inbound.fingerprinted or (
            prompt_parts(call.dialect.name, call.fields),
            None,
        )
        inbound.fingerprinted = None  # it holds a copy of the prompt
        template = inbound.label(b"x-tailgate-template")
        prompt = pool.tracker.read(call.asked.model or "", parts, template, prints)
    return RoutingRequest(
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


def _stored_response_id(inbound: ClientRequest) -> str | None:
    call = inbound.call
    if call.dialect is RESPONSES and call.fields is not None:
        response_id = setting(call.fields, "previous_response_id")
    else:
        response_id = (in_path := _STORED_RESPONSE.search(inbound.path)) and in_path[1]
    is_named = call.dialect is RESPONSES or inbound.route is Route.REST_OF_API
    return response_id if is_named and isinstance(response_id, str) else None


def _names_other_stored_object(inbound: ClientRequest) -> bool:
    call = inbound.call
    if call.dialect is RESPONSES and call.fields is not None:
        return setting(call.fields, "conversation") is not None
    return inbound.route is Route.REST_OF_API and _STORED_OBJECT.search(inbound.path) is not None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"


_NO_DATE = datetime.fromtimestamp(0, UTC)


def merged_model_list(inbound: ClientRequest, fleet: Fleet) -> bytes | None:
    """None unless the request is for the list and no single replica could give all of it."""
    asks_for_list = inbound.method == "GET" and inbound.path.rstrip("/") in (
        "/v1/models",
        "/models",
    )
    if not asks_for_list or b"x-tailgate-replica" in inbound.headers:
        return None
    first, *others = fleet.pools
    if not others and first.settings.models is None and not first.models_differ:
        return None
    entries = list(fleet.models().values())
    if b"x-goog-api-key" in inbound.headers:
        return msgspec.json.encode({"models": [{"name": f"models/{e['id']}"} for e in entries]})
    if inbound.call.error_dialect is not ANTHROPIC:
        return msgspec.json.encode({"object": "list", "data": entries})
    names = [entry["id"] for entry in entries] or [None]
    data = [
        {"type": "model", "display_name": entry["id"], "created_at": _NO_DATE} | entry
        for entry in entries
    ]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return msgspec.json.encode({"data": data, **page})
