"""Time with no measured sign. Only the requests that lost it may tell where to look."""

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.case import CALLERS, TRAITS, Account, Case, Cause
from tailgate.diagnosis.ledger import Ledger, Stage
from tailgate.diagnosis.words import duration


def claim_grammars(ledger: Ledger) -> None:
    """Late starts that go with structured output, and spare the requests around them."""
    features, late_ms = ledger.features, ledger.unclaimed(Stage.START)
    asks = features.flags(pl.col("structured_output"))
    late = late_ms >= np.maximum(ledger.expected_ttft_ms, 2 * policy.NOTICED_MS) * 2
    late &= features.streamed | (late_ms >= ledger.expected_ms)
    theirs, others = (late & asks).sum(), (late & ~asks).sum()
    by_chance = asks.mean() * late.sum()
    surprise = (theirs - by_chance) / np.sqrt(by_chance * (1 - asks.mean()))
    if theirs >= policy.TIMES_THE_REST * others and surprise >= policy.SURE_SIGMAS:
        ledger.claim_rest("structured_output", asks, Stage.START)
        ledger.inferred.add("structured_output")


def claim_the_rest(ledger: Ledger) -> None:
    features = ledger.features
    ledger.claim_rest("provider_slow", features.at_provider, Stage.START, Stage.DECODE)
    ledger.claim_rest("unexplained", True)


def _structured_output(case: Case) -> Account:
    return Account(
        f"requests{case.of_app} that ask for structured output started late",
        [case.took(), case.compared("The first token came after", case.features.ttft)],
        "The engine compiles a grammar for each schema that is new to it. Reuse a few fixed "
        "schemas, keep changing values out of them, and give the API server more CPU.",
    )


def _unexplained(case: Case) -> Account:
    features, trait = case.features, case.where.trait
    early_ms = case.ledger.before_first_token.get("unexplained", 0 * case.lost_ms)
    early = 2 * early_ms[case.rows].sum() > case.lost_ms[case.rows].sum()
    stage = f"{'before' if early else 'after'} the first token"
    if case.mostly(features.incomplete):
        fix = (
            "The replicas had many requests that aren't in these records, and their prompts may "
            "be the cause. Read every gateway's records together, and look for other callers."
        )
    elif not (features.has("ttft_ms") and features.has("replica")):
        fix = (
            "Measure the time to the first token and the replica of each request: stream the "
            "calls, and put tailgate in front of the engines."
        )
    elif not early:
        fix = "Look at the engine's log and the node at those times, and at any sidecar."
    elif features.has("queue_ms") and 2 * case.median("queue_ms") < case.median(early_ms):
        fix = (
            "The engine's queue doesn't account for it, so look between tailgate and the "
            "scheduler: the network, a sidecar, and the API server's CPU (tokenising, images)."
        )
    else:
        fix = (
            "Find out what they waited for: run `tailgate check` for the engine's flags and "
            "metrics, or import vLLM's spans. Then look at the network and any sidecar."
        )
    lost = f"About {duration(case.median(case.lost_ms))} was lost {stage}."
    return Account(
        f"requests{f' with {trait}' if trait else ''}{case.of_app}{case.on_replica} were slower "
        "than their tokens explain, and no measured sign says why",
        [*case.stages(), lost if case.mostly(features.streamed) else None],
        fix,
    )


CAUSES = (
    Cause("structured_output", "prefill", _structured_output, locate_by=CALLERS),
    Cause("unexplained", "unknown", _unexplained, ("replica", *CALLERS, *TRAITS)),
)
