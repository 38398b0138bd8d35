from contextlib import AsyncExitStack

import httpx2
import pytest

from tailgate.sim import EngineConfig
from tailgate.sim.http import running_fleet


@pytest.fixture
async def serve():
    """Starts a quick replica. Returns it and a client for it."""
    async with AsyncExitStack() as stack:

        async def start(**settings):
            config = EngineConfig(**{"ttft_ms": 1, "tpot_ms": 1} | settings)
            (replica,) = await stack.enter_async_context(running_fleet(1, config))
            client = httpx2.AsyncClient(
                base_url=replica.url, trust_env=False, timeout=30, verify=False
            )
            return replica, await stack.enter_async_context(client)

        yield start
