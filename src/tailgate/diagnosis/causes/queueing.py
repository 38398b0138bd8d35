"""Requests that waited for a slot: in the gateway's queue, or in the engine's."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Rows, known, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import Coverage
from tailgate.diagnosis.words import duration

_MODE_LIMIT = 4


def waited_here(scene: Scene) -> Flags:
    refused = pl.col("error_reason").is_in(("queue_full", "queue_timeout"))
    return scene.delays.shows(Symptom.WAIT) | scene.requests.flags(refused)[scene.delays.rows]


def mark_admission(scene: Scene, marks: Marks) -> None:
    waited = marks.open & waited_here(scene)
    if waited.any():
        is_engines = _limit_is_the_engines(scene, scene.delays.rows[waited])
        marks.mark(waited, Cause.SLOT_LIMIT if is_engines else Cause.GATEWAY_QUEUE)


def _limit_is_the_engines(scene: Scene, rows: Rows) -> bool:
    """The gateway takes over an engine's fixed slots as its limit, so that their queue shows."""
    requests = scene.requests
    limit = typical(requests.number("limit")[rows])
    if limit == _MODE_LIMIT and requests.commonest("mode", rows)[0] != "throughput":
        return False
    stated = mostly(requests.on_llama_cpp[rows])
    found = {event.reason for event in scene.events if event.kind == "slots_detected"}
    return stated or f"{limit:.0f}" in found or engine_slots(scene) == limit


def engine_slots(scene: Scene) -> float | None:
    """The number that the engine's gauges show running whenever others wait, if there is one."""
    requests = scene.requests
    running, waiting = requests.number("engine_running"), requests.number("engine_waiting") > 0
    most = np.zeros(requests.replicas + 1)
    np.maximum.at(most, requests.replica, known(running))
    at_most = (running == most[requests.replica])[waiting] & (running[waiting] > 0)
    return (
        typical(running[waiting][at_most]) if waiting.sum() >= 3 and mostly(at_most, 0.6) else None
    )


def gauges_show_waiting(scene: Scene, late: Rows) -> bool:
    """By the scrapes that fell within these waits. Short waits have only their own maximum."""
    requests, delays = scene.requests, scene.delays
    waiting = requests.number("engine_waiting")
    scraped = requests.sent - known(requests.number("signals_age_ms"))
    waits = Coverage(scene.replica[late], delays.since[late], delays.until[late])
    within = (waits.at(requests.replica, scraped) > 0) & ~np.isnan(waiting)
    if within.sum() >= 10 and requests.has("signals_age_ms"):
        return mostly(waiting[within] > 0, 0.4)
    most = np.fmax(requests.number("engine_waiting_max"), waiting)
    usual = float(np.mean(most[scene.on_time] > 0)) if len(scene.on_time) else 0
    return mostly(most[delays.rows[late]] > 0, max(0.4, min(0.9, 1.5 * usual)))


def slots_seen(scene: Scene, late: Rows) -> float | None:
    """The same from our own times: all through these waits, the most that ever ran were running."""
    delays, requests, crowding = scene.delays, scene.requests, scene.crowding
    if not (requests.has("replica") and requests.has("ttft_ms")):
        return None
    running = crowding.running.mean(scene.replica[late], delays.since[late], delays.until[late])
    rows = np.concatenate((scene.on_time, delays.rows[late]))
    others = crowding.running.at(requests.replica[rows], crowding.first_token[rows]) - 1
    slots = round(typical(others, 0.95)) + 1
    full = np.abs(running - slots) <= 0.15 * slots
    roomier = typical(others[: len(scene.on_time)], 0.3, 0) < typical(running) - 0.05 * slots
    return slots if len(late) >= 3 and mostly(full, 0.65) and roomier else None


def gateway_queue(case: Case) -> Account:
    requests = case.scene.requests
    limit, mode = case.median("limit"), requests.commonest("mode", case.rows)[0]
    refused = int(requests.failed[case.rows].sum())
    setting = f"routing.mode was {mode}" if mode else None
    if setting and not np.isnan(limit):
        setting += f", with a limit of {limit:.0f} on each replica"
    if mode in ("latency", "hybrid") and limit <= _MODE_LIMIT:
        raise_it = f"Set routing.mode: {'hybrid' if mode == 'latency' else 'throughput'}"
    else:
        raise_it = "Raise routing.max_concurrency"
    return Account(
        "requests waited in tailgate's own queue",
        [
            f"{case.many} waited {duration(case.part(Symptom.WAIT))} for a slot.",
            setting and f"{setting}.",
            f"{refused:,} were turned away." if refused else None,
            case.compared("KV use on the replica was", "kv_usage", ".0%"),
        ],
        f"{raise_it}, so that more requests run at once, each a little slower. If the engines are "
        "full, add replicas. Send work that can wait with x-tailgate-class: batch.",
    )


def slot_limit(case: Case) -> Account:
    scene = case.scene
    late = case.delayed[scene.delays.shows(Symptom.LATE, Symptom.WHOLE)[case.delayed]]
    slots = engine_slots(scene) or (len(late) and slots_seen(scene, late)) or case.median("limit")
    taken = "all slots" if np.isnan(slots) else f"all {slots:.0f} slots"
    waited = case.part(Symptom.WAIT, Symptom.LATE, Symptom.WHOLE)
    return Account(
        f"requests waited for a slot in the engine{case.on_replica}",
        [
            f"{case.many} waited {duration(waited)} while {taken} of a replica were taken.",
            case.compared("KV use peaked at only", "kv_usage_max", ".0%"),
            "The slots are inferred from the requests' times, and KV use is unknown."
            if case.inferred
            else None,
        ],
        f"Raise the engine's {case.slots_flag}, and routing.max_concurrency if it is set, as far "
        "as memory allows. Otherwise add replicas.",
    )
