import pytest

from tailgate.sim import ProviderConfig
from tailgate.sim.http import running_fleet
from tests.support.commands import tailgate_in_thread
from tests.support.upstream import healthy


@pytest.fixture
def load():
    async def run(test, target, *flags, model="m"):
        url = getattr(target, "url", target)
        words = [w for flag in flags for w in (flag.split() if type(flag) is str else [str(flag)])]
        return await tailgate_in_thread("load", test, "--url", url, "--model", model, *words)

    return run


@pytest.fixture
async def engine(harness):
    (replica,) = await harness.simulated(1, tpot_ms=1, prefill_ms=2)
    return replica


@pytest.fixture
async def provider():
    config = ProviderConfig(model="m", ttft_ms=1, tpot_ms=1, prefill_ms=2)
    async with running_fleet(1, config) as (replica,):
        yield replica


@pytest.fixture
def scripted(harness):
    """An upstream whose `handler` gets the POSTs. `posts` has them, from the trial request on."""

    async def start(handler=None, owner="someone", **options):
        async def route(call):
            if call.method == "GET":
                return await call.reply({"data": [{"id": "m", "owned_by": owner}]})
            upstream.posts.append(call)
            return await (handler or healthy)(call)

        upstream = await harness.upstream(route, **options)
        upstream.posts = []
        return upstream

    return start
