"""What a /metrics page says about the load of vLLM, llama.cpp, SGLang or a GPU. No I/O.

A full parser spends milliseconds on an engine's histograms, and this runs on the relay's event
loop. So one regular expression picks the few series that we need. Two detectors then read a run
of scrapes, to tell why an engine holds requests back.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from statistics import fmean
from typing import Literal, NamedTuple

_QUOTED = r'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
_LABEL = re.compile(rf'(?<!\w)(\w++)\s*=\s*"({_QUOTED})"')
_LABELS_AND_VALUE = rf'(?:[ \t]*\{{((?:[^"}}\n]++|"{_QUOTED}")*+)\}}[ \t]*|[ \t]+)(\S+)'

Engine = Literal["vllm", "llamacpp", "sglang"]

ONLY_RANK = "0"  # the key in `Scrape.ranks` for a server that names no ranks

# The metrics that can supply each signal. The first one that is present counts.
_SOURCES: dict[Engine, dict[str, tuple[str, ...]]] = {
    "vllm": {
        "running": ("num_requests_running",),
        "waiting": ("num_requests_waiting",),
        "deferred": ("num_requests_waiting_by_reason",),
        "kv_usage": ("kv_cache_usage_perc",),
        "preemptions": ("num_preemptions_total",),
        "generated_tokens": ("generation_tokens_total",),
        "prompt_tokens": ("prompt_tokens_total",),
        "queue_time_sum": ("request_queue_time_seconds_sum",),
        "queue_time_count": ("request_queue_time_seconds_count",),
        "decode_time_sum": ("inter_token_latency_seconds_sum",),
        "prefix_hits": ("prefix_cache_hits_total",),
        "prefix_queries": ("prefix_cache_queries_total",),
        "kv_capacity_tokens": ("cache_config_info",),
    },
    "llamacpp": {
        "running": ("requests_processing",),
        "waiting": ("requests_deferred",),
        "generated_tokens": ("tokens_predicted_total",),
        "steps": ("n_decode_total",),
        "prompt_tokens": ("prompt_tokens_total",),
    },
    "sglang": {
        "running": ("num_running_reqs",),
        "waiting": ("num_queue_reqs",),
        "kv_usage": ("token_usage",),
        "preemptions": ("num_retracted_requests_total",),
        # The first of these moves during a request, the second only when one ends.
        "generated_tokens": ("realtime_tokens_total", "generation_tokens_total"),
        "prompt_tokens": ("prompt_tokens_total",),
        "queue_time_sum": ("queue_time_seconds_sum",),
        "queue_time_count": ("queue_time_seconds_count",),
        "prefix_hits": ("cached_tokens_total",),
        "prefix_queries": ("prompt_tokens_total",),
        "kv_capacity_tokens": ("max_total_num_tokens",),
    },
}
_START_TIME = "process_start_time_seconds"

_RANK = re.compile(r"[0-9]{1,5}")  # it is sent in a header, and is part of a replica's name
_LARGEST = 2.0**63  # keeps sums finite and lets any value be stored as an integer

_SCRAPES_IN_A_ROW = 3
_KV_HAS_ROOM_BELOW = 0.7
_DECODE_STEPS_PER_S = 4  # slower steps mean long prompts, and then requests wait for those instead
_TRUST_S = 30.0  # a detected cap holds this long, and is then one higher for `_RETEST_S`
_RETEST_S = 4.0
_REPORT_AGAIN_AFTER_S = 300.0

# Each metric's value for a fully busy GPU, best first: only the first exists for MIG instances,
# only the second on cards without profiling counters.
_FULL_SCALE = {"DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1.0, "DCGM_FI_DEV_GPU_UTIL": 100.0}


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


class SeriesPicker:
    """Finds the series with the given whole names, which are listed under their common prefix."""

    def __init__(self, names_by_prefix: Mapping[str, Iterable[str]]) -> None:
        names = "|".join(
            f"{prefix}(?:{'|'.join(endings)})" for prefix, endings in names_by_prefix.items()
        )
        # A literal newline is searched for much faster than the ^ of multi-line mode.
        self._pattern = re.compile(rf"\n({names}){_LABELS_AND_VALUE}".encode())

    def pick(self, text: bytes) -> dict[str, list[Sample]]:
        """The samples by name. One that is negative, infinite or not a number is left out."""
        found: dict[str, list[Sample]] = {}
        for name, labels, number in self._pattern.findall(b"\n" + text):
            try:
                value = float(number)
            except ValueError:
                continue
            if 0 <= value < math.inf:
                found.setdefault(name.decode(), []).append(Sample(_parse_labels(labels), value))
        return found


@lru_cache(maxsize=1024)  # every scrape repeats the same few label sets
def _parse_labels(text: bytes) -> Mapping[str, str]:
    return dict(_LABEL.findall(text.decode(errors="replace")))


@dataclass(frozen=True, slots=True)
class Signals:
    """One scheduler's state. None means that the engine doesn't offer the value."""

    running: int | None = None
    waiting: int | None = None  # for a slot or for KV memory
    kv_usage: float | None = None  # 0 to 1
    preemptions: int | None = None
    generated_tokens: int | None = None  # llama.cpp adds a request's tokens only when it ends
    prompt_tokens: int | None = None  # llama.cpp leaves out cached ones
    queue_time_sum: float | None = None  # seconds
    queue_time_count: int | None = None
    prefix_hits: int | None = None  # in tokens
    prefix_queries: int | None = None
    kv_capacity_tokens: int | None = None
    steps: int | None = None  # llama.cpp's only counter that moves during a request
    deferred: int | None = None  # held back for another reason, such as a LoRA adapter
    max_loras: int | None = None  # set only while more adapters than this are wanted at once
    decode_time_sum: float | None = None  # seconds between tokens, over all requests


@dataclass(frozen=True, slots=True)
class Scrape:
    """One /metrics page of a server."""

    engine: Engine | None
    ranks: dict[str, Signals]  # by vLLM's `engine` label
    process_start_time: float | None  # Unix seconds

    def total(self) -> Signals:
        """The signals of all ranks together, for a server that we treat as one replica."""
        first, *others = ranks = list(self.ranks.values())
        if not others:
            return first
        totals = {}
        for name in (field.name for field in fields(Signals)):
            if None not in (values := [getattr(rank, name) for rank in ranks]):
                totals[name] = max(values) if name in ("kv_usage", "max_loras") else sum(values)
        return Signals(**totals)


_PICKER = SeriesPicker(
    {
        f"{engine}:": [name for names in sources.values() for name in names]
        for engine, sources in _SOURCES.items()
    }
    | {"": [_START_TIME]}
)
# It keeps a series for every mix of adapters that it has seen, so it is read only when needed.
_LORA_PICKER = SeriesPicker({"vllm:": ["lora_requests_info"]})


def parse_signals(text: bytes) -> Scrape:
    """Never raises: a page that is no known engine's gives no engine and no ranks."""
    found = _PICKER.pick(text)
    started = found.pop(_START_TIME, None)
    start_time = started[0].value if started else None
    for engine in _SOURCES:
        if ranks := _read_ranks(engine, found):
            if engine == "vllm" and any(signals.waiting for signals in ranks.values()):
                max_loras = _exceeded_max_loras(text)
                ranks = {rank: _split_waiting(each, max_loras) for rank, each in ranks.items()}
            return Scrape(engine, ranks, start_time)
    return Scrape(None, {}, start_time)


def hit_rate(before: Signals, after: Signals) -> float | None:
    """The share of prompt tokens that were found cached between two scrapes."""
    if before.prefix_hits is None or before.prefix_queries is None:
        return None
    if after.prefix_hits is None or after.prefix_queries is None:
        return None
    hits = after.prefix_hits - before.prefix_hits
    queries = after.prefix_queries - before.prefix_queries
    return round(hits / queries, 4) if queries > 0 and 0 <= hits <= queries else None


def counters_reset(before: Signals | None, after: Signals) -> bool:
    """Whether a counter has gone down, which means that the engine has restarted."""
    return before is not None and any(new < old for old, new in _counters(before, after))


def made_progress(before: Signals, after: Signals) -> bool:
    # A long prompt fills KV memory for a while before it gives a token.
    filling = (after.kv_usage or 0) > (before.kv_usage or 0)
    return filling or any(new > old for old, new in _counters(before, after))


def _counters(before: Signals, after: Signals) -> list[tuple[int, int]]:
    pairs = (
        (before.generated_tokens, after.generated_tokens),
        (before.prompt_tokens, after.prompt_tokens),
        (before.steps, after.steps),
    )
    return [(old, new) for old, new in pairs if old is not None and new is not None]


def _split_waiting(signals: Signals, max_loras: int | None) -> Signals:
    """vLLM counts deferred requests among those that wait, though no slot would help them."""
    waiting, deferred = signals.waiting or 0, signals.deferred
    if deferred is None and max_loras:  # Some releases don't say why requests wait.
        deferred = waiting
    if not deferred:
        return signals
    return replace(
        signals, waiting=max(0, waiting - deferred), deferred=deferred, max_loras=max_loras
    )


def _exceeded_max_loras(text: bytes) -> int | None:
    """vLLM's --max-loras, if its requests want more adapters than that."""
    series = _LORA_PICKER.pick(text).get("vllm:lora_requests_info")
    if not series:
        return None
    labels = max(series, key=lambda sample: sample.value).labels  # The value is a timestamp.
    names = f"{labels.get('running_lora_adapters', '')},{labels.get('waiting_lora_adapters', '')}"
    wanted = set(names.split(",")) - {""}
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (allowed := int(labels["max_lora"])) < len(wanted):
            return allowed
    return None


def _read_ranks(engine: Engine, found: Mapping[str, list[Sample]]) -> dict[str, Signals]:
    ranks: dict[str, dict[str, float]] = defaultdict(dict)
    for signal, names in _SOURCES[engine].items():
        for name in names:
            if samples := found.get(f"{engine}:{name}"):
                combine = _sglang_total if engine == "sglang" else _total_by_rank
                for rank, value in combine(name, samples).items():
                    if value < _LARGEST:
                        ranks[rank].setdefault(signal, value)
    unranked = ranks.pop("", None)
    if unranked and not ranks:
        ranks[ONLY_RANK] = unranked
    return {rank: _to_signals(values) for rank, values in ranks.items()}


def _total_by_rank(name: str, samples: list[Sample]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for labels, value in samples:
        rank = labels.get("engine", "")
        if not _RANK.fullmatch(rank):
            rank = ""
        if name == "num_requests_waiting_by_reason" and labels.get("reason") == "capacity":
            value = 0.0
        if name == "cache_config_info":
            if capacity := _vllm_capacity(labels):
                totals[rank] = capacity
        elif name.endswith("_perc"):
            totals[rank] = max(totals.get(rank, 0.0), value)
        else:
            totals[rank] = totals.get(rank, 0.0) + value
    return totals


def _vllm_capacity(config: Mapping[str, str]) -> int | None:
    # Blocks times block size overstates it when layers are split into groups, so it comes second.
    for factors in (("kv_cache_size_tokens",), ("num_gpu_blocks", "block_size")):
        with contextlib.suppress(KeyError, ValueError):
            if (tokens := math.prod(int(config[factor]) for factor in factors)) > 0:
                return tokens
    return None


def _sglang_total(name: str, samples: list[Sample]) -> dict[str, float]:
    """The whole server's value.

    Data-parallel groups serve different requests and add up. The tensor- and pipeline-parallel
    workers inside a group all report the same requests and count once.
    """
    groups: dict[str | None, dict[object, float]] = defaultdict(lambda: defaultdict(float))
    for labels, value in samples:
        if name.endswith("_reqs") and labels.get("priority"):
            continue  # a breakdown of the series whose priority is empty
        if name == "realtime_tokens_total" and labels.get("mode") != "decode":
            value = 0.0  # not skipped, or the signal would change counters at the first decode
        groups[labels.get("dp_rank")][labels.get("tp_rank"), labels.get("pp_rank")] += value
    if not groups:
        return {}
    total = sum(max(workers.values()) for workers in groups.values())
    return {"": total / len(groups) if name == "token_usage" else total}


def _to_signals(values: dict[str, float]) -> Signals:
    kv_usage = values.pop("kv_usage", None)
    return Signals(
        kv_usage=None if kv_usage is None else min(kv_usage, 1.0),
        queue_time_sum=values.pop("queue_time_sum", None),
        decode_time_sum=values.pop("decode_time_sum", None),
        **{signal: int(value) for signal, value in values.items()},
    )


class SlotDetector:
    """Finds the --max-num-seqs of an engine that doesn't state it.

    The sign is that requests wait while memory is free, and that the number running is the highest
    ever seen. A cap at that number would hide any proof that it is wrong, so now and then the cap
    is one higher.
    """

    def __init__(self) -> None:
        self.slots: int | None = None
        self._found_at = 0.0
        self._most_running = 0
        self._streak = 0

    def observe(
        self,
        before: Signals | None,
        after: Signals,
        elapsed_s: float,
        now: float,
        sibling_slots: Container[int | None] = (),
    ) -> None:
        running = after.running or 0
        if running > self._most_running:
            self._most_running, self._streak, self.slots = running, 0, None
        held_back = running == self._most_running > 0 and bool(after.waiting)
        roomy = after.kv_usage is None or after.kv_usage < _KV_HAS_ROOM_BELOW
        steady = held_back and roomy and _is_decoding(before, after, elapsed_s)
        self._streak = self._streak + 1 if steady else 0
        # Until its own limit is found, it gets all that a limited sibling has no room for.
        is_like_sibling = held_back and running in sibling_slots
        if self.slots is None and (is_like_sibling or self._streak >= _SCRAPES_IN_A_ROW):
            self.slots, self._found_at = running, now

    def cap(self, now: float) -> int | None:
        if self.slots is None:
            return None
        return self.slots + ((now - self._found_at) % (_TRUST_S + _RETEST_S) > _TRUST_S)


class DeferralWatch:
    """Notices requests that vLLM keeps passing over, which neither a cap nor more slots helps."""

    def __init__(self) -> None:
        self.advice: str | None = None  # while it lasts
        self._streak = 0
        self._reported: tuple[str | None, float] = (None, 0.0)

    def observe(self, signals: Signals, now: float) -> str | None:
        """Returns the advice when it is news."""
        self._streak = self._streak + 1 if signals.deferred else 0
        self.advice = _advice(signals) if self._streak >= _SCRAPES_IN_A_ROW else None
        reported, at = self._reported
        if self.advice is None or (self.advice == reported and now - at < _REPORT_AGAIN_AFTER_S):
            return None
        self._reported = self.advice, now
        return self.advice


def _advice(signals: Signals) -> str:
    if signals.max_loras:
        return f"requests wait for a LoRA adapter; raise --max-loras from {signals.max_loras}"
    return (
        "requests wait for a LoRA adapter (--max-loras), a KV transfer (--kv-transfer-config) "
        "or a grammar (--structured-outputs-config)"
    )


def _is_decoding(before: Signals | None, after: Signals, elapsed_s: float) -> bool:
    """Whether the engine writes tokens at a decoding pace, and preempts nothing."""
    if before is None or before.generated_tokens is None or after.generated_tokens is None:
        return False
    steps = (after.generated_tokens - before.generated_tokens) / (after.running or 1)
    return steps >= _DECODE_STEPS_PER_S * elapsed_s and after.preemptions == before.preemptions


_GPU_PICKER = SeriesPicker({"": _FULL_SCALE})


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
    found = _GPU_PICKER.pick(text)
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
