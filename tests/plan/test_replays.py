"""The fit and the replay, against simulated fleets whose truth is known."""

import math
from datetime import timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from tailgate.config import Slos
from tailgate.frame import to_frame
from tailgate.plan import traffic as traffic_module
from tailgate.plan.calibration import Costs, Engine, calibrate
from tailgate.plan.planner import first_true
from tailgate.plan.replay import Fleet, peak_of, replay
from tailgate.plan.traffic import Traffic
from tests.support.planning import recorded

TRUE_ENGINE = Engine(costs=Costs(10, 0, 20, 0.3, 0.3, 200, 0.6, 0))
# What an imported log lacks.
BARE = dict.fromkeys(("prefix", "replica_labels", "engine_running", "mode", "template"))


def traffic_of(records, **changes):
    return Traffic(to_frame(replace(record, **changes) for record in records), (), None)


def replayed(traffic, engine, replicas=3, factor=1, stretch=None):
    fleet = Fleet(engine=engine, replicas=replicas, traffic=factor, routing={"policy": "prefix"})
    return replay(traffic, stretch or traffic.sample(traffic.features.ok, 10_000), fleet)


@pytest.fixture(scope="module")
def fitted():
    traffic = traffic_of(recorded())
    return traffic, calibrate(traffic)


def test_the_fit_finds_the_costs_and_invents_no_limit(fitted):
    _, engine = fitted
    assert engine.costs.step == pytest.approx(20, rel=0.1)
    assert engine.costs.prefill == pytest.approx(200, rel=0.15)
    assert (engine.max_num_seqs, engine.kv_cache_tokens) == (None, 400_000)
    assert engine.enable_prefix_caching


@pytest.mark.parametrize(("replicas", "factor"), [(2, 1), (3, 1.5), (3, 2.5)])
def test_a_replay_foretells_another_fleet(fitted, replicas, factor):
    truth = recorded(replicas, factor)
    times = replayed(*fitted, replicas, factor).times(Slos())
    real = np.quantile([record.total_ms for record in truth], (0.5, 0.95))
    assert (times.total_ms.p50, times.total_ms.p95) == pytest.approx(real, rel=0.2)
    assert (times.requests, times.failed) == (len(truth), 0)


def test_a_wait_for_a_slot_is_a_limit_and_no_cost():
    records = recorded(1, first=70, slots=3)
    assert np.median([record.ttft_ms for record in records]) > 2000
    engine = calibrate(traffic_of(records, engine_running=None))
    assert (engine.max_num_seqs, engine.sources["max_num_seqs"]) == (3, "fitted")
    assert engine.costs.intake + engine.costs.step < 60
    assert engine.costs.prefill == pytest.approx(200, rel=0.2)


def test_memory_that_ran_out_is_found_in_a_bare_log():
    records = recorded(1, 0.5, first=70, kv_tokens=4000, prefix_caching=False)
    engine = calibrate(traffic_of(records, **BARE))
    assert engine.kv_cache_tokens == pytest.approx(4000, rel=0.15)
    assert engine.max_num_seqs is None


def test_a_cache_that_is_off_is_found():
    records = recorded(first=50, prefix_caching=False)
    assert not calibrate(traffic_of(records)).enable_prefix_caching


def test_a_stretch_inherits_the_cache_of_what_is_not_played(monkeypatch):
    monkeypatch.setattr(traffic_module, "_IN_A_STRETCH", 10)
    monkeypatch.setattr(traffic_module, "_LIFETIMES", 1)
    monkeypatch.setattr(traffic_module, "_MOST_THINNING", 1)
    traffic = traffic_of(recorded(1, 0.1))
    sample = traffic.sample(traffic.features.ok, 40)
    assert sample.counts.sum() == 40 and len(sample.rows) < 60
    found = replayed(traffic, TRUE_ENGINE, 1, stretch=sample)
    real = traffic.features.ttft[sample.rows[sample.counts]]
    assert found.table["ttft_ms"].mean() == pytest.approx(real.mean(), rel=0.1)
    assert found.times(Slos()).requests == traffic.features.count


def test_a_year_without_requests_costs_nothing_and_changes_nothing():
    first, rest = recorded()[0], recorded()[1:40]
    traffic = traffic_of([replace(first, started_at=first.started_at - timedelta(365)), *rest])
    assert traffic.replicas == 3
    assert replayed(traffic, TRUE_ENGINE).times(Slos()).total_ms.p50 < 1500


def test_a_pod_and_its_replacement_are_one_replica():
    records = [
        replace(record, replica=f"{number % 2}-{number // 50}")
        for number, record in enumerate(recorded())
    ]
    assert traffic_of(records).replicas == 2


def test_a_time_that_was_not_recorded_is_not_made_up():
    traffic = traffic_of(recorded()[:40], stream=False, ttft_ms=None, tpot_ms=None)
    times = replayed(traffic, TRUE_ENGINE).times(Slos())
    assert (times.ttft_ms, times.tpot_ms, times.total_ms.requests) == (None, None, 40)


def test_hidden_reasoning_comes_before_the_first_token():
    records = recorded(1, 0.1)[:40]
    plain, hidden = (
        replayed(traffic_of(records, output_tokens=60, **thinking), TRUE_ENGINE).table["ttft_ms"]
        for thinking in ({}, {"reasoning_tokens": 50})
    )
    assert (hidden - plain).median() == pytest.approx(50 * 20, rel=0.05)


def test_the_knee_of_a_simple_queue_is_at_half_its_capacity():
    factors = [2 ** (power / 4) for power in range(-4, 8)]
    assert peak_of(factors, [f * (1 - f / 4) for f in factors]) == pytest.approx(2, rel=0.1)
    assert peak_of(factors, factors) is None


@pytest.mark.parametrize("guess", [1, 3, 20])
def test_the_search_finds_the_fewest_that_hold(guess):
    for needed in (*range(1, 21), math.inf):
        found = first_true(lambda count, needed=needed: count >= needed, 1, guess, 20)
        assert found == (None if needed > 20 else needed)
