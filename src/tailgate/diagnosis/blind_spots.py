"""What the records lack, what that costs the diagnosis, and what would add it."""

import numpy as np
import polars as pl

from tailgate.diagnosis.features import Features
from tailgate.diagnosis.results import BlindSpot
from tailgate.diagnosis.statistics import mostly

_GATEWAY = "Put `tailgate serve` in front of the engines, or add that column to the log."
_TOKENS = BlindSpot(
    "output tokens",
    "A long answer can't be told from a slow one.",
    "The server gave no usage, or the pool has inject_usage: off. A log needs that column.",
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
    "What was cached is inferred from fingerprints and the engine's own counters.",
    "Start vLLM with --enable-prompt-tokens-details.",
)
_OTHERS = BlindSpot(
    "some of the replicas' requests",
    "A pause can't be told from a long prompt that isn't in these records, so it is unexplained.",
    "Give every gateway's store to --records, or share one, and look for other callers.",
)


def blind_spots(features: Features) -> list[BlindSpot]:
    has, ok = features.has, features.ok
    ours = has("inflight") and not mostly(features.at_provider)
    generates = not features.flags(pl.col("operation").is_in(("embeddings", "other"))).all()
    # No setting gives a time or a count to a request that failed, or a queue time to llama.cpp.
    vllm_flags_help = ours and bool(ok.any()) and not mostly(features.on_llama_cpp[ok])
    lacking = {
        _TOKENS: generates and mostly(np.isnan(features.output[ok])),
        _INPUT: not (has("input_tokens") or has("prompt_bytes")),
        _FIRST_TOKEN: generates and mostly(np.isnan(features.ttft[ok])),
        _REPLICA: not has("replica"),
        _SIGNALS: ours and not has("engine_running"),
        _QUEUE: vllm_flags_help and not has("queue_ms"),
        _CACHED: vllm_flags_help and not has("cached_tokens"),
        _OTHERS: mostly(features.incomplete),
    }
    return [spot for spot, lacks in lacking.items() if lacks]
