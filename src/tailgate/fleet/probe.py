"""The gateway's own small questions to a server."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tailgate.fleet.ejection import Probe
from tailgate.fleet.server import ENGINES, Server

RANK_HEADER = b"x-data-parallel-rank"
_NO_SUCH_RANK = "65535"
_MOST_MODELS = 10_000


class Unreachable(Exception):
    """No answer. The message says why, and quotes nothing that the server sent."""

    def __init__(self, why: str, refused: bool = False, timed_out: bool = False) -> None:
        super().__init__(why)
        self.refused = refused  # nothing listens there
        self.timed_out = timed_out


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def has_metrics_of(self, engine: str) -> bool:
        return f"\n{engine}:".encode() in b"\n" + self.body

    def json(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}


class Fetch(Protocol):
    def __call__(
        self,
        server: Server,
        path: str,
        timeout_s: float,
        body: bytes | None = None,
        rank: str | None = None,
    ) -> Awaitable[Reply]:
        """GET, or POST of a JSON body, with the pool's key."""


async def read_models(server: Server, fetch: Fetch, timeout_s: float) -> Reply:
    served, server.unlisted_model = server.unlisted_model, None
    reply = await fetch(server, "/v1/models", timeout_s)
    listed = reply.json().get("data") if reply.status == 200 else None
    if isinstance(listed, list):
        entries = (entry for entry in listed[:_MOST_MODELS] if isinstance(entry, dict))
        server.models = {entry["id"]: entry for entry in entries if type(entry.get("id")) is str}
        if served is not None and served not in server.models:
            server.ignores_model_names = True
    return reply


async def identify(server: Server, fetch: Fetch, timeout_s: float) -> Reply:
    """Learn the server's models, and its engine unless that is set."""
    reply = await read_models(server, fetch, timeout_s)
    if server.engine is None:
        owners = [entry.get("owned_by") for entry in server.models.values()]
        server.engine = next((engine for engine in ENGINES if engine in owners), None)
    if server.engine is None and reply.status < 500:
        page = await fetch(server, "/metrics", timeout_s)  # needs no key
        server.engine = next(filter(page.has_metrics_of, ENGINES), None)
    return reply


async def read_details(server: Server, fetch: Fetch, timeout_s: float) -> None:
    """The engine's version, and its slots where it states them."""
    if server.engine == "llamacpp":
        props = (await fetch(server, "/props", timeout_s)).json()
        version, slots = props.get("build_info"), props.get("total_slots")
        server.stated_slots = slots if type(slots) is int and 0 < slots < 2**31 else None
    elif server.engine == "vllm":
        version = (await fetch(server, "/version", timeout_s)).json().get("version")
    else:
        return
    server.version = version[:64] if isinstance(version, str) else None


async def one_token(server: Server, rank: str | None, fetch: Fetch, timeout_s: float) -> Probe:
    model = next(iter(server.models), server.last_model)
    for path, prompt in (
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi"}),  # for a model with no chat template
    ):
        body = msgspec.json.encode({"model": model, "max_tokens": 1, **prompt})
        try:
            reply = await fetch(server, path, timeout_s, body, rank)
        except Unreachable as error:
            if error.refused:
                return Probe.REFUSED
            return Probe.SILENT if error.timed_out else Probe.FAILED
        if reply.status == 200 and b'"choices"' in reply.body:
            return Probe.TOKEN
        if reply.status not in (400, 401, 403, 404, 405, 422, 501):
            return Probe.FAILED
    return Probe.IMPOSSIBLE


async def pinning_works(
    server: Server, ranks: Sequence[str], fetch: Fetch, timeout_s: float
) -> bool | None:
    """A server that honours the header refuses a rank it lacks. None: ask again later."""
    # On a later node of several, the header counts from 0 and the metrics don't. Then this fails.
    highest = max(ranks, key=lambda rank: (len(rank), rank))
    real = await one_token(server, highest, fetch, timeout_s)
    if real is not Probe.TOKEN:
        return False if real is Probe.IMPOSSIBLE else None
    body = msgspec.json.encode(
        {"model": next(iter(server.models), None), "prompt": "Hi", "max_tokens": 1}
    )
    reply = await fetch(server, "/v1/completions", timeout_s, body, _NO_SUCH_RANK)
    return reply.status == 400 and b"rank" in reply.body
