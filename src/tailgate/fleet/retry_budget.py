"""Keeping retries from multiplying the load on a pool that is already failing."""

from collections import deque

WINDOW_S = 10
SHARE_OF_REQUESTS = 0.2
FLOOR_PER_SECOND = 3


class RetryBudget:
    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=WINDOW_S)  # [second, requests, retries]

    def count_request(self, now: float) -> None:
        self._current(now)[1] += 1

    def spend(self, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if current[0] - second[0] < WINDOW_S]
        allowed = SHARE_OF_REQUESTS * sum(second[1] for second in recent)
        if sum(second[2] for second in recent) >= max(allowed, FLOOR_PER_SECOND * WINDOW_S):
            return False
        current[2] += 1
        return True

    def _current(self, now: float) -> list[int]:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0, 0])
        return self._seconds[-1]
