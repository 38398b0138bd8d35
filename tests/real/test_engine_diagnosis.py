"""Real faults on llama.cpp, and what `tailgate report` calls them."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.real.engines import MODEL, LlamaCpp
from tests.support.harness import write_settings
from tests.support.process import run
from tests.support.traffic import ask

pytestmark = [
    pytest.mark.real,
    pytest.mark.quiet,
    pytest.mark.only_on("llamacpp"),
    pytest.mark.timeout(300),
]
RULES = "You answer questions about accounts, cards and loans, and nothing else. " * 24


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    with LlamaCpp(folder, slots=1) as first, LlamaCpp(folder, slots=1) as second:
        yield first, second


async def serve(harness, engines):
    settings = write_settings(harness.folder, engines, {"routing": {"policy": "round_robin"}})
    gateway = await harness.process("--config", settings)
    await gateway.until_replicas("state", {engine.name: "healthy" for engine in engines})
    return gateway


def question(number, system="Be brief.", tokens=6):
    return ask(f"Question {number}?", tokens, system=system, model=MODEL)


async def top_finding(harness, gateway):
    await gateway.terminate()
    report = json.loads((await run(harness.folder, "report", "--json")).out)
    assert report["verdict"] == "system", report["findings"]
    return report["findings"][0]


async def test_more_requests_than_slots(harness, servers):
    gateway = await serve(harness, servers[:1])
    for number in range(28):
        await asyncio.gather(*(gateway.send(question(n)) for n in range(12 if number == 20 else 1)))
    found = await top_finding(harness, gateway)
    assert found["cause"] == "slot_limit"
    assert "--parallel" in found["fix"]


async def test_a_changing_prefix(harness, servers):
    gateway = await serve(harness, servers[:1])
    for number in range(36):
        stamp = f"It is 10:{number}:07. " if number >= 29 else "It is today. "
        await gateway.send(question(0, stamp + RULES, tokens=4))
    found = await top_finding(harness, gateway)
    assert found["cause"] == "cache_miss"
    assert "prefix_changed" in found["evidence"]
    assert "system prompt" in found["evidence"]
    assert found["where"].keys() >= {"template", "from", "to"}


def pin(pid, cores):
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def starved(engine, other):
    """It shares a core with four busy processes, and the other engine has another core."""
    cores = os.sched_getaffinity(0)
    # Sessions of their own, as Linux may share a core out by session.
    spin = (sys.executable, "-c", "import time\nwhile time.process_time() < 60: pass")
    hogs = [subprocess.Popen(spin, start_new_session=True) for _ in range(4)]
    try:
        pin(other.process.pid, {min(cores)})
        for process in (engine.process, *hogs):
            pin(process.pid, {max(cores)})
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
        for each in (engine, other):
            pin(each.process.pid, cores)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
async def test_one_of_two_servers_starved_of_cpu(harness, servers):
    gateway = await serve(harness, servers)
    with starved(servers[1], servers[0]):
        for _ in range(32):
            await gateway.send(question(0, tokens=5))
    found = await top_finding(harness, gateway)
    assert (found["cause"], found["where"]["replica"]) == ("slow_replica", servers[1].name)
