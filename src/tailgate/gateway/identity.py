"""A request's IDs and its place in a trace."""

import hashlib
import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Whether a trace is exported, from its ID and whether the caller's span is.
Sampler = Callable[[str, bool | None], bool]

_REQUEST_ID = re.compile(rb"[ -~]{1,128}")
_TRACEPARENT = re.compile(
    rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)
_REMEMBERED_IDS = 50_000
_LONGEST_TRACESTATE = 512


@dataclass(slots=True)
class Identity:
    record_id: str
    request_id: str
    repeated: bool
    trace_id: str
    span_id: str
    first_attempt_span_id: str
    parent_span_id: str | None
    tracestate: str | None
    sampled: bool
    callers_traceparent: bytes | None  # set when tracing is off

    def upstream_request_id(self, attempt: int) -> bytes:
        """Unique, because a repeated ID crashes older vLLM."""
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
        self._recent: OrderedDict[int, None] = OrderedDict()

    def assign(self, headers: Mapping[bytes, bytes]) -> Identity:
        random = os.urandom(42).hex()
        record_id = time_ordered_id(random[:20])
        given = headers.get(b"x-request-id", b"")
        kept = _REQUEST_ID.fullmatch(given) is not None
        # An SDK's retry may follow an attempt that another gateway took.
        sdk_retry = headers.get(b"x-stainless-retry-count", b"0") != b"0"
        parent = _TRACEPARENT.fullmatch(headers.get(b"traceparent", b""))
        if parent and parent[1] == b"00" and parent[5]:
            parent = None
        trace_id = parent[2].decode() if parent else random[20:52]
        parent_sampled = bool(int(parent[4], 16) & 1) if parent else None
        state = headers.get(b"tracestate", b"") if parent else b""
        return Identity(
            record_id=record_id,
            request_id=given.decode() if kept else record_id,
            repeated=kept and (self._seen_before(given) or sdk_retry),
            trace_id=trace_id,
            span_id=random[52:68],
            first_attempt_span_id=random[68:],
            parent_span_id=parent[3].decode() if parent else None,
            tracestate=state.decode("latin-1") if 0 < len(state) <= _LONGEST_TRACESTATE else None,
            sampled=self._sampler is None or self._sampler(trace_id, parent_sampled),
            callers_traceparent=parent[0] if parent and self._sampler is None else None,
        )

    def _seen_before(self, request_id: bytes) -> bool:
        key = hash(request_id)
        if key in self._recent:
            self._recent.move_to_end(key)
            return True
        self._recent[key] = None
        if len(self._recent) > _REMEMBERED_IDS:
            self._recent.popitem(last=False)
        return False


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
