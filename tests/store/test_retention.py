"""What running gateways delete, from a store of each kind."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from tailgate.record import format_time
from tailgate.store.location import is_postgres
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.real.postgres import sql
from tests.store.test_released import RELEASED, made, restore
from tests.support.commands import tailgate
from tests.support.records import record
from tests.support.waiting import eventually

FIRST_RELEASE = RELEASED / "sqlite_2_postgres_1"
ANCIENT = 9000  # days


def run(url, statement):
    if is_postgres(url):
        return sql(url, statement)
    with closing(sqlite3.connect(url)) as db, db:
        return db.execute(statement).fetchall()


def ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def aged(*days, **fields):
    return [record(app=f"{age} days", started_at=ago(age), **fields) for age in days]


def ages(url):
    apps = RecordStore(url).frame(Selection(), ["app"])["app"].drop_nulls()
    return {int(app.split()[0]) for app in apps if app.endswith(" days")}


@pytest.fixture
def serve(harness, store_url, monkeypatch):
    """Starts a gateway on a machine of this name, and returns once it has applied retention."""
    monkeypatch.setattr("tailgate.store.query._APPLY_EVERY_S", 0.05)

    async def start(host, **records):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        records |= {"url": store_url, "spool": str(harness.folder / f"{host}.db")}
        RecordStore(store_url).add([])
        asked = f"SELECT CAST(asked_at AS text) FROM tailgate_retention WHERE gateway = '{host}:0'"
        before = run(store_url, asked)
        _, gateway = await harness.pair(records=records)
        await eventually(lambda: run(store_url, asked) != before)
        return gateway

    return start


async def left_of(url, *days):
    """Adds records of these ages, and waits for a sweep that has seen them."""
    RecordStore(url).add(aged(*days, ANCIENT))
    await eventually(lambda: ANCIENT not in ages(url))
    return ages(url)


def remember(url, gateway, days, asked_days_ago):
    RecordStore(url).add([])
    row = f"'{gateway}', {days * 86400}, '{format_time(ago(asked_days_ago))}'"
    run(url, f"INSERT INTO tailgate_retention VALUES ({row})")


async def test_a_new_store_keeps_a_week(store_url, serve):
    await serve("a")
    assert await left_of(store_url, 6, 8) == {6}


async def test_imported_logs_and_exports_never_expire(store_url, serve, tmp_path):
    (log := tmp_path / "log.csv").write_text(
        f"ts,app,output_tokens,total_ms\n{ago(40)},40 days,7,1\n"
    )
    RecordStore(other := str(tmp_path / "other.db")).add(aged(50))
    tailgate("export", export := tmp_path / "export.jsonl", "--records", other)
    for file in (log, export):
        assert tailgate("import", file, "--records", store_url).code == 0
    RecordStore(store_url).add(aged(60, source="import"))  # as the first release left them
    await serve("a", retention="1h")
    assert await left_of(store_url, 1) == {40, 50, 60}


@pytest.mark.parametrize("host", ["a", "its-successor"])
async def test_a_gateway_without_the_setting_takes_the_stores(store_url, serve, host, caplog):
    caplog.set_level("INFO")
    remember(store_url, "a:0", 30, asked_days_ago=20)
    gateway = await serve(host)
    gateway.wiring.reload()
    assert await left_of(store_url, 29, 31) == {29}
    assert caplog.text.count("records: kept for 30 days, as the store remembers") == 1


async def test_the_longest_of_several_holds_until_its_gateway_lowers_it(store_url, serve):
    patient = await serve("a", retention="30d")
    settings = patient.config.read_text()
    await serve("b", retention="2d")
    assert await left_of(store_url, 1, 4, 29, 31) == {1, 4, 29}
    patient.config.write_text(settings.replace("30d", "5d"))
    patient.wiring.reload()
    await eventually(lambda: ages(store_url) == {1, 4})


async def test_a_gateway_that_is_gone_is_forgotten_but_not_by_the_first_one_back(
    store_url, serve, monkeypatch
):
    remember(store_url, "gone:8080", 30, asked_days_ago=3)
    remember(store_url, "scaled-down:8080", 10, asked_days_ago=0.5)
    await serve("b", retention="2d")
    assert await left_of(store_url, 9, 29) == {9, 29}
    monkeypatch.setattr("tailgate.store.query._WAITS_FOR_OTHERS_S", 0.1)
    await eventually(lambda: ages(store_url) == {9})


async def test_an_older_store_is_taken_to_keep_what_it_has(store_url, serve):
    restore(FIRST_RELEASE, store_url)
    run(store_url, f"UPDATE records SET started_at = '{format_time(ago(29.5))}'")
    await serve("a")
    assert await left_of(store_url, 29, 31) == {29}
    kept = RecordStore(store_url).frame(Selection(until=ago(29.2)))
    assert kept.height == len(made(FIRST_RELEASE, "records"))
