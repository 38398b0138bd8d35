"""Sums up a run, and keeps count of the targets that it misses."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    p50_s: float
    p99_s: float
    hit_rate: float
    failed: int

    @classmethod
    def of(cls, outcomes):
        """A request that was rejected or failed has an infinite TTFT."""
        times = sorted(outcome.ttft_s for outcome in outcomes)
        p50, p99 = (times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99))
        cached = sum(outcome.cached_tokens for outcome in outcomes)
        tokens = sum(outcome.prompt_tokens for outcome in outcomes)
        return cls(p50, p99, cached / (tokens or 1), times.count(math.inf))

    def over(self, other):
        return {"P50": self.p50_s / other.p50_s, "P99": self.p99_s / other.p99_s}

    def describe(self, baseline):
        p50, p99 = self.over(baseline).values()
        return (
            f"P50 {self.p50_s * 1e3:6.0f} ms ({p50:.3f})  P99 {self.p99_s * 1e3:6.0f} ms "
            f"({p99:.3f})  hit rate {self.hit_rate:5.1%}  failed {self.failed}"
        )


@dataclass
class Targets:
    checked: int = 0
    missed: list[str] = field(default_factory=list)

    def check(self, met, what):
        self.checked += 1
        if not met:
            self.missed.append(what)
