import asyncio
import socket

import pytest

from tailgate.fleet import discovery
from tailgate.fleet.discovery import DiscoveryError, DnsDiscovery
from tailgate.fleet.replica import Endpoint
from tests.fleet.following import following

ABSENT = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
FAILED = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
ONE, TWO = ["192.0.2.1"], ["192.0.2.2", "192.0.2.1"]


@pytest.fixture
async def answers(monkeypatch):
    """The resolver's next answers. After the last one, a lookup hangs."""
    script = []

    async def getaddrinfo(*_, **__):
        answer = script.pop(0) if script else await asyncio.Future()
        if isinstance(answer, Exception):
            raise answer
        return [(socket.AF_INET6 if ":" in a else socket.AF_INET, 0, 0, "", (a, 0)) for a in answer]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(discovery, "FIRST_PAUSE_S", 0.001)
    return script


def source(name="llm.test", **settings):
    return DnsDiscovery(name=name, port=8000, interval=0.001, **settings)


async def play(answers, *script):
    answers += script
    async with following(source()) as heard:
        await heard.until(lambda: not answers)
    return [len(found) for found in heard.sets], heard.troubles


async def test_ipv6(answers):
    answers.append(["2001:db8::1"])
    name = "[2001:db8::1]:8000"
    assert await source(scheme="https").list_once() == [Endpoint(name, f"https://{name}", uid=name)]


async def test_a_dual_stack_replica_counts_once(answers):
    answers.append(["2001:db8::1", "192.0.2.1", "192.0.2.1"])
    assert [endpoint.name for endpoint in await source().list_once()] == ["192.0.2.1:8000"]


async def test_a_shuffled_answer_is_no_change(answers):
    assert await play(answers, ONE, TWO, TWO[::-1], ONE) == ([1, 2, 1], [])


async def test_a_failing_server_keeps_the_set_until_the_next_answer(answers):
    sizes, (trouble, recovered) = await play(answers, TWO, *[FAILED] * 5, ONE)
    assert sizes == [2, 1]
    assert "Temporary failure" in trouble
    assert recovered is None


async def test_stray_absences_keep_the_set(answers):
    sizes, _ = await play(answers, TWO, ABSENT, ABSENT, FAILED, ABSENT, ABSENT, TWO, ABSENT)
    assert sizes == [2]


async def test_a_lasting_absence_empties_the_set(answers):
    sizes, (trouble, recovered) = await play(answers, TWO, ABSENT, ABSENT, ABSENT, ONE)
    assert sizes == [2, 0, 1]
    assert "no address for llm.test" in trouble
    assert recovered is None


async def test_a_lookup_that_hangs(answers, monkeypatch):
    monkeypatch.setattr(discovery, "LOOKUP_TIMEOUT_S", 0.01)
    with pytest.raises(DiscoveryError, match="timed out"):
        await source().list_once()


async def test_a_name_that_cannot_exist():
    with pytest.raises(DiscoveryError, match="not a valid DNS name"):
        await source("llm..test").list_once()
