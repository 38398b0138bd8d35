"""Which headers cross the gateway."""

import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime

from tailgate.gateway.transport.base import Headers

_HOP_BY_HOP = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer"),
        *(b"transfer-encoding", b"upgrade", b"proxy-authenticate", b"proxy-authorization"),
    )
)
_OURS = b"x-tailgate-"


def end_to_end(
    headers: Headers, lookup: Mapping[bytes, bytes], without: Iterable[bytes]
) -> Headers:
    """In their order, repeats included, less those for this hop alone and those named."""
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
