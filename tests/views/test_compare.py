"""`tailgate compare`."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tailgate.record import Record, format_time
from tailgate.report.compare import compare
from tailgate.report.significance import SLICES, Blocks, student, sums_by_slice
from tailgate.store.records import RecordStore
from tests.support.commands import tailgate
from tests.support.compare_runs import Series, slowed

DAY_S = 86_400
A, B = Series().run(1), Series().run(2, DAY_S)
ROW = pl.int_range(pl.len())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failing(frame, which):
    return frame.with_columns(outcome=pl.when(which).then(pl.lit("truncated")).otherwise("outcome"))


def load_file(frame, name):
    rows = [
        row | {"record_id": f"{name}{n}", "source": "load", "started_at": format_time(at)}
        for n, (row, at) in enumerate(zip(frame.to_dicts(), frame["started_at"], strict=True))
    ]
    Path(name).write_text(json.dumps({"requests": len(rows), "records": rows}, indent=2))
    return name


def store(frame, **fields):
    rows = (
        row | fields | {"record_id": f"{hash(str(fields))}-{n}"}
        for n, row in enumerate(frame.to_dicts())
    )
    RecordStore("tailgate.db").add([Record(**row) for row in rows])


@pytest.mark.parametrize(("risk", "freedom", "t"), [(0.05, 3, 3.182), (0.001, 20, 3.850)])
def test_students_t_matches_the_tables(risk, freedom, t):
    assert student(risk, freedom) == pytest.approx(t, abs=0.001)


def test_a_shift_is_found_and_measured_more_closely_with_tokens():
    def p95(*columns):
        a, b = (f.with_columns(pl.lit(None, int).alias(c) for c in columns) for f in (A, B))
        result = compare(a, slowed(b))
        assert (result.verdict, result.warnings) == ("worse", [])
        return result.metric("total_p95_ms")

    close, rough = p95(), p95("input_tokens", "output_tokens")
    assert close.low < 0.25 < close.high
    assert rough.low < 0.25 < rough.high
    assert close.high - close.low < 0.6 * (rough.high - rough.low)


def test_drift_widens_the_interval_unless_both_sides_share_it():
    drifting = Series(drift=0.3, memory=200)
    a = drifting.run(1, drift_seed=7)
    apart = compare(a, drifting.run(2, DAY_S, drift_seed=8))
    assert (apart.verdict, apart.paired) == ("no_difference_shown", False)
    assert apart.metric("total_p50_ms").high - apart.metric("total_p50_ms").low > 0.3
    together = compare(a, slowed(drifting.run(2, drift_seed=7), 1.15))
    assert (together.verdict, together.paired) == ("worse", True)


def test_a_drift_as_slow_as_the_longest_blocks_widens_their_margin():
    place = np.arange(2000)
    slices = (place * SLICES // len(place),) * 2

    def widening(values):
        return Blocks.fitting(slices, (values, values), paired=False).widening

    assert widening(np.random.default_rng(0).random(len(place))) == 1
    assert widening(np.sin(place / 300)) > 2
    sums = sums_by_slice(slices, (np.sin(place / 300),) * 2)
    counts = sums_by_slice(slices, (np.ones(len(place)),) * 2)
    narrow, wide = (Blocks(counts, False, reach).margin(sums, 0, 0.05) for reach in (2, 8))
    assert wide == pytest.approx(2 * narrow)


def test_a_drift_that_only_the_first_token_shows_lengthens_the_blocks_of_total_time():
    wave = pl.col("ttft_ms") * (pl.int_range(pl.len()) / 300).sin().exp()
    steady, drifting = compare(A, B), compare(A.with_columns(wave), B.with_columns(wave))
    assert drifting.metric("total_p95_ms").blocks < steady.metric("total_p95_ms").blocks


def test_failing_the_slow_requests_does_not_flatter():
    result = compare(A, failing(B, pl.col("tpot_ms") > pl.col("tpot_ms").quantile(0.8)))
    assert (result.verdict, result.metric("error_rate").result) == ("worse", "worse")
    assert result.metric("tpot_p95_ms").high < 0
    assert "better" not in {metric.result for metric in result.metrics}
    assert any("B looks faster" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("which", "verdict"),
    [
        (ROW % 50 == 0, "worse"),
        (ROW > 1800, "worse"),
        (ROW >= 0, "worse"),
        (ROW == 5, "no_difference_shown"),
    ],
)
def test_errors(which, verdict):
    assert compare(A, failing(B, which)).verdict == verdict


def test_longer_answers_are_worse_and_named():
    result = compare(A, B.with_columns(pl.col("output_tokens", "total_ms") * 2))
    assert (result.verdict, result.workloads_differ) == ("worse", True)
    assert "P50 of output tokens is" in result.warnings[0]


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (B.gather_every(2), "requests a second"),
        (B.with_columns(app=pl.lit("search")), "app is 'search' for 0% of A and 100% of B"),
        (B.with_columns(cached_tokens="input_tokens"), "0% of a prompt was cached in A and 100%"),
    ],
)
def test_other_workloads_are_named(b, words):
    (warning,) = compare(A.with_columns(app=pl.lit("chat"), cached_tokens=0), b).warnings
    assert words in warning


def test_throughput_and_the_requests_that_a_p99_needs():
    result = compare(A, B.gather_every(2))
    rate = result.metric("requests_per_s")
    assert (rate.a, rate.b) == pytest.approx((10, 5), rel=0.1)
    assert rate.low < -0.5 < rate.high
    assert result.verdict == "no_difference_shown"
    # Log-normal with sigma 0.8: (1.96 * 0.8 * 3.73 / ln 1.1) squared is about 3,800.
    many = Series(requests=20_000)
    assert 2800 < compare(many.run(1), many.run(2)).requests_for_p99 < 5000


@pytest.mark.parametrize("count", [1, 5, 12, 60])
@pytest.mark.parametrize("same", [0.0, 100.0])
def test_few_or_identical_values_show_no_difference(count, same):
    a = A.head(count).with_columns(total_ms=same, started_at=pl.col("started_at").first())
    result = compare(a, a)
    assert result.verdict == ("insufficient_data" if count < 10 else "no_difference_shown")
    assert result.metric("total_p99_ms").result == "too_few_requests"
    numbers = [x for m in result.metrics for x in (m.a, m.change, m.low) if x is not None]
    assert np.isfinite(numbers).all()


def test_files_exit_codes_and_the_smallest_change():
    a, b = load_file(A[:500], "a.json"), load_file(slowed(B[:500]), "b.json")
    worse, better = tailgate("compare", a, b), tailgate("compare", b, a, "--json")
    assert (worse.code, worse.text.startswith("B is worse: total time P50 +")) == (1, True)
    assert "too few" in worse.text
    assert (better.code, json.loads(better.text)["verdict"]) == (0, "better")
    lenient = tailgate("compare", a, b, "--min-change", "50%")
    assert (lenient.code, lenient.text.startswith("No difference shown")) == (0, True)
    assert "500 requests are on both sides" in tailgate("compare", a, a).text


def test_filters():
    store(A[:600:2], replica="r1", app="x,y")
    store(A[1:600:2], replica="r2", app="x,y")
    store(slowed(Series().run(3)[:600:2], 1.5), replica="new", app="x,y", run="canary")
    store(B[:50], outcome="rejected", app="other")

    def counted(*arguments):
        result = json.loads(tailgate("compare", *arguments, "--json").text)
        return result["a"]["requests"], result["b"]["requests"], result["verdict"]

    canary = json.loads(tailgate("compare", "replica!=new", "replica=new", "--json").text)
    assert (canary["verdict"], canary["paired"], canary["warnings"]) == ("worse", True, [])
    assert counted("run!=canary", "run=canary", "--app", "x,y") == (600, 300, "worse")
    tailgate("export", "new.parquet", "--replica", "new")
    assert counted("new.parquet", "app=x,y, replica=r1") == (300, 300, "better")
    middle = format_time(A["started_at"][200] - timedelta(microseconds=1))
    assert counted(f"until={middle}", f"since={middle}", "--replica", "r1")[:2] == (100, 200)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run=b"], "'run=b': tailgate.db has no such requests"),
        (["missing.json"], "neither a file nor a filter"),
        (["colour=red"], "write KEY=VALUE"),
        (["run=a,run=b"], "one value"),
        (["since=soon"], "is no time"),
        (["run=a", "--min-change", "0.1"], "such as 10%"),
    ],
)
def test_bad_input(arguments, words):
    store(A[:3], run="a")
    ran = tailgate("compare", "run=a", *arguments)
    assert (ran.code, words in ran.text) == (2, True)
