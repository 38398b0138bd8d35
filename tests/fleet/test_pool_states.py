"""After any mix of requests, cancels, failures and changes, every count returns to zero.

Whatever the streams and the metrics did, no replica stays shunned either.
"""

import contextlib
import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailgate.config import Routing
from tailgate.fleet.monitor import Probe
from tailgate.fleet.pool import NoReplica, QueueFull
from tailgate.fleet.replica import Endpoint, Result, RoutingRequest
from tailgate.fleet.signals import Signals
from tailgate.fleet.supervisor import conclude
from tests.fleet.pools import Answer, Bench

ROUTINGS = st.builds(
    Routing,
    policy=st.sampled_from(["prefix", "sticky", "least_load", "round_robin"]),
    mode=st.sampled_from(["latency", "hybrid", "throughput"]),
    max_concurrency=st.sampled_from([1, 1, 2, 5, 50]),
    queue_size=st.sampled_from([0, 3, 100]),
    exclude=st.sampled_from([(), (), ("r0",)]),
)
KINDS = st.sampled_from(["served", "declined", "abandoned", "unreachable", "error"])
INDEX = st.integers(0, 100)
COUNT = st.sampled_from([None, 0, 3, 500, 10**6])
SIGNALS = st.builds(
    Signals,
    **dict.fromkeys(("running", "waiting", "generated_tokens", "decode_time_sum"), COUNT),
    **dict.fromkeys(("prefix_hits", "prefix_queries", "kv_capacity_tokens"), COUNT),
    kv_usage=st.sampled_from([None, 0.0, 1.0]),
)
GAPS_S = st.lists(st.sampled_from([1e-4, 0.02, 0.04, 0.5]), min_size=2, max_size=3)


def pick(items, index):
    return list(items)[index % len(items)]


class PoolStates(RuleBasedStateMachine):
    @initialize(routing=ROUTINGS, gaps_s=GAPS_S)
    def start(self, routing, gaps_s):
        self.bench = Bench(2, routing=routing)
        self.pool, self.now, self.leases = self.bench.pool, 0.0, []
        for pin in (0, 1):
            self.request(1, pin, 2000, False, pin)
        self.stream(gaps_s, paused=None)
        self.end(self.leases[0], "served")

    def wake(self, lease):
        if lease is not None:
            assert not lease.replica.is_leaving
            assert lease.limit is None or lease.inflight < lease.limit
            lease.cut = lambda: self.end(lease, "abandoned")
            self.leases.append(lease)

    def submit(self, demand):
        with contextlib.suppress(NoReplica, QueueFull):
            self.pool.request(demand, self.now, self.wake)

    def end(self, lease, kind):
        self.leases.remove(lease)
        for _ in range(2):
            self.pool.release(lease, Result(kind, 500, 0, busy=kind == "error"), self.now)

    @rule(
        count=st.integers(1, 5),
        text=INDEX,
        size=st.sampled_from([0, 2000, 2000, 100_000]),
        batch=st.booleans(),
        pin=st.none() | INDEX,
    )
    def request(self, count, text, size, batch, pin):
        only = None if pin is None else pick(self.pool.replicas, pin)
        for _ in range(count):
            prompt = self.pool.tracker.read("m", [("prompt", [b"%d" % (text % 4) * size])])
            self.submit(RoutingRequest("m", prompt, f"{text:024x}", batch=batch, only=only))

    @precondition(lambda self: self.leases)
    @rule(index=INDEX, kind=KINDS, retry=st.booleans())
    def finish(self, index, kind, retry):
        self.end(lease := pick(self.leases, index), kind)
        if retry:
            lease.demand.tried.add(lease.replica)
            self.submit(lease.demand)

    @rule(gaps_s=GAPS_S, paused=st.none() | INDEX)
    def stream(self, gaps_s, paused):
        """Long enough for a verdict. The tokens of the last answer stop."""
        for lease in self.leases:
            gap_s = pick(gaps_s, self.pool.replicas.index(lease.replica))
            lease.first_token(Answer(gap_s, self.now))
            lease.is_paused = paused is not None and lease is pick(self.leases, paused)
        flowing = self.leases[: max(2, len(self.leases) - 1)]
        for _ in range(7):
            for lease in flowing:
                lease.stream.go_on(self.now + 0.7)
            self.tick()

    @rule(index=INDEX, signals=SIGNALS)
    def scrape(self, index, signals):
        self.pool.take_signals(pick(self.pool.replicas, index), signals, self.now)

    @rule(index=INDEX, models=st.sampled_from([["m"], ["other", "m"]]))
    def restart(self, index, models):
        (replica := pick(self.pool.replicas, index)).restart(self.now)
        replica.server.models = {name: {} for name in models}
        self.pool.refresh(self.now)

    @precondition(lambda self: self.pool.queue)
    @rule(index=INDEX)
    def leave_the_queue(self, index):
        self.pool.queue.remove(pick(self.pool.queue, index))

    @rule(pods=st.dictionaries(st.sampled_from("abc"), st.tuples(st.booleans(), st.booleans())))
    def discover(self, pods):
        found = [Endpoint(n, f"http://{n}", {}, ends, str(uid)) for n, (ends, uid) in pods.items()]
        self.bench.members.update(found, self.now)

    @rule(index=INDEX, down=st.sampled_from([None, None, "unreachable"]), split=st.booleans())
    def look_at_a_server(self, index, down, split):
        server = pick(self.bench.members.servers.values(), index)
        self.pool.set_down(server, down, self.now)
        self.bench.members.set_ranks(server, ("0", "1") if split else (None,), self.now)

    @rule(index=INDEX, probe=st.sampled_from(Probe))
    def probe(self, index, probe):
        self.now += 11
        conclude(
            self.pool, pick(self.pool.replicas, index), "frozen", probe, self.now - 1, self.now
        )

    @rule(routing=ROUTINGS)
    def reload(self, routing):
        changed = self.pool.settings.model_copy(update={"routing": routing})
        self.pool.configure(changed, self.pool.timeouts)
        self.pool.refresh(self.now)

    @rule()
    def tick(self):
        self.now += 0.7
        self.pool.tick(self.now)
        self.bench.members.sweep()

    @invariant()
    def counts_match_the_requests_that_are_open(self):
        assert sum(replica.inflight for replica in self.pool.replicas) == len(self.leases)

    @invariant()
    def only_a_serving_replica_is_shunned(self):
        for replica in self.pool.replicas:
            assert 1 <= replica.pace.slowness < math.inf
            assert replica in self.pool.serving or not replica.pace.is_shunned

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        while self.leases:
            self.end(self.leases[0], "served")
        assert not self.pool.queue
        self.pool.tick(self.now + 3600)
        for replica in self.pool.replicas:
            assert (replica.inflight, round(replica.prefill_tokens, 3)) == (0, 0)
            assert not replica.pace.is_shunned


TestPoolStates = PoolStates.TestCase
TestPoolStates.settings = settings(max_examples=120, stateful_step_count=40)
