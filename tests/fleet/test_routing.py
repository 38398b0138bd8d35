"""The policies, through real pools in front of simulated engines on the virtual clock."""

import statistics
from collections import Counter
from random import Random

import pytest

from tailgate import sim
from tailgate.plan.virtual_fleet import KEY, Call, VirtualFleet
from tailgate.prefix import PrefixTracker

ENGINE = sim.EngineConfig(block_size=64)
STOCK = sim.EngineConfig(block_size=64, prompt_tokens_details=False)
READER = PrefixTracker(KEY)
CONDITIONS = {
    "everything reported": {},
    "no signals": {"signals": False},
    "no cached counts": {"config": STOCK},
}


def text(size, seed):
    return Random(seed).randbytes(size // 2).hex().encode()


def call(*messages, system=b"", answer=100, **options):
    parts = [("system", [system])] * bool(system) + [("messages", messages)]
    tokenized = sim.Prompt.from_text(b"".join((system, *messages)), ENGINE.block_size)
    return Call(READER.read("sim", parts), tokenized, answer, **options)


def fleet_of(policy="prefix", config=ENGINE, replicas=4, **options):
    return VirtualFleet(policy, config, replicas, **options)


def converse(fleet, name, *, at=0.0, turns=4, size=400, opening=None, **options):
    """Returns a list that gets each turn's outcome. A turn follows the answer to the last."""
    outcomes, rng = [], Random(name)
    messages = [opening or text(size, name)]

    def turn(when):
        then = next_turn if len(outcomes) + 1 < turns else None
        answer = rng.randint(50, 300)
        outcomes.append(fleet.send(call(*messages, answer=answer, **options), when, then))

    def next_turn():
        messages.extend(text(size, rng.random()) for _ in range(2))
        turn(fleet.clock.now + rng.random())

    turn(at)
    return outcomes


def stayed(conversations):
    """The share of later turns that went where the turn before did."""
    return statistics.mean(
        turns[n].replica == turns[n - 1].replica
        for turns in conversations
        for n in range(1, len(turns))
    )


def spread(outcomes):
    return Counter(outcome.replica for outcome in outcomes)


def one_at_a_time(fleet, calls):
    """Where each call goes on an idle fleet."""
    start = fleet.clock.now
    outcomes = [fleet.send(each, start + n) for n, each in enumerate(calls)]
    fleet.run()
    return [outcome.replica for outcome in outcomes]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("already_warm", [False, True])
def test_conversations_with_one_system_prompt_spread_and_then_stay(already_warm, condition, stream):
    fleet, system = fleet_of(**CONDITIONS[condition]), text(24_000, "system")
    if already_warm:
        one_at_a_time(fleet, [call(b"first", system=system)])
    conversations = [
        converse(fleet, n, at=fleet.clock.now + n / 100, system=system, stream=stream)
        for n in range(40)
    ]
    fleet.run()
    counts = spread(turns[0] for turns in conversations)
    assert len(counts) == 4
    assert max(counts.values()) <= 15
    assert stayed(conversations) >= 0.97


def test_conversations_that_began_on_one_replica_leave_it_when_it_fills():
    fleet, system = fleet_of(), text(24_000, "system")
    openings = [text(400, n) for n in range(40)]
    first_turns = [call(opening, system=system, answer=5) for opening in openings]
    assert len(set(one_at_a_time(fleet, first_turns))) == 1
    later = [fleet.send(call(o, b"answer", b"question", system=system)) for o in openings]
    fleet.run()
    assert max(spread(later).values()) <= 20


@pytest.mark.parametrize(
    "opening", [b"user\nHi, I am %d", b"user\n" + b"Tell me more. " * 9 + b"%d"]
)
def test_short_conversations_stay(opening):
    fleet = fleet_of(replicas=2)
    conversations = [converse(fleet, n, size=60, opening=opening % n) for n in range(6)]
    fleet.run()
    assert len(spread(turns[0] for turns in conversations)) == 2
    assert stayed(conversations) == 1


def test_conversations_that_open_alike_follow_their_own_history():
    fleet = fleet_of()
    conversations = [converse(fleet, n, size=2000, opening=b"user\nHello") for n in range(12)]
    fleet.run()
    assert len(spread(fleet.outcomes)) == 4
    assert stayed(turns[1:] for turns in conversations) == 1


@pytest.mark.parametrize(("history", "stays"), [(2_000, False), (80_000, True)])
def test_a_hit_is_weighed_against_the_prompts_ahead(history, stays):
    fleet, opening, document = fleet_of(), text(history, 1), text(40_000, 2)
    (warm,) = one_at_a_time(fleet, [call(opening)])
    ahead = fleet.send(call(opening, b"answer", document))
    behind = fleet.send(call(opening, b"another answer", b"question"))
    fleet.run()
    assert ahead.replica == warm
    assert (behind.replica == warm) == stays


@pytest.mark.parametrize("policy", ["prefix", "sticky"])
def test_a_flood_of_one_prompt_spreads(policy):
    fleet, same = fleet_of(policy), call(text(20_000, 1), answer=500, session="one")
    for n in range(80):
        fleet.send(same, n / 20)
    counts = spread(fleet.run())
    assert len(counts) == 4
    assert max(counts.values()) <= 30


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("policy", ["prefix", "sticky"])
def test_three_gateways_keep_conversations_together(policy, condition):
    fleet = fleet_of(policy, gateways=3, **CONDITIONS[condition])
    conversations = [converse(fleet, n, at=n / 3, size=2000, session=f"s{n}") for n in range(90)]
    fleet.run()
    assert stayed(conversations[30:]) >= 0.9
    assert len(spread(fleet.outcomes)) == 4


@pytest.mark.parametrize("policy", ["prefix", "sticky"])
def test_a_new_replica_takes_its_share_of_keys_and_no_other_key_moves(policy):
    calls = [call(text(200, n), answer=1, session=f"s{n}") for n in range(200)]
    before = one_at_a_time(fleet_of(policy, replicas=4), calls)
    after = one_at_a_time(fleet_of(policy, replicas=5), calls)
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == set(after) - set(before)
    assert 25 <= len(moved) <= 55


@pytest.mark.parametrize("policy", ["prefix", "sticky"])
def test_known_conversations_move_only_if_their_replica_leaves(policy):
    fleet = fleet_of(policy)
    calls = [call(text(400, n), answer=1, session=f"s{n}") for n in range(60)]
    before = one_at_a_time(fleet, calls)
    gone, *kept = fleet.engines
    fleet.set_replicas([*kept, "new"])
    after = one_at_a_time(fleet, calls)
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {gone}


@pytest.mark.parametrize("policy", ["least_load", "sticky", "round_robin"])
def test_equal_load_rotates(policy):
    order = one_at_a_time(fleet_of(policy), [call(text(4000, 1), answer=1)] * 12)
    assert len(set(order)) == 4
    assert order == order[:4] * 3


@pytest.mark.parametrize("policy", ["prefix", "least_load", "round_robin"])
def test_only_round_robin_queues_behind_a_long_prompt(policy):
    fleet = fleet_of(policy)
    long = fleet.send(call(text(200_000, "long")))
    short = [fleet.send(call(text(400, n)), 0.1) for n in range(12)]
    fleet.run()
    assert spread(short)[long.replica] == (3 if policy == "round_robin" else 0)


@pytest.mark.parametrize("policy", ["prefix", "least_load"])
@pytest.mark.parametrize(
    ("requests", "tokens"), [(20, 100), (1, 19_000)], ids=["a full batch", "full KV memory"]
)
def test_load_that_only_the_engine_reports_is_avoided(policy, requests, tokens):
    fleet = fleet_of(policy, sim.EngineConfig(block_size=64, kv_tokens=20_000), replicas=2)
    name, busy = next(iter(fleet.engines.items()))
    for _ in range(requests):
        busy.submit(sim.Request(sim.Prompt(tokens), 500))
    outcomes = [fleet.send(call(text(8000, n), answer=300), 2 + n / 4) for n in range(5)]
    fleet.run()
    assert name not in spread(outcomes)


def test_a_slow_replica_gets_fewer_requests():
    fleet = fleet_of()
    name, slow = next(iter(fleet.engines.items()))
    slow.inject(sim.Fault(kind="slow", factor=4))
    for n in range(300):
        fleet.send(call(text(2000, n)), n / 15)
    assert spread(fleet.run())[name] < 300 / 8


def test_gateways_agree_on_where_each_system_prompt_lives():
    fleet, rng = fleet_of(gateways=3), Random(1)
    systems = [text(16_000, n) for n in range(24)]
    for n in range(400):
        fleet.send(call(text(400, -n), system=rng.choice(systems)), n / 8)
    cold = sum(outcome.cached_tokens == 0 for outcome in fleet.run())
    assert cold <= 1.5 * len(systems)  # each gateway by itself would compute each once
