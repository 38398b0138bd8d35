"""Sending spans to the collector."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from tailgate import __version__
from tailgate.record import Record
from tailgate.telemetry.otlp import Tracing

# A thread that computes lets the event loop run one callback at a time, so this one steps aside.
_RECORDS_IN_A_TURN = 8
_LOOPS_TURN_S = 0.001


class SpanSender:
    """Blocks while it sends, so it is called from a thread."""

    def __init__(self, tracing: Tracing, gateway: str) -> None:
        # Imported here: the SDK and gRPC cost memory that a gateway without tracing can keep.
        from opentelemetry.sdk.resources import Resource

        exporter = _grpc_export if tracing.protocol == "grpc" else _http_export
        self._export = exporter(may_use_proxy=tracing.is_https)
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
