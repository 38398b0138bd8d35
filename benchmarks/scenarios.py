"""The loads. Each yields (measure, route, value) for one run."""

import asyncio
import statistics

from benchmarks.client import BrokenRun


async def _drive(route, connections, requests_each, tokens):
    async def one_after_another(connection):
        return [await route.stream(connection, tokens) for _ in range(requests_each)]

    async with route.connections(connections) as opened:
        batches = await asyncio.gather(*map(one_after_another, opened))
    return [reply for batch in batches for reply in batch]


async def _with_cpu_us(stack, route, **load):
    before = route.cpu_s() if route.proxy else None
    replies = await _drive(route, **load)
    await stack.settle()
    cpu_us = (route.cpu_s() - before) * 1e6 if route.proxy else None
    for reply in replies:
        reply.verify()
    return replies, cpu_us


async def warm_up(stack, routes):
    for route in routes:
        await _with_cpu_us(stack, route, connections=50, requests_each=1, tokens=1)


async def busy_streams(stack, routes, streams=100, tokens=200):
    for route in routes:
        replies, cpu_us = await _with_cpu_us(
            stack, route, connections=streams, requests_each=1, tokens=tokens
        )
        yield "stream_s", route, statistics.median(r.ended_at - r.sent_at for r in replies)
        if route.proxy:
            yield "cpu_us_per_token", route, cpu_us / (streams * tokens)


async def short_requests(stack, routes):
    for route in routes:
        if route.proxy:
            replies, cpu_us = await _with_cpu_us(
                stack, route, connections=10, requests_each=200, tokens=1
            )
            yield "cpu_us_per_request", route, cpu_us / len(replies)


async def quiet_requests(stack, routes, requests=60):
    """One request at a time, taking turns, so that all routes meet the same noise."""
    replies = {route.name: [] for route in routes}
    for _ in range(requests):
        for route in routes:
            async with route.connections(1) as (connection,):
                await asyncio.sleep(0.01)  # the connection is accepted, and the last request done
                reply = await route.stream(connection, tokens=2)
            reply.verify()
            replies[route.name].append(reply)
    await stack.settle()
    ttft_ms = {name: statistics.median(r.ttft_ms for r in seen) for name, seen in replies.items()}
    for route in routes:
        yield "ttft_ms", route, ttft_ms[route.name]
        if route.proxy:
            yield "added_ttft_ms", route, ttft_ms[route.name] - ttft_ms[stack.direct.name]


async def open_streams(stack, routes, streams=1000, tokens=8):
    for route in routes:
        if not route.proxy:
            continue
        load = asyncio.create_task(_drive(route, streams, requests_each=1, tokens=tokens))
        peak_mb = 0
        while not load.done():
            peak_mb = max(peak_mb, route.resident_mb())
            await asyncio.wait([load], timeout=0.1)
        replies = load.result()
        await stack.settle()
        for reply in replies:
            reply.verify()
        if max(r.first_token_at for r in replies) > min(r.ended_at for r in replies):
            raise BrokenRun(f"{route.name} never had all {streams} streams open at once")
        yield "resident_mb", route, max(peak_mb, route.resident_mb())
