"""Timeouts that a busy gateway doesn't run out by itself.

What was awaited may have come while the event loop was busy. So a deadline that has passed is acted
on only after the loop has had the turns that it needs to notice, however long those take.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

TURN_S = 0.001  # the shortest timer, which runs only after the sockets have been read
TURNS_TO_READ = 2
TURNS_TO_CONNECT = 8


@asynccontextmanager
async def timeout(seconds: float, turns: int) -> AsyncIterator[None]:
    timers: list[asyncio.TimerHandle] = []
    async with asyncio.timeout(None) as limit:
        timers.append(asyncio.get_running_loop().call_later(seconds, _expire, limit, turns, timers))
        try:
            yield
        finally:
            timers.pop().cancel()


def _expire(limit: asyncio.Timeout, turns: int, timers: list[asyncio.TimerHandle]) -> None:
    loop = asyncio.get_running_loop()
    if turns:
        timers[0] = loop.call_later(TURN_S, _expire, limit, turns - 1, timers)
    else:
        limit.reschedule(loop.time())
