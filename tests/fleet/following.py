"""Runs a discovery source and keeps what it says."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress


class Heard:
    def __init__(self):
        self.sets = []
        self.troubles = []

    @property
    def endpoints(self):
        """The latest set by name, or None before the first."""
        return {endpoint.name: endpoint for endpoint in self.sets[-1]} if self.sets else None

    @property
    def trouble(self):
        return self.troubles[-1] if self.troubles else None

    async def until(self, condition, timeout_s=20):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, f"last: {self.endpoints}, {self.troubles[-3:]}"
            await asyncio.sleep(0.005)

    async def until_names(self, *names):
        await self.until(lambda: self.sets and set(self.endpoints) == set(names))

    async def until_trouble(self, words):
        await self.until(lambda: words in (self.trouble or ""))

    async def until_recovered(self):
        await self.until(lambda: self.troubles and self.trouble is None)


@asynccontextmanager
async def following(source):
    heard = Heard()
    task = asyncio.create_task(source.run(heard.sets.append, heard.troubles.append))
    try:
        yield heard
        assert not task.done()
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
