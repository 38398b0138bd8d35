import asyncio

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tailgate.record import Transient
from tailgate.telemetry.metrics import Metrics
from tailgate.telemetry.series import IDLE_S
from tests.support.harness import samples
from tests.support.records import record

TTFT = "gen_ai_server_time_to_first_token_seconds"


async def rendered(metrics, accept=""):
    return b"".join([piece async for piece in metrics.exposition(accept)[1]]).decode()


def models(text):
    return {sample.labels["model"] for sample in samples(text, "tailgate_requests_total")}


async def test_histograms_are_per_replica_with_exemplars_in_openmetrics():
    metrics = Metrics(tracing=False)
    slow = record(replica="b", model='a"\n\\b', ttft_ms=90_000, cache="miss", trace_id="ab" * 16)
    for each in (record(replica="a", ttft_ms=100, cache="hit"), slow):
        metrics.observe(each)
    text = await rendered(metrics, "application/openmetrics-text; version=1.0.0")
    (family,) = (family for family in text_string_to_metric_families(text) if family.name == TTFT)
    buckets = {(s.labels["replica"], s.labels.get("le")): s for s in family.samples}
    assert [buckets["a", le].value for le in ("0.075", "0.1", "+Inf")] == [0, 1, 1]
    assert [buckets["b", le].value for le in ("60.0", "120.0")] == [0, 1]
    landed = buckets["b", "120.0"]
    assert landed.exemplar.labels == {"record_id": slow.record_id, "trace_id": slow.trace_id}
    assert (landed.labels["model"], landed.labels["cache"]) == (slow.model, "miss")


async def test_no_exemplar_points_to_a_trace_that_was_not_exported():
    metrics = Metrics(tracing=True)
    unsampled = Transient(method="POST", span_id="1", sampled=False)
    metrics.observe(record(trace_id="ab" * 16, transient=unsampled))
    text = await rendered(metrics, "application/openmetrics-text")
    assert "record_id" in text
    assert "trace_id" not in text


async def test_unknown_counts_are_not_zeros():
    metrics = Metrics(tracing=False)
    metrics.observe(record(input_tokens=7))
    text = await rendered(metrics)
    assert [sample.value for sample in samples(text, "tailgate_input_tokens_total")] == [7]
    assert samples(text, "tailgate_cached_tokens_total") == samples(text, f"{TTFT}_count") == []


async def test_a_model_is_a_label_after_a_success_and_until_it_is_idle():
    now = [0.0]
    metrics = Metrics(tracing=False, clock=lambda: now[0])
    metrics.observe(record(model="typo", outcome="client_error"))
    metrics.observe(record(model="real"))
    now[0] = IDLE_S + 1
    assert models(await rendered(metrics)) == {"other", "real"}
    assert models(await rendered(metrics)) == {"other"}


async def test_rendering_a_large_fleet_lets_the_loop_run():
    metrics = Metrics(tracing=False)
    for number in range(100):
        metrics.observe(record(replica=str(number), ttft_ms=1, tpot_ms=1))
    rendering, turns = asyncio.create_task(rendered(metrics)), 0
    while not rendering.done():
        turns += 1
        await asyncio.sleep(0)
    text = rendering.result()
    assert len(samples(text, f"{TTFT}_count")) == 100
    assert text.count(f"# TYPE {TTFT} ") == 1
    assert len(text.splitlines()) / turns < 130
