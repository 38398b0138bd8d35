"""A filter chooses which requests are shown, never what counts as healthy."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from tailgate.config import Settings
from tailgate.report.find import history_before
from tailgate.report.hours import SHOWN, Reader
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.report.command import as_json
from tests.report.stores import story, write_store
from tests.report.tables import START
from tests.support.records import record


def at(second):
    return START + timedelta(seconds=second)


@pytest.mark.parametrize(
    "selection",
    [
        Selection(app="chat"),
        Selection(template="chat-v1"),
        Selection(replica="pod-3"),
        Selection(since=at(500)),
        Selection(since=at(500), app="chat"),
        Selection(run="late"),
    ],
)
def test_the_other_requests_are_read_and_not_shown(tmp_path, selection):
    records = [replace(r, run="late" if n >= 550 else None) for n, r in enumerate(story()[:600])]
    store = RecordStore(str(write_store(tmp_path, records)))
    frame = Reader(store, selection, Settings()).whole().frame
    assert frame.height == 600
    assert frame.filter(SHOWN)["record_id"].equals(store.frame(selection)["record_id"])


def test_a_since_inside_an_incident_still_sees_the_fault(tmp_path):
    def slowed(r):
        decode = 4 * r.decode_ms
        return replace(r, tpot_ms=4 * r.tpot_ms, decode_ms=decode, total_ms=r.ttft_ms + decode)

    healthy = [r for r in story()[:400] if r.replica != "pod-3"]
    store = write_store(tmp_path, [*healthy[:300], *map(slowed, healthy[300:])])
    found = as_json(store, "--since", healthy[310].started_at.isoformat())
    assert (found["requests"], found["verdict"]) == (len(healthy) - 310, "system")


def test_history_is_bounded_and_reaches_behind_a_long_incident(tmp_path):
    every_20_s = [
        record(record_id=str(n), started_at=at(-20 * n), model="m") for n in range(1, 7000)
    ]
    store = RecordStore(str(write_store(tmp_path, every_20_s)))
    times = history_before(store, START, ["m"], ("record_id", "started_at"), 1000)["started_at"]
    assert times.is_sorted()
    assert len(times) <= 4000
    assert times[-1] == at(-20)
    assert times[0] < START - timedelta(hours=18)
