"""Growing pauses between attempts, jittered so that gateway pods don't retry in step."""

import random

FIRST_PAUSE_S = 0.25


class Backoff:
    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self.reset()

    def reset(self) -> None:
        self._pause_s = FIRST_PAUSE_S

    def next_pause(self) -> float:
        pause_s = min(self._pause_s, self._longest_s)
        self._pause_s = pause_s * 2
        return pause_s * random.uniform(0.5, 1.0)
