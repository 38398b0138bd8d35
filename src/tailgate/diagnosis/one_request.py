"""Why one request was slow."""

from dataclasses import replace

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES, Attribution
from tailgate.diagnosis.blind_spots import blind_spots
from tailgate.diagnosis.causes.case import CALLERS
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.findings import Fault, faults_of, finding, workloads_of
from tailgate.diagnosis.places import place_of
from tailgate.diagnosis.results import Explanation, Finding, Where
from tailgate.diagnosis.words import counted, duration

_WORTH_A_FINDING = 0.25  # of the largest part of its harm
_OUTSIDE = 0.25  # of the gateway's time


def explain_one(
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
        headline = f"Nothing held it up{' for long' * (total >= 1.25 * expected)}. {took}."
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
    least = _WORTH_A_FINDING * max(parts.values(), default=0)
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
