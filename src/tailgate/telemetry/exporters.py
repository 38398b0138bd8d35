"""Sending records out of the process without ever making the event loop wait.

A `Batcher` hands them to a consumer that may be slow or broken, on a thread of its own. Two such
consumers are here: the sender of spans, which the standard `OTEL_*` variables configure, and the
access log.
"""

import logging
import os
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import msgspec

from tailgate import __version__
from tailgate.config import ConfigError
from tailgate.record import Record, format_time

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_RETRY_AFTER_S = 1.0
_COMPLAIN_EVERY_S = 60.0
_FASTEST_COMPRESSION = 1
_PARCEL = 32  # items that are packed together; more would hold the event loop up

_PROTOCOLS = ("http/protobuf", "grpc")
_RATIO_OF_SAMPLER = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}

# A thread that computes lets the event loop run one callback at a time, so this one steps aside.
_RECORDS_IN_A_TURN = 8
_LOOPS_TURN_S = 0.001

FIELDS = (
    *("request_id", "record_id", "trace_id", "pool", "replica", "model", "operation", "app"),
    *("status", "outcome", "error_reason", "attempts", "input_tokens", "cached_tokens"),
    *("output_tokens", "wait_ms", "ttft_ms", "tpot_ms", "stalls", "total_ms"),
)
_AccessLine = msgspec.defstruct("_AccessLine", ("started_at", *FIELDS))
_values_of = attrgetter(*FIELDS)


class Batcher(Generic[Item]):
    """A bounded queue and the thread that empties it. Whatever is lost is counted in `dropped`.

    A failed batch is tried again if its error is one of `passing`. `chore` runs between batches.
    Only items of the type `counted` count when lost.
    """

    def __init__(
        self,
        name: str,
        consume: Callable[[Sequence[Item]], object],
        *,
        capacity: int = 20_000,
        batch_size: int = 256,
        interval_s: float = 0.25,
        passing: tuple[type[Exception], ...] = (),
        chore: Callable[[], None] | None = None,
        counted: type = object,
    ) -> None:
        self.name = name
        self._consume = consume
        self._capacity = capacity
        self._batch_size = batch_size
        self._interval_s = interval_s
        self._passing = passing
        self._chore = chore
        self._counted = counted
        self._items: deque[Item] = deque()
        self._batch: list[Item] = []
        self._parcels: deque[bytes] = deque()  # older than `_items`, newer than `_batch`
        self._refused = 0  # each count has one writing thread
        self._failed = 0
        self._quiet_until = 0.0
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    @property
    def _waiting(self) -> int:
        return len(self._items) + _PARCEL * len(self._parcels)

    def put(self, item: Item) -> None:
        if self._waiting >= self._capacity:
            self._refused += isinstance(item, self._counted)
            return
        self._items.append(item)
        if len(self._items) == self._batch_size:
            self._wake.set()

    def close(self) -> None:
        """Start the last flush."""
        self._closing = True
        self._wake.set()

    def join(self, deadline: float) -> bool:
        """Wait for the last flush until this `time.monotonic()`. True if the thread has ended."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if unsent := self._waiting + len(self._batch):
            log.warning("%s: gave up on %d at exit", self.name, unsent)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while True:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            last_round = self._closing
            flushed = self._flush()
            if last_round:
                return
            if self._chore is not None:
                try:
                    self._chore()
                except Exception as error:
                    self._complain(error)
            if not flushed:
                self._pack()
                time.sleep(_RETRY_AFTER_S)
            elif len(self._items) >= self._batch_size:
                self._wake.set()

    def _flush(self) -> bool:
        """Consume only what waits now, since under steady load the queue is never empty."""
        left = len(self._items)
        while self._batch or self._parcels or left:
            if not self._batch and self._parcels:
                self._batch = pickle.loads(zlib.decompress(self._parcels.popleft()))
            elif not self._batch:
                size = min(self._batch_size, len(self._items))
                left = max(0, left - size)
                self._batch = [self._items.popleft() for _ in range(size)]
            try:
                self._consume(self._batch)
            except Exception as error:
                self._complain(error)
                if isinstance(error, self._passing):
                    return False
                self._failed += sum(isinstance(item, self._counted) for item in self._batch)
            self._batch = []
        return True

    def _pack(self) -> None:
        """Compress the backlog. As objects it takes far more memory, which Python then keeps."""
        for _ in range(len(self._items) // _PARCEL):
            items = [self._items.popleft() for _ in range(_PARCEL)]
            self._parcels.append(zlib.compress(pickle.dumps(items), _FASTEST_COMPRESSION))

    def _complain(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_EVERY_S
            log.warning("%s: %s (tailgate_dropped_total counts what is lost)", self.name, error)


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


@dataclass(frozen=True)
class Tracing:
    """Where spans go, and which requests get one."""

    protocol: str
    endpoint: str  # without credentials, for showing
    ratio: float
    follows_parent: bool
    is_https: bool  # any other endpoint is reached directly, as a proxy could read what is sent

    def samples(self, trace_id: str, parent_sampled: bool | None) -> bool:
        """Whether a request is traced. It is asked at the start, because the engine follows it."""
        if self.follows_parent and parent_sampled is not None:
            return parent_sampled
        return self.ratio == 1 or int(trace_id[16:], 16) < self.ratio * 2**64


def tracing_from_environment() -> Tracing | None:
    """None if no span is to be sent."""
    endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    exporters = _variable("OTEL_TRACES_EXPORTER").lower() or "otlp"
    if not endpoint or "otlp" not in exporters or _variable("OTEL_SDK_DISABLED").lower() == "true":
        return None
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = protocol.lower() or _PROTOCOLS[0]
    if protocol not in _PROTOCOLS:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL: use {' or '.join(_PROTOCOLS)}")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT: must start with http:// or https://")
    sampler = _variable("OTEL_TRACES_SAMPLER").lower() or "parentbased_always_on"
    try:
        address = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc
    except ValueError:
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT: is not a URL") from None
    shown = address.rpartition("@")[2]
    follows_parent, is_https = sampler.startswith("parentbased_"), endpoint.startswith("https://")
    return Tracing(protocol, shown, _ratio(sampler), follows_parent, is_https)


def _ratio(sampler: str) -> float:
    root = sampler.removeprefix("parentbased_")
    if root not in _RATIO_OF_SAMPLER:
        known = ", ".join(_RATIO_OF_SAMPLER)
        raise ConfigError(f"OTEL_TRACES_SAMPLER: use one of {known}, with or without parentbased_")
    if (fixed := _RATIO_OF_SAMPLER[root]) is not None:
        return fixed
    try:
        ratio = float(_variable("OTEL_TRACES_SAMPLER_ARG") or 1)
    except ValueError:
        ratio = -1
    if not 0 <= ratio <= 1:
        raise ConfigError("OTEL_TRACES_SAMPLER_ARG: must be a number from 0 to 1")
    return ratio


class SpanSender:
    """Sends records' spans to the collector. It blocks, so it is called from a thread."""

    def __init__(self, tracing: Tracing, gateway: str) -> None:
        # Imported here: the SDK and gRPC cost memory that a gateway without tracing can keep.
        from opentelemetry.sdk.resources import Resource

        exporter = _grpc_export if tracing.protocol == "grpc" else _http_export
        self._export = exporter(may_use_proxy=tracing.is_https)
        self._endpoint = tracing.endpoint
        self._resource: dict[str, Any] = {
            "service.version": __version__,
            "service.instance.id": gateway,
            **Resource.create().attributes,
        }
        if self._resource["service.name"].startswith("unknown_service"):
            self._resource["service.name"] = "tailgate"

    def send(self, records: Sequence[Record]) -> None:
        from tailgate.telemetry.spans import export_request, spans_of

        spans = []
        for count, record in enumerate(records, 1):
            spans += spans_of(record)
            if count % _RECORDS_IN_A_TURN == 0:
                time.sleep(_LOOPS_TURN_S)
        if not self._export(export_request(self._resource, spans)):
            raise ConnectionError(f"the collector at {self._endpoint} did not take them")


# The official exporters read the settings, hold the credentials and retry. They have no public way
# to send spans that are already encoded, so pyproject.toml holds them to one minor release.


def _http_export(may_use_proxy: bool) -> Callable[[bytes], bool]:
    import requests
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    direct = requests.Session()
    direct.trust_env = False
    client = OTLPSpanExporter(session=None if may_use_proxy else direct)._client
    return lambda request: client.export(request).success


def _grpc_export(may_use_proxy: bool) -> Callable[[bytes], bool]:
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    from opentelemetry.sdk.trace.export import SpanExportResult

    class Exporter(OTLPSpanExporter):
        def _translate_data(self, data: Any) -> Any:
            return ExportTraceServiceRequest.FromString(*data)

    options: Any = (("grpc.enable_http_proxy", int(may_use_proxy)),)
    export: Callable[[Any], SpanExportResult] = Exporter(channel_options=options).export
    return lambda request: export([request]) is SpanExportResult.SUCCESS


def access_line(record: Record) -> bytes:
    return (
        msgspec.json.encode(_AccessLine(format_time(record.started_at), *_values_of(record)))
        + b"\n"
    )


def write_access_log(descriptor: int, records: Sequence[Record]) -> None:
    write_all(descriptor, b"".join(map(access_line, records)))


def write_all(descriptor: int, data: bytes) -> None:
    # Not sys.stdout: a thread stuck in a full pipe would hold its lock while Python exits.
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]
