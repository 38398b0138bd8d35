"""A pool with no I/O behind it."""

from tailgate.config import PoolSettings, Timeouts
from tailgate.fleet.pool import Membership, Pool
from tailgate.fleet.replica import Result, RoutingRequest


class Bench:
    def __init__(self, replicas=1, **settings):
        urls = [{"url": f"http://r{n}", "name": f"r{n}"} for n in range(replicas)]
        self.events, self.granted = [], {}
        self.pool = Pool(PoolSettings(replicas=urls, **settings), Timeouts(), b"k", self._notify)
        self.members = Membership(self.pool)
        for server in self.members.update([], 0):
            self.pool.set_down(server, None, 0)
        self.replicas = list(self.pool.replicas)

    def _notify(self, kind, replica=None, reason=None):
        self.events.append((kind, replica, reason))

    def ask(self, name, now=0, **demand):
        return self.pool.request(
            RoutingRequest(**demand), now, lambda got: self.granted.update({name: got})
        )

    def end(self, name, now=0, kind="served"):
        self.pool.release(self.granted[name], Result(kind), now)


class Answer:
    """A stream whose tokens come `gap_s` apart, when it is told to go on."""

    def __init__(self, gap_s, now):
        self.gap_s, self.first_at = gap_s, now
        self.go_on(now)

    def go_on(self, now):
        self.last_at, self.chunks = now, 1 + int((now - self.first_at) / self.gap_s)

    def recent_gaps(self, count):
        return [self.gap_s] * min(count, self.chunks - 1)
