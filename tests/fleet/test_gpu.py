import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.fleet.signals import GpuUsage, parse_gpu_usage

UTIL = "DCGM_FI_DEV_GPU_UTIL"
ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"


def line(metric, value, gpu=0, **labels):
    labels = {"gpu": gpu, "UUID": f"GPU-{gpu}", "modelName": "NVIDIA L4", **labels}
    text = ",".join(f'{key}="{label}"' for key, label in labels.items())
    return f"{metric}{{{text}}} {value}\n"


def parse(*lines):
    return parse_gpu_usage("".join(lines).encode())


def test_averages_per_pod_and_per_host():
    usage = parse(
        f"# HELP {UTIL} GPU utilization (in %).\n",
        line(UTIL, 100, 0, hostname="n1", namespace="llm", pod="a"),
        line(UTIL, 50, 1, hostname="n1", namespace="llm", pod="a"),
        line(UTIL, 50, 2, hostname="n1", namespace="test", pod="a"),
        line(UTIL, 0, 3, hostname="n1", namespace="", pod=""),
        line("DCGM_FI_DEV_FB_USED", 7, 3, hostname="n1"),
    )
    assert usage == GpuUsage({("llm", "a"): 0.75, ("test", "a"): 0.5}, {"n1": 0.5})


def test_older_exporters_spell_hostname_with_a_capital():
    assert parse(line(UTIL, 25, Hostname="n1")) == GpuUsage({}, {"n1": 0.25})


def test_each_gpu_counts_once_by_its_best_metric():
    usage = parse(
        line(UTIL, 100, 0, hostname="n1"),
        line(UTIL, 25, 1, hostname="n1"),
        line(ACTIVE, 0.75, 0, hostname="n1"),
    )
    assert usage.hosts == {"n1": 0.5}


def test_mig_instances_are_devices_of_their_own():
    usage = parse(
        line(ACTIVE, 1.0, GPU_I_ID=1, hostname="n1", namespace="llm", pod="a"),
        line(ACTIVE, 0.0, GPU_I_ID=2, hostname="n1", namespace="llm", pod="b"),
    )
    assert usage == GpuUsage({("llm", "a"): 1.0, ("llm", "b"): 0.0}, {"n1": 0.5})


def test_a_shared_gpu_counts_once_for_its_host():
    usage = parse(
        *(line(UTIL, 100, 0, hostname="n1", namespace="llm", pod=pod) for pod in "abc"),
        line(UTIL, 0, 1, hostname="n1"),
    )
    assert usage.hosts == {"n1": 0.5}
    assert usage.pods == {("llm", pod): 1.0 for pod in "abc"}


@pytest.mark.parametrize("value", ["NaN", "+Inf", "2147483632", "-1", "N/A"])
def test_a_missing_reading_is_not_a_zero(value):
    assert parse(line(UTIL, value, hostname="n1", pod="a")) == GpuUsage({}, {})


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([UTIL, ACTIVE]), st.floats() | st.text(max_size=4))))
def test_usage_is_always_a_fraction(readings):
    usage = parse(
        line(UTIL, 50, "good", hostname="n1"),
        *(line(name, value, gpu, hostname="n1") for gpu, (name, value) in enumerate(readings)),
    )
    assert 0 < usage.hosts["n1"] <= 1
