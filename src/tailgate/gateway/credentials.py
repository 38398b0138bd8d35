"""Finding a client's key, and putting the pool's key in its place."""

import hmac
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from tailgate.fleet.server import ENGINES, Server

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
        keys += [unquote_to_bytes(pair.partition(b"=")[2]) for pair in pairs if _is_key(pair)]
    return keys


def matching_key(presented: list[bytes], accepted: Mapping[bytes, object]) -> bytes | None:
    matches = [key for key in accepted for given in presented if hmac.compare_digest(key, given)]
    return matches[0] if matches else None


def without_keys(query: bytes) -> bytes:
    return b"&".join(pair for pair in query.split(b"&") if not _is_key(pair))


def key_header(key: bytes, server: Server, dialect: str, path: str) -> tuple[bytes, bytes]:
    name: str = server.pool.api_key_header
    if name == "auto":
        name = _usual_header(server, dialect, path)
    return name.encode(), b"Bearer " + key if name == "authorization" else key


def _usual_header(server: Server, dialect: str, path: str) -> str:
    provider = server.origin.provider
    if server.engine in ENGINES or "/projects/" in path:  # Vertex AI takes OAuth tokens
        return "authorization"
    if dialect == "anthropic" or provider == "anthropic":
        return "x-api-key"
    if dialect == "gemini" or (path.startswith("/v1beta/") and "/openai/" not in path):
        return "x-goog-api-key"
    azure = provider == "azure.ai.openai" or path.startswith("/openai/deployments/")
    return "api-key" if azure else "authorization"


def _without_scheme(value: bytes) -> bytes:
    return value[7:].strip() if value[:7].lower() == b"bearer " else value


def _is_key(pair: bytes) -> bool:
    return unquote_to_bytes(pair.partition(b"=")[0]).lower() in _KEY_PARAMETERS
