from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from tailgate.sim import render_metrics
from tests.sim.helpers import VLLM_CAPTURES, blocks, complete, plain_engine, send


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(engine, name, /, **labels):
    return [
        sample.value
        for sample in samples(render_metrics(engine))
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def test_gauges_and_counters_are_per_rank_and_current_in_mid_answer():
    engine = plain_engine(ranks=2, slots=1, kv_tokens=1000, model='a "quoted" name')
    send(engine, output=500, rank=1), send(engine, rank=1)
    engine.clock.run(until=1.005)
    assert values(engine, "vllm:num_requests_running", model_name='a "quoted" name') == [0, 1]
    assert values(engine, "vllm:num_requests_waiting", engine="1") == [1]
    assert values(engine, "vllm:generation_tokens_total") == [0, 100]
    assert values(engine, "vllm:kv_cache_usage_perc") == approx([0, 0.11])
    assert values(engine, "vllm:cache_config_info", num_gpu_blocks="100") == [1, 1]


def test_a_request_enters_the_queue_histogram_when_it_finishes():
    engine = plain_engine(slots=1)
    send(engine, output=40), send(engine, output=100)
    engine.clock.run(until=1)
    assert values(engine, "vllm:request_queue_time_seconds_count") == [1]
    engine.clock.run()
    assert values(engine, "vllm:request_queue_time_seconds_bucket")[:3] == [1, 2, 2]
    assert values(engine, "vllm:request_queue_time_seconds_sum") == approx([0.401])


def test_a_restart_shows_in_the_start_time_and_the_counters():
    engine = plain_engine()
    complete(engine, blocks(1, 2)), complete(engine, blocks(1, 2), at=5)
    assert values(engine, "vllm:prefix_cache_queries_total") == [42]
    assert values(engine, "vllm:prefix_cache_hits_total") == [20]
    engine.crash()
    engine.start()
    assert values(engine, "vllm:prefix_cache_hits_total") == [0]
    assert values(engine, "process_start_time_seconds") == [engine.clock.now]


def test_every_series_exists_in_a_real_vllm_scrape():
    real = samples((VLLM_CAPTURES / "metrics-busy.txt").read_text())
    for ours in samples(render_metrics(plain_engine(model="smol"))):
        same_name = [each.labels for each in real if each.name == ours.name]
        if ours.name == "vllm:cache_config_info":
            assert ours.labels.keys() <= same_name[0].keys()
        else:
            assert ours.labels in same_name, ours
