"""Whether a request may go upstream at all, and to which pool.

The model that it names decides. A request that names none never goes outside on a guess, and one
that names something stored goes to where that is kept.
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
    TRY_AGAIN,
    ClientRequest,
    Refusal,
    Route,
    forwards,
    is_listed,
)
from tailgate.gateway.upstreams import Services
from tailgate.record import Reason
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import setting
from tailgate.wire.openai import RESPONSES
from tailgate.wire.prompt import prompt_parts

_STORED_RESPONSE = re.compile(r"/responses/([^/]+)")
_STORED_OBJECT = re.compile(r"/v1(beta)?/[^/]+/[^/]")
_NAMED_MODEL = re.compile(r"/models/(.+)")
_MODEL_LISTS = ("/v1/models", "/models")
_NAMES_SHOWN = 20
_NO_DATE = datetime.fromtimestamp(0, UTC)


def check_head(request: ClientRequest, services: Services) -> None:
    """Everything that can be refused before the body is read."""
    _check_keys(request, services)
    if request.headers.get(b"upgrade", b"").lower() == b"websocket":
        raise Refusal(Reason.WEBSOCKET_UNSUPPORTED, "WebSockets are not relayed; use HTTP")
    if not any(forwards(pool, request.route, request.path) for pool in services.settings.pools):
        raise _not_forwarded(request)


def _check_keys(request: ClientRequest, services: Services) -> None:
    if (token := request.headers.get(b"x-tailgate-admin-token")) is not None:
        if not services.is_admin_token(token):
            why = "x-tailgate-admin-token is not this gateway's admin token"
            raise _unauthorised(request, services, why)
        request.from_operator = True
    if (accepted := services.secrets.client_keys) is not None:
        key = matching_key(presented_keys(request.headers, request.query), accepted)
        if key is None:
            why = "the API key is missing or not one of this gateway's client keys"
            raise _unauthorised(request, services, why)
        request.app = accepted[key] or request.app


def _unauthorised(request: ClientRequest, services: Services, why: str) -> Refusal:
    request.forget_labels(services.identities)
    return Refusal(Reason.INVALID_API_KEY, why, [(b"www-authenticate", b"Bearer")])


def _not_forwarded(request: ClientRequest) -> Refusal:
    why = f"{request.method} {request.path[:200]} is not forwarded"
    if request.method in NEVER_FORWARDED:
        why += ": `routes` does not open this method"
    elif request.route is Route.AMBIGUOUS:
        why += ": a path with dot segments or escaped delimiters matches no `routes`"
    elif request.path.startswith(("/v1/v1/", "/v1/v1beta/")):
        why += ": this SDK adds the version itself, so take /v1 off its base URL"
    else:
        why += "; to allow it, add the path to the pool's `routes`"
    return Refusal(Reason.ROUTE_NOT_ALLOWED, why)


@dataclass(slots=True)
class Destination:
    pool: Pool
    only: Replica | None = None  # the one replica that must serve
    is_meant: bool = True  # False if it is a guess, which the client's credentials don't follow
    is_stored: bool = False  # the request names something that one server keeps
    likely: Replica | None = None  # the replica that this process saw make it
    otherwise: "Destination | None" = None  # if no replica of this pool has it
    may_be_outside: bool = False  # a pool that isn't searched may have it


def choose_destination(request: ClientRequest, fleet: Fleet) -> Destination:
    model = request.call.options.model
    if request.route is Route.MODEL_LIST and (named := _NAMED_MODEL.search(request.path)):
        model = named[1]
    candidates = fleet.pools if model is None else [_pool_serving(model, fleet)]
    pools = [pool for pool in candidates if forwards(pool.settings, request.route, request.path)]
    if not pools:
        raise _not_forwarded(request)
    if name := request.label(b"x-tailgate-replica"):
        return _pinned(name, pools, request.from_operator)
    response_id = _stored_response_id(request)
    if response_id and (maker := fleet.maker_of(response_id)) and maker[0] in pools:
        return Destination(maker[0], is_stored=True, likely=maker[1])
    if response_id and len(candidates) > 1 and (search := _search_for_response(request, pools)):
        return search
    found = Destination(pools[0]) if len(candidates) == 1 else _without_a_model(request, pools)
    found.is_stored = bool(response_id) or _names_other_stored_object(request)
    return found


def _search_for_response(request: ClientRequest, pools: list[Pool]) -> Destination | None:
    """The one pool that lists the path, if there is one, and then each engine pool of ours."""
    claiming = [pool for pool in pools if is_listed(pool.settings, request.path)]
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


def _without_a_model(request: ClientRequest, pools: list[Pool]) -> Destination:
    """Nothing says whose key or data this is, so it never goes outside on a guess."""
    claiming = [pool for pool in pools if is_listed(pool.settings, request.path)]
    if len(claiming) == 1:
        return Destination(claiming[0])
    inside = [pool for pool in pools if is_ours(pool)]
    if inside and (inside == pools or request.route is Route.INFERENCE):
        return Destination(inside[0], is_meant=False)
    raise ambiguous_pool()


def ambiguous_pool() -> Refusal:
    why = (
        "the request names no model, so its pool is unknown; list its path in one pool's "
        "`routes`, or send x-tailgate-replica"
    )
    return Refusal(Reason.AMBIGUOUS_POOL, why)


def demand_on(pool: Pool, request: ClientRequest) -> RoutingRequest:
    """What the pool needs to know to choose a replica."""
    call, prompt = request.call, None
    if call.dialect is not None and call.fields is not None:
        read_before = request.fingerprinted
        parts, prints = read_before or (prompt_parts(call.dialect.name, call.fields), None)
        request.fingerprinted = None  # it holds a copy of the prompt
        template = request.label(b"x-tailgate-template")
        prompt = pool.tracker.read(call.options.model or "", parts, template, prints)
    return RoutingRequest(
        model=call.options.model,
        prompt=prompt,
        session=request.session,
        stream=bool(call.options.stream),
        batch=request.request_class == "batch",
        generates=call.dialect is not None,
        rank=request.label(RANK_HEADER),
    )


def _pool_serving(model: str, fleet: Fleet) -> Pool:
    try:
        if pool := fleet.pool_for(model):
            return pool
    except ModelsUnknown as unknown:
        why = f"pool {unknown} has not listed its models and may be the one; set its `models`"
        raise Refusal(Reason.NO_REPLICA, why, TRY_AGAIN) from None
    globs = [glob for pool in fleet.pools for glob in pool.settings.models or ()]
    served = _some(sorted({*fleet.models(), *globs}))
    why = f"no pool serves {model!r}; the models are: {served}"
    if any(fnmatchcase(model, glob) for glob in globs):
        why += ". It is named like a model of our own, so no provider's wildcard takes it"
    raise Refusal(Reason.MODEL_NOT_FOUND, why)


def _pinned(name: str, pools: list[Pool], from_operator: bool) -> Destination:
    open_pools = [pool for pool in pools if pool.settings.routing.allow_pinning]
    if not open_pools:
        why = "x-tailgate-replica is not accepted, as routing.allow_pinning is false"
        raise Refusal(Reason.PINNING_NOT_ALLOWED, why)
    known = {r.name: (pool, r) for pool in reversed(open_pools) for r in pool.replicas}
    if name not in known:
        why = f"x-tailgate-replica: no replica {name!r}; there are: {_some(sorted(known))}"
        raise Refusal(Reason.UNKNOWN_REPLICA, why)
    pool, replica = known[name]
    if replica.excluded and not from_operator:
        why = f"replica {name} is excluded; to pin it, send x-tailgate-admin-token"
        raise Refusal(Reason.PINNING_NOT_ALLOWED, why)
    return Destination(pool, only=replica)


def _stored_response_id(request: ClientRequest) -> str | None:
    call = request.call
    if call.dialect is RESPONSES and call.fields is not None:
        response_id = setting(call.fields, "previous_response_id")
    else:
        response_id = (in_path := _STORED_RESPONSE.search(request.path)) and in_path[1]
    is_named = call.dialect is RESPONSES or request.route is Route.REST_OF_API
    return response_id if is_named and isinstance(response_id, str) else None


def _names_other_stored_object(request: ClientRequest) -> bool:
    call = request.call
    if call.dialect is RESPONSES and call.fields is not None:
        return setting(call.fields, "conversation") is not None
    return request.route is Route.REST_OF_API and _STORED_OBJECT.search(request.path) is not None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"


def merged_model_list(request: ClientRequest, fleet: Fleet) -> bytes | None:
    """None unless the request is for the list and no single replica could give all of it."""
    asks_for_list = request.method == "GET" and request.path.rstrip("/") in _MODEL_LISTS
    if not asks_for_list or b"x-tailgate-replica" in request.headers:
        return None
    first, *others = fleet.pools
    if not others and first.settings.models is None and not first.models_differ:
        return None
    entries = list(fleet.models().values())
    if b"x-goog-api-key" in request.headers:
        return msgspec.json.encode({"models": [{"name": f"models/{e['id']}"} for e in entries]})
    if request.call.error_dialect is not ANTHROPIC:
        return msgspec.json.encode({"object": "list", "data": entries})
    names = [entry["id"] for entry in entries] or [None]
    data = [
        {"type": "model", "display_name": entry["id"], "created_at": _NO_DATE} | entry
        for entry in entries
    ]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return msgspec.json.encode({"data": data, **page})
