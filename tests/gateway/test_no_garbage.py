"""Full collections are rare, so a request must be freed without one."""

import gc

import pytest

from tests.support.events import token
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually

ENDINGS = {
    "whole": healthy,
    "reset": streams(token(), then="reset"),
    "client leaves": streams(token(), then="hang"),
    "refused": replies({}, 429),
}


@pytest.fixture
def uncollected():
    def ours():
        gc.collect()
        kinds = {type(thing) for thing in gc.garbage}
        return {kind for kind in kinds if kind.__module__.startswith("tailgate.")}

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield ours
    gc.set_debug(0)
    gc.garbage.clear()


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_request_and_its_connection_leave_no_cycle(harness, uncollected, ending):
    _, gateway = await harness.pair(ENDINGS[ending])
    reader, writer = await gateway.open()
    await reader.read(1)
    if ending == "client leaves":
        writer.close()
    await gateway.record()
    writer.close()
    await eventually(lambda: not gateway.client_connections)
    assert uncollected() == set()
