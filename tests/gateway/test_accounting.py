"""Prices, SLOs and template names, from the settings to records and metrics."""

import pytest
import yaml

from tests.support.events import chat_body
from tests.support.harness import samples
from tests.support.provider import simulated_provider

PRICES = {"m*": {"input": 3, "cached": 0.3, "cache_write": 3.75, "output": 15}}
SLOS = {"interactive": {"ttft": "1h", "target": "99.5%"}, "batch": {"total": "0.001ms"}}
SYSTEM = [{"type": "text", "text": "s" * 8000, "cache_control": {"type": "ephemeral"}}]
CLAUDE = chat_body(system=SYSTEM, max_tokens=2, messages=[{"role": "user", "content": "Hi"}])


async def test_cost_and_saving_follow_a_write_and_a_read(harness):
    provider = await simulated_provider(harness)
    gateway = await harness.gateway(provider, pool={"engine": "provider"}, prices=PRICES)
    for source in ("gateway", "load"):
        await gateway.send(CLAUDE, "/v1/messages", gateway.as_source(source))
    costs = [(await gateway.record()).cost for _ in range(2)]
    assert costs == pytest.approx([0.0075 + 0.000036, 0.0006 + 0.000036])
    for name, total in {
        "cost": sum(costs),
        "cache_saving": 0.0054,
        "cache_write_premium": 0.0015,
        "template_cost": costs[0],
        "template_cache_write_tokens": 2000,
    }.items():
        assert await gateway.metric(f"tailgate_{name}_total", model="m") == pytest.approx(total)


async def test_cost_is_null_when_the_engine_hides_a_count_that_matters(harness):
    replicas = await harness.simulated(1, prompt_tokens_details=False)
    gateway = await harness.gateway(*replicas, prices=PRICES)
    await gateway.send(chat_body(max_tokens=2))
    assert (await gateway.record()).cost is None
    assert samples(await gateway.metrics(), "tailgate_cost_total") == []


async def test_slo_counters_count_the_systems_failures_and_not_a_callers(harness):
    (replica,) = await harness.simulated(1)
    gateway = await harness.gateway(replica, slos=SLOS)
    body = chat_body(max_tokens=2)
    await gateway.send(body)
    await gateway.send(body, headers={"x-tailgate-class": "batch"})
    await gateway.send(body | {"model": "typo"})
    await gateway.send(path="/v1/models", method="GET")
    replica.inject("reject:status=500")
    await gateway.send(body)
    await gateway.send(body, headers=gateway.as_source("load"))
    await gateway.assert_nothing_left()
    names = ("requests_total", "missed_total", "target_ratio")
    for request_class, expected in {"interactive": [2, 1, 0.995], "batch": [1, 1, 0.99]}.items():
        labels = {"class": request_class}
        assert [await gateway.metric(f"tailgate_slo_{n}", **labels) for n in names] == expected


async def test_the_series_that_alerts_need_exist_before_their_first_increment(harness):
    replicas = await harness.simulated(2)
    gateway = await harness.gateway(
        *replicas, slos=SLOS, pool={"routing": {"policy": "round_robin"}}
    )

    async def series():
        text = await gateway.metrics()
        return {
            (name, *sorted(sample.labels.items())): sample.value
            for name in ("requests", "retries", "stalls", "slo_requests", "slo_missed")
            for sample in samples(text, f"tailgate_{name}_total")
        }

    before = await series()
    for replica in replicas:
        replica.inject("reject:status=503")
    await gateway.send()
    await gateway.record()
    after = await series()
    assert set(before.values()) == {0}
    assert after.keys() == before.keys()
    grown = {key[0] for key, value in after.items() if value}
    assert grown == {"requests", "retries", "slo_requests", "slo_missed"}


async def test_a_reload_names_a_template_and_prices_a_model(harness):
    gateway = await harness.gateway(*await harness.simulated(1))
    messages = [{"role": role, "content": "Be brief. " * 40} for role in ("system", "user")]
    body = chat_body(messages=messages, max_tokens=2)
    await gateway.send(body)
    before = await gateway.record()
    added = {"templates": {before.template: "Support"}, "prices": PRICES}
    gateway.config.write_text(gateway.config.read_text() + yaml.safe_dump(added))
    gateway.wiring.reload()
    await gateway.send(body)
    after = await gateway.record()
    assert (before.cost, after.cost > 0, after.template, after.cache) == (
        None,
        True,
        "Support",
        "hit",
    )
    misses = samples(
        await gateway.metrics(), "tailgate_template_cache_misses_total", template="Support"
    )
    assert {sample.labels["reason"]: sample.value for sample in misses}["prefix_changed"] == 0
