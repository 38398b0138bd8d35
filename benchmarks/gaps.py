"""The gaps between tokens that steady streams see while something else goes on."""

import asyncio
import itertools
import time
from bisect import bisect_right

from benchmarks.processes import BrokenRun

_TOKENS = 120
_FLOW_WITHIN_S = 30


async def all_flowing(connections):
    deadline = time.monotonic() + _FLOW_WITHIN_S
    while silent := sum(not (each.reply and each.reply.read_at) for each in connections):
        if time.monotonic() > deadline:
            raise BrokenRun(f"{silent} of {len(connections)} streams never began")
        await asyncio.sleep(0.05)
    await asyncio.sleep(1)  # until the rush of their start is over


async def streams_during(route, streams, work):
    """Every gap as (from, to), and what `work` returned. It begins once all the streams flow."""

    async def stream_on(number, connection):
        tokens = _TOKENS // 4 + _TOKENS * number // streams  # so that they don't end together
        while not working.done():
            replies.append(await route.stream(connection, tokens))
            tokens = _TOKENS

    async def work_once_flowing():
        await all_flowing(opened)
        return await work

    replies = []
    async with route.connections(streams) as opened:
        working = asyncio.create_task(work_once_flowing())
        await asyncio.gather(working, *itertools.starmap(stream_on, enumerate(opened)))
    for reply in replies:
        reply.verify()
    gaps = [gap for reply in replies for gap in itertools.pairwise(reply.read_at)]
    return gaps, working.result()


def lengths_ms(gaps, windows):
    """Of the gaps that overlap any of the windows, which are (from, to), in order and apart."""
    ends = [end for _, end in windows]

    def overlaps(start, end):
        first_to_end_later = bisect_right(ends, start)
        return first_to_end_later < len(ends) and windows[first_to_end_later][0] < end

    return [(end - start) * 1000 for start, end in gaps if overlaps(start, end)]


async def window_of(work):
    began = time.perf_counter()
    await work
    return began, time.perf_counter()
