"""Sampling and exporting spans, as the standard `OTEL_*` variables say."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from tailgate import __version__
from tailgate.config import ConfigError
from tailgate.record import Record

_PROTOCOLS = ("http/protobuf", "grpc")
_RATIOS = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}
# A thread that computes lets the event loop run one callback at a time, so this one steps aside.
_RECORDS_IN_A_TURN = 8
_LOOPS_TURN_S = 0.001


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


@dataclass(frozen=True)
class Tracing:
    protocol: str
    endpoint: str  # without credentials, for showing
    ratio: float
    follows_parent: bool

    def samples(self, trace_id: str, parent_sampled: bool | None) -> bool:
        """Decided when a request starts, as the engine's span follows the decision."""
        if self.follows_parent and parent_sampled is not None:
            return parent_sampled
        return self.ratio == 1 or int(trace_id[16:], 16) < self.ratio * 2**64


def tracing_from_environment() -> Tracing | None:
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
    return Tracing(protocol, shown, _ratio(sampler), sampler.startswith("parentbased_"))


def _ratio(sampler: str) -> float:
    root = sampler.removeprefix("parentbased_")
    if root not in _RATIOS:
        known = ", ".join(_RATIOS)
        raise ConfigError(f"OTEL_TRACES_SAMPLER: use one of {known}, with or without parentbased_")
    if (fixed := _RATIOS[root]) is not None:
        return fixed
    try:
        ratio = float(_variable("OTEL_TRACES_SAMPLER_ARG") or 1)
    except ValueError:
        ratio = -1
    if not 0 <= ratio <= 1:
        raise ConfigError("OTEL_TRACES_SAMPLER_ARG: must be a number from 0 to 1")
    return ratio


class SpanSender:
    """Blocks while it sends, so it is called from a thread."""

    def __init__(self, tracing: Tracing, gateway: str) -> None:
        # Imported here: the SDK and gRPC cost memory that a gateway without tracing can keep.
        from opentelemetry.sdk.resources import Resource

        self._export = _grpc_export() if tracing.protocol == "grpc" else _http_export()
        # They log each retry; the batcher reports a failing collector once a minute.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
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


def _http_export() -> Callable[[bytes], bool]:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    client = OTLPSpanExporter()._client
    return lambda request: client.export(request).success


def _grpc_export() -> Callable[[bytes], bool]:
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    from opentelemetry.sdk.trace.export import SpanExportResult

    class Exporter(OTLPSpanExporter):
        def _translate_data(self, data: Any) -> Any:
            return ExportTraceServiceRequest.FromString(*data)

    export: Callable[[Any], SpanExportResult] = Exporter().export
    return lambda request: export([request]) is SpanExportResult.SUCCESS
