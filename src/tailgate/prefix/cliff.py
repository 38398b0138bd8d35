"""Learns the point past which an engine no longer has a prefix, from hits and misses."""

import math

_BUCKETS_PER_DOUBLING = 8
_BUCKET_MEMORY = 8.0  # observations: a flood of hits at one value must not drown the others
_FADE = 1 - 1 / _BUCKET_MEMORY
_MIN_EXCESS = 2.5  # losses past the cliff, over and above survivals there
_MIN_KEPT = 3


class Cliff:
    """`at` is the value that best parts kept from lost, or infinity while none does."""

    def __init__(self) -> None:
        self.at = math.inf
        self._buckets: dict[int, list[float]] = {}  # [kept, lost]

    def observe(self, value: float, lost: bool) -> None:
        bucket = math.floor(math.log2(max(value, 1e-3)) * _BUCKETS_PER_DOUBLING)
        counts = self._buckets.setdefault(bucket, [0.0, 0.0])
        if counts[0] + counts[1] >= _BUCKET_MEMORY:
            counts[:] = counts[0] * _FADE, counts[1] * _FADE
        counts[lost] += 1
        if lost != (value >= self.at):
            self._fit()

    def _fit(self) -> None:
        self.at = math.inf
        kept_below = sum(kept for kept, _ in self._buckets.values())
        excess, best = 0.0, _MIN_EXCESS
        for bucket, (kept, lost) in sorted(self._buckets.items(), reverse=True):
            # A survival disproves a cliff more than a loss, which has other causes, proves one.
            excess += lost - 2 * kept
            kept_below -= kept
            if excess > best and kept_below >= _MIN_KEPT:
                best, self.at = excess, 2 ** (bucket / _BUCKETS_PER_DOUBLING)
