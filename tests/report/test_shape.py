import json

import numpy as np
import pytest

from tailgate.report.latency import histogram
from tests.report.tables import table


def of(times, **columns):
    return histogram(table(len(times), total_ms=times, **columns), "total_ms", 1)


def with_a_slow_tenth(requests=1000, sigma=0.3, factor=6, seed=0):
    rng = np.random.default_rng(seed)
    slower = rng.random(requests) < 0.1
    return rng.lognormal(7, sigma, requests) * np.where(slower, factor, 1), slower, rng


@pytest.mark.parametrize("sigma", [0.1, 0.8, 1.5])
@pytest.mark.parametrize("requests", [100, 3000])
def test_a_log_normal_is_smooth_however_wide(sigma, requests):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        found = of(rng.lognormal(7, sigma, requests), replica=rng.choice(list("abc"), requests))
        assert (found.shape, found.switch) == ("smooth", None)
        assert sum(bar.requests for bar in found.bins) == requests


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("requests", [300, 5000])
def test_a_separate_tenth_is_a_group_even_with_no_switch(requests, seed):
    times, slower, rng = with_a_slow_tenth(requests, seed=seed)
    found = of(times, app=rng.choice(list("abc"), requests))
    assert (found.shape, found.switch) == ("two_groups", None)
    assert found.groups[1].share == pytest.approx(slower.mean(), abs=0.015)
    assert found.groups[1].p50_ms / found.groups[0].p50_ms == pytest.approx(6, rel=0.2)


@pytest.mark.parametrize(
    ("column", "slow", "fast", "name", "values"),
    [
        ("thinking", "high", None, "thinking", ["high"]),
        ("reasoning_tokens", 900, 0, "thinking", ["on"]),
        ("cache", "miss", "hit", "cache", ["miss"]),
        ("attempts", 2, 1, "retried", ["true"]),
        ("stream", False, True, "stream", ["false"]),
        ("has_tools", True, False, "has_tools", ["true"]),
        ("template", "long", "short", "template", ["long"]),
        ("finish_reason", "length", "stop", "finish_reason", ["length"]),
        ("output_tokens", 4000, 50, "output_tokens", ["4000"]),
    ],
)
def test_the_switch_is_named(column, slow, fast, name, values):
    times, slower, rng = with_a_slow_tenth()
    given = {column: [slow if is_slower else fast for is_slower in slower]}
    switch = of(times, replica=rng.choice(list("abcd"), 1000), **given).switch
    assert (switch.name, switch.values) == (name, values)
    assert switch.share_of_slower > 0.9 > 0.02 > switch.share_of_faster


def test_a_label_is_preferred_to_the_replicas_that_have_it():
    times, slower, rng = with_a_slow_tenth()
    replicas = np.where(slower, rng.choice(list("xy"), 1000), rng.choice(list("abcd"), 1000))
    labels = [json.dumps({"gpu": "L4" if is_slower else "H100"}) for is_slower in slower]
    switch = of(times, replica=replicas, replica_labels=labels).switch
    assert (switch.name, switch.values) == ("label:gpu", ["L4"])


def test_groups_that_overlap_are_found_by_their_switch():
    times, slower, _ = with_a_slow_tenth(sigma=0.5, factor=5)
    assert of(times).shape == "smooth"
    assert of(times, app=np.where(slower, "agent", "chat")).switch.values == ["agent"]


def test_a_name_for_each_request_separates_nothing():
    times, *_ = with_a_slow_tenth()
    assert of(times, app=[f"app-{n // 3}" for n in range(1000)]).switch is None


def test_whole_seconds_are_not_groups():
    assert of(np.ceil(np.random.default_rng(0).lognormal(0.5, 0.7, 3000)) * 1000).shape == "smooth"


def test_equal_times_and_failures_are_not_groups():
    failed = np.arange(200) < 40
    outcomes = np.where(failed, "upstream_error", "ok")
    assert of(np.where(failed, 2.0, 500.0), outcome=outcomes).shape == "smooth"


def test_long_prompts_are_not_blamed_on_the_cache():
    times, slower, _ = with_a_slow_tenth()
    columns = {"cache": np.where(slower, "miss", "hit"), "input_tokens": np.where(slower, 9000, 90)}
    assert of(times, **columns).switch.name == "input_tokens"
