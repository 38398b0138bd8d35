"""Why one request was slow."""

from dataclasses import replace

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import known
from tailgate.diagnosis.blind_spots import blind_spots
from tailgate.diagnosis.causes.case import Case
from tailgate.diagnosis.causes.names import Cause
from tailgate.diagnosis.delays import NOTICED_MS
from tailgate.diagnosis.expected import FEWEST_TO_FIT
from tailgate.diagnosis.findings import finding
from tailgate.diagnosis.judgement import Judgement
from tailgate.diagnosis.results import Explanation, Finding, Where
from tailgate.diagnosis.words import counted, duration


def explain_one(
    judgement: Judgement, row: int, client_ms: float | None, table: pl.DataFrame
) -> Explanation:
    scene = judgement.scene
    fitted, total = bool(scene.expected.fitted_on), float(scene.requests.total[row])
    expected = float(scene.delays.expected_total[row])
    own, outside = _own_finding(judgement, row), _outside(judgement, row, client_ms)
    lost_more_outside = scene.requests.ok[row] and (client_ms or 0) - total > total - expected
    findings = outside + own if lost_more_outside else own + outside
    findings.sort(key=lambda found: found.kind != "system")
    took = f"It took {duration(total)}"
    if not scene.requests.ok[row]:
        took = f"It ended as {scene.requests.frame['outcome'][row]} after {duration(total)}"
    elif fitted:
        took += f" where {duration(expected)} is normal for its tokens"
    if findings:
        whose = "The system is at fault" if findings[0].kind == "system" else "It is the workload"
        headline = f"{whose}: {findings[0].summary}. {took}."
    elif fitted and total >= 1.5 * expected:
        headline = f"{took}, which is within the scatter of this model's healthy requests."
    elif fitted:
        headline = f"Nothing held it up. {took}."
    else:
        headline = (
            f"No delay shows in its own record. To judge its speed takes {FEWEST_TO_FIT} requests "
            f"of its model, and there {'is' if scene.requests.count == 1 else 'are'} "
            f"{scene.requests.count} so far."
        )
    return Explanation(
        verdict=findings[0].kind if findings else "normal" if fitted else "insufficient_data",
        headline=headline,
        findings=findings,
        blind_spots=blind_spots(scene),
        expected_ms=expected if fitted else None,
        expected_ttft_ms=float(scene.delays.expected_ttft[row]) if fitted else None,
        expected_tpot_ms=float(scene.expected.pace[row]) if fitted else None,
        table=table,
    )


def _own_finding(judgement: Judgement, row: int) -> list[Finding]:
    """In the request's own numbers, with the place and time of the fault that it is part of."""
    scene, cause = judgement.scene, Cause(judgement.cause_of(row))
    if not cause or (cause.stage == "workload" and not scene.expected.fitted_on):
        return []
    cases = judgement.cases(np.ones(scene.requests.count, bool))
    wider = next((c for named, c in cases if named == cause and row in c.rows), None)
    in_engine = cause.stage in ("queue", "prefill", "decode", "unknown")
    own_replica = in_engine and cause not in (Cause.FLEET_OVERLOAD, Cause.LOCKSTEP)
    where = wider.where if wider else Where()
    if own_replica:
        where = replace(where, replica=scene.requests.frame["replica"][row])
    found = finding(Case(scene, np.array([row]), where, judgement.is_inferred(cause)), cause)
    if wider is None or len(wider.rows) == 1:
        return [found]
    others = counted(len(wider.rows) - 1, "other request")
    return [
        replace(
            found,
            share=len(wider.rows) / int(judgement.slow.sum()),
            requests=len(wider.rows),
            evidence=f"{found.evidence} The same slowed {others} around it.",
        )
    ]


def _outside(judgement: Judgement, row: int, client_ms: float | None) -> list[Finding]:
    requests = judgement.scene.requests
    total = float(requests.total[row])
    if client_ms is None:
        return []
    lost = client_ms - total
    if lost < max(NOTICED_MS, 0.25 * total):
        return []
    # Earlier tries that have a record are taken off `client_ms` by the caller.
    retried = known(requests.number("client_retry"))[row] > 0
    return [
        Finding(
            cause="retry" if retried else "buffering",
            kind="system",
            stage="gateway",
            where=Where(app=requests.frame["app"][row]),
            share=1,
            requests=1,
            summary=f"{duration(lost)} was lost outside the gateway, on the client's side",
            evidence=f"The client waited {duration(client_ms)}, and the gateway saw "
            f"{duration(total)} of it."
            + (
                " It was a retry, so the client's pauses between tries count too."
                if retried
                else ""
            ),
            fix="Look between the client and tailgate: a proxy or load balancer that buffers or "
            "compresses the stream, the SDK's own retries, a full connection pool, DNS and TLS.",
            estimated=True,
        )
    ]
