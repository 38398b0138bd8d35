"""All pools."""

import asyncio
import contextlib

from tailgate.config import Settings
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch, Unreachable, identify

_IDENTIFY_EVERY_S = 5.0


class Fleet:
    def __init__(self, settings: Settings, fetch: Fetch) -> None:
        self._fetch = fetch
        self.pools = [Pool(pool, settings.timeouts_of(pool)) for pool in settings.pools]

    def pool_for(self, model: str | None) -> Pool:
        return self.pools[0]

    async def identify_replicas(self) -> None:
        async def one(pool: Pool, index: int) -> None:
            with contextlib.suppress(Unreachable):
                await identify(pool.replicas[index], self._fetch, pool.timeouts.connect)

        await asyncio.gather(
            *(
                one(pool, index)
                for pool in self.pools
                for index, replica in enumerate(pool.replicas)
                if not replica.is_provider and not replica.models
            )
        )

    async def start(self) -> None:
        await self.identify_replicas()
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_IDENTIFY_EVERY_S)
            await self.identify_replicas()
