"""A client's request as it goes to one replica."""

from collections.abc import Collection

from tailgate.fleet.probe import RANK_HEADER
from tailgate.fleet.replica import Replica
from tailgate.gateway.credentials import (
    CREDENTIAL_HEADERS,
    key_header,
    without_client_keys,
    without_keys,
)
from tailgate.gateway.headers import end_to_end
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.transport.base import UpstreamRequest
from tailgate.wire.usage_injection import Spliced

_REWRITTEN = (
    *(b"host", b"content-length", b"expect", b"x-request-id", b"traceparent", b"x-forwarded-for"),
)
_INTERNAL = (
    *(b"x-session-id", b"baggage", b"forwarded", b"x-real-ip", b"x-forwarded-host"),
    *(b"x-forwarded-port", b"x-forwarded-proto"),
)


def upstream_request(
    inbound: Inbound,
    replica: Replica,
    body: bytes | Spliced,
    *,
    request_id: bytes,
    span_id: str,
    api_key: bytes | None,
    client_keys: Collection[bytes] | None,
    with_credentials: bool,
) -> UpstreamRequest:
    identity, query, server = inbound.identity, inbound.query, replica.server
    given, path = inbound.header_list, server.origin.path_for(inbound.raw_path, server.pool.engine)
    without = list(_REWRITTEN)
    added = [(b"x-request-id", request_id), (b"traceparent", identity.traceparent(span_id))]
    if identity.parent_span_id is None:
        without.append(b"tracestate")
    if inbound.call.dialect is not None:  # a compressor would hide tokens, and may batch them
        without.append(b"accept-encoding")
        added.append((b"accept-encoding", b"identity"))
    if not server.is_ours:
        without += _INTERNAL
    elif inbound.peer:
        hops = [value for name, value in inbound.header_list if name == b"x-forwarded-for"]
        added.append((b"x-forwarded-for", b", ".join([*hops, inbound.peer.encode()])))
    if replica.rank is not None:
        without.append(RANK_HEADER)
        added.append((RANK_HEADER, replica.rank.encode()))
    if api_key is not None or not with_credentials:
        without += CREDENTIAL_HEADERS
        query = without_keys(query)
    if client_keys:
        given, query = without_client_keys(given, query, client_keys)
    if api_key is not None:
        added.append(key_header(api_key, server, inbound.call.error_dialect.name, path))
    if body or inbound.method in ("POST", "PUT", "PATCH"):
        added.append((b"content-length", b"%d" % len(body)))
    headers = [
        (b"host", server.origin.authority.encode()),
        *end_to_end(given, inbound.headers, without),
        *added,
    ]
    return UpstreamRequest(inbound.method, server.origin.target(path, query), headers, body)
