"""Metrics of the two ports' connections, read at each scrape."""

from tailgate.gateway.server import Gateway
from tailgate.telemetry.metrics import Metrics


def add_port_metrics(metrics: Metrics, gateway: Gateway) -> None:
    ports = {"data": gateway.data.occupancy, "admin": gateway.admin.occupancy}
    metrics.read_at_scrape(
        "tailgate_connections",
        "Open connections that count towards the port's limit.",
        ("port",),
        lambda: [((name,), len(port.placed)) for name, port in ports.items()],
    )
    metrics.read_at_scrape(
        "tailgate_connection_limit",
        "The limit in force.",
        ("port",),
        lambda: [((name,), port.limit) for name, port in ports.items()],
    )
    metrics.read_at_scrape(
        "tailgate_connections_refused_total",
        "Connections that were refused or closed at a limit. They leave no record.",
        ("port", "reason"),
        lambda: [
            ((name, reason), count)
            for name, port in ports.items()
            for reason, count in port.closed.items()
        ],
    )
