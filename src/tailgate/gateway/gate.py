"""Whether a request may go upstream at all."""

from tailgate.gateway.credentials import matching_key, presented_keys
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.routes import NEVER_FORWARDED, Route, forwards
from tailgate.gateway.services import Services


def check_head(inbound: Inbound, services: Services) -> None:
    """Everything that can be refused before the body is read."""
    if inbound.headers.get(b"upgrade", b"").lower() == b"websocket":
        raise Refusal(501, "websocket_unsupported", "WebSockets are not relayed; use HTTP")
    if (accepted := services.secrets.client_keys) is not None:
        key = matching_key(presented_keys(inbound.headers, inbound.query), accepted)
        if key is None:
            why = "the API key is missing or not one of this gateway's client keys"
            raise Refusal(401, "invalid_api_key", why, [(b"www-authenticate", b"Bearer")])
        inbound.app = accepted[key] or inbound.app
    if not any(forwards(pool, inbound.route, inbound.path) for pool in services.settings.pools):
        raise not_forwarded(inbound)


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
    return Refusal(404, "route_not_allowed", why)
