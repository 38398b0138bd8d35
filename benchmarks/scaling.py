"""Whether the gateway's cost is linear in prompt bytes, and flat in streams, replicas and records.

Exits 1 if a target is missed, and 2 if a run was broken.
"""

import argparse
import asyncio
import contextlib
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import results
from benchmarks.gaps import all_flowing
from benchmarks.large_store import cut_back, last_row, store_in
from benchmarks.processes import BrokenRun
from benchmarks.routes import TAILGATE
from benchmarks.scenarios import warm_up, with_cpu_us
from benchmarks.stack import Stack

FLAT_UP_TO = 1.25  # times the cost, at ten times the size
LINEAR_UP_TO = 1.5  # times the cost of a further byte, above the middle size against below it
REQUESTS_BY_BYTES = {2_000: 200, 40_000: 200, 400_000: 100, 4_000_000: 20}
_MESSAGE_BYTES = 2000
_IDLE_S = 3
_RUN_WITHIN_S = 300


def judge_flat(small, large):
    """Each run's pair is compared, as the machine's speed drifts between runs."""
    ratio = median(after / before for before, after in zip(small, large, strict=True))
    return results.target(f"at most {FLAT_UP_TO}x", ratio, ratio <= FLAT_UP_TO)


def judge_linear(cpu_by_bytes):
    least, *_, middle, most = cpu_by_bytes
    cpu = {size: median(runs) for size, runs in cpu_by_bytes.items()}
    below = (cpu[middle] - cpu[least]) / (middle - least)
    above = (cpu[most] - cpu[middle]) / (most - middle)
    if below <= 0:
        raise BrokenRun("larger prompts cost no more than small ones, which can only be noise")
    return results.target(f"at most {LINEAR_UP_TO}x", above / below, above / below <= LINEAR_UP_TO)


async def note_idle_cost(gateways):
    """What they use with no request coming or going, which `net_cpu_us` leaves out."""
    await warm_up(gateways)
    used = await asyncio.gather(*(gateway.cores_used(_IDLE_S) for gateway in gateways))
    for gateway, cores in zip(gateways, used, strict=True):
        gateway.idle_cores = cores


async def net_cpu_us(gateway, **load):
    replies, cpu_us = await with_cpu_us(gateway, gateway.idle_cores, **load)
    return cpu_us / (len(replies) * load["tokens"])


per_token = partial(net_cpu_us, connections=100, requests_each=1, tokens=80)
per_request = partial(net_cpu_us, connections=10, requests_each=100, tokens=1)


async def in_turns(measure, sides, runs):
    """Each side's values. The order alternates."""
    values = {side: [] for side in sides}
    for run in range(runs):
        for side in sides[:: -1 if run % 2 else 1]:
            values[side].append(await measure(side))
    return list(values.values())


@contextlib.asynccontextmanager
async def holding(gateway, streams):
    """Streams that outlast the measurement."""
    async with gateway.connections(streams) as opened:
        held = asyncio.gather(*(gateway.stream(connection, 100_000) for connection in opened))
        try:
            await all_flowing(opened)
            yield opened
            if any(not each.is_open or each.reply.ended_at for each in opened):
                raise BrokenRun("a stream that should have stayed open ended")
        finally:
            held.cancel()
            await asyncio.gather(held, return_exceptions=True)


async def per_held_token(side):
    def spent_s_and_tokens():
        spent_s = gateway.proxy.cpu_s() - gateway.idle_cores * time.perf_counter()
        return spent_s, sum(len(connection.reply.pieces) for connection in opened)

    gateway, opened = side
    spent_before, tokens_before = spent_s_and_tokens()
    await asyncio.sleep(2)
    spent_s, tokens = spent_s_and_tokens()
    return (spent_s - spent_before) * 1e6 / (tokens - tokens_before)


async def streams(stack, options):
    def start(processes, token_ms):
        urls = processes.replay(5, token_ms)
        return [processes.route(TAILGATE, urls) for _ in range(2)]

    name = "100 and 1,000 streams"
    with Stack() as apart:
        few, many = start(apart, token_ms=100)
        await note_idle_cost([few, many])
        async with holding(few, 100) as of_few, holding(many, 1000) as of_many:
            sides = [(few, tuple(of_few)), (many, tuple(of_many))]
            yield name, "token", *await in_turns(per_held_token, sides, options.runs)
    few, many = start(stack, token_ms=1000)
    async with holding(few, 100), holding(many, 1000):
        await note_idle_cost([few, many])  # which then includes the streams' tokens
        yield name, "request", *await in_turns(per_request, [few, many], options.runs)


async def per_token_and_request(name, gateways, runs):
    await note_idle_cost(gateways)
    for unit, measure in (("token", per_token), ("request", per_request)):
        yield name, unit, *await in_turns(measure, gateways, runs)


async def replicas(stack, options):
    # In step, or the larger fleet would only be woken more often for the same tokens.
    urls = stack.replay(5, 25, replicas=110, in_step=True)
    few, many = gateways = [stack.route(TAILGATE, urls[:10]), stack.route(TAILGATE, urls[10:])]
    async for measured in per_token_and_request("10 and 100 replicas", gateways, options.runs):
        yield measured
    each = (many.idle_cores - few.idle_cores) / 90
    yield (
        f"Left out above: idle, the gateway uses {few.idle_cores:.1%} of a core with 10 replicas "
        f"and {many.idle_cores:.1%} with 100. Polling costs {each * 1e6:.0f} µs a second a replica."
    )


async def records(stack, options):
    sizes = (options.records // 10, options.records)
    stores = [store_in(options.keep or stack.folder, size) for size in sizes]
    for store in stores:
        stack.callback(cut_back, store, last_row(store))
    urls = stack.replay(5, 25)
    gateways = [stack.route(TAILGATE, urls, store=store) for store in stores]
    name = "{:,} and {:,} records".format(*sizes)
    async for measured in per_token_and_request(name, gateways, options.runs):
        yield measured


async def prompt_bytes(stack, runs):
    """For one long message and for many short ones, each size's CPU per request."""

    async def measure(side):
        size, turns = side
        each = REQUESTS_BY_BYTES[size] // 2
        request = {"tokens": 1, "prompt_bytes": size, "turns": turns}
        return await net_cpu_us(gateway, connections=2, requests_each=each, **request)

    gateway = stack.route(TAILGATE, stack.replay(1, 1))
    await note_idle_cost([gateway])
    for shape, is_split in (("One message", False), ("Messages of 2 kB", True)):
        sides = [(size, size // _MESSAGE_BYTES if is_split else 1) for size in REQUESTS_BY_BYTES]
        yield shape, dict(zip(REQUESTS_BY_BYTES, await in_turns(measure, sides, runs), strict=True))


FLAT = {"streams": streams, "replicas": replicas, "records": records}


async def show_linear(options):
    results.progress("bytes")
    rows, targets = [], []
    with Stack() as stack:
        async for shape, cpu in prompt_bytes(stack, options.runs):
            targets.append(judge_linear(cpu))
            cells = map(results.median_and_range, cpu.values())
            rows.append([shape, *cells, results.verdict(targets[-1])])
    sizes = (f"{size // 1000:,} kB" for size in REQUESTS_BY_BYTES)
    results.print_table(["CPU per request (µs)", *sizes, "A further byte, above 400 kB"], rows)
    print()
    return targets


async def show_flat(names, options):
    rows, notes, targets = [], [], []
    for name in names:
        results.progress(name)
        with Stack() as stack:
            async for measured in FLAT[name](stack, options):
                if isinstance(measured, str):
                    notes.append(measured)
                    continue
                sizes, unit, *sides = measured
                targets.append(judge_flat(*sides))
                cells = map(results.median_and_range, sides)
                rows.append([sizes, unit, *cells, results.verdict(targets[-1])])
    results.print_table(["Sizes", "CPU per", "Smaller (µs)", "Larger (µs)", "Ratio"], rows)
    print("", *notes, sep="\n")
    return targets


async def benchmark(options):
    results.print_machine(results.machine())
    chosen, targets = options.only or ("bytes", *FLAT), []
    async with asyncio.timeout(_RUN_WITHIN_S * options.runs + options.records / 1000):
        if "bytes" in chosen:
            targets += await show_linear(options)
        if flat := [name for name in FLAT if name in chosen]:
            targets += await show_flat(flat, options)
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("bytes", *FLAT), action="append", help="may be repeated")
    parser.add_argument("--runs", type=int, default=3, help="of each load (default: 3)")
    parser.add_argument("--records", type=int, default=1_000_000, help="in the larger store")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse the stores")
    options = parser.parse_args()
    if options.runs < 1 or options.records < 10_000:
        parser.error("needs at least one run and 10,000 records")
    return results.exit_status(benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
