"""Real Prometheus with the shipped rules, and real Alertmanager with its default delays."""

import asyncio
import json
import re
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.processes import HOST, free_ports

_RULES = Path(__file__).parents[2] / "deploy/helm/tailgate/files/alerts.yaml"
_SCRAPE_EVERY = "30s"  # as in the chart


async def start_alerting(processes, watch_port, on_page):
    """Calls `on_page` with the labels and annotations of each incident that is notified."""
    receiver = await asyncio.start_server(partial(_receive, on_page), HOST, 0)
    processes.callback(receiver.close)
    webhook = {"url": f"http://{HOST}:{receiver.sockets[0].getsockname()[1]}"}
    routing = {
        "route": {"receiver": "pager", "group_by": ["..."]},
        "receivers": [{"name": "pager", "webhook_configs": [webhook | {"send_resolved": False}]}],
    }
    flags = ("--storage.path=alerts", "--cluster.listen-address=")
    alerts_port = await _start(processes, "prometheus-alertmanager", routing, *flags)
    scraping = {
        "global": {"scrape_interval": _SCRAPE_EVERY},
        "rule_files": [str(_RULES)],
        "scrape_configs": [{"job_name": "tailgate", **_target(watch_port)}],
        "alerting": {"alertmanagers": [_target(alerts_port)]},
    }
    await _start(processes, "prometheus", scraping, "--storage.tsdb.path=tsdb")


def _target(port):
    return {"static_configs": [{"targets": [f"{HOST}:{port}"]}]}


async def _start(processes, name, settings, *flags):
    (port,) = free_ports(1)
    (processes.folder / f"{name}.yaml").write_text(json.dumps(settings))
    flags = (f"--config.file={name}.yaml", f"--web.listen-address={HOST}:{port}", *flags)
    await processes.start(name, name, *flags).wait_for_port(port, "/-/ready")
    return port


async def _receive(on_page, reader, writer):
    with closing(writer):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"(?i)length: (\d+)", head)[1]))
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
    for alert in json.loads(body)["alerts"]:
        if alert["labels"]["alertname"] == "TailgateIncident":
            on_page(alert["labels"] | alert["annotations"])
