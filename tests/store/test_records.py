"""RecordStore gives the same answers on SQLite and PostgreSQL."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from polars.testing import assert_frame_equal

from tailgate.errors import StoreError
from tailgate.frame import SCHEMA, to_frame
from tailgate.record import COLUMNS, JSON_COLUMNS, FailedAttempt, FleetEvent
from tailgate.store import frames
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.support.records import record

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
ALL = Selection()
ODD_TEXTS = ["NULL", "'NULL'", "a,b", 'say "x"', "it's", "l1\nl2", "\\N", "\\u0000", "%s"]
ODD_TEXTS += [" ü😀 ", "\ufeffx", "0012", ":model", "\\."]


def at(seconds, **fields):
    return record(started_at=NOON + timedelta(seconds=seconds), **fields)


def ids(frame):
    return frame["record_id"].to_list()


def assert_holds(frame, records):
    """PostgreSQL spaces JSON in its own way."""
    expected = to_frame(records)
    assert_frame_equal(frame.drop(JSON_COLUMNS), expected.drop(JSON_COLUMNS), check_exact=True)
    for name in JSON_COLUMNS:
        found, wanted = ([text and json.loads(text) for text in f[name]] for f in (frame, expected))
        assert found == wanted


def varied(count):
    """Columns that are constant, nearly constant, mostly null and all different."""
    rng = random.Random(1)

    def rarely(*values):
        return rng.choice(values) if rng.random() < 0.01 else None

    return [
        at(
            number * 0.001001,
            request_id=rng.choice(ODD_TEXTS),
            app=rarely(*ODD_TEXTS),
            model=rarely("other") or "m",
            stream=not rarely(True),
            has_tools=rng.choice([True, False, None]),
            output_tokens=rng.choice([0, -1, 2**62, None]),
            total_ms=round(rng.lognormvariate(8, 3), 3),
            wait_ms=rarely(0.001, 12.345) or 0.0,
            cost=rng.randrange(10**6) / 1e11,
            replica_labels={"zone": rng.choice(ODD_TEXTS)},
            failed_attempts=rarely([FailedAttempt("a", "reset", 1.5)]),
            gaps=[(1.0, 2.5)],
            limit=rarely(4),
        )
        for number in range(count)
    ]


@pytest.fixture
def store(store_url):
    return RecordStore(store_url)


def test_many_records_come_back_as_they_went_in_oldest_first(store, monkeypatch):
    monkeypatch.setattr(frames, "_CHUNK", 500)
    monkeypatch.setattr(frames, "_EXACT_UP_TO", 100)
    monkeypatch.setattr(frames, "_BATCH", 500)
    records = varied(1600)
    records[700].request_id = "cr\r"
    records[1100].request_id = "the separators \x1f and"
    records[1550].request_id = "\x1e"
    assert store.add(random.Random(2).sample(records, len(records))) == 1600
    assert_holds(store.frame(ALL), records)
    assert_holds(store.frame(ALL, latest=700), records[-700:])
    assert_holds(store.frame(Selection(model="other")), [r for r in records if r.model == "other"])
    assert store.frame(ALL, ["limit", "gaps"]).columns == ["limit", "gaps"]
    assert store.frame(Selection(app="none such")).shape == (0, len(COLUMNS))
    batches = list(store.batches(ALL))
    assert [batch.height for batch in batches] == [500, 500, 500, 100]
    for number, batch in enumerate(batches):
        assert_holds(batch, records[500 * number :][:500])


def test_an_export_keeps_every_digit_and_empty_text(store):
    records = [at(0, total_ms=0.1 + 0.2, cost=1e-9 / 3, app=""), at(1, total_ms=-1e300)]
    store.add(records)
    assert_holds(next(store.batches(ALL)), records)
    assert_holds(store.frame(ALL), records)


def test_a_store_without_records_gives_empty_answers(store):
    assert store.add([]) == 0
    for frame in (store.frame(ALL), store.frame(ALL, latest=5), store.overlapping(NOON, NOON, ALL)):
        assert frame.is_empty() and dict(frame.schema) == SCHEMA
    assert store.period(ALL) is None
    assert list(store.batches(ALL)) == store.events(None, None) == []
    assert store.by_id("x") == store.by_id("\0\udc80") == store.by_traces([]) == []


def test_reading_makes_no_store(store):
    for _ in range(2):
        with pytest.raises(StoreError, match=r"pass (its|the) --records"):
            store.frame(ALL)


def test_filters_apply_together_and_until_is_excluded(store):
    odd = "'; DROP TABLE records; -- %s :app"
    store.add([at(n, record_id=str(n), app=odd if n % 2 else "a", user="u") for n in range(8)])
    chosen = Selection(since=at(1).started_at, until=at(7).started_at, app=odd, user="u")
    assert ids(store.frame(chosen)) == ids(next(store.batches(chosen))) == ["1", "3", "5"]
    assert ids(store.frame(chosen, latest=2)) == ["3", "5"]
    assert store.period(chosen) == (at(1).started_at, at(5).started_at)
    assert store.period(Selection(app="\udc80")) is None


def test_overlapping_finds_whatever_was_open_however_early_it_began(store):
    spans = {
        "days": (-200_000, 200_001_000),
        "hour-ended-just-before": (-3601, 3_600_999.9),
        "hour": (-3600, 3_600_000),
        "other-app": (-3599, 3_600_000),
        "past-a-minute": (-60.001, 60_001),
        "minute": (-60, 60_000),
        "ended": (-2, 1999.999),
        "unknown-before": (-1, None),
        "unknown-inside": (1, None),
        "last": (10, 5),
        "later": (10.000001, 5),
    }
    store.add(
        [
            at(start, record_id=name, total_ms=ms, app="b" if name == "other-app" else "a")
            for name, (start, ms) in spans.items()
        ]
    )
    window = (NOON, at(10).started_at)
    expected = ["days", "hour", "past-a-minute", "minute", "unknown-inside", "last"]
    assert ids(store.overlapping(*window, Selection(app="a"), ["record_id"])) == expected
    narrowed = Selection(app="a", since=at(-4000).started_at, until=at(5).started_at)
    assert ids(store.overlapping(*window, narrowed)) == expected[1:-1]


def test_records_are_found_by_any_id_and_by_their_traces(store):
    first, second, third = records = varied(3)
    first.trace_id, second.trace_id, third.trace_id = "t1", "t2", "t1"
    second.upstream_request_id = "up"
    store.add(records[::-1])
    assert store.by_id("t1") == store.by_traces(["t1", "t1", "up"]) == [first, third]
    assert store.by_id("up") == store.by_id(second.record_id) == [second]


def test_adding_again_adds_nothing_and_events_keep_to_their_period(store):
    events = [
        FleetEvent(event_id=str(n), at=at(n).started_at, gateway="g", kind="left", replica="r")
        for n in range(3)
    ]
    items = [*varied(2), *events]
    assert [store.add(items[:3] * 2), store.add(items), store.add(items)] == [3, 2, 0]
    assert store.events(None, None) == events
    assert store.events(events[1].at, events[2].at) == [events[1]]


def test_values_that_no_database_takes_cost_only_themselves(store):
    odd = at(1, max_tokens=10**30, model="a\udc80", replica_labels={"a": "\udc80"})
    assert store.add([at(0), odd, at(2, ttft_ms=float("nan"), total_ms=float("inf"))]) == 3
    frame = store.frame(ALL, ["max_tokens", "model", "ttft_ms", "total_ms"])
    assert frame.rows()[1:] == [(None, "a?", None, 100), (None, "m", None, None)]


def test_engine_times_fill_only_what_is_unknown(store):
    store.add([at(0, record_id="a"), at(1, record_id="b", queue_ms=1), at(2, record_id="c")])
    times = [("a", 5.0, None), ("b", 9.0, 7.5), ("c", None, None), ("gone", 1.0, 1.0)]
    assert [store.fill_engine_times(given) for given in (times, times, [])] == [2, 0, 0]
    assert store.frame(ALL, ["queue_ms", "prefill_ms"]).rows() == [
        (5, None),
        (1, 7.5),
        (None, None),
    ]
