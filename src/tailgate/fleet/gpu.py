"""Reads GPU use from the /metrics page of NVIDIA's DCGM exporter. No I/O."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from tailgate.fleet.exposition import SeriesPicker

# Each metric's value for a fully busy GPU, best first: only the first exists for MIG instances,
# only the second on cards without profiling counters.
_FULL_SCALE = {"DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1.0, "DCGM_FI_DEV_GPU_UTIL": 100.0}
_PICKER = SeriesPicker({"": _FULL_SCALE})


@dataclass(frozen=True, slots=True)
class GpuUsage:
    """The mean use, 0 to 1, of the GPUs that each pod or host has."""

    pods: dict[tuple[str, str], float]  # by (namespace, pod)
    hosts: dict[str, float]


def parse_gpu_usage(text: bytes) -> GpuUsage:
    """Never raises. A pod or host without a usable reading is absent."""
    # Keyed by device, since a shared GPU is listed once for each container that uses it.
    pods: dict[tuple[str, str], dict[object, float]] = defaultdict(dict)
    hosts: dict[str, dict[object, float]] = defaultdict(dict)
    found = _PICKER.pick(text)
    for name, full_scale in _FULL_SCALE.items():
        for labels, value in found.get(name, ()):
            if value > full_scale:
                continue  # DCGM marks a missing reading with a huge number
            device = labels.get("UUID"), labels.get("gpu"), labels.get("GPU_I_ID")
            if pod := labels.get("pod"):
                pods[labels.get("namespace", ""), pod].setdefault(device, value / full_scale)
            if host := labels.get("hostname") or labels.get("Hostname"):
                hosts[host].setdefault(device, value / full_scale)
    return GpuUsage(
        pods={pod: fmean(devices.values()) for pod, devices in pods.items()},
        hosts={host: fmean(devices.values()) for host, devices in hosts.items()},
    )
