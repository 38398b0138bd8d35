"""What a cached prefix is worth to a request, in the same tokens as a replica's load."""

from itertools import islice

from tailgate.fleet.replica import Replica
from tailgate.prefix import Prompt

# A token computed again delays its own request, holds up those behind it, and evicts another.
HIT_WEIGHT = 4.0

_MAX_COMPARED = 32  # requests in flight
_KEPT_PER_REQUEST = 0.998
_REUSE_WORTH_KEEPING = 0.02  # of bytes


def crowd_discount(sharers: int) -> float:
    """A second copy of a prefix in demand is paid for once, and relieves all who share it."""
    return 1 / (1 + sharers) ** 2


def shared_in_flight(prompt: Prompt, replica: Replica) -> list[int]:
    """How many leading bytes each of the replica's requests has in common with the prompt."""
    others = (lease.demand.prompt for lease in islice(replica.leases, _MAX_COMPARED))
    return sorted(prompt.shared_bytes(other) for other in others if other)


def discounted_bytes(warm: int, shared: list[int]) -> float:
    """The first `warm` bytes, each discounted by the number of requests that share it."""
    total, start = 0.0, 0
    for passed, end in enumerate((*shared, warm)):
        end = min(end, warm)
        total += (end - start) * crowd_discount(len(shared) - passed)
        start = end
    return total


class Reuse:
    """How much of recent prompts came back, besides system prompts and what is warm everywhere."""

    def __init__(self) -> None:
        self._bytes = self._reused = 0.0

    @property
    def confidence(self) -> float:
        """From 0 to 1. The bar is low because each gateway sees only its share of the returns."""
        return min(1.0, self._reused / (self._bytes * _REUSE_WORTH_KEEPING or 1))

    def observe(self, prompt: Prompt, most_warm: int, least_warm: int) -> None:
        common = max(prompt.prints.head_size, least_warm)
        self._bytes = self._bytes * _KEPT_PER_REQUEST + max(0, prompt.size - common)
        self._reused = self._reused * _KEPT_PER_REQUEST + max(0, most_warm - common)
