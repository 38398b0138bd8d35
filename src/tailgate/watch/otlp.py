"""The receiving end of OTLP for traces, over HTTP and gRPC, within fixed bounds.

An export is acknowledged only once its spans have been taken, so a sender keeps what we couldn't
store, and sends it again.
"""

import asyncio
import contextlib
import hmac
import logging
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.code_pb2 import Code
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailgate.config.units import Address, names_loopback, parse_address
from tailgate.importing.spans import records_from_otlp
from tailgate.net.limits import ConnectionLimiter
from tailgate.net.server import AdminConnection, Port, bind
from tailgate.record import Record

log = logging.getLogger("tailgate")

LARGEST_EXPORT = 8 << 20  # bytes, before and after decompression
MOST_EXPORTS = 32  # that are being received or stored
MOST_SPANS = 20_000  # in one export
MOST_CONNECTIONS = 4096  # on each port

_REQUEST_SPAN = "llm_request"
_GRPC_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
_PATHS = ("/v1/traces", "/")  # vLLM adds no path to the endpoint that it is given.
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_ANSWER_WITHIN_S = 8.0  # The official exporters give up after 10 s.
_SENDER_TIMEOUT_S = 30.0
_RETRY_AFTER_S = 1


class Fault(Enum):
    """Why an export is refused, in HTTP and in gRPC. Senders try again only after the last two."""

    UNAUTHORIZED = 401, "UNAUTHENTICATED", "unauthorized"
    NOT_OTLP = 404, "UNIMPLEMENTED", "not_otlp"
    MALFORMED = 400, "INVALID_ARGUMENT", "malformed"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED", "too_large"
    UNSUPPORTED = 415, "UNIMPLEMENTED", "unsupported"
    BUSY = 503, "UNAVAILABLE", "busy"
    STORE = 503, "UNAVAILABLE", "store"

    def __init__(self, status: int, code: str, label: str) -> None:
        self.status, self.code, self.label = status, code, label


class Refusal(Exception):
    def __init__(self, fault: Fault, why: str) -> None:
        super().__init__(why)
        self.fault = fault


class Batch(NamedTuple):
    """The spans that one process has in an export."""

    resource: dict[str, str]  # that process's attributes
    records: list[Record]
    other: int  # spans that are no request
    malformed: int


# Takes an export's batches and its sender's address. It may raise a Refusal.
Take = Callable[[Sequence[Batch], str], Awaitable[None]]


class Receiver:
    def __init__(self, take: Take, token: bytes | None) -> None:
        self.refusals: Counter[Fault] = Counter()
        self._take = take
        self._token = token
        self._exports = 0
        self._decoding = asyncio.Lock()  # A decoded export is many times its size.

    @contextlib.asynccontextmanager
    async def serving_http(self, address: Address) -> AsyncIterator[Address]:
        listener, limiter = bind(address, "otlp_http"), ConnectionLimiter(lambda: MOST_CONNECTIONS)
        port = Port(listener, AdminConnection, limiter, lambda: _SENDER_TIMEOUT_S)
        port.open(self._answer_http)
        try:
            yield Address(address.host, listener.getsockname()[1])
        finally:
            port.stop_accepting()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(port.until_closed(), _ANSWER_WITHIN_S)
            port.abort_connections()

    @contextlib.asynccontextmanager
    async def serving_grpc(self, address: Address) -> AsyncIterator[Address]:
        import grpc  # It starts threads of its own, so it is loaded only when it is asked for.

        # On the wire a stream of one message is a unary call. But a stream's handler is called
        # before the message is read, so a sender that is refused takes no memory.
        methods = {"Export": grpc.stream_unary_rpc_method_handler(self._answer_grpc)}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_GRPC_SERVICE, methods)],
            options=[
                ("grpc.max_receive_message_length", LARGEST_EXPORT),
                ("grpc.max_allowed_incoming_connections", MOST_CONNECTIONS),
                ("grpc.so_reuseport", 0),
            ],
        )
        bind(address, "otlp_grpc").close()  # gRPC's own error doesn't say why it can't listen.
        port = server.add_insecure_port(str(address))
        await server.start()
        try:
            yield Address(address.host, port)
        finally:
            await server.stop(_ANSWER_WITHIN_S)

    async def _answer_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, headers = Request(scope, receive), 200, {}
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        answer: Message
        try:
            async with self._admitted(request.headers.get("authorization", "")):
                body = await self._read_http(request, kind)
                encoding = request.headers.get("content-encoding", "identity").lower()
                sender = request.client.host if request.client else ""
                answer = await self._export(body, sender, encoding, is_json=kind == _JSON)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            status = refusal.fault.status
            answer = Status(code=Code.Value(refusal.fault.code), message=str(refusal))
            headers = {"retry-after": str(_RETRY_AFTER_S)} if status == 503 else {}
        if kind == _JSON:
            response = Response(json_format.MessageToJson(answer), status, headers, _JSON)
        else:
            response = Response(answer.SerializeToString(), status, headers, _PROTOBUF)
        await response(scope, receive, send)

    async def _read_http(self, request: Request, kind: str) -> bytes:
        if not self._token and not names_loopback(request.headers.get("host", "")):
            raise Refusal(Fault.UNAUTHORIZED, "without a token, the host must be localhost")
        if request.method != "POST" or request.scope["path"] not in _PATHS:
            raise Refusal(Fault.NOT_OTLP, "this port takes only traces, as POST /v1/traces")
        if kind not in (_PROTOBUF, _JSON):
            raise Refusal(Fault.UNSUPPORTED, f"the content type must be {_PROTOBUF} or {_JSON}")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            _check_size(body)
        return bytes(body)

    async def _answer_grpc(self, _: object, context: Any) -> bytes:
        import grpc

        metadata = dict(context.invocation_metadata())
        try:
            async with self._admitted(metadata.get("authorization", "")):
                if (body := await context.read()) is grpc.aio.EOF:
                    raise Refusal(Fault.TOO_LARGE, "no message came, or one that is too large")
                sender = parse_address(unquote(context.peer()).partition(":")[2]).host
                return bytes((await self._export(body, sender)).SerializeToString())
        except Refusal as refusal:
            await context.abort(grpc.StatusCode[refusal.fault.code], str(refusal))
            raise

    @contextlib.asynccontextmanager
    async def _admitted(self, authorization: str) -> AsyncIterator[None]:
        scheme, _, given = authorization.partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else ""
        self._exports += 1
        try:
            if self._token and not hmac.compare_digest(given.encode(), self._token):
                raise Refusal(Fault.UNAUTHORIZED, "send the header authorization: Bearer TOKEN")
            if self._exports > MOST_EXPORTS:
                raise Refusal(Fault.BUSY, "too many exports at once")
            try:
                async with asyncio.timeout(_ANSWER_WITHIN_S):
                    yield
            except TimeoutError:
                raise Refusal(Fault.BUSY, f"not stored within {_ANSWER_WITHIN_S:g} s") from None
        except Refusal as refusal:
            if not self.refusals[refusal.fault]:
                log.warning("otlp: refused an export, and will only count such ones: %s", refusal)
            self.refusals[refusal.fault] += 1
            raise
        finally:
            self._exports -= 1

    async def _export(
        self, body: bytes, sender: str, encoding: str = "identity", is_json: bool = False
    ) -> otlp.ExportTraceServiceResponse:
        async with self._decoding:
            batches = await asyncio.to_thread(_decode, body, encoding, is_json)
        await self._take(batches, sender)
        answer = otlp.ExportTraceServiceResponse()
        if malformed := sum(batch.malformed for batch in batches):
            answer.partial_success.rejected_spans = malformed
            answer.partial_success.error_message = "a span's IDs, times or latencies are unusable"
        return answer


class _Attribute(msgspec.Struct):
    key: str = ""
    value: dict[str, Any] = {}


class _Resource(msgspec.Struct):
    attributes: list[_Attribute] = []


class _ScopeSpans(msgspec.Struct):
    spans: list[dict[str, Any]] = []


class _ResourceSpans(msgspec.Struct, rename="camel"):
    resource: _Resource = msgspec.field(default_factory=_Resource)
    scope_spans: list[_ScopeSpans] = []


class _Export(msgspec.Struct, rename="camel"):
    resource_spans: list[_ResourceSpans] = []


def _decode(body: bytes, encoding: str, is_json: bool) -> list[Batch]:
    """Only vLLM's requests count. A client's or a router's span of one would count it twice."""
    batches = []
    try:
        body = _decompressed(body, encoding)
        for resource, count, requests in (_from_json if is_json else _from_protobuf)(body):
            found = records_from_otlp({"resourceSpans": [{"scopeSpans": [{"spans": requests}]}]})
            other = count - len(found.records) - found.malformed
            batches.append(Batch(resource, found.records, other, found.malformed))
    except (zlib.error, DecodeError, json_format.Error, ValueError, RecursionError):
        raise Refusal(Fault.MALFORMED, "the body is no OTLP export of traces") from None
    return batches


def _decompressed(body: bytes, encoding: str) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(Fault.UNSUPPORTED, "compress with gzip, or not at all")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    _check_size(plain := stream.decompress(body, LARGEST_EXPORT + 1))
    if not stream.eof or stream.unused_data:
        raise zlib.error
    return plain


def _from_json(body: bytes) -> Iterator[tuple[dict[str, str], int, list[dict[str, Any]]]]:
    """For each process: its attributes, how many spans it sent, and those of requests."""
    groups = msgspec.json.decode(body, type=_Export).resource_spans
    _check_count(groups)
    for group in groups:
        spans = [span for scope in group.scope_spans for span in scope.spans]
        resource = {a.key: str(a.value.get("stringValue", "")) for a in group.resource.attributes}
        yield resource, len(spans), [span for span in spans if span.get("name") == _REQUEST_SPAN]


def _from_protobuf(body: bytes) -> Iterator[tuple[dict[str, str], int, list[dict[str, Any]]]]:
    groups = otlp.ExportTraceServiceRequest.FromString(body).resource_spans
    _check_count(groups)
    for group in groups:
        spans = [span for scope in group.scope_spans for span in scope.spans]
        resource = {a.key: a.value.string_value for a in group.resource.attributes}
        requests = [json_format.MessageToDict(s) for s in spans if s.name == _REQUEST_SPAN]
        yield resource, len(spans), requests


def _check_size(body: bytes | bytearray) -> None:
    if len(body) > LARGEST_EXPORT:
        raise Refusal(Fault.TOO_LARGE, f"over {LARGEST_EXPORT >> 20} MiB; send smaller batches")


def _check_count(groups: Sequence[Any]) -> None:
    spans = (len(scope.spans) for group in groups for scope in group.scope_spans)
    if len(groups) > MOST_SPANS or sum(spans) > MOST_SPANS:
        raise Refusal(Fault.TOO_LARGE, f"over {MOST_SPANS} spans; send smaller batches")
