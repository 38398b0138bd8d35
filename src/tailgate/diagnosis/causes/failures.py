"""Attempts that failed, and requests that failed for good."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Rows, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.requests import Requests
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.words import counted, duration
from tailgate.record import RATE_LIMITS

_LIMITED = (
    pl.col("failed_attempts").str.contains(r'(status_|"status": ?)[45]29')
    | pl.col("error_status").is_in(RATE_LIMITS)
    | pl.col("status").is_in(RATE_LIMITS)
)
_ATTEMPTS = pl.List(pl.Struct({"replica": pl.String, "reason": pl.String}))


def mark(scene: Scene, marks: Marks) -> None:
    """Timeouts and a full queue are left to the stage that the request was stuck in."""
    requests, delays, rows = scene.requests, scene.delays, scene.delays.rows
    outcome = pl.col("outcome")
    broke = outcome.is_in(("upstream_error", "truncated", "shutdown"))
    broke |= pl.col("error_reason") == "no_replica"
    failed = requests.flags(broke)[rows] | delays.shows(Symptom.RETRY)
    limited = requests.flags(_LIMITED)[rows]
    marks.mark(failed & limited, Cause.RATE_LIMITED)
    marks.mark(failed, Cause.RETRY)

    # The client's earlier try has a record of its own, which says what it met.
    otherwise_fine = delays.excess[rows] < 0.5 * delays.expected_total[rows]
    tried_again = (scene.of_delayed("client_retry") > 0) & otherwise_fine
    marks.mark(tried_again, Cause.RATE_LIMITED if mostly(limited[failed]) else Cause.RETRY)


def _failures(requests: Requests, rows: Rows) -> pl.DataFrame:
    """Each failure's replica and reason, once for a request."""
    frame = requests.frame.select(
        "failed_attempts", "replica", "outcome", "error_reason", "error_status"
    )[rows]
    attempts = pl.col("failed_attempts").str.json_decode(_ATTEMPTS).list.first().struct
    status = pl.format("status_{}", "error_status")
    ending = pl.when(pl.col("outcome") != "ok").then(pl.coalesce(status, "error_reason", "outcome"))
    return frame.select(
        replica=pl.coalesce(attempts.field("replica"), "replica"),
        reason=pl.coalesce(attempts.field("reason"), ending),
    ).drop_nulls("reason")


def _account(case: Case, what: str, fix: str) -> Account:
    requests = case.scene.requests
    failures = _failures(requests, case.rows)
    reasons = failures["reason"].value_counts().sort("count", "reason", descending=[True, False])
    places = failures["replica"].drop_nulls().value_counts(sort=True)
    where = {}
    if len(places) and places["count"][0] >= 0.8 * len(failures):
        where["replica"] = places["replica"][0]
    lost = requests.number("retry_ms")[case.rows]
    failed = int(requests.failed[case.rows].sum())
    by_clients = int(np.sum(requests.number("client_retry")[case.rows] > 0))
    listed = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.head(3).rows())
    place = f"replica {where['replica']}" if where else "the upstream"
    return Account(
        what.format(place) if len(failures) else f"clients{case.of_app} sent requests again",
        [
            f"{counted(len(failures), 'request')} met a failure: {listed}." if listed else None,
            f"A failed attempt cost {duration(typical(lost[lost > 0]))}."
            if (lost > 0).any()
            else None,
            f"{failed:,} failed for good." if failed else None,
            f"{by_clients:,} came as a client's own retry." if by_clients else None,
        ],
        fix
        if len(failures)
        else "No failure shows here, so the first tries timed out in the client or failed on the "
        "way. Check the client's timeout against the suggested ones, and the load balancer's.",
        where,
    )


def retry(case: Case) -> Account:
    return _account(
        case,
        "calls to {} failed",
        "Look at that engine's log for crashes and out-of-memory kills, and take it out with "
        "routing.exclude meanwhile. Give pods a preStop wait so that they drain, and lower "
        "timeouts.connect or timeouts.first_token if attempts hang before they fail.",
    )


def rate_limited(case: Case) -> Account:
    return _account(
        case,
        "{} turned requests away as over its limit",
        "Ask for a higher quota, or stay under it with routing.max_concurrency, so that requests "
        "wait here in order. Add a fallback pool, and move batch work off the peak.",
    )
