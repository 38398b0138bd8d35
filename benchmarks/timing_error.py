"""The records' times against the simulator's truth, and what the report says past saturation.

The gateway has a core to itself. It gets a load that takes half of it, and then the same load under
a CPU limit of a fifth. Needs Linux and two cores.
"""

import asyncio
import json
import os
from dataclasses import dataclass

from benchmarks.processes import BrokenRun, fetch, query, report_on
from benchmarks.replay_engine import MODEL
from benchmarks.results import percentile, print_table, progress, target
from benchmarks.routes import TAILGATE, Stack
from benchmarks.throttle import throttled
from tailgate.sim.request import word

TTFT_WITHIN_MS, TTFT_WITHIN_SHARE, TPOT_WITHIN_SHARE = 2, 0.02, 0.01
HALF_CORE, LIMIT_CORES = (0.45, 0.6), 0.2
REPLICAS = 16
ANSWER_TOKENS = (50, 200)
_FIRST_RATE, _MOST_RATE_STEP, _RATE_STEPS, _STEP_S = 60, 1.7, 5, 6
_OUR_OWN_CAUSES = ("gateway_overload", "gateway_queue")


@dataclass
class Timing:
    """One request's, in milliseconds."""

    ttft: float
    upstream_ttft: float
    tpot: float
    true_ttft: float
    true_tpot: float


def add_arguments(parser):
    parser.add_argument("--seconds", type=float, default=20, help="of each load (default: 20)")
    parser.add_argument("--rate", type=float, help="requests a second, in place of searching")


async def run(options):
    *others, core = sorted(os.sched_getaffinity(0))
    if not others:
        raise BrokenRun("it needs two cores")
    os.sched_setaffinity(0, others)
    with Stack() as stack:
        _, urls = await stack.simulate("--model", MODEL, replicas=REPLICAS)
        gateway = await stack.route(TAILGATE, urls)
        gateway.proxy.pin({core})
        per_s = options.rate or await _rate_for_half_a_core(gateway)
        cores = {"half": await _load(gateway, per_s, options.seconds, "half")}
        async with throttled(stack, gateway.proxy, LIMIT_CORES):
            cores["limit"] = await _load(gateway, per_s, options.seconds, "limit")
        await gateway.proxy.stop()
        timings = {run: await _timings(gateway, urls, run) for run in cores}
        blamed = judge_report(report_on(gateway.store, "--run", "limit"))
    if not options.rate and not HALF_CORE[0] <= cores["half"] <= HALF_CORE[1]:
        raise BrokenRun(f"the load took {cores['half']:.2f} of a core, not half")
    half, limit = map(judge_timings, timings.values())
    rows = [["Share of a core used", *cores.values()], ["Requests", *map(len, timings.values())]]
    rows += [[name, half[name]["value"], limit[name]["value"]] for name in half]
    print_table([f"At {per_s:.0f} requests a second", "Half a core", "A CPU limit"], rows)
    return [*half.values(), blamed]


async def _rate_for_half_a_core(gateway):
    per_s, aim = _FIRST_RATE, sum(HALF_CORE) / 2
    for _ in range(_RATE_STEPS):
        cores = await _load(gateway, per_s, _STEP_S, "search")
        progress(f"{per_s:.0f} requests a second take {cores:.2f} of a core")
        per_s *= min(_MOST_RATE_STEP, aim / cores)
    return per_s


async def _load(gateway, per_s, seconds, run):
    """The share of a core that the gateway used in the second half, when the load was level."""
    sending = asyncio.create_task(gateway.open_loop(per_s, seconds, run, ANSWER_TOKENS))
    await asyncio.sleep(seconds / 2)
    cores = await gateway.cores_used(seconds / 2)
    for reply in await sending:
        if b"gateway_overloaded" not in b"".join(reply.pieces):
            reply.verify(lambda _, tokens: "".join(map(word, range(tokens))))
    return cores


async def _timings(gateway, urls, run):
    columns = "upstream_request_id, replica, ttft_ms, upstream_ttft_ms, tpot_ms"
    sql = f"SELECT {columns} FROM records WHERE run = ? AND outcome != 'rejected'"
    timings = []
    for answer_id, replica, *recorded in query(gateway.store, sql, run):
        port = urls[int(replica.removeprefix("r"))].rpartition(":")[2]
        truth = json.loads(
            await fetch(port, f"/sim/requests/{answer_id.removeprefix('chatcmpl-')}")
        )
        first_s = truth["ttft_s"] + truth["first_token_late_s"]
        last_s = truth["total_s"] + truth["last_token_late_s"]
        per_token_s = (last_s - first_s) / (truth["generated_tokens"] - 1)
        timings.append(Timing(*recorded, first_s * 1000, per_token_s * 1000))
    if not timings:
        raise BrokenRun(f"the run {run} left no records")
    return timings


def judge_timings(timings):
    def p99(values):
        return percentile(values, 99)

    def allowed_ms(true_ms):
        return max(TTFT_WITHIN_MS, TTFT_WITHIN_SHARE * true_ms)

    true_p99 = p99(t.true_ttft for t in timings)
    of_p99 = abs(p99(t.ttft for t in timings) - true_p99)
    each = p99(abs(t.upstream_ttft - t.true_ttft) for t in timings)
    of_allowed = p99(abs(t.upstream_ttft - t.true_ttft) / allowed_ms(t.true_ttft) for t in timings)
    tpot = p99(abs(t.tpot / t.true_tpot - 1) for t in timings)
    close = f"within {TTFT_WITHIN_MS} ms or {TTFT_WITHIN_SHARE:.0%}"
    errors = (
        ("Error of the P99 TTFT (ms)", close, of_p99, of_p99 <= allowed_ms(true_p99)),
        ("P99 of a request's TTFT error (ms)", close, each, of_allowed <= 1),
        (
            "P99 of a request's TPOT error (%)",
            f"within {TPOT_WITHIN_SHARE:.0%}",
            tpot * 100,
            tpot <= TPOT_WITHIN_SHARE,
        ),
    )
    return {name: target(f"{name}, {goal}", value, met) for name, goal, value, met in errors}


def judge_report(report):
    """The replicas are healthy, so any fault that isn't the gateway's is a wrong one."""
    faults = [finding for finding in report["findings"] if finding["kind"] == "system"]
    named = [
        " on ".join(filter(None, (fault["cause"], fault["where"].get("replica"))))
        for fault in faults
    ]
    met = "gateway_overload" in named and set(named) <= set(_OUR_OWN_CAUSES)
    return target("Under the limit, only the gateway is blamed", ", ".join(named) or "nothing", met)
