import asyncio
import logging
import shutil
from unittest.mock import create_autospec

import pytest
import trustme
import yaml

from tailgate.fleet import kubernetes
from tailgate.fleet.discovery import DiscoveryError
from tailgate.fleet.kubernetes import KubernetesDiscovery
from tests.fleet.following import following
from tests.real.cluster import DEPLOY, NAMESPACE, Cluster

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.add_node("node-1", zone="zone-a", gpu="nvidia-l4")
        yield running


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(kubernetes, "LONGEST_PAUSE_S", 0.25)


def source(cluster, service, **settings):
    return KubernetesDiscovery(**cluster.settings(service) | settings)


async def test_a_pods_whole_life(cluster):
    cluster.add_service("life")
    async with following(source(cluster, "life")) as heard:
        await heard.until_names()
        cluster.add_pod("life-a", "life", "192.0.2.11", "node-1", gpu="nvidia-l4", revision="r7")
        cluster.add_pod("life-b", "life", "192.0.2.12", "node-1", ready=False)
        await heard.until(lambda: heard.sets[-1] and "gpu" in heard.sets[-1][0].labels)
        (first,) = heard.sets[-1]
        assert (first.name, first.url) == ("life-a", "http://192.0.2.11:8000")
        assert first.labels == {
            "node": "node-1",
            "zone": "zone-a",
            "gpu": "nvidia-l4",
            "revision": "r7",
        }

        cluster.set_ready("life-b", True)
        await heard.until_names("life-a", "life-b")
        cluster.drain_pod("life-a")
        await heard.until(lambda: heard.endpoints["life-a"].terminating)
        assert not heard.endpoints["life-b"].terminating
        cluster.remove_pod("life-a")
        await heard.until_names("life-b")

        cluster.add_pod("life-a", "life", "192.0.2.11", "node-1")
        await heard.until_names("life-a", "life-b")
        assert heard.endpoints["life-a"].uid != first.uid
        assert "gpu" not in heard.endpoints["life-a"].labels
    assert heard.troubles == []


async def test_a_watch_that_the_server_ends_is_resumed(cluster, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_S", 1)
    watch = create_autospec(kubernetes.Connection.watch, side_effect=kubernetes.Connection.watch)
    monkeypatch.setattr(kubernetes.Connection, "watch", watch)
    cluster.add_service("resumed")
    async with following(source(cluster, "resumed")) as heard:
        await heard.until(lambda: watch.call_count >= 2)
        cluster.add_pod("resumed-a", "resumed", "192.0.2.11", "node-1")
        await heard.until_names("resumed-a")
    assert heard.troubles == []


async def test_unready_pods_stay_out_even_if_the_service_publishes_them(cluster):
    cluster.add_service("eager", publishNotReadyAddresses=True)
    cluster.add_pod("eager-a", "eager", "192.0.2.11", "node-1", ready=False)
    assert await source(cluster, "eager").list_once() == []


async def test_several_ports(cluster):
    ports = [{"name": "http", "port": 80, "targetPort": 8000}, {"name": "zmq", "port": 55555}]
    cluster.add_service("ports", ports)
    cluster.add_pod("ports-a", "ports", "192.0.2.11", "node-1")
    with pytest.raises(DiscoveryError, match=r"several ports.*8000 \(http\), 55555 \(zmq\)"):
        await source(cluster, "ports").list_once()
    (found,) = await source(cluster, "ports", port="http").list_once()
    assert found.url == "http://192.0.2.11:8000"


async def test_the_optional_cluster_role_adds_the_gpu_type(cluster):
    cluster.add_service("nodes")
    cluster.add_pod("nodes-a", "nodes", "192.0.2.11", "node-1")
    (found,) = await source(cluster, "nodes").list_once()
    assert "gpu" not in found.labels

    cluster.apply(DEPLOY / "rbac-nodes.yaml")
    try:
        cluster.wait_for_access("get", "nodes")
        (found,) = await source(cluster, "nodes").list_once()
        assert found.labels["gpu"] == "nvidia-l4"
    finally:
        cluster.kubectl("delete", "--filename", DEPLOY / "rbac-nodes.yaml")
        cluster.wait_for_access("get", "nodes", allowed=False)


async def test_a_missing_verb_is_named_until_it_is_granted(cluster):
    cluster.add_service("verbs")
    account, role, binding = yaml.safe_load_all((DEPLOY / "rbac.yaml").read_text())
    role["rules"][0]["verbs"].remove("watch")
    cluster.apply([account, role, binding])
    cluster.wait_for_access("watch", "endpointslices.discovery.k8s.io", allowed=False)
    async with following(source(cluster, "verbs")) as heard:
        try:
            await heard.until_trouble('the verb "watch" on endpointslices')
        finally:
            cluster.apply(DEPLOY / "rbac.yaml")
        await heard.until_recovered()
    assert len(heard.troubles) == 2


async def test_mistakes_in_the_settings(cluster, tmp_path):
    (tmp_path / "token").write_text("not-a-token")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    for settings, words in [
        ({}, "no EndpointSlice for a Service named misspelt"),
        ({"namespace": "kube-system"}, "Cannot list endpointslices in namespace kube-system"),
        ({"token_file": tmp_path / "token"}, "has expired or is for another cluster"),
        ({"token_file": None}, "Set discovery.kubernetes.token_file"),
        ({"ca_file": tmp_path / "other.crt"}, "Cannot verify the certificate"),
    ]:
        with pytest.raises(DiscoveryError, match=words):
            await source(cluster, "misspelt", **settings).list_once()


async def test_inside_a_pod_the_service_name_is_enough(cluster, tmp_path, monkeypatch):
    shutil.copy(cluster.token_file, tmp_path / "token")
    shutil.copy(cluster.ca_file, tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text(NAMESPACE)
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    cluster.add_service("inside")
    cluster.add_pod("inside-a", "inside", "192.0.2.11", "node-1")
    found = await KubernetesDiscovery(service="inside").list_once()
    assert [endpoint.name for endpoint in found] == ["inside-a"]


async def test_the_set_outlives_an_outage_of_the_api_server(cluster):
    cluster.add_service("outage")
    cluster.add_pod("outage-a", "outage", "192.0.2.11", "node-1")
    async with following(source(cluster, "outage")) as heard:
        await heard.until_names("outage-a")
        cluster.stop_api()
        try:
            await heard.until_trouble("no connection could be made")
        finally:
            await asyncio.to_thread(cluster.start_api)
        await heard.until_recovered()
        assert all(len(found) == 1 for found in heard.sets)
        cluster.remove_pod("outage-a")
        await heard.until_names()


async def test_a_pod_that_left_unseen_goes_with_the_listing_after_a_410(cluster, caplog):
    caplog.set_level(logging.DEBUG, logger="tailgate")
    cluster.add_service("gone")
    cluster.add_pod("gone-a", "gone", "192.0.2.11", "node-1")
    cluster.add_pod("gone-b", "gone", "192.0.2.12", "node-1")
    async with following(source(cluster, "gone")) as heard:
        await heard.until_names("gone-a", "gone-b")
        # These calls block the event loop, so the source can't reconnect before both are done.
        cluster.expire_watches()
        cluster.remove_pod("gone-a")
        await heard.until_names("gone-b")
    assert "The watch expired" in caplog.text
    assert all(heard.sets)
