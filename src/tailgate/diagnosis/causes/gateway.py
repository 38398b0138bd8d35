"""Time lost in the gateway or towards the client: its own lag, slow readers and buffers."""

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.case import CALLERS, Account, Case, Cause
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.ledger import Ledger, Stage
from tailgate.diagnosis.statistics import Flags, known, moving_mean
from tailgate.diagnosis.words import duration

_TURNS_TO_FIRST_TOKEN = 3  # of the event loop: to connect, to send, and to read
_SPELL = 100  # requests in a row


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
    ledger.strike("gateway_overload", 1.0 * (starved & (moving_mean(1.0 * starved, _SPELL) >= 0.5)))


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
    ledger.strike_first_tokens("buffering", features.bunched)


def _overload(case: Case) -> Account:
    refused = int(case.features.failed[case.rows].sum())
    piled_up = case.mostly(_starved(case.features))
    return Account(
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


def _slow_client(case: Case) -> Account:
    upload, blocked = np.nan_to_num([case.median("upload_ms"), case.median("client_blocked_ms")])
    if upload > blocked:
        return Account(
            f"clients{case.of_app} were slow to send their requests",
            [case.took(), case.compared("The upload took", "upload_ms")],
            "Check the network between those clients and the gateway, and send smaller bodies: "
            "scale images down, and keep only the last turns of a conversation.",
        )
    return Account(
        f"clients{case.of_app} read the answer more slowly than it was written",
        [case.took(), case.compared("The client held the stream up for", "client_blocked_ms")],
        "Read the stream in a tight loop and do the work for each token elsewhere. Check for a "
        "slow link or proxy on the client's side. timeouts.client cuts one that reads nothing.",
    )


def _buffering(case: Case) -> Account:
    features = case.features
    per_read = case.median(features.output / known(features.number("reads"), 1).clip(1))
    return Account(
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
    Cause("gateway_overload", "gateway", _overload, locate_by=()),
    Cause("slow_client", "gateway", _slow_client, locate_by=CALLERS),
    Cause("buffering", "gateway", _buffering, ("replica", *CALLERS)),
)
