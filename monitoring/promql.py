"""Pieces of PromQL that the rules and the dashboards share."""

LAST_LOOK = "tailgate_watch_last_success_timestamp_seconds"
INCIDENT_INFO = "tailgate_incident_info"


def total(by: str, of: str) -> str:
    return f"sum by ({by}) ({of})" if by else f"sum({of})"


def once(of: str, by: str = "pool, replica") -> str:
    """For what several pods report alike, such as an engine's signals, and so must not be added."""
    return f"max by ({by}) ({of})"
