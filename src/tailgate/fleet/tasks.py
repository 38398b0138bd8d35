"""Background work that outlives its own mistakes."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Hashable

log = logging.getLogger(__name__)
_AGAIN_AFTER_S = 5.0


class Tasks:
    """Tasks grouped by what they work for."""

    def __init__(self) -> None:
        self._owners: dict[asyncio.Task[None], Hashable] = {}

    def start(self, owner: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        task = asyncio.create_task(_until_done(work))
        self._owners[task] = owner
        task.add_done_callback(self._owners.pop)

    def cancel(self, owner: Hashable) -> None:
        for task, its_owner in self._owners.items():
            if its_owner == owner:
                task.cancel()

    async def stop(self) -> None:
        while tasks := list(self._owners):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)  # a library may swallow one cancellation


async def pause(seconds: float) -> None:
    """A little longer at random, so that a large fleet's probes don't come in step."""
    await asyncio.sleep(seconds * random.uniform(1, 1.1))


async def _until_done(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except Exception:
            log.exception("background work failed, and starts again")
            await asyncio.sleep(_AGAIN_AFTER_S)
