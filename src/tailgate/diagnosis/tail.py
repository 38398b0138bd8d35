"""The ways in: `diagnose` for a period's slow requests, and `explain` for one of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Rows, typical
from tailgate.diagnosis.blind_spots import blind_spots
from tailgate.diagnosis.causes.names import Cause
from tailgate.diagnosis.findings import finding
from tailgate.diagnosis.judgement import Judgement
from tailgate.diagnosis.requests import OVERLOAD_REFUSALS
from tailgate.diagnosis.results import BlindSpot, Diagnosis, Explanation, Finding, HealthyLine
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.single import explain_one
from tailgate.diagnosis.words import counted, duration
from tailgate.record import FleetEvent

FEWEST_REQUESTS = 30
_FEWEST_PICKED = 10
_MOST_MODELS = 50

# `prefix` helps too where the engine gives no cached counts: see caching.MOST_PREFIXES.
NEEDED_COLUMNS = (
    *("record_id", "started_at", "source", "pool", "replica", "replica_labels", "model"),
    *("operation", "stream", "app", "user", "session", "template", "thinking", "choices"),
    *("has_tools", "prompt_bytes", "status", "finish_reason", "attempts", "failed_attempts"),
    *("client_retry", "outcome", "error_reason", "error_status", "input_tokens", "cached_tokens"),
    *("output_tokens", "reasoning_tokens", "miss_reason", "changed_part", "changed_offset"),
    *("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms", "queue_ms", "prefill_ms"),
    *("ttft_ms", "first_answer_ms", "tpot_ms", "chunks", "reads", "max_gap_ms", "gaps", "stalls"),
    *("median_gap_ms", "held_ms", "client_blocked_ms", "loop_lag_ms", "total_ms"),
    *("inflight", "limit", "mode"),
    *("engine_running", "engine_waiting", "kv_usage", "gpu_usage", "replica_age_s"),
    *("signals_age_ms", "kv_usage_max", "engine_waiting_max", "replica_preemptions"),
)
_CALLERS_MISTAKE = (pl.col("outcome") == "client_error") | (
    (pl.col("outcome") == "rejected") & ~pl.col("error_reason").is_in(OVERLOAD_REFUSALS)
)
_NOT_TRAFFIC = _CALLERS_MISTAKE | (pl.col("operation") == "other") | (pl.col("source") == "warmup")
_JUDGED = (
    ~_NOT_TRAFFIC.fill_null(False) & pl.col("total_ms").is_finite() & (pl.col("total_ms") >= 0)
)


class _Table:
    """The columns that a diagnosis adds to its frame."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self._total, self._ttft = np.full((2, len(frame)), np.nan)
        self._slow, self._above = np.zeros((2, len(frame)), bool)
        self._cause = np.zeros(len(frame), np.int8)

    def add(self, rows: Rows, judgement: Judgement) -> None:
        delays = judgement.scene.delays
        if judgement.scene.expected.fitted_on:
            self._total[rows], self._ttft[rows] = delays.expected_total, delays.expected_ttft
        self._slow[rows], self._cause[rows] = judgement.slow, judgement.cause
        self._above[rows] = delays.doubled & (delays.excess >= delays.expected_total)

    def frame(self) -> pl.DataFrame:
        names = pl.Series([None, *(cause.public for cause in Cause if cause)], dtype=pl.String)
        return self._frame.with_columns(
            expected_ms=pl.Series(self._total, nan_to_null=True),
            expected_ttft_ms=pl.Series(self._ttft, nan_to_null=True),
            slow=pl.Series(self._slow),
            above_line=pl.Series(self._above),
            cause=names.gather(self._cause),
        )


def _models(frame: pl.DataFrame) -> Iterator[Rows]:
    """The rows of each model that is served in one way, in order of time. The busiest first."""
    groups = (
        frame.select("started_at", "model", "pool", pl.col("operation") == "embeddings", ok=_JUDGED)
        .with_row_index()
        .filter("ok")
        .sort("started_at", maintain_order=True)
        .group_by("model", "pool", pl.col("operation").fill_null(False), maintain_order=True)
        .agg("index")
        .sort(pl.col("index").list.len(), descending=True, maintain_order=True)
    )
    for rows in groups["index"]:
        yield rows.to_numpy().astype(np.intp)


def _judge(frame: pl.DataFrame, rows: Rows, events: Sequence[FleetEvent]) -> Judgement:
    own = frame.select(name for name in (*NEEDED_COLUMNS, "prefix") if name in frame)
    everything = len(rows) == len(frame) and frame["started_at"].is_sorted()
    with np.errstate(all="ignore"):  # unknown is NaN, and stays so through any arithmetic
        return Judgement(Scene(own if everything else own[rows], events))


def diagnose(
    frame: pl.DataFrame, events: Sequence[FleetEvent] = (), only: pl.Expr | None = None
) -> Diagnosis:
    """With `only`, of the requests that it picks. The others are their peers and their load."""
    table, findings, lines = _Table(frame), list[Finding](), list[HealthyLine]()
    spots: dict[BlindSpot, None] = {}
    picked = np.ones(len(frame), bool)
    if only is not None:
        picked = frame.select(only.fill_null(False)).to_series().to_numpy()
    groups = [rows for rows in _models(frame) if len(rows) >= FEWEST_REQUESTS]
    groups = [rows for rows in groups if picked[rows].sum() >= _FEWEST_PICKED]
    slow = 0
    for rows in groups[:_MOST_MODELS]:
        judgement = _judge(frame, rows, events)
        scene, model = judgement.scene, frame["model"][int(rows[0])]
        with np.errstate(all="ignore"):
            for cause, case in judgement.cases(picked[rows]):
                case.where = replace(case.where, model=model if len(groups) > 1 else None)
                findings.append(finding(case, cause))
        table.add(rows, judgement)
        slow += int((judgement.slow & picked[rows]).sum())
        spots |= dict.fromkeys(blind_spots(scene))
        if scene.expected.fitted_on:
            lines.append(_line(scene, model))
    findings = [replace(found, share=found.requests / slow) for found in findings]
    findings.sort(key=lambda found: (found.kind != "system", -found.share))
    is_system = any(found.kind == "system" for found in findings)
    judged = table.frame() if only is None else table.frame().filter(picked)
    return Diagnosis(
        requests=len(judged),
        verdict="system" if is_system else "workload" if lines else "insufficient_data",
        headline=_headline(judged, findings, bool(lines), bool(groups)),
        findings=findings,
        blind_spots=list(spots),
        lines=lines,
        table=judged,
    )


def _line(scene: Scene, model: str | None) -> HealthyLine:
    expected, delays = scene.expected, scene.delays
    uncached = scene.requests.input - scene.cache.cached
    pace = typical(expected.pace)
    per_input = typical(expected.prefill[uncached > 0] / uncached[uncached > 0], 0.5, 0)
    rest = delays.expected_total - expected.prefill - expected.pace * scene.requests.output
    return HealthyLine(
        model=model,
        fixed_ms=max(0, typical(rest + expected.lost_prefill)),
        input_token_ms=per_input,
        output_token_ms=pace,
        fitted_on=expected.fitted_on,
    )


def _headline(frame: pl.DataFrame, findings: list[Finding], fitted: bool, enough: bool) -> str:
    system = [found for found in findings if found.kind == "system"]
    if system:
        also = f" Also, {system[1].summary}." if system[1:] else ""
        return f"The system is at fault: {system[0].summary}.{also}"
    if not enough:
        found = counted(len(frame), "request") if len(frame) else "no requests"
        return f"Too little to judge: {found}, and a verdict needs {FEWEST_REQUESTS} of one model."
    if not fitted:
        return "No verdict: too few requests have an output token count to judge their time by."
    if findings:
        return f"It is the workload, not the system: {findings[0].summary}."
    total = frame.filter(_JUDGED, pl.col("outcome").fill_null("ok") == "ok")["total_ms"].to_numpy()
    return (
        f"Nothing is wrong, and there is no slow tail: the median is {duration(typical(total))} "
        f"and P99 is {duration(typical(total, 0.99))}."
    )


def explain(
    record_id: str,
    frame: pl.DataFrame,
    events: Sequence[FleetEvent] = (),
    client_ms: float | None = None,
) -> Explanation:
    """`frame` holds the request and the others of its period."""
    table = _Table(frame)
    index = int(frame["record_id"].index_of(record_id) or 0)
    rows = next((rows for rows in _models(frame) if index in rows), None)
    if rows is None:
        outcome = frame["outcome"][index]
        return Explanation(
            verdict="insufficient_data" if outcome == "ok" else "normal",
            headline="It is no timed call to a model, so there is nothing to compare it with."
            if outcome == "ok"
            else "It was refused as the caller's mistake, which says nothing about speed.",
            table=table.frame(),
        )
    judgement = _judge(frame, rows, events)
    table.add(rows, judgement)
    with np.errstate(all="ignore"):
        return explain_one(judgement, int(np.argmax(rows == index)), client_ms, table.frame())
