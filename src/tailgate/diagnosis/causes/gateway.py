"""Time lost in the gateway or towards the client: its own lag, slow readers and buffers."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import known, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.words import duration


def mark_overload(scene: Scene, marks: Marks) -> None:
    delays, lag = scene.delays, known(scene.of_delayed("loop_lag_ms"))
    usual = typical(scene.requests.number("loop_lag_ms")[scene.on_time], 0.5, 0)
    # Only the worst lag is recorded, and a request meets it at every turn of the loop.
    explains = (lag >= 0.5 * delays.size) | ((lag >= 0.15 * delays.size) & (lag >= 5 * usual))
    longest_gap = known(scene.of_delayed("max_gap_ms"))
    makes_gaps = (lag >= 0.6 * longest_gap) & (lag >= 4 * scene.expected.pace[delays.rows])
    makes_gaps &= delays.shows(Symptom.GAP, Symptom.PACE, Symptom.BUNCHED) & (longest_gap > 0)
    # Tokens that wait for the gateway pile up. Those that come slowly, one by one, didn't wait.
    one_by_one = scene.of_delayed("chunks") < 1.5 * scene.of_delayed("reads")
    slow_anyway = delays.shows(Symptom.PACE) & one_by_one & (lag < 0.5 * delays.size)
    lagged = (
        (explains | makes_gaps) & ~slow_anyway & (lag >= 20) & ~scene.requests.failed[delays.rows]
    )
    out_of_memory = scene.requests.flags(pl.col("error_reason") == "buffer_full")[delays.rows]
    own = delays.shows(Symptom.OWN) & (delays.size > 0) & scene.requests.ok[delays.rows]
    marks.mark(lagged | own | out_of_memory | delays.starved[delays.rows], Cause.GATEWAY_OVERLOAD)


def mark_client_side(scene: Scene, marks: Marks) -> None:
    marks.mark(scene.delays.shows(Symptom.CLIENT), Cause.SLOW_CLIENT)
    marks.mark(scene.delays.shows(Symptom.BUNCHED), Cause.BUFFERING)


def overload(case: Case) -> Account:
    piled_up = mostly(case.scene.delays.starved[case.rows])
    return Account(
        "tailgate itself fell behind",
        [
            f"The tokens of {case.many} piled up while they waited to be read."
            if piled_up
            else case.took(),
            case.compared("Its event loop lagged by", "loop_lag_ms"),
            case.compared("Its own work on a request took", "gateway_ms"),
            "While it lags, the times it measures for replicas are too long.",
        ],
        "Run more gateway pods, and give each a whole CPU core with no CPU limit that throttles "
        "it. Very large request bodies also hold the loop up: see limits.body.",
    )


def slow_client(case: Case) -> Account:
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


def buffering(case: Case) -> Account:
    requests = case.scene.requests
    per_read = case.median(requests.output / requests.number("reads").clip(1))
    return Account(
        f"something between the engine and tailgate held tokens back{case.on_replica}",
        [
            f"{case.many} got {per_read:.0f} tokens in each read.",
            f"The first came after {duration(case.median(requests.ttft))} where "
            f"{duration(case.median(case.scene.delays.expected_ttft))} was expected, though the "
            "total time was about normal.",
        ],
        "Turn off response buffering and compression in the proxy or sidecar in front of the "
        "engine (nginx: proxy_buffering off), and check vLLM's --stream-interval.",
    )
