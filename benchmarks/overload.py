"""Do the records tell the truth about a gateway that is past its capacity?

Requests come at random, at half, twice and four times what tailgate can relay on its share of a
core. The client's time to the first token is compared with the recorded one. vllm-router gets the
same share and the same requests.
"""

import argparse
import asyncio
import gc
import shutil
import sys
import time
from random import Random

from benchmarks import results
from benchmarks.client import Connection
from benchmarks.peers import ROUTER
from benchmarks.processes import BrokenRun
from benchmarks.results import figure, percentile
from benchmarks.routes import TAILGATE
from benchmarks.stack import Stack
from benchmarks.throttle import throttled

TTFT_MS, TPOT_MS, TOKENS = 200, 20, 100
LOADS = (0.5, 2, 4)
MOST_ERROR = 0.2
_FIRST_RATE_PER_CORE, _RATE_STEP, _STEP_S = 80, 1.2, 6
_KEEPS_UP_WITHIN_MS = 100  # added to the median TTFT
_MOST_PER_S = 5000
_GIVE_UP_S = 30
_STORED_WITHIN_S = 30


async def send(route, per_s, seconds, run, keep_alive):
    """The replies in the order of sending. None stands for a request that got no whole answer."""
    idle, requests, random = [], [], Random(0)

    async def ask():
        began, connection = time.perf_counter(), None
        try:
            async with asyncio.timeout(_GIVE_UP_S):
                connection = idle.pop() if idle else await Connection.open(route.port)
                label = f"x-tailgate-run: {run}\r\n"
                reply = await route.stream(connection, TOKENS, label)
        except (BrokenRun, OSError):
            reply = None
        else:
            reply.sent_at = began  # a client waits for its connection too
        if reply and keep_alive:
            idle.append(connection)
        elif connection:
            connection.close()
        return reply

    due = time.perf_counter()
    end = due + seconds
    while (due := due + random.expovariate(per_s)) < end:
        if (left_s := due - time.perf_counter()) > 0:
            await asyncio.sleep(left_s)
        requests.append(asyncio.create_task(ask()))
    replies = await asyncio.gather(*requests)
    for connection in idle:
        connection.close()
    return replies


def served(replies):
    return [reply for reply in replies if reply and reply.status == 200 and reply.read_at]


async def capacity_of(route, options):
    """The highest rate, rising in steps, at which the median request is hardly delayed."""
    kept_up, per_s = None, _FIRST_RATE_PER_CORE * options.share
    while per_s < _MOST_PER_S:
        replies = await send(route, per_s, _STEP_S, "capacity", options.keep_alive)
        seen = as_clients_saw_it(replies)
        results.progress(f"{per_s:.0f} requests a second: median TTFT {seen['P50']:.0f} ms")
        if seen["served"] < seen["sent"] or seen["P50"] > TTFT_MS + _KEEPS_UP_WITHIN_MS:
            break
        kept_up, per_s = per_s, per_s * _RATE_STEP
    if kept_up is None:
        raise BrokenRun(f"{per_s:.0f} requests a second were too many; pass a larger --share")
    return kept_up


async def recorded(gateway, run, count):
    deadline = time.monotonic() + _STORED_WITHIN_S
    sql = "SELECT outcome, error_reason, ttft_ms FROM records WHERE run = ?"
    while len(rows := gateway.query(sql, run)) < count and time.monotonic() < deadline:
        await asyncio.sleep(0.5)
    return rows


def as_clients_saw_it(replies):
    good, settled = served(replies), served(replies[len(replies) // 2 :])
    if not good:
        raise BrokenRun("no request was served")
    for reply in good[:: len(good) // 20 + 1]:
        reply.verify()
    ttft = [reply.ttft_ms for reply in good]
    paces = [(reply.ended_at - reply.first_token_at) * 1000 / (TOKENS - 1) for reply in settled]
    return {
        "sent": len(replies),
        "served": len(good),
        "503": sum(reply.status == 503 for reply in replies if reply),
        "P50": percentile(ttft, 50),
        "P99": percentile(ttft, 99),
        "P99, second half": percentile([r.ttft_ms for r in settled], 99) if settled else "",
        "TPOT P99, second half": percentile(paces, 99) if settled else "",
    }


def judged(load, row, records):
    ttft = [ttft_ms for outcome, _, ttft_ms in records if outcome == "ok"]
    refused = sum(reason == "gateway_overloaded" for _, reason, _ in records)
    unrecorded = abs(row["sent"] - len(records)) + abs(row["503"] - refused)
    yield results.target(f"{load}x: requests without their record", unrecorded, not unrecorded)
    if load < 1:
        yield results.target(f"{load}x: refused", refused, not refused)
    for percent in (50, 99):
        row[f"recorded P{percent}"] = ours = percentile(ttft, percent)
        error = ours / row[f"P{percent}"] - 1
        goal = f"{load}x: recorded P{percent} off by at most {MOST_ERROR:.0%}"
        yield results.target(goal, f"{error:+.1%}", abs(error) <= MOST_ERROR)


async def measure(options):
    results.print_machine(results.machine())
    names = [TAILGATE, *[ROUTER] * bool(shutil.which(ROUTER))]
    rows, targets, capacity = [], [], options.capacity
    gc.disable()  # a collection would pause the client, and be taken for the gateway's delay
    for name in names:
        with Stack() as stack:
            route = stack.route(name, stack.replay(TTFT_MS, TPOT_MS))
            if capacity is None:
                with throttled(stack, route.proxy, options.share):
                    capacity = await capacity_of(route, options)
            for load in options.loads:
                results.progress(f"{name}: {load * capacity:.0f} requests a second")
                run = f"load-{load}"
                with throttled(stack, route.proxy, options.share):
                    sending = send(route, load * capacity, options.seconds, run, options.keep_alive)
                    row = {"route": name, "load": f"{load}x", **as_clients_saw_it(await sending)}
                if name == TAILGATE:
                    targets += judged(load, row, await recorded(route, run, row["sent"]))
                rows.append(row)
    print(
        f"Capacity on {options.share} of a core: {capacity:.0f} requests a second. Times in ms.\n"
    )
    cells = [[row.get(column, "") for column in rows[0]] for row in rows]
    results.print_table(rows[0], [[c if type(c) is int else figure(c) for c in r] for r in cells])
    print("", *map(results.verdict, targets), sep="\n")
    if ROUTER not in names:
        print(f"{ROUTER} is not on the PATH, so it was left out.")
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.3, help="of a core, for each proxy")
    parser.add_argument("--seconds", type=float, default=20, help="of requests, at each load")
    parser.add_argument("--capacity", type=float, help="in requests a second; else it is measured")
    parser.add_argument("--loads", type=float, nargs="+", default=LOADS, help="times the capacity")
    parser.add_argument("--keep-alive", action="store_true", help="reuse connections")
    return results.exit_status(measure(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
