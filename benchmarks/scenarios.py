"""The loads of the overhead benchmark. Each yields (measure, route, value) for one run."""

import asyncio
import statistics
import time

from benchmarks.peers import LITELLM
from benchmarks.processes import BrokenRun
from benchmarks.routes import DIRECT

OPEN_STREAMS = 2000
# One core doesn't carry LiteLLM through the whole of a load.
LITELLM_STREAMS, LITELLM_REQUESTS_EACH = 10, 10


async def drive(route, connections, requests_each, **request):
    async def one_after_another(connection):
        return [await route.stream(connection, **request) for _ in range(requests_each)]

    async with route.connections(connections) as opened:
        batches = await asyncio.gather(*map(one_after_another, opened))
    return [reply for batch in batches for reply in batch]


async def with_cpu_us(route, idle_cores=0, **load):
    def spent_s():
        return route.proxy.cpu_s() - idle_cores * time.perf_counter() if route.proxy else 0

    before = spent_s()
    replies = await drive(route, **load)
    await route.settle()
    cpu_us = (spent_s() - before) * 1e6
    for reply in replies:
        reply.verify()
    return replies, cpu_us


async def warm_up(routes):
    for route in routes:
        await with_cpu_us(route, connections=50, requests_each=1, tokens=1)


async def busy_streams(routes, tokens=200):
    for route in routes:
        streams = LITELLM_STREAMS if route.name == LITELLM else 100
        replies, cpu_us = await with_cpu_us(
            route, connections=streams, requests_each=1, tokens=tokens
        )
        yield "stream_s", route, statistics.median(r.ended_at - r.sent_at for r in replies)
        if route.proxy:
            yield "cpu_us_per_token", route, cpu_us / (streams * tokens)


async def short_requests(routes):
    for route in routes:
        if route.proxy:
            each = LITELLM_REQUESTS_EACH if route.name == LITELLM else 200
            replies, cpu_us = await with_cpu_us(route, connections=10, requests_each=each, tokens=1)
            yield "cpu_us_per_request", route, cpu_us / len(replies)


async def quiet_requests(routes, requests=60):
    """One request at a time, taking turns, so that all routes meet the same noise."""
    replies = {route.name: [] for route in routes}
    for _ in range(requests):
        for route in routes:
            async with route.connections(1) as (connection,):
                await asyncio.sleep(0.01)  # the connection is accepted, and the last request done
                reply = await route.stream(connection, tokens=2)
            reply.verify()
            replies[route.name].append(reply)
    ttft_ms = {name: statistics.median(r.ttft_ms for r in seen) for name, seen in replies.items()}
    for route in routes:
        await route.settle()
        yield "ttft_ms", route, ttft_ms[route.name]
        if route.proxy:
            yield "added_ttft_ms", route, ttft_ms[route.name] - ttft_ms[DIRECT]


async def open_streams(routes, streams=OPEN_STREAMS, tokens=6):
    for route in routes:
        if not route.proxy:
            continue
        load = asyncio.create_task(drive(route, streams, requests_each=1, tokens=tokens))
        peak_mb = 0
        while not load.done():
            peak_mb = max(peak_mb, route.proxy.resident_mb())
            await asyncio.wait([load], timeout=0.1)
        replies = load.result()
        await route.settle()
        for reply in replies:
            reply.verify()
        if max(r.first_token_at for r in replies) > min(r.ended_at for r in replies):
            raise BrokenRun(f"{route.name} never had all {streams} streams open at once")
        yield "resident_mb", route, max(peak_mb, route.proxy.resident_mb())
