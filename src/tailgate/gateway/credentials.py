"""Finding a client's key, and putting the pool's key in its place."""

import hmac
from collections.abc import Collection, Mapping
from urllib.parse import unquote_to_bytes

from tailgate.fleet.server import ENGINES, Server
from tailgate.gateway.transport.base import Headers

_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key")
_KEY_PARAMETERS = (b"key", b"api-key", b"api_key", b"access_token")
MOST_PARAMETERS = 64  # searched for a key: each one found is compared with every client key
CREDENTIAL_HEADERS = frozenset(
    (*_KEY_HEADERS, b"cookie", b"openai-organization", b"openai-project", b"x-goog-user-project")
)


def presented_keys(headers: Mapping[bytes, bytes], query: bytes) -> list[bytes]:
    keys = [_without_scheme(headers[name]) for name in _KEY_HEADERS if name in headers]
    if query:
        pairs = query.split(b"&", MOST_PARAMETERS)[:MOST_PARAMETERS]
        keys += [_value(pair) for pair in pairs if _is_key(pair)]
    return keys


def matching_key(presented: list[bytes], accepted: Mapping[bytes, object]) -> bytes | None:
    matches = [key for key in accepted for given in presented if hmac.compare_digest(key, given)]
    return matches[0] if matches else None


def without_keys(query: bytes) -> bytes:
    return b"&".join(pair for pair in query.split(b"&") if not _is_key(pair))


def without_client_keys(
    headers: Headers, query: bytes, client_keys: Collection[bytes]
) -> tuple[Headers, bytes]:
    """Under any name and scheme, since some clients repeat their key. Other credentials stay."""
    kept = [pair for pair in headers if pair[1].rpartition(b" ")[2] not in client_keys]
    return kept, b"&".join(pair for pair in query.split(b"&") if _value(pair) not in client_keys)


def key_header(key: bytes, server: Server, dialect: str, path: bytes) -> tuple[bytes, bytes]:
    name: str = server.pool.api_key_header
    if name == "auto":
        name = _usual_header(server, dialect, path)
    return name.encode(), b"Bearer " + key if name == "authorization" else key


def _usual_header(server: Server, dialect: str, path: bytes) -> str:
    provider = server.origin.provider
    if server.engine in ENGINES or b"/projects/" in path:  # Vertex AI takes OAuth tokens
        return "authorization"
    if dialect == "anthropic" or provider == "anthropic":
        return "x-api-key"
    if dialect == "gemini" or (path.startswith(b"/v1beta/") and b"/openai/" not in path):
        return "x-goog-api-key"
    azure = provider == "azure.ai.openai" or b"/openai/deployments/" in path
    return "api-key" if azure else "authorization"


def _without_scheme(value: bytes) -> bytes:
    return value[7:].strip() if value[:7].lower() == b"bearer " else value


def _value(pair: bytes) -> bytes:
    return unquote_to_bytes(pair.partition(b"=")[2])


def _is_key(pair: bytes) -> bool:
    return unquote_to_bytes(pair.partition(b"=")[0]).lower() in _KEY_PARAMETERS
