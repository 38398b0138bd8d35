"""The table that the sections read."""

import polars as pl

from tailgate.diagnosis.results import Diagnosis

COLUMNS = (
    *("record_id", "request_id", "started_at", "gateway", "source", "pool", "replica", "dialect"),
    *("replica_labels", "model", "operation", "stream", "app", "session", "run", "request_class"),
    *("template", "thinking", "max_tokens", "has_tools", "structured_output", "images", "status"),
    *("finish_reason", "attempts", "client_retry", "outcome", "input_tokens", "cached_tokens"),
    *("cache_write_tokens", "output_tokens", "reasoning_tokens", "cache", "miss_reason"),
    *("changed_part", "changed_offset", "cost", "upload_ms", "gateway_ms", "wait_ms", "retry_ms"),
    *("connect_ms", "upstream_ttft_ms", "queue_ms", "ttft_ms", "decode_ms", "tpot_ms"),
    *("max_gap_ms", "stalls", "held_ms", "client_blocked_ms", "finish_ms", "total_ms"),
    *("inflight", "kv_usage", "engine", "is_provider", "engine_hit_rate"),
)


def marked_table(diagnosis: Diagnosis) -> pl.DataFrame:
    """With no null among the marks, and `system_slow`: slow by a cause that is the system's."""
    causes = [finding.cause for finding in diagnosis.findings if finding.kind == "system"]
    cause = pl.col("cause").cast(pl.String)
    system = cause.is_in(pl.Series(causes, dtype=pl.String).implode())
    return diagnosis.table.select(
        *COLUMNS,
        "prefix",  # null but for the latest requests
        "estimated_cached_tokens",
        "expected_ms",
        cause,
        pl.col("slow", "above_line").fill_null(False),
        system_slow=(pl.col("slow") & system).fill_null(False),
    )
