"""`tailgate watch` in real time: its metrics, its webhook, and a database that goes away."""

import asyncio
import os
import re
import subprocess
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import httpx2
import pytest

from tailgate.config import Settings
from tailgate.store.records import RecordStore
from tailgate.watch import incidents
from tailgate.watch import service as serving
from tailgate.watch.service import Service
from tests.diagnosis.formula import fleet, slow_down
from tests.real.postgres import Postgres
from tests.support.commands import tailgate
from tests.support.process import COMMAND
from tests.support.upstream import replies
from tests.support.waiting import eventually

PLACE = {"cause": "slow_replica", "model": "qwen", "replica": "pod-1", "app": ""}
PATIENCE_S = 90


def add_a_fault(url):
    """Three minutes of requests, in whose second half pod-1 is three times slower."""
    records = fleet(540, replicas=3, every_s=1 / 3, model="qwen", user="alice")
    shift = datetime.now(UTC) - timedelta(seconds=5) - records[-1].started_at
    for number, record in enumerate(records):
        record.started_at += shift
        record.replica = record.replica.replace("r", "pod-")
        if record.replica == "pod-1" and number > len(records) / 2:
            slow_down(record, 3)
    (store := RecordStore(url)).add(records)
    return store


@pytest.fixture
def store(tmp_path):
    return add_a_fault(str(tmp_path / "t.db"))


@asynccontextmanager
async def running(service):
    task = asyncio.create_task(service.run("https://tailgate.example/"))
    try:
        yield service.registry.get_sample_value
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(serving, "LOOK_EVERY_S", 0.4)


async def test_the_webhook_hears_of_each_change_once_and_of_no_name(store, harness, monkeypatch):
    hook = await harness.upstream(replies(b"busy", 503))
    url = f"{hook.url}/services/T0/secret?sig=1"
    async with running(Service(store, Settings(), url)):
        await eventually(lambda: len(hook.calls) > 1, PATIENCE_S)
        hook.handler = replies(b"ok")
        await eventually(lambda: store.incidents()[0].announced, PATIENCE_S)
    (incident,), tries = store.incidents(), len(hook.calls)
    assert hook.calls[-1].target == "/services/T0/secret?sig=1"
    (text,) = hook.calls[-1].json().values()
    assert text.startswith("tailgate: slow_replica since 20") and "times" in text
    assert text.endswith(f"https://tailgate.example/incidents/{incident.incident_id}")
    assert not re.search("qwen|pod-|alice", text) and "aliases" in text

    monkeypatch.setattr(incidents, "QUIET", timedelta(0))
    monkeypatch.setattr(incidents, "SHORTEST_OPEN", timedelta(0))
    monkeypatch.setattr("tailgate.watch.watcher._NO_TRAFFIC", timedelta(0))
    async with running(Service(store, Settings(), url)) as value:
        await eventually(lambda: store.incidents()[0].announced == "closed", PATIENCE_S)
        assert value("tailgate_incident", PLACE) is None
    assert [" ended at " in call.json()["text"] for call in hook.calls[tries:]] == [True]


@pytest.mark.real
async def test_an_incident_outlives_a_restart_of_the_database(caplog):
    with Postgres() as postgres:
        store = add_a_fault(postgres.new_database())
        async with running(Service(store, Settings())) as value:
            await eventually(lambda: value("tailgate_incident", PLACE), PATIENCE_S)
            (before,) = store.incidents()
            await asyncio.to_thread(postgres.stop)
            await eventually(lambda: "trying again" in caplog.text, PATIENCE_S)
            assert value("tailgate_incident", PLACE) == 1
            await asyncio.to_thread(postgres.start)
            await eventually(lambda: "the store: works again" in caplog.text, PATIENCE_S)
            lost = value("tailgate_lost_seconds_total", {"cause": "slow_replica", "model": "qwen"})
        (after,) = store.incidents()
    assert (after.incident_id, after.began) == (before.incident_id, before.began)
    assert lost == pytest.approx(after.lost_s, rel=0.05)


async def test_an_empty_store_is_not_taken_for_a_healthy_fleet(tmp_path, caplog):
    await Service(RecordStore(str(tmp_path / "mistyped.db")), Settings()).look()
    assert "there are no recent ones" in caplog.text


async def test_the_command_serves_an_incident_and_stops_cleanly(store, tmp_path):
    opening = Service(store, Settings())
    for _ in range(2):
        await opening.look()
    opening._watcher.stop()
    (incident,), log = store.incidents(), tmp_path / "log"
    flags = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--token-env=TOKEN"]
    with log.open("w") as err:
        process = subprocess.Popen(
            [*COMMAND, "watch", f"--records={store.name}", *flags],
            env=os.environ | {"TOKEN": "sixteen-letters-or-more"},
            stderr=err,
        )
    try:
        await eventually(lambda: "watching" in log.read_text(), PATIENCE_S)
        ui, metrics = re.findall(r"http://\S+", log.read_text())
        async with httpx2.AsyncClient(timeout=PATIENCE_S) as http:

            async def has_it():
                return "tailgate_incident{" in (await http.get(f"{metrics}/metrics")).text

            await eventually(has_it, PATIENCE_S)
            link = f"{ui}/incidents/{incident.incident_id}"
            assert f'link="{link}"' in (await http.get(f"{ui}/metrics")).text
            assert (await http.get(link)).status_code == 401
            assert (await http.get(f"{metrics}/incidents")).status_code == 404
            page = await http.get(link, headers={"authorization": "Bearer sixteen-letters-or-more"})
            assert "pod-1" in page.text
        process.terminate()
        assert await asyncio.to_thread(process.wait, PATIENCE_S) == 0
    finally:
        process.kill()
    assert "Traceback" not in log.read_text()
    assert store.take_lease("the next one", 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "others could read the records"),
        (["--webhook-env", "https://hooks.example/secret"], "must name an environment variable"),
        (["--public-url", "tailgate.example"], "--public-url: is not an http"),
    ],
)
def test_bad_flags_are_refused(flags, cause, tmp_path):
    ran = tailgate("watch", "--records", tmp_path / "t.db", *flags)
    assert ran.code == 2 and cause in ran.err and "secret" not in ran.err
