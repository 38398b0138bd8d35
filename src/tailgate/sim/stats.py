"""What a rank counts, with vLLM's histogram buckets."""

from bisect import bisect_left
from dataclasses import dataclass

# fmt: off
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0,
    240.0, 480.0, 960.0, 1920.0, 7680.0,
)
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
)
_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0,
)
# fmt: on


class Histogram:
    __slots__ = ("bounds", "count", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # Not cumulative; the last is +Inf.
        self.count = 0
        self.sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += times
        self.count += times
        self.sum += seconds * times


class Counters:
    """Everything that starts from zero with the process."""

    def __init__(self) -> None:
        self.preemptions = 0
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.prefix_cache_queries = 0
        self.prefix_cache_hits = 0
        self.finished = {"stop": 0, "length": 0}
        self.first_token = Histogram(_FIRST_TOKEN_BUCKETS)
        self.inter_token = Histogram(_TOKEN_BUCKETS)
        self.per_output_token = Histogram(_TOKEN_BUCKETS)
        self.queue = Histogram(_REQUEST_BUCKETS)
        self.prefill = Histogram(_REQUEST_BUCKETS)
        self.decode = Histogram(_REQUEST_BUCKETS)
        self.end_to_end = Histogram(_REQUEST_BUCKETS)


@dataclass(frozen=True, slots=True)
class RankStats:
    """What /metrics shows for one rank at one instant, without the text."""

    running: int
    waiting: int
    kv_usage: float
    preemptions: int
    prompt_tokens: int
    generation_tokens: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    queue_time_sum_s: float
    queue_time_count: int
