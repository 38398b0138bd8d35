"""Routing by pace, through real pools in front of simulated engines on the virtual clock."""

import statistics
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from benchmarks.results import percentile
from tailgate import sim
from tailgate.fleet.replica import Result
from tailgate.fleet.signals import Signals
from tailgate.plan.virtual_fleet import KEY, Call, VirtualFleet
from tailgate.prefix import PrefixTracker
from tests.fleet.pools import Answer, Bench

READER = PrefixTracker(KEY)
DENSE = sim.EngineConfig(tpot_ms=22, batch_ms=0, context_ms=0.085, prefill_ms=107, attention_ms=5)
ENGINES = {
    "dense": DENSE,
    "experts": sim.EngineConfig(tpot_ms=6, batch_ms=0.4, context_ms=0.02, prefill_ms=25),
    "small chunks": replace(DENSE, chunk_tokens=2048, tpot_ms=40, context_ms=0.3),
}


class Traffic:
    """Random arrivals at three replicas, of which `first` is the one that faults strike."""

    def __init__(self, config=DENSE, gateways=1, policy="prefix", replicas=3):
        self.fleet = VirtualFleet(policy, config, replicas, gateways)
        self.first = next(iter(self.fleet.engines))
        self.events, self._random = [], Random(0)
        for pool in self.fleet.pools:
            pool.notify = lambda kind, replica, _=None: self.events.append((kind, replica))

    def fault(self, kind="slow", **options):
        self.fleet.engines[self.first].inject(sim.Fault(kind, **options))

    def send(self, per_s, start, end, tokens=300, answer=100, **options):
        """Returns each call's time, and its outcome."""
        random, sent = self._random, []
        for at in sorted(random.uniform(start, end) for _ in range(round(per_s * (end - start)))):
            prompt = READER.read(
                "sim", [("messages", [random.randbytes(2 * tokens).hex().encode()])]
            )
            call = Call(
                prompt, sim.Prompt(tokens), round(answer * random.uniform(0.5, 1.5)), **options
            )
            sent.append((at, call, self.fleet.send(call, at)))
        return sent

    def share(self, sent, start, end):
        return statistics.mean(o.replica == self.first for at, _, o in sent if start <= at < end)


def token_ms(sent, percent=95):
    return percentile([1e3 * o.total_s / call.output_tokens for _, call, o in sent], percent)


@pytest.mark.parametrize(
    ("engine", "gateways", "stream", "factor"),
    [
        ("dense", 1, True, 1.5),
        ("dense", 2, True, 1.5),
        ("dense", 3, True, 10),
        ("dense", 2, False, 1.8),
        ("experts", 2, True, 1.8),
        ("small chunks", 1, True, 1.8),
    ],
)
def test_a_slow_replica_loses_traffic_keeps_a_little_and_wins_it_back(
    engine, gateways, stream, factor
):
    traffic = Traffic(ENGINES[engine], gateways)
    traffic.fault(factor=factor, at=20, duration=70)
    sent = traffic.send(5, 0, 150, stream=stream)
    traffic.fleet.run()
    assert 0 < traffic.share(sent, 30, 90) < 0.06
    assert traffic.share(sent, 125, 150) > 0.2
    assert {*traffic.events} == {("slowed", traffic.first), ("caught_up", traffic.first)}
    assert len(traffic.events) <= 2 * gateways


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_replica_that_is_only_busier_is_not_called_slow(engine, stream):
    traffic = Traffic(ENGINES[engine], gateways=2)
    for n in range(12):
        request = sim.Request(sim.Prompt(8000), 1500)
        traffic.fleet.clock.call_at(10 + n, traffic.fleet.engines[traffic.first].submit, request)
    traffic.send(6, 0, 60, stream=stream)
    traffic.fleet.run()
    assert not traffic.events


@pytest.mark.parametrize("gateways", [1, 3])
@pytest.mark.parametrize("slots", [256, 32])
def test_a_full_fleet_shares_by_speed_and_steadily(slots, gateways):
    traffic = Traffic(replace(DENSE, slots=slots), gateways)
    traffic.fault(factor=1.6)
    sent = traffic.send(16, 0, 70, tokens=600)
    traffic.fleet.run()
    fair = (1 / 1.6) / (2 + 1 / 1.6)
    for start in range(20, 70, 10):
        assert fair / 2 < traffic.share(sent, start, start + 10) < fair * 1.25
    there, elsewhere = (
        token_ms(
            [one for one in sent if one[0] > 20 and (one[2].replica == traffic.first) == is_there],
            50,
        )
        for is_there in (True, False)
    )
    assert there / elsewhere == pytest.approx(1, abs=0.25)


def test_a_replica_behind_a_buffer_does_not_make_the_others_look_slow():
    traffic = Traffic()
    engine = traffic.fleet.engines[traffic.first]
    stream_of = engine.stream_of

    def in_bursts(request):
        stream = stream_of(request)
        stream.recent_gaps = lambda count: [1e-4] * count
        return stream

    engine.stream_of = in_bursts
    traffic.send(6, 0, 30)
    traffic.fleet.run()
    assert not traffic.events


@pytest.mark.parametrize(("engine", "gateways"), [("dense", 1), ("dense", 2), ("small chunks", 2)])
def test_long_prompts_gather_away_from_chat(engine, gateways):
    tails = {}
    for policy in ("round_robin", "prefix"):
        traffic = Traffic(ENGINES[engine], gateways, policy)
        chat, documents = traffic.send(5, 0, 120), traffic.send(1 / 8, 20, 120, tokens=20_000)
        traffic.fleet.run()
        tails[policy] = token_ms(chat)
    assert tails["prefix"] < 0.7 * tails["round_robin"]
    assert Counter(o.replica for *_, o in documents).most_common(1)[0][1] >= 0.75 * len(documents)
    assert not traffic.events


@pytest.mark.parametrize("gateways", [1, 2])
def test_more_long_prompts_than_one_replica_can_take_spread_out(gateways):
    traffic = Traffic(gateways=gateways, replicas=4)
    traffic.send(4, 0, 120)
    documents = traffic.send(0.5, 20, 120, tokens=20_000, answer=30)
    traffic.fleet.run()
    alone_s = DENSE.prefill_cost_ms(0, 20_000) / 1e3
    assert max(o.ttft_s for *_, o in documents) < 6 * alone_s


def test_chat_returns_to_a_replica_once_long_prompts_stop():
    traffic = Traffic()
    chat, ((_, _, document),) = traffic.send(4, 0, 150), traffic.send(1, 20, 21, tokens=20_000)
    traffic.fleet.run()
    traffic.first = document.replica
    assert traffic.share(chat, 21, 35) < 0.05
    assert traffic.share(chat, 120, 150) > 0.2


@pytest.mark.parametrize("gateways", [1, 2])
def test_batch_requests_gather_away_from_interactive_ones(gateways):
    tails = {}
    for batch in (False, True):
        traffic = Traffic(gateways=gateways)
        chat = traffic.send(3, 0, 90)
        traffic.send(4, 0, 90, tokens=2000, batch=batch)
        traffic.fleet.run()
        tails[batch] = token_ms(chat[30:], 50)
    assert tails[True] < 0.85 * tails[False]


def test_long_prompts_gather_in_a_large_pool_too():
    traffic = Traffic(replicas=24)
    traffic.send(20, 0, 40, answer=60)
    documents = traffic.send(1 / 4, 10, 40, tokens=10_000)
    traffic.fleet.run()
    assert len({o.replica for *_, o in documents}) <= 3


def test_a_question_about_a_cached_document_stays_with_it():
    traffic, document = Traffic(), Random(1).randbytes(40_000).hex().encode()
    traffic.send(5, 0, 40)
    outcomes = []
    for at, turns in ((20, [document]), (30, [document, b"answer", b"question"])):
        tokenized = sim.Prompt.from_text(b"".join(turns), DENSE.block_size)
        call = Call(READER.read("sim", [("messages", turns)]), tokenized, 100)
        outcomes.append(traffic.fleet.send(call, at))
    traffic.fleet.run()
    assert outcomes[1].cached_tokens == 20_000


def count_tokens(traffic, per_chunk):
    """Usage gives `per_chunk(replica)` tokens for each chunk that came."""
    (pool,) = traffic.fleet.pools
    release = pool.release

    def counted(lease, result, now):
        result.output_tokens = round(result.output_tokens * per_chunk(lease.replica.name))
        release(lease, result, now)

    pool.release = counted


def test_longer_steps_that_give_several_tokens_are_not_slow():
    traffic = Traffic()
    traffic.fault(factor=1.5)
    count_tokens(traffic, lambda replica: 3 if replica == traffic.first else 1)
    sent = traffic.send(6, 0, 90)
    traffic.fleet.run()
    assert traffic.share(sent, 60, 90) > 0.2


def test_tool_calls_that_come_whole_make_no_replica_look_slow():
    traffic, random = Traffic(), Random(1)
    count_tokens(traffic, lambda _: random.uniform(1, 6))
    traffic.send(5, 0, 60)
    traffic.fleet.run()
    assert not traffic.events


def test_a_restarted_replica_is_not_slow_where_all_speculate():
    traffic = Traffic()
    count_tokens(traffic, lambda _: 3)
    traffic.fleet.clock.call_at(30, traffic.fleet.pools[0].replicas[0].restart, 30)
    traffic.send(2, 0, 70, answer=400)
    traffic.fleet.run()
    assert not traffic.events


def test_a_slow_replica_is_not_shunned_for_good_when_answers_get_too_short_to_time():
    traffic = Traffic()
    traffic.fault(factor=1.8, duration=31)
    traffic.send(5, 0, 28)
    sent = traffic.send(2, 40, 400, answer=2)
    traffic.fleet.run()
    assert traffic.share(sent, 40, 300) < 0.06
    assert traffic.share(sent, 340, 400) > 0.2
    assert traffic.events == [("slowed", traffic.first)]  # nobody has seen it catch up


def test_a_slow_replica_has_not_caught_up_because_its_peer_is_down():
    traffic = Traffic(replicas=2)
    traffic.fault(factor=1.8)
    (pool,) = traffic.fleet.pools
    traffic.fleet.clock.call_at(30, pool.set_down, pool.replicas[1].server, "unreachable", 30)
    traffic.send(3, 0, 50)
    traffic.fleet.run()
    assert [kind for kind, _ in traffic.events] == ["slowed", "ejected"]


class Streams(Bench):
    def begin(self, now, gap_s=0.02, **demand):
        prompt = self.pool.tracker.read("m", [("prompt", [b"a"])])
        self.ask("last", now, prompt=prompt, **demand)
        (lease := self.granted["last"]).first_token(Answer(gap_s, now))
        return lease

    def run(self, start, end, flowing=()):
        for quarter in range(4 * start + 1, 4 * end + 1):
            for lease in flowing:
                lease.stream.go_on(quarter / 4)
            self.pool.tick(quarter / 4)

    def learn(self, *gaps_s, stream=True):
        """One answer from each replica, in the first 4 seconds."""
        leases = [self.begin(0, s, only=r) for r, s in zip(self.replicas, gaps_s, strict=True)]
        self.run(0, 3, leases)
        for lease in leases:
            lease.stream = lease.stream if stream else None
            self.pool.release(lease, Result("served"), 3)
        self.run(3, 4)


@pytest.mark.parametrize("is_paused", [False, True])
def test_streams_that_wait_for_their_clients_are_no_standstill(is_paused):
    bench = Streams(2)
    bench.learn(0.02, 0.02)
    for _ in range(2):
        bench.begin(4, only=bench.replicas[0]).is_paused = is_paused
    bench.run(4, 10)
    assert bench.replicas[0].pace.is_shunned != is_paused


def test_a_standstill_fades_when_the_metrics_that_showed_it_stop():
    bench = Streams(2)
    bench.learn(0.02, 0.02, stream=False)
    for second in (4, 5, 6):
        signals = Signals(generated_tokens=second, decode_time_sum=second)
        bench.pool.take_signals(bench.replicas[0], signals, second)
        bench.run(second, second + 1)
    assert bench.replicas[0].pace.is_shunned
    bench.run(7, 200)
    assert not bench.replicas[0].pace.is_shunned


def test_a_slow_replica_that_takes_no_requests_keeps_no_other_from_being_watched():
    bench = Streams(3, routing={"policy": "least_load"})
    bench.learn(0.04, 0.04, 0.02)
    bench.replicas[0].avoid_until = 1000
    served = Counter()
    for _ in range(110):
        lease = bench.begin(4)
        served[lease.replica.name] += 1
        bench.pool.release(lease, Result("abandoned"), 4)
    assert served == {"r1": 2, "r2": 108}
