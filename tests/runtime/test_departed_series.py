"""What has left the settings leaves the metrics, or pods that come and go would pile up there."""

import asyncio

from tests.support.events import chat_stream
from tests.support.harness import write_settings
from tests.support.waiting import eventually


def reload(gateway, *upstreams, **pool):
    write_settings(gateway.config.parent, upstreams, pool, timeouts={"response": 1.5})
    gateway.wiring.reload()


async def until_unmentioned(gateway, label):
    async def is_gone():
        return label not in await gateway.metrics()

    await eventually(is_gone)


async def test_a_retry_that_outlives_the_replica_that_failed_leaves_no_series(harness):
    may_end = asyncio.Event()

    async def fail_once(call):
        if sum(len(upstream.calls) for upstream in upstreams) == 1:
            await call.reply({}, 503)
        else:
            await call.stream(may_end, *chat_stream())

    upstreams = [await harness.upstream(fail_once) for _ in range(2)]
    gateway = await harness.gateway(*upstreams)
    answer = asyncio.create_task(gateway.send())
    (survivor,) = await eventually(
        lambda: all(u.calls for u in upstreams) and [u for u in upstreams if not u.calls[0].ended]
    )
    (failed,) = set(upstreams) - {survivor}
    reload(gateway, survivor)
    await eventually(lambda: gateway.happened("left"))
    may_end.set()
    assert (await answer).status == 200
    assert [one.replica for one in (await gateway.record()).failed_attempts] == [failed.name]
    await until_unmentioned(gateway, f'replica="{failed.name}"')


async def test_a_renamed_pool_leaves_no_series(harness):
    upstream, gateway = await harness.pair()
    await gateway.send()
    assert 'pool="default"' in await gateway.metrics()
    reload(gateway, upstream, name="other")
    await until_unmentioned(gateway, 'pool="default"')
