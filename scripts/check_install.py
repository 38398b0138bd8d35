"""Uses the installed `tailgate`: traced streams through the gateway, the HTML report and the UI."""

import json
import os
import re
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TOKENS = 20
ANY_PORT = "127.0.0.1:0"
http = build_opener(ProxyHandler({}))


@contextmanager
def tailgate(*arguments):
    """Yields the first URL that the command announces."""
    log = Path(f"{arguments[0]}.log")
    with log.open("w") as output:
        process = subprocess.Popen(["tailgate", *arguments], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        announced = r"(?:listening on|shows \S+ at|replica.*?) (http://[\d.:]+)"
        while not (found := re.search(announced, log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield found[1]
    finally:
        process.terminate()
    assert process.wait(30) == 0, log.read_text()


def stream(url):
    """When each token arrived."""
    body = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    body |= {"max_tokens": TOKENS, "ignore_eos": True}
    kind = {"content-type": "application/json"}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), kind)
    with http.open(request, timeout=60) as lines:
        return [time.monotonic() for line in lines if re.search(rb'"content": ?"[^"]', line)]


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(
            self.rfile.read(int(self.headers["content-length"]))
        )
        for resource in export.resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


spans = []
collector = HTTPServer(("127.0.0.1", 0), Collector)
threading.Thread(target=collector.serve_forever, daemon=True).start()
os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"

with tailgate("simulate", "--replicas", "1", "--port", "0") as engine:
    ports = ("--listen", ANY_PORT, "--admin-listen", ANY_PORT)
    with tailgate("serve", "--upstream", engine, *ports) as gateway:
        streams = [stream(gateway) for _ in range(40)]
    assert {len(arrivals) for arrivals in streams} == {TOKENS}
    assert max(arrivals[-1] - arrivals[0] for arrivals in streams) > 0.1, "tokens came in one lump"
    assert len(spans) == 2 * len(streams), f"{len(spans)} spans, not one a request and an attempt"

    command = ["tailgate", "report", "--html", "report.html"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert report.returncode == 0 and "Matplotlib" not in report.stderr, report.stderr
    assert "<svg" in Path("report.html").read_text()
    with tailgate("ui", "--listen", ANY_PORT) as ui:
        assert b"<svg" in http.open(ui, timeout=60).read()

print(f"{len(streams)} streams, their spans, the HTML report and the UI all work.")
