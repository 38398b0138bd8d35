"""Do the records tell the truth about a gateway that is past its capacity?

Requests come at random, at half, twice and four times what tailgate can relay on its share of a
core. The client's time to the first token is compared with the recorded one. vllm-router gets the
same share and the same requests.
"""

import gc

from benchmarks.processes import BrokenRun, comes_true, query
from benchmarks.results import percentile, print_table, progress, target
from benchmarks.routes import ROUTER, TAILGATE, Stack
from benchmarks.throttle import throttled

TTFT_MS, TPOT_MS, TOKENS = 200, 20, 100
LOADS = (0.5, 2, 4)
MOST_ERROR = 0.2
_FIRST_RATE_PER_CORE, _RATE_STEP, _STEP_S = 80, 1.2, 6
_KEEPS_UP_WITHIN_MS = 100  # added to the median TTFT
_MOST_PER_S = 5000
_VERIFIED_REPLIES = 20


def add_arguments(parser):
    parser.add_argument("--share", type=float, default=0.3, help="of a core, for each proxy")
    parser.add_argument("--seconds", type=float, default=20, help="of requests, at each load")
    parser.add_argument("--capacity", type=float, help="in requests a second; else it is measured")
    parser.add_argument("--loads", type=float, nargs="+", default=LOADS, help="times the capacity")
    parser.add_argument("--peers", choices=[ROUTER], nargs="*", default=[ROUTER])


async def run(options):
    rows, targets, capacity = [], [], options.capacity
    gc.disable()  # a collection would pause the client, and be taken for the gateway's delay
    for name in (TAILGATE, *options.peers):
        with Stack() as stack:
            route = await stack.route(name, await stack.replay(TTFT_MS, TPOT_MS))
            if capacity is None:
                async with throttled(stack, route.proxy, options.share):
                    capacity = await _capacity_of(route, options.share)
            for load in options.loads:
                progress(f"{name}: {load * capacity:.0f} requests a second")
                async with throttled(stack, route.proxy, options.share):
                    seen = await _send(route, load * capacity, options.seconds, f"load-{load}")
                rows.append(row := {"route": name, "load": f"{load}x", **seen})
                if name == TAILGATE:
                    targets += _judge(
                        load, row, await _recorded(route, f"load-{load}", row["sent"])
                    )
    print(f"Capacity on {options.share} of a core: {capacity:.0f} a second. Times are in ms.\n")
    print_table(rows[0], [[row.get(column, "") for column in rows[0]] for row in rows])
    return targets


async def _capacity_of(route, share):
    """The highest rate, rising in steps, at which the median request is hardly delayed."""
    kept_up, per_s = None, _FIRST_RATE_PER_CORE * share
    while per_s < _MOST_PER_S:
        seen = await _send(route, per_s, _STEP_S, "capacity")
        progress(f"{per_s:.0f} requests a second: median TTFT {seen['P50']:.0f} ms")
        if seen["served"] < seen["sent"] or seen["P50"] > TTFT_MS + _KEEPS_UP_WITHIN_MS:
            break
        kept_up, per_s = per_s, per_s * _RATE_STEP
    if kept_up is None:
        raise BrokenRun(f"{per_s:.0f} requests a second were too many; pass a larger --share")
    return kept_up


async def _send(route, per_s, seconds, run):
    """What the clients saw. Each opens a connection of its own, and its times include that."""
    replies = await route.open_loop(per_s, seconds, run, (TOKENS, TOKENS), keep_alive=False)
    if not (served := [reply for reply in replies if reply.is_served]):
        raise BrokenRun("no request was served")
    for reply in served[:: len(served) // _VERIFIED_REPLIES + 1]:
        reply.verify()
    late = [reply for reply in replies[len(replies) // 2 :] if reply.is_served]
    paces_ms = [(reply.ended_at - reply.read_at[0]) * 1000 / (TOKENS - 1) for reply in late]
    return {
        "sent": len(replies),
        "served": len(served),
        "503": sum(reply.status == 503 for reply in replies),
        **{f"P{p}": percentile((reply.ttft_ms for reply in served), p) for p in (50, 99)},
        "TPOT P99, second half": percentile(paces_ms, 99) if late else "",
    }


async def _recorded(gateway, run, count):
    sql = "SELECT outcome, error_reason, ttft_ms FROM records WHERE run = ?"
    await comes_true(lambda: len(query(gateway.store, sql, run)) >= count)
    return query(gateway.store, sql, run)


def _judge(load, row, records):
    """Also adds the recorded percentiles to the row."""
    ttft = [ttft_ms for outcome, _, ttft_ms in records if outcome == "ok"]
    refused = sum(reason == "gateway_overloaded" for _, reason, _ in records)
    unrecorded = abs(row["sent"] - len(records)) + abs(row["503"] - refused)
    yield target(f"{load}x: requests without their record", unrecorded, not unrecorded)
    if load < 1:
        yield target(f"{load}x: refused", refused, not refused)
    for percent in (50, 99):
        row[f"recorded P{percent}"] = ours = percentile(ttft, percent)
        error = ours / row[f"P{percent}"] - 1
        goal = f"{load}x: recorded P{percent} off by at most {MOST_ERROR:.0%}"
        yield target(goal, f"{error:+.1%}", abs(error) <= MOST_ERROR)
