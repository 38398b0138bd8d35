import asyncio
import json
import logging

import pytest

from tailgate.fleet import discovery, kubernetes
from tailgate.fleet.discovery import DiscoveryError
from tailgate.fleet.kubernetes import KubernetesDiscovery
from tailgate.fleet.replica import Endpoint
from tests.fleet.fake_kube import FakeKube, endpoint_slice, pod
from tests.fleet.following import Heard, following

A, B = pod("a", "192.0.2.1"), pod("b", "192.0.2.2")
GPU = "cloud.google.com/gke-accelerator"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(discovery, "FIRST_PAUSE_S", 0.002)


@pytest.fixture
async def kube():
    async with FakeKube() as fake:
        yield fake


@pytest.fixture
def account(tmp_path, monkeypatch):
    """The folder that a pod has mounted, still empty."""
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return tmp_path


def source(kube, **settings):
    return KubernetesDiscovery(
        **{"service": "llm", "namespace": "models", "api_url": kube.url, **settings}
    )


async def test_list_once(kube):
    kube.objects["a"] = {
        "metadata": {"labels": {"controller-revision-hash": "r1"}},
        "spec": {"nodeSelector": {GPU: "nvidia-l4"}},
    }
    labels = {"node": "node-1", "zone": "zone-a", "gpu": "nvidia-l4", "revision": "r1"}
    found = await source(kube, port="8000", scheme="https").list_once()
    assert found == [Endpoint("a", "https://192.0.2.1:8000", labels, False, "uid-a")]
    assert [request.path for request in kube.requests] == [
        "/apis/discovery.k8s.io/v1/namespaces/models/endpointslices",
        "/api/v1/namespaces/models/pods/a",
    ]
    assert kube.requests[0].query == {"labelSelector": "kubernetes.io/service-name=llm"}


async def test_publishes_each_change_once(kube):
    async with following(source(kube)) as heard:
        kube.send("MODIFIED", endpoint_slice(A, version="11"))
        kube.send("ADDED", endpoint_slice(B, name="llm-2"))
        kube.send("DELETED", endpoint_slice(A))
        await heard.until_names("b")
    assert [[e.name for e in found] for found in heard.sets] == [["a"], ["a", "b"], ["b"]]
    assert heard.troubles == []


async def test_events_cut_anywhere_and_holding_unicode_line_breaks(kube):
    changed = endpoint_slice(B, note="x\u0085y\u2028z")
    event = json.dumps({"type": "MODIFIED", "object": changed}, ensure_ascii=False)
    async with following(source(kube)) as heard:
        for byte in f"\r\n{event}\r\n".encode():
            kube.send_bytes(bytes([byte]))
        await heard.until_names("b")
    assert heard.troubles == []


@pytest.mark.parametrize("cleanly", [True, False])
async def test_a_watch_resumes_from_the_last_bookmark(kube, cleanly):
    async with following(source(kube)) as heard:
        kube.send("BOOKMARK", {"metadata": {"resourceVersion": "42"}})
        kube.end_watch(cleanly=cleanly)
        await heard.until(lambda: len(kube.asked("watch")) == 2)
    assert [request.query["resourceVersion"] for request in kube.asked("watch")] == ["10", "42"]
    assert len(kube.asked("list")) == len(heard.sets) == 1
    assert bool(heard.troubles) is not cleanly


@pytest.mark.parametrize("as_status", [True, False])
async def test_an_expired_watch_lists_again_without_fuss(kube, as_status):
    async with following(source(kube)) as heard:
        await heard.until(lambda: kube.asked("watch"))
        kube.slices = [endpoint_slice(B, name="llm-2")]
        if as_status:
            kube.answers["watch"] = 410
        else:
            kube.send("ERROR", {"kind": "Status", "code": 410, "metadata": {}})
        kube.end_watch()
        await heard.until_names("b")
    assert heard.troubles == []


async def test_lists_again_from_time_to_time(kube, monkeypatch):
    monkeypatch.setattr(kubernetes, "RELIST_S", 0)
    async with following(source(kube)) as heard:
        await heard.until_names("a")
        kube.slices = [endpoint_slice(B)]
        kube.end_watch()
        await heard.until_names("b")
    assert len(kube.asked("list")) == 2


@pytest.mark.parametrize(
    "answer",
    [410, 429, 500, 302, b"<html>", b"{}", b"[]", b'{"metadata":{},"items":[7]}', b"\xff\xfe"],
)
async def test_a_pod_that_left_during_an_outage_goes_with_the_next_listing(kube, answer):
    kube.slices = [endpoint_slice(A, B)]
    async with following(source(kube)) as heard:
        await heard.until_names("a", "b")
        kube.answers["list"] = answer
        kube.send("ERROR", {"code": 410})
        await heard.until(lambda: len(kube.asked("list")) >= 4)
        assert len(heard.sets) == len(heard.troubles) == 1

        kube.slices = [endpoint_slice(B)]
        kube.answers.clear()
        await heard.until_names("b")
        await heard.until_recovered()


@pytest.mark.parametrize(
    "junk",
    [
        b"nonsense\n",
        b'{"type":"MODIFIED","object":null}\n',
        b'{"type":"MODIFIED","object":{"metadata":{"name":"llm-1"},"endpoints":"x"}}\n',
        b'{"type":"NOVEL","object":{"metadata":{}}}\n',
        b'{"type":"ERROR","object":{"code":504}}\n',
        b"x" * 2000,
    ],
    ids=range(6),
)
async def test_an_odd_event_leads_to_a_new_listing(kube, junk, monkeypatch):
    monkeypatch.setattr(kubernetes, "LONGEST_EVENT", 1000)
    async with following(source(kube)) as heard:
        kube.send_bytes(junk)
        await heard.until_recovered()
    assert (len(kube.asked("list")), len(heard.sets)) == (2, 1)


async def test_a_watch_that_falls_silent_is_given_up(kube, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_S", 0)
    monkeypatch.setattr(kubernetes, "REQUEST_TIMEOUT_S", 0.05)
    async with following(source(kube)) as heard:
        await heard.until(lambda: len(kube.asked("watch")) >= 2 and heard.troubles)
    assert "did not answer in time" in heard.troubles[0]


async def test_a_missing_verb_is_named_once_and_listings_go_on(kube):
    kube.answers["watch"] = 403
    async with following(source(kube)) as heard:
        await heard.until(lambda: len(kube.asked("watch")) >= 3)
        kube.slices = [endpoint_slice(B)]
        await heard.until_names("b")
    (trouble,) = heard.troubles
    assert "Cannot watch endpointslices in namespace models" in trouble


async def test_an_ambiguous_port_keeps_the_last_set(kube):
    ports = [{"name": "http", "port": 8000}, {"name": "zmq", "port": 5555}]
    async with following(source(kube)) as heard:
        kube.send("MODIFIED", endpoint_slice(A, B, ports=ports))
        await heard.until_trouble("several ports")
        assert len(heard.sets) == 1
        kube.send("MODIFIED", endpoint_slice(A, B))
        await heard.until_recovered()
        assert list(heard.endpoints) == ["a", "b"]


async def test_a_misspelt_service_is_told_from_one_without_pods(kube):
    kube.slices = [endpoint_slice()]
    assert await source(kube).list_once() == []
    kube.slices = None
    with pytest.raises(DiscoveryError, match="no EndpointSlice for a Service named llm"):
        await source(kube).list_once()


async def test_slow_label_reads_do_not_hold_back_changes(kube):
    kube.answers["pods"] = "hang"
    async with following(source(kube)) as heard:
        await heard.until(lambda: kube.asked("pods"))
        kube.send("MODIFIED", endpoint_slice(B))
        await heard.until_names("b")
        assert len(kube.asked("pods")) == 1  # that first read is still waiting
    assert heard.endpoints["b"].labels == {"node": "node-1", "zone": "zone-a"}


async def test_labels_are_read_once_per_pod_and_node(kube):
    kube.objects = {
        "a": {"metadata": {"labels": {"pod-template-hash": "r1"}}},
        "b": {"metadata": {"labels": {"pod-template-hash": "r2"}}},
        "node-1": {"metadata": {"labels": {GPU: "nvidia-l4"}}},
    }
    async with following(source(kube)) as heard:
        await heard.until(lambda: heard.sets and "gpu" in heard.endpoints["a"].labels)
        kube.send("MODIFIED", endpoint_slice(A, B))
        await heard.until(lambda: heard.sets[-1][-1].labels.get("revision") == "r2")
    assert heard.endpoints["b"].labels["gpu"] == "nvidia-l4"
    assert (len(kube.asked("pods")), len(kube.asked("nodes"))) == (2, 1)


async def test_forbidden_labels_are_no_trouble_and_come_once_allowed(kube):
    kube.answers |= {"pods": 403, "nodes": 403}
    kube.objects["node-1"] = {"metadata": {"labels": {"nvidia.com/gpu.product": "NVIDIA-L4"}}}
    async with following(source(kube)) as heard:
        await heard.until(lambda: kube.asked("nodes"))
        del kube.answers["nodes"]
        await heard.until(lambda: heard.endpoints["a"].labels.get("gpu") == "NVIDIA-L4")
    assert heard.troubles == []


async def test_the_token_is_read_for_every_request(kube, tmp_path):
    token = tmp_path / "token"
    token.write_text("first\n")
    async with following(source(kube, token_file=token)) as heard:
        await heard.until(lambda: kube.asked("watch") and kube.asked("nodes"))
        token.write_text("second\n")
        kube.end_watch()
        await heard.until(lambda: len(kube.asked("watch")) == 2)
    first, second = kube.asked("watch")
    assert "Bearer first\r\n" in first.head
    assert "Bearer second\r\n" in second.head


@pytest.mark.parametrize(
    ("token", "status", "words"),
    [
        ("s3cret", 401, "has expired"),
        ("s3cret", 403, 'the verb "list" on endpointslices'),
        ("s3cret\nmore", None, "does not hold a token"),
    ],
)
async def test_no_message_holds_the_token(kube, tmp_path, caplog, token, status, words):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "token").write_text(token)
    kube.answers["list"] = status  # its body repeats the request's headers
    with pytest.raises(DiscoveryError, match=words) as raised:
        await source(kube, token_file=tmp_path / "token").list_once()
    assert "s3cret" not in str(raised.value) + caplog.text


async def test_an_egress_proxy_is_ignored(kube, monkeypatch):
    async with FakeKube() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert len(await source(kube).list_once()) == 1
        assert proxy.requests == []


async def test_the_pods_namespace_is_the_default_but_its_token_stays_home(kube, account):
    (account / "namespace").write_text("own\n")
    (account / "token").write_text("s3cret")
    await source(kube, namespace=None).list_once()
    assert "/namespaces/own/" in kube.requests[0].path
    assert "s3cret" not in kube.requests[0].head


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"api_url": None}, "not running in a Kubernetes pod"),
        ({"api_url": "no-scheme"}, "must look like https://"),
        ({"namespace": None}, "set discovery.kubernetes.namespace"),
        ({"token_file": "absent"}, "set discovery.kubernetes.token_file"),
        ({"ca_file": "absent"}, "Cannot read a CA certificate"),
    ],
)
async def test_bad_settings_are_explained(kube, account, settings, words):
    with pytest.raises(DiscoveryError, match=words):
        await source(kube, **settings).list_once()
    async with following(source(kube, **settings)) as heard:
        await heard.until_trouble(words)
    assert heard.sets == []


def test_destination(account, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    assert KubernetesDiscovery(service="llm").destination.endswith("https://[2001:db8::1]:443")
    signed_in = KubernetesDiscovery(service="llm", api_url="https://me:s3cret@kube.example")
    assert signed_in.destination.endswith(" https://kube.example")


async def test_a_listener_that_raises_does_not_end_discovery(kube):
    heard = Heard()

    def fail_once(endpoints):
        heard.sets.append(endpoints)
        if len(heard.sets) == 1:
            raise RuntimeError

    task = asyncio.create_task(source(kube).run(fail_once, heard.troubles.append))
    await heard.until(lambda: len(heard.sets) == 2)
    assert heard.sets[0] == heard.sets[1]
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_pauses_double_up_to_a_limit_start_over_and_log_nothing(monkeypatch, caplog):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    async def succeeds_after_five_pauses():
        return len(pauses) == 5

    monkeypatch.setattr(asyncio, "sleep", sleep)
    for _ in range(2):
        pauses.clear()
        await discovery.retry_until_true(succeeds_after_five_pauses, 6, first_pause_s=1)
        for pause, least in zip(pauses, (1, 2, 4, 6, 6), strict=True):
            assert least <= pause <= min(least + 1, 6)
    assert not caplog.records
