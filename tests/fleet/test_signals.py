import dataclasses
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from tailgate.fleet.signals import Scrape, Signals, parse_signals

CAPTURES = Path(__file__).parents[1] / "captures"
BUSY_VLLM = (CAPTURES / "vllm/metrics-busy.txt").read_bytes()
quick = settings(derandomize=True, max_examples=100, deadline=None)


def only_rank(*lines):
    ranks = parse_signals("\n".join(lines).encode()).ranks
    assert list(ranks) == ["0"]
    return ranks["0"]


def test_busy_vllm():
    signals = Signals(
        running=2,
        waiting=2,
        deferred=0,
        kv_usage=0.011049723756906049,
        preemptions=0,
        generated_tokens=172,
        prompt_tokens=2067,
        queue_time_sum=0.025884645999667555,
        queue_time_count=19,
        prefix_hits=768,
        prefix_queries=2067,
        kv_capacity_tokens=23296,
        decode_time_sum=12.196271711999884,
    )
    assert parse_signals(BUSY_VLLM) == Scrape("vllm", {"0": signals}, 1798184147.37)


def test_idle_vllm_reports_zeros():
    signals = parse_signals((CAPTURES / "vllm/metrics-idle.txt").read_bytes()).ranks["0"]
    assert (signals.running, signals.waiting, signals.kv_usage) == (0, 0, 0.0)


def test_vllm_ranks_stay_apart():
    scrape = parse_signals((CAPTURES / "vllm/metrics-two-ranks.txt").read_bytes())
    by_rank = {rank: (s.running, s.generated_tokens) for rank, s in scrape.ranks.items()}
    assert by_rank == {"0": (0, 0), "1": (1, 12)}
    assert scrape.process_start_time is None


@pytest.mark.parametrize(
    ("name", "signals"),
    [
        ("busy", Signals(running=2, waiting=1, generated_tokens=1, prompt_tokens=77, steps=34)),
        ("idle", Signals(running=0, waiting=0, generated_tokens=123, prompt_tokens=580, steps=120)),
    ],
)
def test_llamacpp(name, signals):
    text = (CAPTURES / f"llamacpp/metrics-{name}.txt").read_bytes()
    assert parse_signals(text) == Scrape("llamacpp", {"0": signals}, None)


BLOCKS = 'vllm:cache_config_info{block_size="16",mamba_block_size="7",num_gpu_blocks="100"} 1.0'


def test_vllm_0_10_also_exports_deprecated_names_which_are_not_added():
    signals = only_rank(
        'vllm:gpu_cache_usage_perc{model_name="m"} 0.5',
        'vllm:gpu_prefix_cache_hits_total{model_name="m"} 3.0',
        'vllm:kv_cache_usage_perc{model_name="m"} 0.25',
        'vllm:prefix_cache_hits_total{model_name="m"} 48.0',
        BLOCKS,
    )
    assert signals == Signals(kv_usage=0.25, prefix_hits=48, kv_capacity_tokens=1600)


def test_a_series_without_a_rank_does_not_invent_one():
    text = b'vllm:num_requests_running{engine="2"} 1\n' + BLOCKS.encode()
    assert parse_signals(text).ranks == {"2": Signals(running=1)}


@pytest.mark.parametrize("label", ["a", "0\r", "-1", "1" * 6, "\u0663"])
def test_only_a_small_number_is_a_rank(label):
    assert only_rank(f'vllm:num_requests_running{{engine="{label}"}} 1') == Signals(running=1)


def test_capacity_is_unknown_until_the_blocks_are_counted():
    signals = only_rank(
        "vllm:num_requests_running 0",
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0',
    )
    assert signals.kv_capacity_tokens is None


def test_sglang():
    text = b"""\
sglang:num_running_reqs{model_name="m",tp_rank="0"} 3.0
sglang:num_queue_reqs{model_name="m",tp_rank="0"} 1.0
sglang:token_usage{model_name="m",tp_rank="0"} 0.4
sglang:max_total_num_tokens{model_name="m",tp_rank="0"} 1e+06
sglang:num_retracted_requests_total{model_name="m",tp_rank="0"} 2.0
sglang:queue_time_seconds_sum{model_name="m",tp_rank="0"} 1.5
sglang:queue_time_seconds_count{model_name="m",tp_rank="0"} 7.0
sglang:generation_tokens_total{model_name="m"} 50.0
sglang:prompt_tokens_total{model_name="m"} 900.0
sglang:cached_tokens_total{cache_source="device",model_name="m"} 200.0
sglang:cached_tokens_total{cache_source="host",model_name="m"} 100.0
"""
    signals = Signals(3, 1, 0.4, 2, 50, 900, 1.5, 7, 300, 900, 1_000_000)
    assert parse_signals(text) == Scrape("sglang", {"0": signals}, None)


def test_sglang_adds_data_parallel_groups_but_not_their_workers():
    signals = only_rank(
        *(
            f'sglang:{name}{{dp_rank="{group}",tp_rank="{worker}"}} {value}'
            for name, values in {"num_running_reqs": (3, 4), "token_usage": (0.25, 0.75)}.items()
            for group, value in enumerate(values)
            for worker in range(2)
        )
    )
    assert (signals.running, signals.kv_usage) == (7, 0.5)


def test_sglang_priority_breakdown_is_not_counted_twice():
    signals = only_rank(
        'sglang:num_queue_reqs{priority=""} 3',
        'sglang:num_queue_reqs{priority="1"} 2',
        'sglang:num_queue_reqs{priority="5"} 1',
    )
    assert signals.waiting == 3


def test_sglang_prefers_the_counter_that_moves_during_a_request():
    lines = [
        "sglang:generation_tokens_total 9",
        'sglang:realtime_tokens_total{mode="prefill_compute"} 500',
    ]
    assert only_rank(*lines).generated_tokens == 0
    assert only_rank(*lines, 'sglang:realtime_tokens_total{mode="decode"} 4').generated_tokens == 4


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-Inf", "inf", "-1", "1e300", "many", ""])
def test_a_value_that_is_no_count_is_unknown(value):
    signals = only_rank(f"vllm:num_requests_running {value}", "vllm:num_requests_waiting 1")
    assert signals == Signals(waiting=1)


@pytest.mark.parametrize(
    "line",
    [
        'vllm:num_requests_running{engine="0"} 2 1700000000000',
        'vllm:num_requests_running{engine="0"} 2\r',
        'vllm:num_requests_running {engine = "0",}\t2e0',
        'vllm:num_requests_running{engine="0"} 2 # {trace_id="a"} 9',
        r'vllm:num_requests_running{model_name="a} 9 \",engine=\"5",engine="0"} 2',
    ],
)
def test_every_legal_spelling_of_a_line(line):
    assert only_rank(line) == Signals(running=2)


@pytest.mark.parametrize("text", [b"", b"<html>404</html>", b"# HELP vllm:num_requests_running 3"])
def test_a_page_of_no_known_engine(text):
    assert parse_signals(text) == Scrape(None, {}, None)


@quick
@given(model=st.text(), running=st.lists(st.integers(0, 10**12), min_size=1, max_size=4))
def test_reads_what_the_official_client_writes(model, running):
    registry = CollectorRegistry()
    gauge = Gauge("vllm:num_requests_running", "", ["model_name", "engine"], registry=registry)
    for rank, count in enumerate(running):
        gauge.labels(model, rank).set(count)
    expected = {str(rank): Signals(running=count) for rank, count in enumerate(running)}
    assert parse_signals(generate_latest(registry)).ranks == expected


@quick
@given(
    name=st.sampled_from([b"requests_running{", b"usage_perc{", b"config_info{", b"seconds_sum{"]),
    offset=st.integers(0, 80),
    junk=st.binary(max_size=8) | st.sampled_from([b'"', b"}", b"\\", b"\n", b"e999", b"9" * 5000]),
)
def test_a_damaged_page_gives_sane_values_or_none(name, offset, junk):
    at = BUSY_VLLM.index(name) + offset
    scrape = parse_signals(BUSY_VLLM[:at] + junk + BUSY_VLLM[at:])
    assert scrape.engine == "vllm"
    for signals in scrape.ranks.values():
        assert all(v is None or 0 <= v < math.inf for v in dataclasses.astuple(signals))
        assert (signals.kv_usage or 0) <= 1
