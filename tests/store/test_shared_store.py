"""Gateway processes and commands with a postgresql:// URL."""

import asyncio
import itertools

import pytest
from typer.testing import CliRunner

from tailgate.cli.main import app
from tailgate.config.schema import RecordSettings
from tailgate.errors import StoreError
from tailgate.store.location import local_store
from tailgate.store.records import RecordStore
from tests.real.postgres import PASSWORD, sql
from tests.support.waiting import eventually, free_port

BACKLOG = "tailgate_spool_backlog_records"


@pytest.mark.real
async def test_every_record_arrives_once_after_an_outage_under_traffic(harness, postgres):
    url, upstream = postgres.new_database(), await harness.upstream()
    sent, numbers, running = [], itertools.count(), True

    async def start(name):
        spool = {"TAILGATE_RECORDS_SPOOL": str(harness.folder / f"{name}.db")}
        return await harness.process("--upstream", upstream.url, "--records", url, env=spool)

    async def send(gateway):
        name = f"r{next(numbers)}"
        assert (await gateway.send(headers={"x-request-id": name})).status == 200
        sent.append(name)
        return name

    async def traffic(gateway):
        while running:
            await send(gateway)
            await asyncio.sleep(0.005)

    async def backlog_of(gateway, test):
        async def holds():
            return test(await gateway.metric(BACKLOG))

        await eventually(holds, 60)

    first, second = await start("first"), await start("second")
    senders = [asyncio.create_task(traffic(gateway)) for gateway in (first, second)]
    await second.stored(await send(first))  # through PostgreSQL
    await asyncio.to_thread(postgres.stop)
    for gateway in (first, second):
        await gateway.stored(await send(gateway))
        await backlog_of(gateway, lambda count: count > 50)
        await eventually(lambda gateway=gateway: "Records wait in" in gateway.err)
    running = False
    await asyncio.gather(*senders)

    assert await second.terminate() == 0
    restarted = await start("second")
    running, senders = True, [asyncio.create_task(traffic(g)) for g in (first, restarted)]
    await asyncio.to_thread(postgres.start)
    await eventually(lambda: all("takes them again" in g.err for g in (first, restarted)), 60)
    running = False
    await asyncio.gather(*senders)
    for gateway in (first, restarted):
        await gateway.stored(await send(gateway))
        await backlog_of(gateway, lambda count: count == 0)
        assert await gateway.metric("tailgate_dropped_total") == 0
    await send(first)  # and what is left at exit follows
    assert [await gateway.terminate() for gateway in (first, restarted)] == [0, 0]

    assert sorted(name for (name,) in sql(url, "SELECT request_id FROM records")) == sorted(sent)
    assert sql(url, "SELECT count(*) FROM fleet_events WHERE kind = 'joined'") == [(3,)]
    assert not any(PASSWORD in g.err + g.out for g in (first, second, restarted))


async def test_without_a_server_the_spool_answers_and_what_expires_there_is_counted(harness):
    nowhere = f"postgres://ann:SECRET@127.0.0.1:{free_port()}/db"
    spool = harness.folder / "spool.db"
    _, gateway = await harness.pair(records={"url": nowhere, "spool": str(spool), "retention": 1})
    await gateway.send()
    await eventually(lambda: gateway.metric("tailgate_dropped_total", kind="records"))
    assert (await gateway.admin("/requests/unknown")).status_code == 404
    assert (harness.folder / "spool.db.key").exists()


async def check(harness, url):
    upstream = await harness.upstream()
    arguments = ["check", "--upstream", upstream.url, "--records", url]
    spool = {"TAILGATE_RECORDS_SPOOL": str(harness.folder / "spool.db")}
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, env=spool)


@pytest.mark.real
async def test_check_lists_and_probes_postgresql_and_changes_nothing(
    harness, postgres, monkeypatch
):
    name = postgres.new_database().rpartition("/")[2]
    shown = postgres.url(name, password="")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    done = await check(harness, shown)
    assert done.exit_code == 0 and "`serve` will create the tables" in done.output
    assert f"  {shown}  records and fleet events" in done.output.partition("Outbound")[2]
    assert sql(shown, "SELECT to_regclass('records')") == [(None,)]

    sql(
        shown,
        f"CREATE USER powerless PASSWORD '{PASSWORD}'; REVOKE ALL ON SCHEMA public FROM PUBLIC",
    )
    for url, cause in {
        postgres.url(name, password="WRONG"): "password authentication failed",
        postgres.url("missing"): 'database "missing" does not exist',
        postgres.url(name, "powerless"): "may not create tables",
        f"{shown}?options=-cdefault_transaction_read_only%3Don": "is read-only",
    }.items():
        done = await check(harness, url)
        assert done.exit_code == 1 and cause in done.output
        assert "WRONG" not in done.output and PASSWORD not in done.output


@pytest.mark.parametrize(
    "url",
    [
        "postgres://ann:SECRET@127.0.0.1:{port}/db",
        " PostgreSQL://ann:SECRET@127.0.0.1:{port}/db\n",
        "postgresql://127.0.0.1:{port}/db?password=SECRET&sslpassword=SECRET",
        "postgresql://ann:a@SECRET@127.0.0.1:{port}/db",
        "postgresql://ann:SECRET/SECRET@127.0.0.1:{port}/db",
        "postgresql://ann:12/SECRET@127.0.0.1:{port}/db",
        "postgresql://ann:a?b#SECRET@127.0.0.1:{port}/db",
        "postgresql://ann:%zzSECRET@127.0.0.1:{port}/db",
        "postgresql://ann:%ffSECRET@127.0.0.1:{port}/db",
        "postgresql://ann:SECRET@127.0.0.1:{port}/db?unknown=1",
        "postgresql://ann:SECRET@[::1/db",
        "postgresql://ann:SECRET",
        "postgresql+psycopg://ann:SECRET@127.0.0.1/db",
        "postgresql:/ann:SECRET@127.0.0.1/db",
        "host=127.0.0.1 password=SECRET",
    ],
)
def test_no_message_shows_a_password(url):
    with pytest.raises(StoreError) as raised:
        RecordStore(url.format(port=free_port())).by_id("x")
    assert "SECRET" not in str(raised.value) and "\n" not in str(raised.value)


def test_the_local_store_is_the_file_or_the_spool():
    assert local_store(RecordSettings(url="a.db", spool="b.db")).name == "a.db"
    assert local_store(RecordSettings(url="postgres:///db", spool="b.db")).name == "b.db"
    with pytest.raises(StoreError, match=r"^records\.spool: must be the path"):
        local_store(RecordSettings(url="postgres:///db", spool="postgres://ann:SECRET@db"))
