"""One input: two bytes that choose the setting and the cuts, and then the bytes under test."""

import random
from itertools import pairwise
from typing import NamedTuple


class Case(NamedTuple):
    data: bytes
    variant: int = 0
    cutting: int = 0

    @classmethod
    def decode(cls, raw):
        return cls(raw[2:], *raw[:2])

    def encode(self):
        return bytes((self.variant, self.cutting)) + self.data

    def choose(self, *dimensions):
        """One option from each dimension. Variant 0 takes the first of all."""
        chosen, rest = [], self.variant
        for options in dimensions:
            rest, index = divmod(rest, len(options))
            chosen.append(options[index])
        return chosen

    def cut(self, whole):
        """As socket reads: byte by byte for a while, or at random and around line ends."""
        rng, size = random.Random(self.cutting), len(whole)
        if self.cutting % 4 == 0:
            start = rng.randrange(max(1, size - 128))
            cuts = list(range(start, min(size, start + 128)))
        else:
            cuts = [rng.randint(0, size) for _ in range(rng.randint(1, 12))]
            cuts[::2] = [whole.find(b"\n", at) + rng.randint(0, 2) for at in cuts[::2]]
        edges = sorted({0, size, *(at for at in cuts if 0 < at < size)})
        return [whole[low:high] for low, high in pairwise(edges)]
