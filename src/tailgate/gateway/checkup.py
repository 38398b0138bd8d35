"""What a replica lets tailgate measure, and which engine flag would add the rest."""

from dataclasses import dataclass, field

import msgspec

from tailgate.fleet.probe import Fetch, Unreachable, identify
from tailgate.fleet.server import Server
from tailgate.fleet.signals import parse_signals
from tailgate.wire.chat import CHAT
from tailgate.wire.request import Asked
from tailgate.wire.sse import SseFramer

_ANSWER_WITHIN_S = 30.0
# An engine that is given a flag it doesn't know won't start.
_PER_REQUEST = {"vllm": "with --enable-per-request-metrics (vLLM 0.25 or later)"}
_FLAGS = {
    "cached tokens": {
        "vllm": "with --enable-prompt-tokens-details",
        "sglang": "with --enable-cache-report",
    },
    "queue time": _PER_REQUEST,
    "prefill time": _PER_REQUEST,
    "engine metrics": {
        "vllm": "without --disable-log-stats",
        "llamacpp": "with --metrics",
        "sglang": "with --enable-metrics",
    },
}


@dataclass
class Checkup:
    server: Server
    problem: str | None = None
    measured: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def note(self, measurement: str, present: bool) -> None:
        flag = _FLAGS.get(measurement, {}).get(self.server.engine or "")
        if present:
            self.measured.append(measurement)
        elif flag:
            self.advice.append(f"{measurement}: start the engine {flag}")
        else:
            self.advice.append(f"{measurement}: not reported by this engine")


async def check_up(server: Server, fetch: Fetch, connect_s: float) -> Checkup:
    checkup = Checkup(server)
    if server.is_provider:
        checkup.advice.append("a provider is never probed")
        return checkup
    try:
        await _examine(checkup, fetch, connect_s)
    except Unreachable as error:
        checkup.problem = f"{error} ({server.tls_error})" if server.tls_error else str(error)
    return checkup


async def _examine(checkup: Checkup, fetch: Fetch, connect_s: float) -> None:
    server = checkup.server
    status = (await identify(server, fetch, connect_s + 3)).status
    if status in (401, 403) and server.pool.key_source:
        checkup.problem = f"it refuses the pool's own key (status {status})"
    elif status in (401, 403):
        checkup.advice.append(
            "it asks for a key, so no test request was sent. Clients' keys pass through, but not "
            "those in client_keys_env: if it takes one of those, set the pool's api_key_env. "
            "Beside other pools, set this one's `models`"
        )
    elif status >= 500:
        checkup.problem = f"/v1/models gave status {status}; it may still be loading the model"
    elif server.engine is None or not server.models:
        checkup.advice.append(
            f"/v1/models (status {status}) names no known engine, so no test request was sent. "
            "If it is one of your own, set the pool's `engine`: until then it gets no session "
            "headers, and no fallback without `allow_external`"
        )
    else:
        await _try_request(checkup, fetch)
        metrics = await fetch(server, "/metrics", _ANSWER_WITHIN_S)
        checkup.note("engine metrics", bool(parse_signals(metrics.body).ranks))


async def _try_request(checkup: Checkup, fetch: Fetch) -> None:
    server = checkup.server
    request = {
        "model": min(server.models),
        "messages": [{"role": "user", "content": "Say hello. " * 40}],  # more than a cache block
        "max_tokens": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = msgspec.json.encode(request)
    for _ in range(2):  # some engines report cached tokens only when there are some
        reply = await fetch(server, "/v1/chat/completions", _ANSWER_WITHIN_S, body)
        reader = CHAT.reader(Asked())
        for _, payload in SseFramer().feed(reply.body):
            if payload:
                reader.read_event(payload)
        if reply.status != 200 or reader.failed or reader.cached_tokens is not None:
            break
    if reply.status in (400, 404, 501):
        checkup.advice.append(f"it takes no chat request (status {reply.status}); nothing learnt")
    elif reply.status != 200 or reader.failed:
        status = reader.error_status or reply.status
        checkup.problem = f"a two-token chat request failed with status {status}"
    else:
        checkup.measured += ["time to first token", "stalls"]
        checkup.note("token counts and time per token", reader.output_tokens is not None)
        checkup.note("cached tokens", reader.cached_tokens is not None)
        checkup.note("queue time", reader.queue_ms is not None)
        checkup.note("prefill time", reader.prefill_ms is not None)
