"""An OTLP/HTTP collector that can go away. It notes an export and confirms it in one step."""

import asyncio
import contextlib
import re
from collections import Counter

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks.processes import HOST


class Collector:
    def __init__(self, port):
        self.port = port
        self.traces = Counter()  # of SERVER spans
        self.hangs = False
        self._writers = set()

    @property
    def env(self):
        url = f"http://{HOST}:{self.port}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TIMEOUT": "3"}

    async def start(self):
        self._server = await asyncio.start_server(self._serve, HOST, self.port)

    def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def hang(self):
        self.hangs = True

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"(?i)length: (\d+)", head)[1]))
                if not (self.hangs or writer.is_closing()):
                    self._note(body)
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        self._writers.discard(writer)
        writer.close()

    def _note(self, body):
        self.traces.update(
            span.trace_id.hex()
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.kind == Span.SPAN_KIND_SERVER
        )
