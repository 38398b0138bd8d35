"""Collections are rare, so a request must be freed without one."""

import gc

import pytest

from tests.support.bare import Bare, get
from tests.support.events import CHAT, token
from tests.support.tls import Authority
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually

ENDINGS = {
    "whole": healthy,
    "reset": streams(token(), then="reset"),
    "client leaves": streams(token(), then="hang"),
    "unreachable": healthy,
    "refused": replies({}, 429),
}
NEVER_STARTED = {
    "refused head": get("/health", *["a: b"] * 600),
    "half a head": b"GET /hea",
    "pipelined": b"POST %b HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}" % CHAT.encode() * 3,
}


@pytest.fixture
def uncollected():
    def ours():
        gc.collect()
        kinds = {type(thing) for thing in gc.garbage}
        return {kind for kind in kinds if kind.__module__.startswith("tailgate.")}

    gc.freeze()  # what earlier tests left is no concern here, and is slow to walk
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield ours
    gc.set_debug(0)
    gc.garbage.clear()
    gc.unfreeze()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_request_and_its_connection_leave_no_cycle(harness, uncollected, ending, secure):
    authority = Authority(harness.folder)
    upstream = await harness.upstream(ENDINGS[ending], tls=authority.server() if secure else None)
    gateway = await harness.gateway(upstream, pool={"tls": {"ca": authority.ca}})
    if ending == "unreachable":
        await upstream.stop()
    reader, writer = await gateway.open()
    await reader.read(1)
    if ending == "client leaves":
        writer.close()
    await gateway.record()
    writer.close()
    await eventually(lambda: not gateway.client_connections)
    assert uncollected() == set()


@pytest.mark.parametrize("sent", NEVER_STARTED)
async def test_a_request_that_never_starts_leaves_no_cycle(harness, uncollected, sent):
    _, gateway = await harness.pair(streams(token(), then="hang"))
    client = await Bare.open(harness, gateway.url, NEVER_STARTED[sent])
    await eventually(lambda: any(c.headers is not None for c in gateway.client_connections))
    client.writer.close()
    await eventually(lambda: not gateway.client_connections)
    await gateway.assert_nothing_left()
    assert uncollected() == set()
