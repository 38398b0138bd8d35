"""A request as the client sent it, and the labels it gave."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import quote, unquote

import msgspec
from starlette.types import Scope

from tailgate.gateway.identity import Identities, Pseudonyms
from tailgate.gateway.large_bodies import LARGE_BODY_BYTES, Fingerprinted, LargeBodies
from tailgate.gateway.routes import classify
from tailgate.gateway.transport.base import Headers
from tailgate.record import LONGEST_LABEL
from tailgate.wire.call import recognise

_MODEL_IN_PATH = re.compile(rb"(/models/|/deployments/)[^/:]+")
_FRAMING = (b"expect", b"upgrade")  # they decide whether a refusal ends the connection


class Inbound:
    is_large = False  # then `read_large_body` must follow `take_body` and `rename_model`
    from_operator = False  # it came with the admin token
    fingerprinted: Fingerprinted | None = None

    def __init__(
        self, scope: Scope, came_at: float, identities: Identities, pseudonyms: Pseudonyms
    ) -> None:
        self.at = came_at  # every time of the request counts from here
        self.waited_s = time.monotonic() - came_at  # in the kernel, and for its turn in the loop
        self.started_at = datetime.fromtimestamp(time.time() - self.waited_s, UTC)
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.raw_path: bytes = scope["raw_path"]
        self.query: bytes = scope["query_string"]
        self.header_list: Headers = scope["headers"]
        self.headers: dict[bytes, bytes] = dict(self.header_list)
        self.peer: str | None = scope["client"][0] if scope["client"] else None
        self.identity = identities.assign(self.headers)
        self.route = classify(self.method, self.path)
        self.call = recognise(self.method, self.path, b"anthropic-version" in self.headers)
        self.app = self.label(b"x-tailgate-app")
        self.session = pseudonyms.of(self.label(b"x-session-id"))
        told = self.headers.get(b"x-tailgate-class", b"")
        self.request_class = "batch" if told.lower() == b"batch" else "interactive"
        self.body = b""
        self.body_bytes: int | None = None
        self.uploaded_at: float | None = None

    def take_body(self, body: bytes, last_bytes_at: float) -> None:
        # While we weren't reading, the client couldn't send more. So that time is ours.
        self.uploaded_at = max(self.at, last_bytes_at - self.waited_s)
        self.body, self.body_bytes = body, len(body)
        if self.body_bytes > LARGE_BODY_BYTES:
            self.is_large = True
        else:
            self.call.read_body(body)

    async def read_large_body(self, reader: LargeBodies) -> None:
        self.fingerprinted = await reader.read(self.call, self.body)

    def rename_model(self, model: str) -> None:
        """Wherever the client named it: in the path, the body or both."""
        name = quote(model, safe="@").encode()
        self.raw_path = _MODEL_IN_PATH.sub(lambda found: found[1] + name, self.raw_path, count=1)
        self.path = unquote(self.raw_path)
        fields = self.call.fields
        if fields is not None and "model" in fields:
            self.body = msgspec.json.encode({**fields, "model": model})
        self.call = recognise(self.method, self.path)
        if not self.is_large:
            self.call.read_body(self.body)

    def forget_labels(self, identities: Identities) -> None:
        """So that a stranger can write nothing into records, metrics, spans or the log."""
        self.headers = {name: self.headers[name] for name in _FRAMING if name in self.headers}
        self.identity = identities.assign({})
        self.app = self.session = self.call.asked.model = None
        self.request_class = "interactive"

    def drop_body(self) -> None:
        self.body, self.call.fields = b"", None

    def label(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        if not value:
            return None
        try:
            return value.decode()[:LONGEST_LABEL]
        except UnicodeDecodeError:
            return value.decode("latin-1")[:LONGEST_LABEL]

    @property
    def source(self) -> str:
        """Test traffic is left out of the SLOs, so only an operator's word is taken for it."""
        told = self.headers.get(b"x-tailgate-source", b"").lower()
        return told.decode() if self.from_operator and told in (b"load", b"warmup") else "gateway"

    @property
    def client_retry(self) -> int | None:
        count = self.headers.get(b"x-stainless-retry-count", b"")
        return int(count) if count.isdigit() and len(count) < 6 else None
