"""A large period is read in slices, and says what reading it whole would. Here, large is small."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from benchmarks.large_store import HOUR, Slowdown, fill, hours_of
from tailgate.config import Settings
from tailgate.errors import StoreError
from tailgate.report import compare, hours
from tailgate.report.build import load_report
from tailgate.report.contents import report_json
from tailgate.report.measures import PERCENTILE_ERROR
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.support.records import record

START = datetime(2025, 3, 3, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
REQUESTS, HOURS, SLICE = 12_000, 12, 2500
INCIDENT = Slowdown(9 * HOUR - 5 * MINUTE, 9 * HOUR + 5 * MINUTE)
SETTINGS = Settings(
    prices={"*": {"input": 0.2, "cached": 0.02, "output": 0.6}},
    slos={"interactive": {"total": "3s", "target": "90%"}},
)
EVERYTHING = Selection()


def make_large(monkeypatch):
    monkeypatch.setattr(hours, "MOST_READ_WHOLE", SLICE)
    monkeypatch.setattr(hours, "MOST_IN_A_SLICE", SLICE)
    monkeypatch.setattr(hours, "MOST_SAMPLED", 2000)
    monkeypatch.setattr(hours, "KEPT_SHARE", 0.25)
    monkeypatch.setattr(hours, "_SLICE_HISTORY", 1000)


def report_of(path, selection=EVERYTHING, settings=SETTINGS, **options):
    return load_report(RecordStore(str(path)), selection, UTC, settings=settings, **options)


def faults(report):
    return [finding for finding in report.findings if finding.kind == "system"]


def morning(folder, change=lambda hour: hour, fault=None, requests=REQUESTS):
    """Six quiet hours share a slice, and the last hours need two slices each."""
    fill(folder / "t.db", map(change, hours_of(requests, START, HOURS, fault)))
    return folder / "t.db"


@pytest.fixture(scope="module")
def digested(tmp_path_factory):
    """The store with its digests, its report when read whole, and its report in slices."""
    path = morning(tmp_path_factory.mktemp("hours"), fault=INCIDENT)
    whole = report_of(path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        make_large(monkeypatch)
        return path, whole, report_of(path)


@pytest.fixture
def store(digested, tmp_path):
    return shutil.copy(digested[0], tmp_path)


@pytest.fixture
def diagnosed(monkeypatch):
    """It makes the period large, and lists the first and last shown request of each diagnosis."""
    make_large(monkeypatch)
    seen, diagnose = [], hours.diagnose

    def spy(frame, events, only):
        assert frame[hours.SHOWN].sum() <= SLICE
        seen.append(frame.filter(hours.SHOWN)["started_at"].gather([0, -1], null_on_oob=True))
        return diagnose(frame, events, only)

    monkeypatch.setattr(hours, "diagnose", spy)
    return seen


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_an_incident_across_two_hours_is_one_finding(digested):
    _, whole, sliced = digested
    (truth,), (found,) = faults(whole), faults(sliced)
    assert (found.cause, found.where.replica, found.ongoing) == ("slow_replica", "qwen-1", False)
    assert abs(found.began - START - INCIDENT.since) < MINUTE
    assert abs(found.ended - START - INCIDENT.until) < MINUTE
    assert (found.requests, found.lost_s) == pytest.approx((truth.requests, truth.lost_s), rel=0.05)
    assert found.gain["p99"].without_ms == pytest.approx(truth.gain["p99"].without_ms, rel=0.1)
    assert [f.cause for f in sliced.findings] == [f.cause for f in whole.findings]
    assert sliced.slowest[0].record_id == whole.slowest[0].record_id


def test_counts_are_exact_and_percentiles_within_their_error(digested):
    def counts(report):
        details = report.models[0].details
        return (
            (
                report.requests,
                report.failed,
                report.since,
                report.until,
                report.slos,
                report.engines,
            ),
            {row.replica: (row.requests, round(row.failed_share, 9)) for row in details.replicas},
            {row.value: (row.requests, round(row.share, 9)) for row in details.mix["app"]},
            [(bucket.at, bucket.requests) for bucket in report.timeline.buckets],
            round(report.cost.total, 9),
        )

    _, whole, sliced = digested
    assert counts(sliced) == counts(whole)
    for name in ("total_ms", "ttft_ms", "tpot_ms"):
        exact, tallied = (vars(getattr(report.models[0], name)) for report in (whole, sliced))
        assert tallied == pytest.approx(exact, rel=PERCENTILE_ERROR)


def test_a_samples_counts_are_scaled_up_and_say_so(digested):
    _, whole, sliced = digested
    assert report_json(whole)["sample"] is None
    sample = report_json(sliced)["sample"]
    assert (sample["requests"], sample["slos_are_exact"]) == (2000, True)
    for count in (lambda r: r.cache.requests, lambda r: r.cache.misses[0].misses):
        assert abs(count(sliced) - count(whole)) < 3 * (count(whole) / sample["share"]) ** 0.5
    assert sliced.cache.chains == whole.cache.chains


def test_known_hours_are_not_diagnosed_again(digested, store, diagnosed):
    assert report_json(replace(report_of(store), store="")) == report_json(
        replace(digested[2], store="")
    )
    assert diagnosed == []


def test_only_the_ragged_ends_are_read_anew(store, diagnosed):
    period = Selection(since=START + 7.5 * HOUR, until=START + 11.25 * HOUR)
    before = sql(store, "SELECT * FROM tailgate_digests")
    assert report_of(store, period).requests == RecordStore(store).frame(period).height
    assert [times.dt.hour().to_list() for times in diagnosed] == [[7, 7], [11, 11]]
    assert sql(store, "SELECT * FROM tailgate_digests") == before


@pytest.mark.parametrize("spoiled", ["late record", "deleted record", "damaged", "other release"])
def test_a_digest_that_no_longer_holds_is_made_again(store, diagnosed, spoiled):
    if spoiled == "late record":
        RecordStore(store).add([record(record_id="late", started_at=START, model="qwen")])
    elif spoiled == "deleted record":
        sql(store, "DELETE FROM records WHERE rowid = 1")
    else:
        ((hour, data),) = [next(RecordStore(store).digests(None, None))]
        part = b"PAR1" if spoiled == "damaged" else hours.DIGEST_VERSION.encode()
        RecordStore(store).save_digest(hour, data.replace(part, b"9" * len(part)))
    ((count,),) = sql(store, "SELECT count(*) FROM records")
    assert [report_of(store).requests, report_of(store).requests] == [count, count]
    assert [times.dt.hour().to_list() for times in diagnosed] == [[0, 0]]


def test_a_store_that_cannot_be_written_still_gets_its_report(
    store, diagnosed, monkeypatch, caplog
):
    def refuse(*_):
        raise StoreError("t.db: is read-only")

    sql(store, "DELETE FROM tailgate_digests WHERE hour < '2025-03-03T03'")
    monkeypatch.setattr(RecordStore, "save_digest", refuse)
    assert report_of(store).requests == REQUESTS
    assert caplog.text.count("is read-only") == 1


def test_other_settings_need_no_new_digests(digested, store, diagnosed):
    slos = {"interactive": {"total": "2s"}}
    found = report_of(store, settings=Settings(slos=slos, templates={"chat-v1": "support"}))
    ((met,),) = sql(store, "SELECT avg(total_ms <= 2000 AND outcome = 'ok') FROM records")
    assert (diagnosed, found.sample.slos_are_exact) == ([], False)
    assert found.slos[0].attainment == pytest.approx(met, abs=0.03)
    assert found.models[0].details.mix["template"][0].value == "support"
    assert "chat-v1" not in json.dumps(report_json(found))


def test_a_narrow_filter_is_exact(store, diagnosed):
    selection = Selection(replica="qwen-1", app="search")
    found, own = report_of(store, selection), RecordStore(store).frame(selection)
    assert (found.requests, found.sample) == (own.height, None)
    assert found.models[0].total_ms.p50 == own.filter(outcome="ok")["total_ms"].median()
    assert [fault.cause for fault in faults(found)] == ["slow_replica"]


def test_an_aggregate_report_has_no_name_from_any_digest(digested, store, diagnosed):
    found = report_of(store, aggregate_only=True)
    (fault,) = faults(found)
    assert (found.names[fault.where.replica], fault.began.second) == ("qwen-1", 0)
    assert found.cost.total == pytest.approx(digested[1].cost.total)
    text = json.dumps(report_json(found))
    assert [name for name in ("qwen", "search", "europe", "0000000000") if name in text] == []


def test_a_model_is_picked_from_the_digests_and_load_tests_are_left_out(tmp_path, diagnosed):
    def mixed(hour):
        return hour.with_columns(
            model=pl.when(app="chat").then(pl.lit("small")).otherwise("model"),
            source=pl.when(app="agent").then(pl.lit("load")).otherwise("source"),
        )

    path = morning(tmp_path, mixed, requests=6000)
    by_app = dict(sql(path, "SELECT app, count(*) FROM records GROUP BY app"))
    found = report_of(path)
    assert {m.model: m.requests for m in found.models} == {
        "small": by_app["chat"],
        "qwen": by_app["search"],
    }
    assert (found.synthetic.load_requests, found.synthetic.left_out) == (by_app["agent"], True)
    diagnosed.clear()
    found = report_of(path, Selection(model="small"))
    assert (found.requests, found.synthetic, diagnosed) == (by_app["chat"], None, [])


def test_a_store_of_load_tests_alone_shows_them(tmp_path, diagnosed):
    path = morning(tmp_path, lambda hour: hour.with_columns(source=pl.lit("load")), requests=3000)
    found = report_of(path)
    assert (found.requests, found.synthetic.left_out) == (3000, False)


def test_a_slowdown_that_outlasts_the_history_goes_on(tmp_path, diagnosed, monkeypatch):
    monkeypatch.setattr("tailgate.report.find._FURTHER_BACK", ())
    path = morning(tmp_path, fault=Slowdown(8 * HOUR, 99 * HOUR, replica=None))
    (fault,) = faults(report_of(path))
    assert (fault.cause, fault.ongoing, fault.ended) == ("fleet_slowdown", True, None)
    assert abs(fault.began - START - 8 * HOUR) < MINUTE


def test_thin_harm_in_a_quiet_hour_is_no_fault_of_the_whole_period(store, diagnosed):
    night = Selection(since=START + 2 * HOUR, until=START + 3 * HOUR)
    sql(
        store,
        "UPDATE records SET outcome = 'truncated', error_reason = 'ended_early' "
        "WHERE started_at LIKE '%T02:%' AND rowid % 40 = 0",
    )
    sql(store, "DELETE FROM tailgate_digests WHERE hour LIKE '%T02:%'")
    assert faults(report_of(store, night))
    assert [fault.cause for fault in faults(report_of(store))] == ["slow_replica"]
    assert len(diagnosed) == 2


def test_watch_digests_finished_hours_one_by_one(store, diagnosed):
    sql(
        store,
        "DELETE FROM tailgate_digests WHERE hour NOT BETWEEN '2025-03-03T03' AND '2025-03-03T11'",
    )
    records, now = RecordStore(store), START + 12 * HOUR + MINUTE
    assert [hours.digest_finished_hours(records, now) for _ in range(3)] == [1, 1, 0]
    assert hours.digest_finished_hours(records, now + HOUR, at_most=5) == 1
    assert sorted({times[0].hour for times in diagnosed}) == [1, 2, 11]
    diagnosed.clear()
    assert report_of(store).requests == REQUESTS
    assert [times[0].hour for times in diagnosed] == [0]


def test_watch_digests_an_hour_again_for_other_objectives(store, diagnosed):
    records, now = RecordStore(store), START + 3 * HOUR
    stricter = Settings(slos={"interactive": {"total": "2s"}})
    made = [hours.digest_finished_hours(records, now, 5, s) for s in (SETTINGS, stricter, stricter)]
    assert made == [0, 1, 0]


def test_a_large_side_of_a_comparison_is_sampled_over_its_whole_period(digested, monkeypatch):
    def compared():
        sides = (
            compare.select_side(RecordStore(str(digested[0])), text, EVERYTHING, UTC, START)
            for text in ("replica!=qwen-0", "replica=qwen-0")
        )
        return compare.compare(*sides, intervals=False)

    whole = compared()
    monkeypatch.setattr(compare, "MOST_ON_A_SIDE", 4000)
    found = compared()
    assert (found.paired, found.workloads_differ, found.b) == (True, False, whole.b)
    assert found.warnings[0].startswith("A is large, so a random 1 in 4 of its requests")
    assert found.a.requests == pytest.approx(whole.a.requests, rel=0.08)
    for name in ("total_p50_ms", "requests_per_s", "output_tokens_per_s"):
        assert found.metric(name).a == pytest.approx(whole.metric(name).a, rel=0.15)


def test_a_filter_that_matches_nothing_reads_nothing(store, diagnosed):
    found = report_of(store, Selection(app="nobody"))
    assert found.headline.startswith("No request matches these filters.")
    assert not any(times.count() for times in diagnosed)


def test_a_fault_that_keeps_coming_back_is_one_finding(tmp_path, diagnosed):
    def with_failures(hour):
        struck = pl.col("started_at").str.contains(r"T(07|08|09|10):20:")
        return hour.with_columns(
            outcome=pl.when(struck).then(pl.lit("truncated")).otherwise("outcome")
        )

    path = morning(tmp_path, with_failures)
    (fault,) = faults(report_of(path))
    assert (fault.began.hour, fault.ended.hour) == (7, 10)
    assert fault.evidence.startswith("It came 4 times.")
    twice = faults(report_of(path, Selection(since=START + 9 * HOUR)))
    assert sorted((fault.began.hour, fault.ended.hour) for fault in twice) == [(9, 9), (10, 10)]
