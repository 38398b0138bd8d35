"""What the records lack, what that costs the diagnosis, and what would add it."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import mostly, typical
from tailgate.diagnosis.results import BlindSpot
from tailgate.diagnosis.scene import Scene

_GATEWAY = "Put `tailgate serve` in front of the engines, or add that column to the log."
_TOKENS = BlindSpot(
    "output tokens",
    "A long answer can't be told from a slow one.",
    "Ask for usage: inject_usage: on for the pool, or stream_options.include_usage in the client.",
)
_INPUT = BlindSpot("input tokens", "A long prompt looks like a delay.", _GATEWAY)
_REPLICA = BlindSpot("the replica of each request", "Replicas can't be compared.", _GATEWAY)
_FIRST_TOKEN = BlindSpot(
    "the time to the first token",
    "Waiting can't be told from slow decoding, and stalls don't show.",
    "Send stream: true, or import vLLM's spans with `tailgate import`.",
)
_SIGNALS = BlindSpot(
    "the engines' metrics",
    "Full KV memory, preemptions and slots are inferred from times, or missed.",
    "Let tailgate reach each replica's /metrics (llama.cpp: --metrics; SGLang: --enable-metrics).",
)
_QUEUE = BlindSpot(
    "queue time per request",
    "Time in the engine's queue is estimated as what the prompt doesn't explain.",
    "Start vLLM with --enable-per-request-metrics, or import its spans with `tailgate import`.",
)
_CACHED = BlindSpot(
    "cached tokens per request",
    "Cache misses are inferred, and have no reason.",
    "Start vLLM with --enable-prompt-tokens-details.",
)
_OTHERS = BlindSpot(
    "some of the replicas' requests",
    "Load and long prompts that aren't in these records can look like stalls or a slow replica.",
    "Drop the --run filter, merge all gateways' records in PostgreSQL, and look for other callers.",
)


def blind_spots(scene: Scene) -> list[BlindSpot]:
    requests = scene.requests
    has, ours = requests.has, requests.has("inflight") and not scene.is_provider
    generates = not requests.flags(pl.col("operation") == "embeddings").all()
    open_requests = scene.crowding.open.at(requests.replica, requests.sent)
    unseen = typical(scene.crowding.unrecorded, 0.5, 0) > 1 + 0.3 * typical(open_requests)
    # No setting gives a time or a count to a request that failed, or a queue time to llama.cpp.
    ok = requests.ok
    vllm_flags_help = ours and bool(ok.any()) and not mostly(requests.on_llama_cpp[ok])
    lacking = {
        _TOKENS: generates and mostly(np.isnan(requests.output[ok])),
        _INPUT: not (has("input_tokens") or has("prompt_bytes")),
        _FIRST_TOKEN: generates and mostly(np.isnan(requests.ttft[ok])),
        _REPLICA: not has("replica"),
        _SIGNALS: ours and not has("engine_running"),
        _QUEUE: vllm_flags_help and not has("queue_ms"),
        _CACHED: vllm_flags_help and not has("cached_tokens"),
        _OTHERS: unseen,
    }
    return [spot for spot, lacks in lacking.items() if lacks]
