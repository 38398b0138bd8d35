"""A small simulated fleet whose truth is known, and what a gateway records of it."""

from dataclasses import replace
from functools import cache
from random import Random

from benchmarks.plan.simulated import records_of
from benchmarks.vllm.traffic import App, app_calls, arrivals
from tailgate.sim import EngineConfig
from tailgate.store.records import RecordStore

ENGINE = EngineConfig(
    ttft_ms=30, tpot_ms=20, batch_ms=0.3, context_ms=0.3, prefill_ms=200, block_size=32
)
APPS = (
    App("chat", 2, 500, 80, 30, follow_ups=0.6),
    App("search", 1, 200, 1200, 20),
)


@cache
def calls():
    random = Random(7)
    return tuple(app_calls(random, APPS, arrivals(random, 6, 0, 25)))


@cache
def recorded(replicas=3, traffic=1, without=None, first=None, **engine):
    kept = [call for call in calls()[:first] if call.app != without]
    return tuple(records_of(kept, replace(ENGINE, **engine), replicas, traffic))


def stored(folder, records):
    RecordStore(path := str(folder / "tailgate.db")).add(list(records))
    return path
