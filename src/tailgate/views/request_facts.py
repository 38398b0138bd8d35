"""A Record's fields in words."""

from collections.abc import Iterator
from datetime import tzinfo

from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.record import Record
from tailgate.store.moments import zone_name
from tailgate.views.text import describe_change, duration


def _listed(*parts: tuple[str, object], joint: str = ", ") -> str:
    return joint.join(form.format(value) for form, value in parts if value is not None)


def _time(ms: float | None) -> str | None:
    return None if ms is None else duration(ms)


def _cache(record: Record) -> str:
    if record.miss_reason is None:
        return record.cache if record.cache in ("hit", "miss") else ""
    where = record.changed_part and describe_change(record.changed_part, record.changed_offset)
    result = "miss" if record.cache == "miss" else "miss, by its fingerprints"
    return f"{result}: {record.miss_reason}" + (f" ({where})" if where else "")


def facts_of(record: Record, zone: tzinfo) -> list[tuple[str, str]]:
    return [(name, value) for name, value in _facts(record, zone) if value]


def outcome_of(record: Record) -> str:
    explained = record.error_reason not in (None, "", record.outcome)
    return record.outcome + (f" ({record.error_reason})" if explained else "")


def _facts(r: Record, zone: tzinfo) -> Iterator[tuple[str, str]]:
    started = f"{r.started_at.astimezone(zone):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    yield "started", "" if is_made_up(r.started_at) else f"{started} {zone_name(zone)}"
    labels = ", ".join(f"{name}={value}" for name, value in (r.replica_labels or {}).items())
    yield (
        "served",
        _listed(("model {}", r.model), ("replica {}", r.replica), ("pool {}", r.pool))
        + (f" ({labels})" if labels else ""),
    )
    yield (
        "asked",
        _listed(
            ("{}", r.dialect),
            ("{}", {True: "streamed", False: "not streamed", None: None}[r.stream]),
            ("app {}", r.app),
            ("template {}", r.template),
            ("thinking {}", r.thinking),
            ("max_tokens {}", r.max_tokens),
            ("client retry {}", r.client_retry or None),
        ),
    )
    yield (
        "tokens",
        _listed(
            ("{} in", r.input_tokens),
            ("{} cached", r.cached_tokens),
            ("{} out", r.output_tokens),
            ("{} reasoning", r.reasoning_tokens or None),
            ("finish reason {}", r.finish_reason),
        ),
    )
    yield "cache", _cache(r)
    yield (
        "pace",
        _listed(
            ("first token (TTFT) {}", _time(r.ttft_ms)),
            ("per token (TPOT) {}", _time(r.tpot_ms)),
            ("longest gap {}", _time(r.max_gap_ms)),
        ),
    )
    yield (
        "delays",
        _listed(
            ("stalls: {}", r.stalls or None),
            ("{} of hidden reasoning or tool calls", _time(r.held_ms or None)),
            ("{} held up by the client", _time(r.client_blocked_ms or None)),
        ),
    )
    for failed in r.failed_attempts or ():
        yield "failed", f"{failed.replica}: {failed.reason} after {duration(failed.ms)}"
    yield (
        "load",
        _listed(
            ("{} other requests on the replica", r.inflight),
            ("limit {}", r.limit and f"{r.limit} (mode {r.mode})"),
            ("engine running {}", r.engine_running),
            ("waiting {}", r.engine_waiting),
            ("KV cache {:.0%}", r.kv_usage),
            ("GPU {:.0%}", r.gpu_usage),
            ("preemptions {}", r.replica_preemptions or None),
            ("gateway loop lag {}", _time(r.loop_lag_ms)),
        ),
    )
    yield "record", r.record_id
    yield "trace", r.trace_id or ""
    yield "upstream", r.upstream_request_id or ""
