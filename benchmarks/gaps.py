"""The gaps between tokens that steady streams see while something else goes on."""

import asyncio
import itertools
import time
from bisect import bisect_right

_TOKENS = 120
_RUSH_S = 1  # in which the streams begin


async def streams_during(route, streams, work):
    """Every gap as (from, to), and what `work` returned."""

    async def stream_on(number):
        tokens = _TOKENS // 4 + _TOKENS * number // streams  # so that they don't end together
        while not working.done():
            replies.append(await route.stream(tokens))
            tokens = _TOKENS

    async def work_once_flowing():
        await asyncio.sleep(_RUSH_S)
        return await work

    replies = []
    working = asyncio.create_task(work_once_flowing())
    await asyncio.gather(working, *map(stream_on, range(streams)))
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
