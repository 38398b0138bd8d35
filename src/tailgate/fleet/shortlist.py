"""The few replicas of a large pool that are worth weighing for one request.

Weighing a hundred would double a request's cost, and the best of a dozen is nearly as good.
"""

from collections.abc import Iterable, Sequence
from random import Random

from tailgate.fleet.replica import Replica

WEIGH_ALL_UP_TO = 16
_WARM, _OTHERS = 4, 6


class Shortlist:
    def __init__(self, members: Sequence[Replica]) -> None:
        self._by_name = {replica.name: replica for replica in members}
        self._random = Random(len(members))
        self._deck = [*members]
        self._dealt = len(members)

    def draw(
        self, favourites: Iterable[str | None], warm: Iterable[Iterable[str]]
    ) -> list[Replica]:
        """`warm` has groups of names, the warmest first."""
        names = [*favourites]
        room = _WARM
        for group in map(list, warm):
            if len(group) > room:
                start = self._random.randrange(len(group))
                group = (group[start:] + group)[:room]
            names += group
            if (room := room - len(group)) <= 0:
                break
        known = filter(None, map(self._by_name.get, filter(None, names)))
        return list(dict.fromkeys((*known, *self._deal())))

    def _deal(self) -> list[Replica]:
        """Each replica has its turn, in company that changes."""
        if self._dealt >= len(self._deck):
            self._dealt = 0
            self._random.shuffle(self._deck)
        self._dealt += _OTHERS
        return self._deck[min(self._dealt, len(self._deck)) - _OTHERS : self._dealt]
