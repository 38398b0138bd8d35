"""Whether a request may go upstream at all."""

from tailgate.fleet.replica import Replica
from tailgate.gateway.credentials import matching_key, presented_keys
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.routes import NEVER_FORWARDED, Route, forwards
from tailgate.gateway.services import Services
from tailgate.reason import Reason


def check_head(inbound: Inbound, services: Services) -> None:
    """Everything that can be refused before the body is read."""
    _check_keys(inbound, services)
    if inbound.headers.get(b"upgrade", b"").lower() == b"websocket":
        raise Refusal(Reason.WEBSOCKET_UNSUPPORTED, "WebSockets are not relayed; use HTTP")
    if not any(forwards(pool, inbound.route, inbound.path) for pool in services.settings.pools):
        raise not_forwarded(inbound)


def check_pin(inbound: Inbound, replica: Replica | None) -> None:
    """A stored response may lead to an excluded replica, but a client's own choice may not."""
    chosen = b"x-tailgate-replica" in inbound.headers
    if replica and replica.excluded and chosen and not inbound.from_operator:
        why = f"replica {replica.name} is excluded; to pin it, send x-tailgate-admin-token"
        raise Refusal(Reason.PINNING_NOT_ALLOWED, why)


def _check_keys(inbound: Inbound, services: Services) -> None:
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


def _unauthorised(inbound: Inbound, services: Services, why: str) -> Refusal:
    inbound.forget_labels(services.identities)
    return Refusal(Reason.INVALID_API_KEY, why, [(b"www-authenticate", b"Bearer")])


def not_forwarded(inbound: Inbound) -> Refusal:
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
