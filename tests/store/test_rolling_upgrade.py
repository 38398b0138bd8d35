"""A PostgreSQL store of the first release, while gateways of both versions use it."""

from contextlib import closing

import psycopg
import pytest

from tailgate.store.forwarder import Forwarder
from tailgate.store.postgres import Database, check_database
from tailgate.store.records import RecordStore
from tailgate.store.sqlite import Retention, StoreWriter
from tests.real.postgres import PASSWORD, sql
from tests.store.test_forwarding import held, named, stop
from tests.store.test_released import assert_whole, restore
from tests.store.test_retention import FIRST_RELEASE
from tests.support.waiting import eventually

pytestmark = pytest.mark.real


@pytest.fixture
def url(postgres):
    restore(FIRST_RELEASE, url := postgres.new_database())
    return url


def test_a_released_gateway_writes_on_through_the_migration(url):
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as released:
        columns = released.execute("SELECT * FROM records LIMIT 0").description
        listed = ", ".join(f'"{column.name}"' for column in columns)
        RecordStore(url).add(named("new", engine="vllm"))
        released.execute(
            f"INSERT INTO records ({listed}) SELECT {listed} "
            "FROM json_populate_recordset(NULL::records, %s::json)",
            ('[{"record_id": "old", "started_at": "2030-01-01T00:00:00Z"}]',),
        )
    assert [RecordStore(url).by_id(name)[0].engine for name in ("old", "new")] == [None, "vllm"]
    # It asks this whenever it connects, and goes on only if the answer is 1.
    assert sql(url, "SELECT max(version) FROM tailgate_schema") == [(1,)]


def test_a_store_that_a_later_release_only_added_to_is_still_used(url):
    RecordStore(url).add([])
    sql(url, "ALTER TABLE records ADD later text; UPDATE tailgate_schema SET steps = steps + 1")
    store = RecordStore(url)
    assert store.add(named("new", engine="vllm")) == 1
    assert store.by_id("new")[0].engine == "vllm" and store.take_lease("me", 1)
    store.remove(["new"])
    assert_whole(store, FIRST_RELEASE)


async def test_a_user_who_may_not_migrate_still_reads_and_forwards(postgres, url, tmp_path, caplog):
    sql(url, f"CREATE USER tenant PASSWORD '{PASSWORD}'")
    sql(url, "GRANT ALL ON records, fleet_events, tailgate_schema TO tenant")
    theirs = postgres.url(url.rpartition("/")[2], "tenant")
    assert_whole(RecordStore(theirs), FIRST_RELEASE)
    assert "may not migrate" in check_database(Database(theirs))
    assert "`serve` will migrate" in check_database(Database(url))
    with closing(StoreWriter(path := tmp_path / "spool.db")) as spool:
        (forwarder := Forwarder(theirs, path, Retention("g", None))).start()
        try:
            spool.write(named("before", engine="vllm"))
            await eventually(lambda: "before" in held(url))
            await eventually(lambda: "start one gateway as the tables' owner" in caplog.text)
            RecordStore(url).add([])
            spool.write(named("after", engine="vllm"))
            await eventually(lambda: "after" in held(url))
        finally:
            stop(forwarder)
    assert [RecordStore(url).by_id(n)[0].engine for n in ("before", "after")] == [None, "vllm"]
