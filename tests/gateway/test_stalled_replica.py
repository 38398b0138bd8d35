"""A replica that starts no more requests, while its old streams go on."""

import asyncio
from time import monotonic

from tests.support.events import token
from tests.support.upstream import streams
from tests.support.waiting import eventually

SETTINGS = {"pool": {"routing": {"policy": "round_robin"}}, "timeouts": {"first_token": "1s"}}
LONG_ANSWER = streams(*[step for _ in range(1000) for step in (token(), 0.05)])


async def stall(gateway, upstream):
    """Returns the client of its old stream."""
    upstream.handler = LONG_ANSWER
    reader, writer = await gateway.open(headers=[f"x-tailgate-replica: {upstream.name}"])
    await reader.read(1)
    upstream.handler = streams(then="hang")
    return writer


async def test_its_requests_are_served_by_the_healthy_ones_whatever_the_retry_budget(harness):
    stalled, *healthy = [await harness.upstream() for _ in range(3)]
    gateway = await harness.gateway(stalled, *healthy, **SETTINGS)
    old = await stall(gateway, stalled)
    while gateway.services.fleet.pools[0].budget.spend(monotonic()):
        pass
    answers = await asyncio.gather(*(gateway.send() for _ in range(9)))
    assert [answer.status for answer in answers] == [200] * 9
    assert (await gateway.replicas())[stalled.name]["stalled"]
    assert not gateway.happened("ejected")
    old.close()


async def test_nothing_is_retried_where_no_replica_starts_requests(harness):
    upstreams = [await harness.upstream() for _ in range(2)]
    gateway = await harness.gateway(*upstreams, **SETTINGS)
    old = [await stall(gateway, upstream) for upstream in upstreams]
    assert (await gateway.send()).status == 504
    await asyncio.gather(*(gateway.send() for _ in range(6)))
    await eventually(lambda: len(gateway.records) == 7)
    assert [record.attempts for record in gateway.records] == [2, 1, 1, 1, 1, 1, 1]
    for writer in old:
        writer.close()
