"""How many requests a replica may have at once."""

from tailgate.config import Routing

LOW_LIMIT = 4
_HYBRID_PATIENCE_S = 1.0
_HYBRID_EASE_EVERY_S = 1.0


class Mode:
    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self._hybrid_limit = LOW_LIMIT
        self._changed_at = float("-inf")

    def limit(self, slots: int | None) -> int | None:
        of_mode = {"latency": LOW_LIMIT, "hybrid": self._hybrid_limit}.get(self.routing.mode)
        return min(filter(None, (of_mode, self.routing.max_concurrency, slots)), default=None)

    def holds_back(self, limit: int | None) -> bool:
        """Whether raising the hybrid limit would raise this one."""
        return self.routing.mode == "hybrid" and limit == self._hybrid_limit

    def wants_raising(self, queued: int, replicas: int, longest_wait_s: float) -> bool:
        """The low limit serves while each replica has at most one request briefly waiting."""
        crowded = queued > min(replicas, self.routing.queue_size)
        return crowded or longest_wait_s > _HYBRID_PATIENCE_S

    def raise_limit(self, now: float) -> None:
        self._hybrid_limit += 1
        self._changed_at = now

    def ease(self, now: float, busiest: int) -> None:
        """With nobody waiting, the limit sinks back: halfway to the load, and at least by one."""
        if now - self._changed_at >= _HYBRID_EASE_EVERY_S:
            halfway = (self._hybrid_limit + busiest) // 2
            self._hybrid_limit = max(LOW_LIMIT, min(self._hybrid_limit - 1, halfway))
            self._changed_at = now
