import pytest
from pytest import approx

from tailgate.sim import Fault, VirtualClock, make_engines
from tests.sim.helpers import complete, gaps, plain_engine, send, watch


def engine_with(*faults, **settings):
    engine = plain_engine(**settings)
    for text in faults:
        engine.inject(Fault.parse(text))
    return engine


def test_slowdowns_last_their_time_and_multiply():
    engine = engine_with("slow:at=1,for=2,factor=2", "slow:at=2,for=2,factor=3")
    requests = [send(engine, at=at) for at in range(5)]
    engine.clock.run()
    assert [each.truth.decode_s / 0.09 for each in requests] == approx([1, 2, 6, 3, 1])


def test_one_slow_rank_holds_back_its_lockstep_partner():
    engine = engine_with("slow:rank=1,factor=4", ranks=2)
    assert complete(engine, rank=0).truth.decode_s == approx(0.09)
    healthy, _ = send(engine, rank=0), send(engine, rank=1)
    engine.clock.run()
    assert healthy.truth.decode_s == approx(0.36)


def test_a_frozen_engine_looks_well_and_then_goes_on():
    engine = engine_with("freeze:at=105ms,for=5s")
    _, times = watch(engine, output=100)
    newcomer = send(engine, at=2)
    engine.clock.run(until=1)
    before = engine.stats()
    engine.clock.run(until=4)
    assert engine.up and engine.stats() == before
    assert (before[0].running, before[0].waiting, before[0].generation_tokens) == (1, 0, 10)
    engine.clock.run()
    assert max(gaps(times)) == approx(5.01)
    assert newcomer.truth.scheduled_at == approx(5.111)


def test_a_repeated_fault_comes_as_often_as_told():
    engine = engine_with("freeze:at=1,for=500ms,every=2,times=3")
    _, times = watch(engine, output=1000)
    engine.clock.run()
    assert sum(gap > 0.5 for gap in gaps(times)) == 3


def test_a_restart_ends_requests_refuses_more_and_resets_counters():
    engine = engine_with("restart:at=1,for=2", slots=1)
    running, queued = send(engine, output=1000), send(engine)
    while_down, afterwards = send(engine, at=2), send(engine, at=4)
    engine.clock.run()
    outcomes = [each.outcome for each in (running, queued, while_down, afterwards)]
    assert outcomes == ["crashed", "crashed", "unreachable", "ok"]
    assert (engine.started_at, engine.stats()[0].generation_tokens) == (3, 10)


def test_a_crash_is_for_good_whatever_restarts_overlap_it():
    engine = engine_with("restart:at=1,for=5", "crash:at=2")
    assert complete(engine, at=100).outcome == "unreachable"


def test_a_restart_cures_a_freeze_but_not_a_slow_gpu():
    engine = engine_with("freeze", "slow:factor=2", "restart:at=1")
    assert complete(engine, at=5).truth.decode_s == approx(0.18)


def test_a_seeded_share_is_rejected():
    def rejected():
        engine = engine_with("reject:status=529,share=0.25,retry_after=3")
        return [complete(engine, output=1).error for _ in range(400)]

    errors = [error for error in rejected() if error]
    assert 70 < len(errors) < 130
    assert (errors[0].status, errors[0].retry_after_s) == (529, 3)
    assert rejected() == rejected()


@pytest.mark.parametrize(("fault", "counts"), [("buffer:tokens=4", [4, 4, 2]), ("buffer", [10])])
def test_a_buffering_hop_delays_tokens_but_not_the_engine(fault, counts):
    engine, seen, first_seen_at = engine_with(fault), [], []
    request = complete(
        engine,
        on_tokens=lambda _, count: seen.append(count),
        on_first_token=lambda _: first_seen_at.append(engine.clock.now),
    )
    assert seen == counts
    assert request.truth.ttft_s == approx(0.011)
    assert first_seen_at == approx([0.001 + 0.010 * counts[0]])


def test_a_fault_strikes_its_replica_or_all():
    faults = [Fault.parse("crash:replica=1"), Fault.parse("crash:at=1h")]
    clock = VirtualClock()
    engines = make_engines(clock, 3, faults=faults)
    assert [engine.up for engine in engines] == [True, False, True]
    clock.run()
    assert (clock.now, [engine.up for engine in engines]) == (3600, [False] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("melt", "unknown kind 'melt'"),
        ("freeze:factor=2", "not 'factor'"),
        ("slow:at=soon", "at must be a duration"),
        ("slow:factor=nan", "factor must be above 0"),
        ("slow:replica=-1", "count from 0"),
        ("freeze:every=5s", "every and times"),
        ("reject:status=200", "400 to 599"),
        ("reject:share=50", "from 0 to 1"),
        ("buffer:tokens", "tokens must be a whole number"),
    ],
)
def test_a_bad_fault_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        Fault.parse(text)
