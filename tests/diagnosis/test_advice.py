"""What the diagnosis tells people to do fits their engine and their requests."""

import numpy as np
import pytest

from tailgate.diagnosis.causes.case import Case
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.scene import Scene
from tailgate.frame import to_frame
from tests.diagnosis.formula import diagnosed, fleet

ENGINE = {"inflight": 0, "engine_running": 0}


def on(version):
    return fleet(40, replica_labels={"engine_version": version}, gpu_usage=0.1, **ENGINE)


def missing(records):
    return {spot.missing for spot in diagnosed(records).blind_spots}


@pytest.mark.parametrize(
    ("version", "named", "unnamed"),
    [
        ("0.32.0", "--max-num-seqs (SGLang: --max-running-requests)", "--parallel"),
        ("b9222-3c585b3", "--parallel", "--max-num-seqs"),
    ],
)
def test_the_flag_for_more_slots_is_the_engines_own(version, named, unnamed):
    fix = Case(Scene(to_frame(on(version)), []), np.arange(40), Where()).capacity_fix()
    assert named in fix and unnamed not in fix


def test_only_vllm_is_told_to_set_vllms_flags():
    assert missing(on("0.32.0")) == {"queue time per request", "cached tokens per request"}
    assert missing(on("b9222-3c585b3")) == set()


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
