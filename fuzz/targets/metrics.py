"""The /metrics readers give sane values for any page, and the written ones for a valid page."""

import math
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fuzz import oracles, samples
from fuzz.case import Case
from tailgate.fleet.signals import Sample, SeriesPicker, parse_gpu_usage, parse_signals

_PICKER = SeriesPicker({"vllm:": ["wanted"]})
_BY_HAND = b"""sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 2
sglang:token_usage{dp_rank="1",pp_rank="0"} 0.5
sglang:realtime_tokens_total{mode="decode"} 7
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="a",Hostname="h",namespace="n",pod="p"} 93
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="0",GPU_I_ID="1",hostname="h"} 0.5
"""


def seeds():
    yield Case(_BY_HAND)
    for path in sorted(samples.CAPTURES.glob("*/metrics-*.txt")):
        lines = path.read_bytes().splitlines(keepends=True)
        nothing = parse_signals(b"")
        yield Case(b"".join(line for line in lines if parse_signals(line) != nothing))


def check(case):
    scrape = parse_signals(case.data)
    assert (scrape.engine is None) == (not scrape.ranks)
    assert scrape.process_start_time is None or 0 <= scrape.process_start_time < math.inf
    for rank, signals in scrape.ranks.items():
        oracles.assert_storable(asdict(signals))
        assert signals.kv_usage is None or signals.kv_usage <= 1
        assert rank and rank.isprintable()  # it is sent in a header
    gpus = parse_gpu_usage(case.data)
    assert all(0 <= usage <= 1 for usage in (*gpus.pods.values(), *gpus.hosts.values()))

    # No line reaches into the next, so damage costs one sample at most.
    lines = case.data.replace(b"num_requests_running", b"wanted").split(b"\n")
    assert _picked(b"\n".join(lines)) == [sample for line in lines for sample in _picked(line)]
    _check_round_trip(case.data[-200:].decode(errors="replace"))


def _picked(page):
    return _PICKER.pick(page).get("vllm:wanted", [])


def _check_round_trip(text):
    registry, labels = CollectorRegistry(), {"model_name": text, "engine": "0"}
    for name, value in (("vllm:wanted", 3), ("vllm:wanted_not", 4)):
        Gauge(name, text, labels, registry=registry).labels(**labels).set(value)
    # Label values are only compared with each other, so the picker leaves them escaped.
    escaped = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    assert _picked(generate_latest(registry)) == [Sample(labels | {"model_name": escaped}, 3)]
