import pytest
import uvloop

from tailgate.fleet import discovery
from tailgate.fleet.discovery import DiscoveryError, DnsDiscovery
from tests.fleet.following import following
from tests.real.dnsmasq import Dnsmasq

pytestmark = pytest.mark.real


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "LONGEST_PAUSE_S", 0.05)
    with Dnsmasq(tmp_path) as running:
        yield running


def source(name="llm.test"):
    return DnsDiscovery(name=name, port=8000, interval=0.02)


async def test_follows_the_records_down_to_none_and_back(server):
    server.set("llm.test", "192.0.2.11")
    async with following(source()) as heard:
        await heard.until_names("192.0.2.11:8000")
        server.set("llm.test", "192.0.2.11", "192.0.2.12")
        await heard.until_names("192.0.2.11:8000", "192.0.2.12:8000")
        server.set("llm.test")
        await heard.until_names()
        assert "no address for llm.test" in heard.trouble
        server.set("llm.test", "2001:db8::1")
        await heard.until_names("[2001:db8::1]:8000")
        assert heard.trouble is None


async def test_a_replica_that_left_during_an_outage_goes_with_the_next_answer(server):
    server.set("llm.test", "192.0.2.11", "192.0.2.12")
    async with following(source()) as heard:
        await heard.until_names("192.0.2.11:8000", "192.0.2.12:8000")
        server.stop()
        server.set("llm.test", "192.0.2.12")
        await heard.until_trouble("lookup of llm.test failed")
        server.start()
        await heard.until_names("192.0.2.12:8000")
    assert [len(found) for found in heard.sets] == [2, 1]


async def test_an_answer_too_big_for_one_datagram(server):
    server.set("llm.test", *(f"192.0.2.{i}" for i in range(1, 201)))
    assert len(await source().list_once()) == 200


def test_uvloop_tells_a_refusal_from_a_missing_name_too(server):
    server.set("llm.test", "192.0.2.11", "2001:db8::1")
    assert [found.name for found in uvloop.run(source().list_once())] == ["192.0.2.11:8000"]
    with pytest.raises(DiscoveryError, match="no address"):
        uvloop.run(source("other.test").list_once())
    with pytest.raises(DiscoveryError, match="failed"):
        uvloop.run(source("llm.example").list_once())
