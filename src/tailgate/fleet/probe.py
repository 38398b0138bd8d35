"""Asking a replica what it is."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tailgate.fleet.replica import ENGINES, Replica


class Unreachable(Exception):
    """No answer. The message says why, and quotes nothing that the replica sent."""


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def json(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}


class Fetch(Protocol):
    def __call__(
        self, replica: Replica, path: str, timeout_s: float, body: bytes | None = None
    ) -> Awaitable[Reply]:
        """GET, or POST of a JSON body, with the pool's key."""


async def identify(replica: Replica, fetch: Fetch, timeout_s: float) -> Reply:
    """Learn the replica's models, and its engine unless that is set."""
    reply = await fetch(replica, "/v1/models", timeout_s)
    listed = reply.json().get("data") if reply.status == 200 else None
    models = [m for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []
    replica.models = frozenset(m["id"] for m in models if isinstance(m.get("id"), str))
    if replica.engine is None:
        replica.engine = next((m["owned_by"] for m in models if m.get("owned_by") in ENGINES), None)
    if replica.engine is None and reply.status in (401, 403):
        metrics = await fetch(replica, "/metrics", timeout_s)  # engines leave this open
        replica.engine = next((e for e in ENGINES if f"\n{e}:".encode() in metrics.body), None)
    return reply
