"""`/v1/models` over all pools."""

from datetime import UTC, datetime

import msgspec

from tailgate.fleet.fleet import Fleet
from tailgate.gateway.inbound import Inbound
from tailgate.wire.anthropic import ANTHROPIC

_NO_DATE = datetime.fromtimestamp(0, UTC)


def merged_model_list(inbound: Inbound, fleet: Fleet) -> bytes | None:
    """None unless the request is for the list and no single replica could give all of it."""
    asks_for_list = inbound.method == "GET" and inbound.path.rstrip("/") in (
        "/v1/models",
        "/models",
    )
    if not asks_for_list or b"x-tailgate-replica" in inbound.headers:
        return None
    first, *others = fleet.pools
    if not others and first.settings.models is None and not first.models_differ:
        return None
    entries = list(fleet.models().values())
    if b"x-goog-api-key" in inbound.headers:
        return msgspec.json.encode({"models": [{"name": f"models/{e['id']}"} for e in entries]})
    if inbound.call.error_dialect is not ANTHROPIC:
        return msgspec.json.encode({"object": "list", "data": entries})
    names = [entry["id"] for entry in entries] or [None]
    data = [
        {"type": "model", "display_name": entry["id"], "created_at": _NO_DATE} | entry
        for entry in entries
    ]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return msgspec.json.encode({"data": data, **page})
