"""An engine's state as the text of vLLM's /metrics."""

from collections.abc import Iterator
from itertools import accumulate

from tailgate.sim.engine import Engine
from tailgate.sim.stats import Histogram

# Metric name, then the RankStats or Counters attribute it shows, then its help.
_GAUGES = (
    ("num_requests_running", "running", "Requests in the batch."),
    ("num_requests_waiting", "waiting", "Requests waiting for a slot or for KV memory."),
    ("kv_cache_usage_perc", "kv_usage", "KV cache in use, from 0 to 1."),
)
_COUNTERS = (
    ("num_preemptions_total", "preemptions", "Requests taken out of the batch for KV memory."),
    ("prefix_cache_queries_total", "prefix_cache_queries", "Prompt tokens looked up."),
    ("prefix_cache_hits_total", "prefix_cache_hits", "Prompt tokens found cached."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached or not."),
    ("generation_tokens_total", "generation_tokens", "Tokens generated."),
)
_HISTOGRAMS = (
    ("time_to_first_token_seconds", "first_token", "From arrival to the first token."),
    ("inter_token_latency_seconds", "inter_token", "From each token to the next."),
    ("request_time_per_output_token_seconds", "per_output_token", "A request's mean token gap."),
    ("request_queue_time_seconds", "queue", "Wait before the first step."),
    ("request_prefill_time_seconds", "prefill", "From the first step to the first token."),
    ("request_decode_time_seconds", "decode", "From the first token to the last."),
    ("e2e_request_latency_seconds", "end_to_end", "From arrival to the last token."),
)


def render_metrics(engine: Engine) -> str:
    return "\n".join(_lines(engine)) + "\n"


def _lines(engine: Engine) -> Iterator[str]:
    config, stats = engine.config, engine.stats()
    model = config.model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    labels = [f'engine="{rank}",model_name="{model}"' for rank in range(config.ranks)]

    yield from _header("process_start_time_seconds", "gauge", "Unix time of the process's start.")
    yield f"process_start_time_seconds {engine.clock.epoch + engine.started_at}"

    for kind, table in (("gauge", _GAUGES), ("counter", _COUNTERS)):
        for name, attribute, text in table:
            yield from _header(f"vllm:{name}", kind, text)
            for label, values in zip(labels, stats, strict=True):
                yield f"vllm:{name}{{{label}}} {float(getattr(values, attribute))}"

    name = "vllm:num_requests_waiting_by_reason"
    yield from _header(name, "gauge", "Waiting requests by reason.")
    for label, values in zip(labels, stats, strict=True):
        yield f'{name}{{{label},reason="capacity"}} {float(values.waiting)}'

    name = "vllm:request_success_total"
    yield from _header(name, "counter", "Requests that ran to their end.")
    for label, rank in zip(labels, engine.ranks, strict=True):
        for reason, count in rank.counters.finished.items():
            yield f'{name}{{{label},finished_reason="{reason}"}} {float(count)}'

    for name, attribute, text in _HISTOGRAMS:
        yield from _header(f"vllm:{name}", "histogram", text)
        for label, rank in zip(labels, engine.ranks, strict=True):
            yield from _histogram(f"vllm:{name}", label, getattr(rank.counters, attribute))

    yield from _header("vllm:cache_config_info", "gauge", "Settings of the KV cache.")
    for index in range(config.ranks):
        yield (
            f'vllm:cache_config_info{{block_size="{config.block_size}",'
            f'enable_prefix_caching="{config.prefix_caching}",engine="{index}",'
            f'kv_cache_size_tokens="{config.kv_blocks * config.block_size}",'
            f'num_gpu_blocks="{config.kv_blocks}"}} 1.0'
        )


def _header(name: str, kind: str, text: str) -> tuple[str, str]:
    return f"# HELP {name} {text}", f"# TYPE {name} {kind}"


def _histogram(name: str, label: str, histogram: Histogram) -> Iterator[str]:
    for bound, count in zip((*histogram.bounds, "+Inf"), accumulate(histogram.counts), strict=True):
        yield f'{name}_bucket{{{label},le="{bound}"}} {float(count)}'
    yield f"{name}_count{{{label}}} {float(histogram.count)}"
    yield f"{name}_sum{{{label}}} {histogram.sum}"
