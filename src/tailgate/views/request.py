"""One request's stages, as a waterfall in the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tailgate.record import Record
from tailgate.views.text import describe_change, duration, plain

_BAR_WIDTH = 32


@dataclass(frozen=True)
class Stage:
    name: str
    start_ms: float
    ms: float
    is_part: bool = False  # lies within the stage before


def stages_of(record: Record) -> list[Stage]:
    lengths = {
        "upload": record.upload_ms,
        "gateway": record.gateway_ms,
        "wait for a slot": record.wait_ms,
        "failed attempts": record.retry_ms or None,
        "connect": record.connect_ms,
        "wait for first token": record.upstream_ttft_ms,
        "decode": record.decode_ms,
        "finish": record.finish_ms,
    }
    if record.ttft_ms is None and record.total_ms is not None:
        rest = record.total_ms - sum(length or 0 for length in lengths.values())
        lengths["upstream" if record.attempts else "until the end"] = max(0.0, rest)
    stages, at = [], 0.0
    for name, length in lengths.items():
        if length is None:
            continue
        stages.append(Stage(name, at, length))
        if name in ("wait for first token", "upstream"):
            if record.queue_ms is not None:
                stages.append(Stage("engine queue", at, record.queue_ms, is_part=True))
            if record.prefill_ms is not None:
                start = max(at, at + length - record.prefill_ms)
                start = start if record.ttft_ms is not None else at + (record.queue_ms or 0)
                stages.append(Stage("prefill", start, record.prefill_ms, is_part=True))
        at += length
    return stages


def print_requests(records: Sequence[Record]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for number, record in enumerate(records, start=1):
        if len(records) > 1:
            console.print(f"{'' if number == 1 else chr(10)}Record {number} of {len(records)}")
        console.print(_headline(record))
        console.print()
        console.print(_waterfall(record, console.encoding.startswith("utf")))
        console.print()
        for name, value in _facts(record):
            if value:
                console.print(Text.assemble((f"{name:<9}", "dim"), plain(value)), soft_wrap=True)


def _headline(record: Record) -> Text:
    outcome = record.outcome + (f" ({record.error_reason})" if record.error_reason else "")
    if record.error_reason == record.outcome:
        outcome = record.outcome
    return Text.assemble(
        (f"Request {plain(record.request_id or record.record_id)}: ", "bold"),
        (outcome, "bold green" if record.outcome == "ok" else "bold red"),
        f", status {record.status}" if record.status else "",
        f", {duration(record.total_ms)}" if record.total_ms is not None else "",
    )


def _waterfall(record: Record, unicode: bool) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("stage", no_wrap=True)
    table.add_column("time", justify="right", no_wrap=True)
    table.add_column("share", justify="right", no_wrap=True)
    table.add_column("", no_wrap=True, overflow="crop")
    total = record.total_ms or 1
    for stage in stages_of(record):
        start = min(round(stage.start_ms / total * _BAR_WIDTH), _BAR_WIDTH - 1)
        width = min(round(stage.ms / total * _BAR_WIDTH), _BAR_WIDTH - start)
        block = ("█░" if unicode else "#-")[stage.is_part]
        table.add_row(
            ("  " if stage.is_part else "") + stage.name,
            duration(stage.ms),
            f"{stage.ms / total:.0%}",
            Text(" " * start + block * width, "cyan"),
        )
    return table


def _listed(*parts: tuple[str, object], joint: str = ", ") -> str:
    return joint.join(form.format(value) for form, value in parts if value is not None)


def _time(ms: float | None) -> str | None:
    return None if ms is None else duration(ms)


def _cache(record: Record) -> str:
    if record.cache != "miss" or record.miss_reason is None:
        return record.cache if record.cache in ("hit", "miss") else ""
    where = record.changed_part and describe_change(record.changed_part, record.changed_offset)
    return f"miss: {record.miss_reason}" + (f" ({where})" if where else "")


def _facts(r: Record) -> Iterator[tuple[str, str]]:
    yield "started", f"{r.started_at:%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"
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
