"""Whether a trial counts, judged from the clients' clocks and the engines' metrics alone.

A call's slowness is its time over what the engine's pace gives it on an idle replica. The usual
slowness is the median of the calls that the fault could not touch. A call is hurt if it failed, or
took 1.5 times its usual time and a second more.

- A fault counts if it hurt five calls more than the untouched calls' rate predicts, or if ten or
  more exposed calls took, in the median, 1.25 times as long, or twice as long to their first token.
- A healthy run counts if no call failed, under 2% took twice their usual time and a second more,
  nothing was preempted, and no engine had calls waiting at two readings in a row.
- Neither counts if the host held up the sender for 0.3 s, since it may have held up an engine too.
"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.results import percentile
from benchmarks.vllm.engines import BUILDS

_FEWEST_HURT = 5
_FEWEST_FOR_MEDIAN = 10
_HOST_LAG_S = 0.3
_FULL_MEMORY = 0.9


@dataclass
class Outcome:
    """One call, as its client saw it."""

    at_s: float
    app: str
    replica: str | None
    marked: bool  # for a faulty proxy
    ok: bool
    first_s: float | None
    total_s: float
    alone_first_s: float
    alone_total_s: float

    def is_hurt(self, usual_slowness, times):
        usual_s = usual_slowness * self.alone_total_s
        return not self.ok or self.total_s >= max(times * usual_s, usual_s + 1)


def summary_of_engines(readings):
    """`readings` has a list over time for each replica."""
    every = [reading for replica in readings for reading in replica]
    return {
        "preemptions": sum(one[-1]["preemptions"] - one[0]["preemptions"] for one in readings),
        "queued": any(a["waiting"] and b["waiting"] for one in readings for a, b in pairwise(one)),
        **{
            f"most_{signal}": max(reading[signal] for reading in every)
            for signal in ("running", "waiting", "kv_usage")
        },
    }


def true_causes(trial, engines):
    """An overload may also be called by the ceiling that it ran into."""
    causes = list(trial.fault.causes)
    if trial.staged in ("fleet_overload", "replica_overload", "kv_pressure"):
        causes += ["slot_limit"] * (engines["most_running"] >= BUILDS[trial.build].slots)
        causes += ["kv_pressure"] * (engines["most_kv_usage"] >= _FULL_MEMORY)
        causes += ["preemption"] * (engines["preemptions"] > 0)
    return list(dict.fromkeys(causes))


def judge(trial, fault, place, outcomes, engines, host_lag_s):
    """The figures that decide, with `counts`."""
    harm = _harm(trial, fault, place, outcomes) if fault else _health(outcomes, engines)
    served_ms = [1000 * outcome.total_s for outcome in outcomes if outcome.ok]
    return {
        **harm,
        "counts": harm["counts"] and host_lag_s < _HOST_LAG_S,
        "host_lag_s": host_lag_s,
        "requests": len(outcomes),
        "failed": len(outcomes) - len(served_ms),
        **{f"p{percent}_ms": percentile(served_ms, percent) for percent in (50, 95, 99)},
    }


def _health(outcomes, engines):
    usual = _slowness(outcomes)
    hurt = sum(outcome.is_hurt(usual, times=2) for outcome in outcomes)
    calm = not engines["preemptions"] and not engines["queued"]
    all_ok = all(outcome.ok for outcome in outcomes)
    return {"hurt": hurt, "counts": calm and all_ok and hurt < 0.02 * len(outcomes)}


def _harm(trial, fault, place, outcomes):
    def is_exposed(outcome):
        if outcome.at_s >= fault.end_s or outcome.at_s + outcome.total_s <= fault.onset_s:
            return False
        if trial.staged in ("cache_miss", "slow_client"):
            return outcome.app == fault.app
        if trial.staged == "retry":  # the client sees only who served it in the end
            return outcome.marked
        return fault.replica is None or outcome.replica == place["replica"]

    exposed = [outcome for outcome in outcomes if is_exposed(outcome)]
    before = [outcome for outcome in outcomes if outcome.at_s + outcome.total_s < fault.onset_s]
    untouched = before
    if len(before) < _FEWEST_FOR_MEDIAN:
        untouched = [outcome for outcome in outcomes if not is_exposed(outcome)]
    usual = _slowness(untouched)
    hurt = sum(outcome.is_hurt(usual, times=1.5) for outcome in exposed)
    by_chance = sum(outcome.is_hurt(usual, times=1.5) for outcome in untouched) / len(untouched)
    slower = _slowness(exposed) / usual
    later = _lateness(exposed) / _lateness(untouched)
    widely = len(exposed) >= _FEWEST_FOR_MEDIAN and (slower >= 1.25 or later >= 2)
    return {
        "exposed": len(exposed),
        "hurt": hurt,
        "times_slower": slower,
        "times_later": later,
        "counts": widely or hurt - by_chance * len(exposed) >= _FEWEST_HURT,
    }


def _slowness(outcomes):
    return median([one.total_s / one.alone_total_s for one in outcomes if one.ok] or [1])


def _lateness(outcomes):
    return median([one.first_s / one.alone_first_s for one in outcomes if one.first_s] or [1])
