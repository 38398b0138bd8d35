"""The whole gateway under traffic, behind a real Kubernetes API server and real DNS."""

import asyncio
from asyncio import to_thread

import pytest

from tailgate.fleet import kubernetes
from tests.real.cluster import Cluster
from tests.real.dnsmasq import Dnsmasq
from tests.real.netns import add_address
from tests.support.events import chat_stream, token
from tests.support.harness import write_settings
from tests.support.process import run
from tests.support.traffic import traffic
from tests.support.upstream import healthy, streams
from tests.support.waiting import eventually

pytestmark = pytest.mark.real
ROUND_ROBIN = {"policy": "round_robin"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.add_node("node-1", zone="zone-a")
        yield running


async def serving(harness, cluster, service):
    await to_thread(cluster.add_service, service)
    pool = {"discovery": {"kubernetes": cluster.settings(service)}, "routing": ROUND_ROBIN}

    async def add_pod(name, number):
        add_address(address := f"192.0.2.{number}")
        engine = await harness.upstream(at=(address, 8000))
        await to_thread(cluster.add_pod, name, service, address, "node-1", gpu="nvidia-l4")
        return engine

    return pool, add_pod


async def test_a_rolling_update_under_traffic_fails_no_request(harness, cluster):
    pool, add_pod = await serving(harness, cluster, "rolling")
    old = {f"old-{n}": await add_pod(f"old-{n}", 20 + n) for n in range(2)}
    gateway = await harness.gateway(pool=pool)
    async with traffic(gateway) as load:
        for number, (name, engine) in enumerate(old.items()):
            await add_pod(f"new-{number}", 30 + number)
            await load.until_served_by(f"new-{number}")

            go_on = asyncio.Event()
            held = streams(token(), go_on, *chat_stream())
            engine.handler = lambda call, held=held: (
                held if "x-long" in call.headers else healthy
            )(call)
            headers = {"x-tailgate-replica": name, "x-long": "1"}
            long_stream = asyncio.create_task(gateway.send(headers=headers))
            await eventually(lambda e=engine: any("x-long" in call.headers for call in e.calls))
            await to_thread(cluster.drain_pod, name)
            await eventually(
                lambda n=name: ("terminating", n, None) in gateway.happened("terminating")
            )
            await load.go_on(12)
            assert name not in await load.go_on(30)
            go_on.set()
            assert not (await long_stream).broken
            await engine.stop()
            await to_thread(cluster.remove_pod, name)
        await gateway.until_replicas("state", {"new-0": "healthy", "new-1": "healthy"})
    assert load.failed == []
    labels = {"node": "node-1", "zone": "zone-a", "gpu": "nvidia-l4", "revision": "r1"}
    assert gateway.records[-1].replica_labels == labels

    checked = await run(
        harness.folder, "check", "--config", write_settings(harness.folder, [], pool)
    )
    assert (checked.code, "2 found" in checked.out) == (0, True)
    assert cluster.url in checked.out.partition("Outbound destinations")[2]


async def test_09_a_pod_that_goes_while_the_api_server_is_down(harness, cluster, monkeypatch):
    monkeypatch.setattr(kubernetes, "LONGEST_PAUSE_S", 0.25)
    pool, add_pod = await serving(harness, cluster, "outage")
    await add_pod("stays", 40)
    goes = await add_pod("goes", 41)
    gateway = await harness.gateway(pool=pool)
    async with traffic(gateway, clients=3) as load:
        await load.until_served_by("stays", "goes")
        await to_thread(cluster.stop_api)
        await eventually(lambda: gateway.happened("discovery_failed"))
        await load.until_served_by("stays", "goes")
        await goes.stop()
        await gateway.until_replicas("state", {"stays": "healthy", "goes": "down"})

        await to_thread(cluster.start_api)
        await to_thread(cluster.remove_pod, "goes")
        await gateway.until_replicas("state", {"stays": "healthy"})
        await to_thread(cluster.expire_watches)
        await add_pod("later", 42)
        await load.until_served_by("later")
    assert load.failed == []


async def test_dns_answers_change_and_fail_under_traffic(harness):
    dns = harness.enter_context(Dnsmasq(harness.folder))
    first = await harness.upstream(at=("127.0.0.2", 0))
    second = await harness.upstream(at=("127.0.0.3", first.port))
    dns.set("pods.test", first.host)
    discovery = {"dns": {"name": "pods.test", "port": first.port, "interval": "100ms"}}
    gateway = await harness.gateway(pool={"discovery": discovery, "routing": ROUND_ROBIN})
    async with traffic(gateway, clients=3) as load:
        await to_thread(dns.set, "pods.test", first.host, second.host)
        await load.until_served_by(first.name, second.name)
        dns.stop()
        await eventually(lambda: gateway.happened("discovery_failed"))
        await load.until_served_by(first.name, second.name)
        dns.set("pods.test", second.host)
        await to_thread(dns.start)
        await gateway.until_replicas("state", {second.name: "healthy"})
    assert load.failed == []
