"""Requests that vLLM holds back for something other than a slot."""

import pytest

from tailgate.fleet.signals import parse_signals
from tests.fleet.pools import Bench


def page(second, capacity=0, deferred=5, reasons=True, adapters=None):
    lines = [
        'num_requests_running{engine="0"} 3',
        f'num_requests_waiting{{engine="0"}} {capacity + deferred}',
        'kv_cache_usage_perc{engine="0"} 0.1',
        f'generation_tokens_total{{engine="0"}} {100 * second}',
    ]
    if reasons:
        lines += [
            f'num_requests_waiting_by_reason{{engine="0",reason="capacity"}} {capacity}',
            f'num_requests_waiting_by_reason{{engine="0",reason="deferred"}} {deferred}',
        ]
    if adapters is not None:
        series = 'lora_requests_info{max_lora="2",running_lora_adapters="%s",waiting_lora_adapters="%s"} %d'  # noqa: E501
        lines += [series % (*adapters, 2000), series % ("x,y", "z", 1000)]
    return "".join(f"vllm:{line}\n" for line in lines).encode()


def watched(**state):
    bench = Bench()
    for second in range(10):
        signals = parse_signals(page(second, **state)).total()
        bench.pool.take_signals(bench.replicas[0], signals, second)
        bench.pool.tick(second)
    bench.ask("a", 10)
    return bench, bench.granted["a"]


def advice(bench):
    return [reason for kind, _, reason in bench.events if kind == "requests_deferred"]


@pytest.mark.parametrize("reasons", [True, False], ids=["today's vLLM", "older vLLM"])
def test_a_wait_for_an_adapter_caps_nothing_and_names_max_loras(reasons):
    bench, lease = watched(reasons=reasons, adapters=("a,b", "c"))
    assert (lease.limit, lease.signals.waiting, lease.waiting_max) == (None, 0, 0)
    assert lease.deferred_max == 5
    assert advice(bench) == ["requests wait for a LoRA adapter; raise --max-loras from 2"]


def test_without_a_sign_of_the_cause_each_flag_is_named():
    bench, lease = watched()
    [words] = advice(bench)
    assert lease.limit is None
    assert "--max-loras" in words and "--kv-transfer-config" in words


@pytest.mark.parametrize("reasons", [True, False])
def test_a_wait_for_a_slot_is_still_one_while_the_adapters_fit(reasons):
    bench, lease = watched(capacity=5, deferred=0, reasons=reasons, adapters=("a,b", "a"))
    assert (lease.limit, lease.waiting_max, advice(bench)) == (3, 5, [])
