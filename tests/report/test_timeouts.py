"""Suggested timeouts."""

import numpy as np
import polars as pl
import pytest

from tailgate.config import Sources, load_settings
from tailgate.report.trends import suggest_timeouts
from tests.report.command import as_json, run
from tests.report.stores import story, write_store
from tests.report.tables import table, traffic
from tests.support.records import record

PLACE = np.arange(4000)


def streams(ttft, seconds=None, **columns):
    times = {"upstream_ttft_ms": ttft, "total_ms": ttft + 2000, "max_gap_ms": 40}
    return table(len(PLACE), seconds, **times, **columns)


@pytest.mark.parametrize("seed", range(10))
def test_what_an_hour_suggests_cuts_hardly_any_healthy_request_of_the_next_day(seed):
    """Lengths are heavy-tailed, and the day's busy hours are half as slow again."""
    rng = np.random.default_rng(seed)
    seconds = suggest_timeouts(traffic(rng, 3800, rate=1), 1).seconds
    day = traffic(rng, 50_000, tpot_ms=20 * rng.uniform(1, 1.5, 50_000))
    cut = (day["ttft_ms"] > 1000 * seconds["first_token"]) | (
        day["total_ms"] > 1000 * seconds["response"]
    )
    assert cut.mean() < 1e-4


@pytest.mark.parametrize(
    "rows",
    [
        streams(200, PLACE / 4000 * 15),
        streams(200, PLACE / 4000 * 15 + PLACE // 2000 * 86_400),
        streams(200, PLACE * 30).head(2900),
        streams(200, system_slow=PLACE > 2000),
        streams(200, source="load"),
    ],
    ids=["15 seconds", "two bursts a day apart", "few", "mostly a fault", "a load test"],
)
def test_too_little_healthy_traffic_suggests_nothing(rows):
    assert suggest_timeouts(rows, 1) is None


def test_first_token_allows_for_a_cold_prompt_and_the_yaml_loads(tmp_path):
    cold = PLACE % 40 == 0
    ttft = np.where(cold, 9000, 100)
    found = suggest_timeouts(streams(ttft, cache=np.where(cold, "miss", "hit")), 1)
    assert (found.uncached_p99_ms, found.seconds["first_token"], found.would_cut) == (9000, 30, 0)
    (path := tmp_path / "t.yaml").write_text(found.yaml)
    loaded = load_settings(Sources(path), need_pools=False).timeouts
    assert {name: getattr(loaded, name) for name in found.seconds} == found.seconds


def test_no_timeout_cuts_what_a_healthy_request_did():
    one = PLACE == 7
    rows = streams(np.where(one, 100_000, 200), held_ms=np.where(one, 400_000, 0))
    seconds = suggest_timeouts(rows, 1).seconds
    assert seconds["first_token"] > 100
    assert seconds["idle"] > 400
    assert seconds["response"] > 500


def test_an_answer_may_run_to_its_max_tokens():
    assert suggest_timeouts(streams(200, tpot_ms=20, max_tokens=8000), 1).seconds["response"] == 180


def test_what_the_system_slowed_may_be_cut_and_is_counted():
    few = PLACE < 3
    found = suggest_timeouts(streams(np.where(few, 100_000, 200), system_slow=few), 1)
    assert (found.seconds["first_token"], found.would_cut) == (1, 3)


def test_a_rare_slow_model_sets_the_timeout():
    rare = PLACE < 10
    rows = streams(np.where(rare, 7000, 100), model=np.where(rare, "large", "small"))
    assert suggest_timeouts(rows, 1).seconds["first_token"] == 30


def test_timeouts_say_only_what_was_measured():
    assert suggest_timeouts(table(4000, total_ms=20_000), 1).yaml == "timeouts:\n  response: 1m\n"


def test_a_report_suggests_them_only_from_all_of_the_traffic(tmp_path):
    rows = traffic(np.random.default_rng(0), 3800, rate=1, app="chat")
    known = rows.select(column for column in rows if column.count() and column.dtype != pl.Boolean)
    store = write_store(tmp_path, [record(**row) for row in known.to_dicts()])
    assert "\ntimeouts:\n  first_token: " in run(store)
    assert as_json(store, "--app", "chat")["timeouts"] is None
    assert as_json(write_store(tmp_path, story(), "short.db"))["timeouts"] is None
