"""An OTLP collector on the official protobufs, over HTTP or gRPC."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def attributes(holder):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return [plain(item) for item in content.values] if hasattr(content, "values") else content

    return {pair.key: plain(pair.value) for pair in holder.attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        resources = [resource for export in self.exports for resource in export.resource_spans]
        return [span for r in resources for scope in r.scope_spans for span in scope.spans]

    @classmethod
    async def start(cls, harness, protocol="http/protobuf"):
        self = cls()
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            service.add_TraceServiceServicer_to_server(self, server)
            url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            harness.callback(server.stop, 0)
        else:

            async def receive(call):
                assert call.target == "/v1/traces"
                self.Export(messages.ExportTraceServiceRequest.FromString(call.body), None)
                await call.reply(b"")

            url = (await harness.upstream(receive)).url
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        return self
