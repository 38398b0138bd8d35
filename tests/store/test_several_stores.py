"""`--records` given several times, and several gateways on one file."""

import asyncio
import json
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.frame import to_frame
from tailgate.load.workloads import Bounds, Scale
from tailgate.record import FleetEvent
from tailgate.runtime.load import records_workload
from tailgate.store.location import fingerprint_key_beside
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore, merged_batches
from tailgate.store.sqlite import StoreWriter
from tests.support.commands import tailgate
from tests.support.records import record

START = datetime(2026, 3, 1, 10, tzinfo=UTC)
ALL = [f"r{number}" for number in range(6)]


def at(second):
    return START + timedelta(seconds=second)


def numbered(*numbers):
    sizes = {"input_tokens": 10, "output_tokens": 5, "total_ms": 1500.0}
    return [record(record_id=f"r{n}", started_at=at(n), **sizes) for n in numbers]


@pytest.fixture
def urls(store_url, tmp_path):
    """Both have r2 and r3."""
    shared = FleetEvent(event_id="both", at=at(1), gateway="g", kind="left")
    own = FleetEvent(event_id="one", at=at(0), gateway="g", kind="joined")
    RecordStore(store_url).add([*numbered(0, 2, 3, 4), shared])
    RecordStore(other := str(tmp_path / "other.db")).add([*numbered(1, 2, 3, 5), shared, own])
    return store_url, other


def test_every_way_of_reading_has_each_record_once(urls):
    store, everything = RecordStore(*urls), Selection()
    assert store.frame(everything, ["record_id"])["record_id"].to_list() == ALL
    assert store.frame(everything, ["total_ms"]).shape == (6, 1)
    assert store.frame(everything, latest=4)["record_id"].to_list() == ALL[2:]
    assert store.overlapping(at(2), at(3), everything)["record_id"].to_list() == ALL[1:4]
    assert [len(store.by_id(name)) for name in ALL] == [1] * 6
    assert store.period(everything) == (at(0), at(5))
    assert [event.event_id for event in store.events(None, None)] == ["one", "both"]


def test_the_commands_read_them_all(urls, tmp_path):
    both = ("--records", urls[0], "--records", urls[1])
    export = tmp_path / "all.jsonl"
    assert tailgate("export", export, *both).code == 0
    assert [json.loads(line)["record_id"] for line in export.read_text().splitlines()] == ALL
    assert tailgate("find", "--since", "2026-03-01", "--json", *both).json["requests"] == 6
    assert "6 requests" in tailgate("report", *both).words
    assert [tailgate("explain", name, *both).code for name in ("r0", "r5")] == [0, 0]
    assert tailgate("find", "--since", "2026-03-01", *both).words.count("--records") == 2
    assert "already uses that file" in tailgate("report", "--html", urls[1], *both).text
    replayed = records_workload([*urls, str(export)], Selection(), "m", Scale(1, 1, 1), Bounds())
    assert len(replayed.requests) == 6


def test_a_user_is_found_by_each_stores_own_key(tmp_path):
    both = []
    for name in ("a", "b"):
        (log := tmp_path / f"{name}.csv").write_text(
            f"id,user,output_tokens,total_ms\n{name},ann,7,9"
        )
        both += ["--records", tmp_path / f"{name}.db"]
        assert tailgate("import", log, *both[-2:]).code == 0
    found = tailgate("find", "--user", "ann", "--json", *both).json
    assert found["requests"] == 2 and "missing" not in found["summary"]
    (tmp_path / "b.db.key").unlink()
    found = tailgate("find", "--user", "ann", "--json", *both).json
    assert found["requests"] == 1 and "Some may be missing" in found["summary"]
    assert "b.db.key cannot be read" in found["summary"]


def test_one_that_is_missing_is_not_passed_over(tmp_path):
    RecordStore(there := str(tmp_path / "t.db")).add(numbered(0))
    ran = tailgate("report", "--records", "absent.db", "--records", there)
    assert ran.code == 2 and "absent.db: no such store" in ran.text


@pytest.mark.parametrize("command", [("serve",), ("check",), ("import", "log.csv")])
def test_a_command_that_writes_takes_one(command):
    ran = tailgate(*command, "--records", "a.db", "--records", "b.db")
    assert ran.code == 2 and "writes to one store" in ran.text


TIED = to_frame(record(record_id=f"r{n:02}", started_at=at(n // 3)) for n in range(12))


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sets(st.integers(0, 11)), st.integers(1, 4)), min_size=2, max_size=3))
def test_batches_merge_in_order_wherever_they_are_cut(stores):
    frame = TIED.select("record_id", "started_at")
    streams = [frame[sorted(rows)].iter_slices(size) if rows else iter(()) for rows, size in stores]
    merged = [row for batch in merged_batches(streams) for row in batch.rows()]
    assert sorted(merged) == [frame.row(n) for n in sorted(set().union(*(s for s, _ in stores)))]
    assert merged == sorted(merged, key=lambda row: row[1])


def test_gateways_that_start_together_on_one_file_all_open_it_and_get_one_key(tmp_path):
    together = Barrier(3)

    def start(path):
        together.wait()
        StoreWriter(path).close()
        return fingerprint_key_beside(path)

    with ThreadPoolExecutor(3) as threads:
        for number in range(15):
            assert len(set(threads.map(start, [tmp_path / f"{number}.db"] * 3))) == 1


async def test_two_gateways_share_a_file_that_only_its_owner_can_read(harness):
    upstream, folder = await harness.upstream(), harness.folder / "new"
    flags = ("--upstream", upstream.url, "--records", str(folder / "t.db"))
    gateways = await asyncio.gather(harness.process(*flags), harness.process(*flags))
    for number in range(20):
        headers = {"x-request-id": "r", "x-tailgate-user": "ann"}
        assert (await gateways[number % 2].send(headers=headers)).status == 200
    for gateway in gateways:
        assert len({one["user"] for one in await gateway.stored("r", 20)}) == 1
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {"new": 0o700} | {f"t.db{end}": 0o600 for end in ("", "-wal", "-shm", ".key")}
