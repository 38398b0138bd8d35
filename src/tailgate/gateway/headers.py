"""What a request's headers say about it, and which of them cross the gateway.

They carry its keys, its IDs and its place in a trace. A name of a user or a session is kept only as
a pseudonym.
"""

import hashlib
import hmac
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache

from tailgate.fleet.replica import ENGINES, Server
from tailgate.net.transport import Headers

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade "
    b"proxy-authenticate proxy-authorization".split()
)
_OURS = b"x-tailgate-"

_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key")
_KEY_PARAMETERS = (b"key", b"api-key", b"api_key", b"access_token")
MOST_PARAMETERS = 64  # searched for a key: each one found is compared with every client key
CREDENTIAL_HEADERS = frozenset(
    (*_KEY_HEADERS, b"cookie", b"openai-organization", b"openai-project", b"x-goog-user-project")
)

_REQUEST_ID = re.compile(rb"[ -~]{1,128}")
_TRACEPARENT = re.compile(
    rb"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    rb"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)
# One system call gives the hex digits of all of a request's IDs.
_RECORD, _TRACE, _SPAN, _ATTEMPT_SPAN = slice(0, 20), slice(20, 52), slice(52, 68), slice(68, 84)
_RANDOM_BYTES = _ATTEMPT_SPAN.stop // 2
_REMEMBERED_IDS = 50_000
_LONGEST_TRACESTATE = 512

# Whether a trace is exported, from its ID and whether the caller's span is.
Sampler = Callable[[str, bool | None], bool]


def end_to_end(
    headers: Headers, lookup: Mapping[bytes, bytes], without: Iterable[bytes]
) -> Headers:
    """The headers in their order, without the hop-by-hop ones, ours, and those in `without`."""
    dropped = _HOP_BY_HOP.union(without)
    if b"connection" in lookup:
        named = b",".join(value for name, value in headers if name == b"connection")
        dropped = dropped.union(map(bytes.strip, named.lower().split(b",")))
    if _OURS in b"".join(lookup):
        dropped = dropped.union([name for name in lookup if name.startswith(_OURS)])
    return [pair for pair in headers if pair[0] not in dropped]


def retry_after_s(headers: Mapping[bytes, bytes]) -> float | None:
    try:
        if b"retry-after-ms" in headers:
            return float(headers[b"retry-after-ms"]) / 1000
        value = headers[b"retry-after"].decode()
        if value[:1].isdigit():
            return float(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    except (KeyError, ValueError, OverflowError):
        return None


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
    """Drops them under any name, since some clients repeat their key. Other credentials stay."""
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
    scheme, space, key = value.partition(b" ")
    return key.strip() if space and scheme.lower() == b"bearer" else value


def _value(pair: bytes) -> bytes:
    return unquote_to_bytes(pair.partition(b"=")[2])


def _is_key(pair: bytes) -> bool:
    return unquote_to_bytes(pair.partition(b"=")[0]).lower() in _KEY_PARAMETERS


@dataclass(slots=True)
class Identity:
    record_id: str
    request_id: str
    repeated: bool  # the client has sent this ID before, or may have
    trace_id: str
    span_id: str
    first_attempt_span_id: str
    parent_span_id: str | None
    tracestate: str | None
    sampled: bool
    callers_traceparent: bytes | None  # set when tracing is off

    def upstream_request_id(self, attempt: int) -> bytes:
        """It is made unique, because some vLLM releases crash on an ID that is in use."""
        if not (self.repeated or attempt):
            return self.request_id.encode()
        return f"{self.request_id}-{self.record_id[-8:]}{attempt}".encode()

    def attempt_span_id(self, attempt: int) -> str:
        return os.urandom(8).hex() if attempt else self.first_attempt_span_id

    def traceparent(self, attempt_span_id: str) -> bytes:
        # Naming a span that is never exported would cut the caller's trace in two.
        ours = f"00-{self.trace_id}-{attempt_span_id}-0{self.sampled:d}"
        return self.callers_traceparent or ours.encode()


class Identities:
    def __init__(self, sampler: Sampler | None) -> None:
        self._sampler = sampler
        self._recent: LRUCache[int, None] = LRUCache(_REMEMBERED_IDS)

    def assign(self, headers: Mapping[bytes, bytes]) -> Identity:
        random = os.urandom(_RANDOM_BYTES).hex()
        record_id = time_ordered_id(random[_RECORD])
        given = headers.get(b"x-request-id", b"")
        kept = _REQUEST_ID.fullmatch(given) is not None
        # An SDK's retry may follow an attempt that another gateway took.
        sdk_retry = headers.get(b"x-stainless-retry-count", b"0") != b"0"
        parent = _TRACEPARENT.fullmatch(headers.get(b"traceparent", b""))
        if parent and parent["version"] == b"00" and parent["more"]:
            parent = None  # only later versions may have more fields
        trace_id = parent["trace"].decode() if parent else random[_TRACE]
        parent_sampled = bool(int(parent["flags"], 16) & 1) if parent else None
        state = headers.get(b"tracestate", b"") if parent else b""
        return Identity(
            record_id=record_id,
            request_id=given.decode() if kept else record_id,
            repeated=kept and (self._seen_before(given) or sdk_retry),
            trace_id=trace_id,
            span_id=random[_SPAN],
            first_attempt_span_id=random[_ATTEMPT_SPAN],
            parent_span_id=parent["span"].decode() if parent else None,
            tracestate=state.decode("latin-1") if 0 < len(state) <= _LONGEST_TRACESTATE else None,
            sampled=self._sampler is None or self._sampler(trace_id, parent_sampled),
            callers_traceparent=parent[0] if parent and self._sampler is None else None,
        )

    def _seen_before(self, request_id: bytes) -> bool:
        key = hash(request_id)
        seen = key in self._recent
        self._recent[key] = None
        return seen


def time_ordered_id(random_hex: str) -> str:
    """Sorts by time, so the store's index grows at one end."""
    return f"{time.time_ns() // 1_000_000:012x}{random_hex}"


class Pseudonyms:
    """Users and sessions as keyed fingerprints: comparable, but not readable."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(key).digest(), digest_size=12)

    def of(self, name: str | None) -> str | None:
        if not name:
            return None
        digest = self._keyed.copy()
        digest.update(name.encode())
        return digest.hexdigest()
