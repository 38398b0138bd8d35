"""Trouble outside the engine's work: failed calls, a lagging gateway, slow clients and buffers.

All of it is measured, so these causes claim first.
"""

from __future__ import annotations

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.features import FAILED_ON, FAILED_WITH, Features
from tailgate.diagnosis.ledger import CALLERS, Case, Cause, Ledger, Stage, Wording
from tailgate.diagnosis.statistics import Flags, known, median, mostly, moving_mean
from tailgate.record import RATE_LIMITS, Reason, Retry, Source
from tailgate.text import counted, duration

_LIMITED = (
    pl.col("failed_attempts").str.contains(r'(status_|"status": ?)[45]29')
    | pl.col("error_status").is_in(RATE_LIMITS)
    | pl.col("status").is_in(RATE_LIMITS)
)
_QUEUE_REFUSALS = (Reason.QUEUE_FULL, Reason.QUEUE_TIMEOUT)
_OUR_FAULTS = (Reason.INTERNAL_ERROR, Reason.SHUTDOWN)
_OUR_LIMITS = [
    reason
    for reason in Reason
    if reason.source is Source.GATEWAY and reason not in (*_QUEUE_REFUSALS, *_OUR_FAULTS)
]
_HARMLESS = [reason for reason in Reason if reason.retry in (Retry.RESEND, Retry.SEARCH)]
_TURNS_TO_FIRST_TOKEN = 3  # of the event loop: to connect, to send, and to read
_SPELL = 100  # requests in a row


def claim_failures(ledger: Ledger) -> None:
    """A request that timed out is left to the stage that it was stuck in."""
    features, outcome = ledger.features, pl.col("outcome")

    def ended_by(*reasons: Reason) -> Flags:
        return features.flags(pl.col("error_reason").is_in([reason.value for reason in reasons]))

    limited, remaining = features.flags(_LIMITED), ledger.broken
    for cause, which in (
        ("gateway_queue", ended_by(*_QUEUE_REFUSALS)),
        ("gateway_overload", ended_by(*_OUR_LIMITS)),
        ("replicas_down", ended_by(Reason.NO_REPLICA)),
        ("gateway_failure", features.flags(outcome.is_in(("rejected", "shutdown")))),
        ("rate_limited", limited),
        ("retry", remaining),
    ):
        failed, remaining = remaining & which, remaining & ~which
        ledger.claim_rest(cause, failed)
        ledger.penalize(cause, policy.FAILURE_HARM * failed)

    frozen = features.flags(FAILED_WITH.eq(Reason.REPLICA_FROZEN.value))
    ledger.claim_rest("stall", frozen, Stage.RETRY)
    ledger.claim_rest("rate_limited", limited, Stage.RETRY)
    ledger.claim_rest("retry", True, Stage.RETRY)
    # A failure that was made good at once costs no time, yet the next one may not be.
    again = features.flags(~FAILED_WITH.is_in([r.value for r in _HARMLESS])) & features.ok & ~frozen
    ledger.penalize("rate_limited", policy.FAILED_ATTEMPT_HARM * (again & limited))
    ledger.penalize("retry", policy.FAILED_ATTEMPT_HARM * (again & ~limited))
    # A client's earlier try has a record of its own, which says what it met.
    by_client = 1.0 * (features.ms("client_retry") > 0)
    ledger.penalize("rate_limited" if mostly(limited[ledger.broken]) else "retry", by_client)


def claim_measured(ledger: Ledger) -> None:
    ledger.claim_rest("slow_client", True, Stage.UPLOAD, Stage.CLIENT)
    ledger.claim_rest("gateway_overload", True, Stage.GATEWAY)


def claim_lag(ledger: Ledger) -> None:
    """A lag holds a stream up for no longer than it lasts, since the engine works on meanwhile."""
    features = ledger.features
    lag, starved = features.ms("loop_lag_ms"), _starved(features)
    turns = np.where(features.piled_up | ~features.streamed, _TURNS_TO_FIRST_TOKEN, 1)
    ledger.claim(Stage.START, gateway_overload=lag * turns)
    ledger.claim(Stage.DECODE, gateway_overload=lag * features.streamed)
    # If it always lags, the healthy line includes that. Its streams still come in lumps.
    ledger.penalize(
        "gateway_overload", 1.0 * (starved & (moving_mean(1.0 * starved, _SPELL) >= 1 / 2))
    )


def _starved(features: Features) -> Flags:
    """Its reads were as far apart as the loop lagged."""
    lag, reads = features.ms("loop_lag_ms"), known(features.number("reads"), 1)
    lumps = features.piled_up | (reads == 1)
    slow_turns = (2 * lag >= policy.NOTICED_MS) & (2 * lag * reads >= features.total)
    return np.asarray(features.ok & lumps & slow_turns)


def claim_buffering(ledger: Ledger) -> None:
    """A first token that is late by as much as the others are early was only held back."""
    features, baseline = ledger.features, ledger.baseline
    held_back = features.bunched * (baseline.decode_ms - features.decode_ms)
    first_read = baseline.step_ms * features.output / features.number("reads").clip(1)
    ledger.claim(Stage.START, buffering=np.fmax(held_back, features.bunched * first_read))
    ledger.penalize_late_starts("buffering", features.bunched)


def _failures(case: Case) -> pl.DataFrame:
    """Each failure's replica and reason, once for a request."""
    status = pl.format("status_{}", "error_status")
    ending = pl.when(pl.col("outcome") != "ok").then(pl.coalesce(status, "error_reason", "outcome"))
    return (
        case.features.frame[case.rows]
        .select(replica=pl.coalesce(FAILED_ON, "replica"), reason=pl.coalesce(FAILED_WITH, ending))
        .drop_nulls("reason")
    )


def _listed(failures: pl.DataFrame) -> str | None:
    reasons = failures["reason"].value_counts().sort("count", "reason", descending=[True, False])
    listed = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.head(3).rows())
    return f"{counted(len(failures), 'request')} met a failure: {listed}." if listed else None


def _of_upstream(case: Case, summary: str, fix: str) -> Wording:
    features, failures = case.features, _failures(case)
    lost = features.ms("retry_ms")[case.rows]
    failed = int(features.failed[case.rows].sum())
    by_clients = int(np.sum(features.ms("client_retry")[case.rows] > 0))
    evidence = [
        _listed(failures),
        f"A failed attempt cost {duration(median(lost[lost > 0]))}." if lost.any() else None,
        f"{failed:,} failed for good." if failed else None,
        f"{by_clients:,} came as a client's own retry." if by_clients else None,
    ]
    if len(failures) or lost.any():
        return Wording(summary.format(case.replica or "the upstream"), evidence, fix)
    return Wording(
        f"clients{case.of_app} sent requests again",
        evidence,
        "No failure shows here, so the first tries timed out in the client or failed on the way. "
        "Check the client's timeout against the suggested ones, and the load balancer's.",
    )


def _retry(case: Case) -> Wording:
    return _of_upstream(
        case,
        "calls to {} failed",
        "Look at that engine's log for crashes and out-of-memory kills, and take it out with "
        "routing.exclude meanwhile. Give pods a preStop wait so that they drain, and lower "
        "timeouts.connect or timeouts.first_token if attempts hang before they fail.",
    )


def _rate_limited(case: Case) -> Wording:
    return _of_upstream(
        case,
        "{} turned requests away as over its limit",
        "Ask for a higher quota, or stay under it with routing.max_concurrency, so that requests "
        "wait here in order. Add a fallback pool, and move batch work off the peak.",
    )


def _replicas_down(case: Case) -> Wording:
    return Wording(
        "no replica was there to take requests",
        [f"{case.many} got a 503, as every replica was down, ejected or excluded."],
        "See /status and the report's fleet events for why each one was out. Give the engines a "
        "PodDisruptionBudget, replace one at a time, and add a fallback pool.",
    )


def _gateway_failure(case: Case) -> Wording:
    if case.mostly(case.features.flags(pl.col("outcome") == "shutdown")):
        return Wording(
            "tailgate cut requests off as it shut down",
            [_listed(_failures(case))],
            "Raise shutdown.drain above your longest answer, and the pod's "
            "terminationGracePeriodSeconds with it.",
        )
    return Wording(
        "tailgate itself failed requests",
        [_listed(_failures(case))],
        "Read the gateway's log at those times, which has the error. No replica is at fault.",
    )


def _overload(case: Case) -> Wording:
    refused = int(case.features.failed[case.rows].sum())
    piled_up = case.mostly(_starved(case.features))
    return Wording(
        "tailgate itself fell behind",
        [
            f"The tokens of {case.many} piled up while they waited to be read."
            if piled_up
            else case.took(),
            f"It turned {refused:,} away." if refused else None,
            case.compared("Its event loop lagged by", "loop_lag_ms"),
            case.compared("A request waited for it, or was worked on, for", "gateway_ms"),
        ],
        "Run more gateway pods, and give each a whole CPU core with no CPU limit that throttles "
        "it. Very large request bodies also hold the loop up: see limits.body.",
    )


def _slow_client(case: Case) -> Wording:
    upload, blocked = np.nan_to_num([case.median("upload_ms"), case.median("client_blocked_ms")])
    if upload > blocked:
        return Wording(
            f"clients{case.of_app} were slow to send their requests",
            [case.took(), case.compared("The upload took", "upload_ms")],
            "Check the network between those clients and the gateway, and send smaller bodies: "
            "scale images down, and keep only the last turns of a conversation.",
        )
    return Wording(
        f"clients{case.of_app} read the answer more slowly than it was written",
        [case.took(), case.compared("The client held the stream up for", "client_blocked_ms")],
        "Read the stream in a tight loop and do the work for each token elsewhere. Check for a "
        "slow link or proxy on the client's side. timeouts.client cuts one that reads nothing.",
    )


def _buffering(case: Case) -> Wording:
    features = case.features
    per_read = case.median(features.output / known(features.number("reads"), 1).clip(1))
    return Wording(
        f"something between the engine and tailgate held tokens back{case.on_replica}",
        [
            f"{case.many} got {per_read:.0f} tokens in each read.",
            f"The first came after {duration(case.median(features.ttft))} where "
            f"{duration(case.median(case.ledger.expected_ttft_ms))} was expected.",
        ],
        "Turn off response buffering and compression in the proxy or sidecar in front of the "
        "engine (nginx: proxy_buffering off), and check vLLM's --stream-interval.",
    )


CAUSES = (
    Cause("retry", "gateway", _retry, ("replica", *CALLERS)),
    Cause("rate_limited", "gateway", _rate_limited, ("replica", *CALLERS)),
    Cause("replicas_down", "gateway", _replicas_down, locate_by=()),
    Cause("gateway_failure", "gateway", _gateway_failure, locate_by=()),
    Cause("gateway_overload", "gateway", _overload, locate_by=()),
    Cause("slow_client", "gateway", _slow_client, locate_by=CALLERS),
    Cause("buffering", "gateway", _buffering, ("replica", *CALLERS)),
)
