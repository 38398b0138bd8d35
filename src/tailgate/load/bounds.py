"""How much a run may send, and how much of recorded traffic it takes."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tailgate.load.workloads.planned import Workload

MOST_REQUESTS = 1_000_000
LONGEST_RUN_S = 86_400.0


@dataclass(frozen=True)
class Bounds:
    requests: int = MOST_REQUESTS
    duration_s: float = 300.0
    tokens: float = 10e6

    @classmethod
    def of(cls, requests: int | None, duration_s: float | None) -> Self:
        """The defaults hold only for a user who set no bound."""
        if requests is None and duration_s is None:
            return cls()
        return cls(requests or MOST_REQUESTS, duration_s or LONGEST_RUN_S, math.inf)

    def cut(self, workload: "Workload", available: int) -> "Workload":
        kept, tokens = 0, 0
        for request in workload.requests[: self.requests]:
            tokens += request.input_tokens + request.output_tokens
            if kept and (tokens > self.tokens or request.at_s > self.duration_s):
                break
            kept += 1
        source = workload.source
        if kept < available:
            source += f", the first {kept:,} of {available:,} (--requests or --duration sets that)"
        return replace(workload, source=source, requests=workload.requests[:kept])
