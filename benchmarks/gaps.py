"""The gaps between tokens that steady streams see while something else goes on."""

import asyncio
import itertools

_TOKENS = 200


async def streams_during(route, streams, work):
    """Every gap as (from, to). `work` begins once all the streams flow."""

    async def stream_on(number, connection):
        tokens = _TOKENS // 4 + _TOKENS * number // streams  # so that they don't end together
        while not working.done():
            replies.append(await route.stream(connection, tokens))
            tokens = _TOKENS

    async def work_once_flowing():
        while not all(connection.reply and connection.reply.read_at for connection in opened):
            await asyncio.sleep(0.05)
        await work

    replies = []
    async with route.connections(streams) as opened:
        working = asyncio.create_task(work_once_flowing())
        await asyncio.gather(working, *itertools.starmap(stream_on, enumerate(opened)))
    for reply in replies:
        reply.verify()
    return [gap for reply in replies for gap in itertools.pairwise(reply.read_at)]


def lengths_ms(gaps):
    return [(end - start) * 1000 for start, end in gaps]
