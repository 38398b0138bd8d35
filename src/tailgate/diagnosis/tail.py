"""The ways in: `diagnose` for a period, `explain` for one request, `attribute` for a list of them.

All three read one attribution, so on the same records they can't disagree. Each also names its
blind spots: what the records lack, what that costs, and what would add it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES, Attribution
from tailgate.diagnosis.baseline import Term
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.findings import Fault, faults_of, finding, place_of, workloads_of
from tailgate.diagnosis.ledger import CALLERS
from tailgate.diagnosis.results import (
    BlindSpot,
    Diagnosis,
    Explanation,
    Finding,
    HealthyLine,
    Where,
)
from tailgate.diagnosis.statistics import Flags, Rows, median, mostly, quantile, ratio
from tailgate.record import FleetEvent, Source, source_of
from tailgate.text import counted, duration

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
_UNFINISHED = BlindSpot(
    "the requests that failed, were cancelled or still hang",
    "An engine sends a span only when it finishes a request. Spans also lack the caller, pauses "
    "between tokens, cached tokens, and all time outside the engine.",
    "Put `tailgate serve` in front of the engines, or beside each as a sidecar.",
)
_OTHERS = BlindSpot(
    "some of the replicas' requests",
    "A pause can't be told from a long prompt that isn't in these records, so it is unexplained.",
    "Give every gateway's store to --records, or share one, and look for other callers.",
)


_WORTH_A_MENTION = 0.25  # of the largest harm
_OUTSIDE = 0.25  # of the gateway's time, from which more at the client is a finding
_A_LITTLE_LATE = 1.25  # times its healthy time

# `prefix` helps too where the engine gives no cached counts: see features.MOST_PREFIXES.
NEEDED_COLUMNS = (
    *("record_id", "started_at", "source", "pool", "replica", "replica_labels", "model"),
    *("operation", "stream", "app", "user", "session", "template", "thinking", "choices"),
    *("has_tools", "structured_output", "images", "prompt_bytes", "status", "finish_reason"),
    *("attempts", "failed_attempts", "client_retry", "outcome", "error_reason", "error_status"),
    *("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens"),
    *("miss_reason", "changed_part", "changed_offset"),
    *("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms", "queue_ms", "prefill_ms"),
    *("ttft_ms", "first_answer_ms", "tpot_ms", "chunks", "reads", "max_gap_ms", "gaps", "stalls"),
    *("median_gap_ms", "held_ms", "client_blocked_ms", "loop_lag_ms", "finish_ms", "total_ms"),
    *("inflight", "limit", "mode", "engine", "is_provider", "engine_hit_rate"),
    *("engine_running", "engine_waiting", "kv_usage", "gpu_usage", "replica_age_s"),
    *("signals_age_ms", "kv_usage_max", "engine_waiting_max", "replica_preemptions"),
    "engine_deferred_max",
)
_OUTCOME = pl.col("outcome").fill_null("ok")
_FAILED = ~_OUTCOME.is_in(("ok", "cancelled"))
# Some logs give a failure no time, and it counts all the same.
_TOTAL = pl.coalesce("total_ms", pl.when(_FAILED).then(0.0))
_OF_VICTIMS = ("record_id", "model", "started_at", "total_ms")


@np.errstate(all="ignore")
def diagnose(
    frame: pl.DataFrame, events: Sequence[FleetEvent] = (), only: pl.Expr | None = None
) -> Diagnosis:
    """With `only`, of the requests that it picks. The others are their peers, load and past."""
    table, ranked, lines = _Table(frame), list[_Ranked](), list[HealthyLine]()
    spots: dict[BlindSpot, None] = {}
    shown = np.ones(len(frame), bool)
    if only is not None:
        shown = frame.select(only.fill_null(False)).to_series().to_numpy()
    groups = [rows for rows in _models(frame) if shown[rows].any()]
    enough = any(len(rows) >= policy.FEWEST_REQUESTS for rows in groups)
    # Failures need no healthy time to be told, so a small model's count beside the others.
    failed = frame.select(_FAILED).to_series().to_numpy()
    groups = [
        rows
        for rows in groups
        if len(rows) >= policy.FEWEST_REQUESTS
        or (enough and policy.FAILURE_HARM * failed[rows].sum() >= policy.FAULT_HARM)
    ]
    for rows in groups[: policy.MOST_MODELS]:
        attribution = _attribution(frame, rows, events)
        model = attribution.features.groups("model")[1][0]
        ranked += _findings(attribution, shown[rows], model if len(groups) > 1 else None)
        table.add(rows, attribution)
        if attribution.features.frame["operation"][0] != "other":
            spots |= dict.fromkeys(blind_spots(attribution.features))
        if attribution.ledger.baseline.fitted_on:
            lines.append(_line(attribution, model))
    judged = table.frame() if only is None else table.frame().filter(shown)
    ranked.sort(key=lambda each: (each.finding.kind != "system", -each.rank))
    slow = max(1, int(judged["slow"].sum()))
    findings = [replace(each.finding, share=each.slow / slow) for each in ranked]
    faults = [each for each in ranked if each.finding.kind == "system"]
    worst = [each.finding for each in faults if each.rank >= _WORTH_A_MENTION * faults[0].rank]
    return Diagnosis(
        requests=len(judged),
        verdict="system" if faults else "workload" if lines else "insufficient_data",
        headline=_headline(judged, worst or findings, bool(lines), enough),
        findings=findings,
        blind_spots=list(spots),
        lines=lines,
        table=judged,
        victims=[each.victims for each in ranked],
    )


@np.errstate(all="ignore")  # unknown is NaN, and stays so through any arithmetic
def attribute(frame: pl.DataFrame, events: Sequence[FleetEvent] = ()) -> pl.DataFrame:
    """The frame with the columns of `Diagnosis.table`, however few its requests are."""
    table = _Table(frame)
    for _, rows in zip(range(policy.MOST_MODELS), _models(frame), strict=False):
        table.add(rows, _attribution(frame, rows, events))
    return table.frame()


@np.errstate(all="ignore")
def explain(
    record_id: str,
    frame: pl.DataFrame,
    events: Sequence[FleetEvent] = (),
    client_ms: float | None = None,
) -> Explanation:
    """`frame` holds the request and the others of its period."""
    table = _Table(frame)
    index = frame["record_id"].to_list().index(record_id)
    rows = next((rows for rows in _models(frame) if index in rows), None)
    is_mistake = frame.select(_callers_mistake(frame)).item(index, 0)
    if is_mistake:
        headline = "It was refused as the caller's mistake, which says nothing about speed."
        return Explanation(verdict="normal", headline=headline, table=table.frame())
    if rows is None or (frame["operation"][index], frame["outcome"][index]) == ("other", "ok"):
        headline = "It is no timed call to a model, so there is nothing to compare it with."
        return Explanation(verdict="insufficient_data", headline=headline, table=table.frame())
    attribution = _attribution(frame, rows, events)
    table.add(rows, attribution)
    return _explanation(attribution, int(np.argmax(rows == index)), client_ms, table.frame())


def _models(frame: pl.DataFrame) -> Iterator[Rows]:
    """The rows of each model that is served in one way, in order of time. The busiest first."""
    keys = ("model", "pool", "kind")
    operation, refused = pl.col("operation"), (_OUTCOME == "rejected") & pl.col("pool").is_null()
    table = (
        frame.select(
            "started_at",
            "model",
            "pool",
            kind=pl.when(operation.is_in(("embeddings", "other"))).then(operation),
            refused=refused.fill_null(False),
            judged=_judged(frame),
        )
        .with_row_index()
        .filter("judged")
        .sort("started_at", maintain_order=True)
    )
    # What was refused before it had a pool counts with the requests that came around it.
    served = pl.when(~pl.col("refused")).then(pl.struct(keys)).forward_fill().backward_fill()
    groups = (
        table.group_by(served.fill_null(pl.struct(keys)).alias("key"), maintain_order=True)
        .agg("index")
        .sort(pl.col("index").list.len(), descending=True, maintain_order=True)
    )
    for rows in groups["index"]:
        yield rows.to_numpy().astype(np.intp)


def _judged(frame: pl.DataFrame) -> pl.Expr:
    timed = _TOTAL.is_finite() & (_TOTAL >= 0)
    return timed & pl.col("source").ne_missing("warmup") & ~_callers_mistake(frame)


def _callers_mistake(frame: pl.DataFrame) -> pl.Expr:
    ending = pl.struct(_OUTCOME, "error_reason", "status")
    endings = frame.filter(_FAILED).select(ending.unique()).to_series()
    theirs = [source_of(*each.values()) is Source.CALLER for each in endings]
    return ending.is_in(endings.filter(pl.Series(theirs, dtype=pl.Boolean)).implode())


def _attribution(frame: pl.DataFrame, rows: Rows, events: Sequence[FleetEvent]) -> Attribution:
    own = frame.select(name for name in (*NEEDED_COLUMNS, "prefix") if name in frame)
    own = own.with_columns(_TOTAL)
    everything = len(rows) == len(frame) and frame["started_at"].is_sorted()
    return Attribution(Features(own if everything else own[rows], events))


class _Table:
    """The columns that a diagnosis adds to its frame."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self._total, self._ttft, self._lost, self._fresh = np.full((4, len(frame)), np.nan)
        self._harm, self._cause = np.zeros(len(frame)), np.zeros(len(frame), np.int8)

    def add(self, rows: Rows, attribution: Attribution) -> None:
        ledger = attribution.ledger
        if ledger.baseline.fitted_on:
            self._total[rows], self._ttft[rows] = ledger.expected_ms, ledger.expected_ttft_ms
        self._lost[rows] = attribution.features.total - ledger.healthy_ms
        self._harm[rows], self._fresh[rows] = attribution.total_harm, ledger.baseline.fresh
        for number, name in enumerate(CAUSES, start=1):
            if name in attribution.main_cause:
                self._cause[rows[attribution.main_cause[name]]] = number

    def frame(self) -> pl.DataFrame:
        return self._frame.with_columns(
            expected_ms=pl.Series(self._total, nan_to_null=True),
            expected_ttft_ms=pl.Series(self._ttft, nan_to_null=True),
            lost_ms=pl.Series(self._lost, nan_to_null=True),
            computed_tokens=pl.Series(self._fresh, nan_to_null=True),
            harm=pl.Series(self._harm),
            slow=pl.Series(self._cause > 0),
            above_line=pl.Series((self._harm > 0) & (self._lost >= self._total)),
            cause=pl.Series([None, *CAUSES], dtype=pl.String).gather(self._cause),
        )


class _Ranked(NamedTuple):
    rank: float
    finding: Finding
    slow: int  # requests of which it is the main cause
    victims: pl.DataFrame


def _findings(attribution: Attribution, shown: Flags, model: str | None) -> Iterator[_Ranked]:
    features = attribution.features
    for fault in (*faults_of(attribution, shown), *workloads_of(attribution, shown)):
        name, rows = fault.cause.name, fault.rows[shown[fault.rows]]
        if len(rows):
            mainly = int(attribution.main_cause[name][rows].sum())
            rank = attribution.weight(name)[rows].sum() if name in attribution.harm else len(rows)
            rank += features.count * fault.is_hidden  # ahead of the workloads that harm nobody
            found = finding(attribution, fault, rows, shown)
            victims = features.frame.select(_OF_VICTIMS)[rows].with_columns(
                harm=attribution.harm.get(name, np.zeros(features.count))[rows],
                lost_ms=attribution.ledger.claimed(name)[rows],
            )
            where = replace(found.where, model=model)
            yield _Ranked(rank, replace(found, where=where), mainly, victims)


def _line(attribution: Attribution, model: str | None) -> HealthyLine:
    baseline = attribution.ledger.baseline
    own_ms = attribution.ledger.expected_ttft_ms - baseline.start_ms
    return HealthyLine(
        model=model,
        fixed_ms=float(own_ms[0] + baseline.costs[Term.START]),
        input_token_ms=median(ratio(baseline.prefill_ms, baseline.fresh)[baseline.fresh > 0], 0),
        output_token_ms=median(baseline.step_ms),
        fitted_on=baseline.fitted_on,
    )


def _headline(table: pl.DataFrame, findings: list[Finding], fitted: bool, enough: bool) -> str:
    system = [found for found in findings if found.kind == "system"]
    if system:
        also = f" Also, {system[1].summary}." if system[1:] else ""
        return f"The system is at fault: {system[0].summary}.{also}"
    if not enough:
        found, needed = counted(len(table), "request"), policy.FEWEST_REQUESTS
        found = found if len(table) else "no requests"
        return f"Too little to judge: {found}, and a verdict needs {needed} of one model."
    if not fitted:
        return "No verdict: too few requests have an output token count to judge their time by."
    harmed = int((table["harm"] > 0).sum())
    held_up = ""
    if harmed:
        held_up = f" Requests that failed or were held up: {harmed:,}, too few for a fault."
    if findings:
        return f"It is the workload, not the system: {findings[0].summary}.{held_up}"
    finished = table.filter(pl.col("expected_ms").is_not_null(), _OUTCOME == "ok")
    total = finished["total_ms"].to_numpy()
    if not len(total):
        return "Nothing stands out in this period, and none of these requests finished."
    return (
        f"Nothing stands out in this period: the median is {duration(median(total))} "
        f"and P99 is {duration(quantile(total, 0.99))}.{held_up}"
    )


def _explanation(
    attribution: Attribution, row: int, client_ms: float | None, table: pl.DataFrame
) -> Explanation:
    features, ledger = attribution.features, attribution.ledger
    fitted, total = bool(ledger.baseline.fitted_on), float(features.total[row])
    expected = float(ledger.expected_ms[row])
    own, outside = _own_findings(attribution, row), _outside(features, row, client_ms)
    lost_more_outside = features.ok[row] and (client_ms or 0) - total > total - expected
    findings = outside + own if lost_more_outside else own + outside
    findings.sort(key=lambda found: found.kind != "system")
    took = f"It took {duration(total)}"
    if not features.ok[row]:
        took = f"It ended as {features.frame['outcome'][row]} after {duration(total)}"
    elif fitted:
        took += f" where {duration(expected)} is normal for its tokens"
    if findings:
        whose = "The system is at fault" if findings[0].kind == "system" else "It is the workload"
        headline = f"{whose}: {findings[0].summary}. {took}."
    elif fitted:
        headline = (
            f"Nothing held it up{' for long' * (total >= _A_LITTLE_LATE * expected)}. {took}."
        )
    else:
        headline = (
            f"No delay shows in its own record. To judge its speed takes {policy.FEWEST_TO_FIT} "
            f"requests of its model, and there {'is' if features.count == 1 else 'are'} "
            f"{features.count} so far."
        )
    claims = {name: float(ms[row]) for name, ms in ledger.claims.items() if ms[row] > 1e-6}
    return Explanation(
        verdict=findings[0].kind if findings else "normal" if fitted else "insufficient_data",
        headline=headline,
        findings=findings,
        blind_spots=blind_spots(features),
        expected_ms=expected if fitted else None,
        expected_ttft_ms=float(ledger.expected_ttft_ms[row]) if fitted else None,
        expected_tpot_ms=float(ledger.baseline.step_ms[row]) if fitted else None,
        healthy_ms=float(ledger.healthy_ms[row]),
        claims_ms=dict(sorted(claims.items(), key=lambda claim: -claim[1])),
        table=table,
    )


def _causes_of(attribution: Attribution, row: int) -> list[str]:
    """The largest first. Twice the healthy time is never normal, however wide the scatter is."""
    ledger = attribution.ledger
    parts = {name: harm[row] for name, harm in attribution.harm.items() if attribution.harmed[row]}
    excess = attribution.features.total[row] - ledger.expected_ms[row]
    if not attribution.harmed[row] and excess >= max(ledger.expected_ms[row], policy.NOTICED_MS):
        parts = {name: claim[row] for name, claim in ledger.claims.items()}
    least = _WORTH_A_MENTION * max(parts.values(), default=0)
    system = sorted((name for name in parts if parts[name] > least), key=lambda name: -parts[name])
    return system or [name for name, which in attribution.main_cause.items() if which[row]]


def _own_findings(attribution: Attribution, row: int) -> list[Finding]:
    """In the request's own numbers, with the place and time of the fault that it is part of."""
    features, findings = attribution.features, []
    everyone, alone = np.ones(features.count, bool), np.array([row])
    faults = (*faults_of(attribution, everyone), *workloads_of(attribution, everyone))
    slow = sum(int(which.sum()) for which in attribution.main_cause.values())
    for name in _causes_of(attribution, row):
        cause = CAUSES[name]
        own = Fault(cause, alone, place_of(features, cause, 1.0 * features.chosen(alone)))
        fault = next((f for f in faults if f.cause is cause and row in f.rows), own)
        # The fault's callers may be others than this request's, and its replica one of several.
        callers = {key: features.frame[key][row] for key in CALLERS if getattr(fault.where, key)}
        replica = fault.where.replica or (None if name == "fleet_slowdown" else own.where.replica)
        where = replace(fault.where, replica=replica, **callers)
        found = finding(attribution, replace(fault, where=where), alone, everyone)
        if len(fault.rows) > 1:
            others = counted(len(fault.rows) - 1, "other request")
            found = replace(
                found,
                share=min(1, len(fault.rows) / slow),
                requests=len(fault.rows),
                evidence=f"{found.evidence} The same slowed {others} around it.",
            )
        findings.append(found)
    return findings


def _outside(features: Features, row: int, client_ms: float | None) -> list[Finding]:
    total = float(features.total[row])
    if client_ms is None or client_ms - total < max(policy.NOTICED_MS, _OUTSIDE * total):
        return []
    # Earlier tries that have a record are taken off `client_ms` by the caller.
    retried = features.ms("client_retry")[row] > 0
    pauses = " It was a retry, so the client's pauses between tries count too." if retried else ""
    return [
        Finding(
            cause="retry" if retried else "buffering",
            kind="system",
            stage="gateway",
            where=Where(app=features.frame["app"][row]),
            share=1,
            requests=1,
            summary=f"{duration(client_ms - total)} was lost outside the gateway, on the client's "
            "side",
            evidence=f"The client waited {duration(client_ms)}, and the gateway saw "
            f"{duration(total)} of it.{pauses}",
            fix="Look between the client and tailgate: a proxy or load balancer that buffers or "
            "compresses the stream, the SDK's own retries, a full connection pool, DNS and TLS.",
            estimated=True,
        )
    ]


def blind_spots(features: Features) -> list[BlindSpot]:
    has, ok = features.has, features.ok
    ours = has("inflight") and not mostly(features.at_provider)
    generates = not features.flags(pl.col("operation").is_in(("embeddings", "other"))).all()
    # No setting gives a time or a count to a request that failed, or a queue time to llama.cpp.
    vllm_flags_help = ours and bool(ok.any()) and not mostly(features.on_llama_cpp[ok])
    lacking = {
        _UNFINISHED: features.from_spans,
        _TOKENS: generates and mostly(np.isnan(features.output[ok])),
        _INPUT: not (has("input_tokens") or has("prompt_bytes")),
        _FIRST_TOKEN: generates and mostly(np.isnan(features.ttft[ok])),
        _REPLICA: not has("replica"),
        _SIGNALS: (ours or features.from_spans) and not has("engine_running"),
        _QUEUE: vllm_flags_help and not has("queue_ms"),
        _CACHED: vllm_flags_help and not has("cached_tokens"),
        _OTHERS: mostly(features.incomplete),
    }
    return [spot for spot, lacks in lacking.items() if lacks]
