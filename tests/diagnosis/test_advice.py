"""What the diagnosis tells people to do fits their engine and their requests."""

import pytest

from tests.diagnosis.formula import delay, diagnosed, fleet

ENGINE = {"inflight": 0, "engine_running": 0}


def on(engine):
    return fleet(40, engine=engine, gpu_usage=0.1, **ENGINE)


def missing(records):
    return {spot.missing for spot in diagnosed(records).blind_spots}


@pytest.mark.parametrize(
    ("engine", "named", "unnamed"),
    [
        ("vllm", "--max-num-seqs", "--parallel"),
        ("sglang", "--max-running-requests", "--max-num-seqs"),
        ("llamacpp", "--parallel", "--max-num-seqs"),
    ],
)
def test_the_flag_for_more_slots_is_the_engines_own(engine, named, unnamed):
    records = on(engine)
    for record in records:
        delay(record, 5000, "queue_ms")
    fix = diagnosed(records).findings[0].fix
    assert named in fix and unnamed not in fix


def test_only_vllm_is_told_to_set_vllms_flags():
    assert missing(on("vllm")) == {"queue time per request", "cached tokens per request"}
    assert missing(on("llamacpp")) == set()


def test_streams_that_failed_are_not_told_to_stream():
    records = fleet(40)
    for record in records[10:]:
        record.outcome, record.ttft_ms = "upstream_error", None
    assert "the time to the first token" not in missing(records)


def test_the_headline_has_the_percentiles_of_the_finished_requests():
    records = fleet(100)
    for number, record in enumerate(records):
        record.input_tokens, record.output_tokens, record.chunks, record.reads = 100, 50, 50, 50
        record.ttft_ms, record.total_ms = 50, 1000
        if number % 5 < 3:
            record.outcome, record.total_ms = "cancelled", 900
    assert "the median is 1.00 s" in diagnosed(records).headline
