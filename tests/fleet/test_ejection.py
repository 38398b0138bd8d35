"""When a replica is suspected, and what a probe's result does."""

import pytest

from tailgate.fleet.monitor import Probe
from tailgate.fleet.signals import Signals, parse_signals
from tailgate.fleet.supervisor import conclude, readmit_if_recovered, suspicion
from tailgate.sim import Engine, EngineConfig, Fault, Prompt, Request, VirtualClock
from tailgate.sim.engine import render_metrics
from tests.fleet.pools import Bench


def busy(replicas=2, stream=True, **settings):
    bench = Bench(replicas, **settings)
    bench.cut = []
    for replica in bench.replicas:
        bench.ask(replica.name, only=replica, stream=stream)
        bench.granted[replica.name].cut = lambda name=replica.name: bench.cut.append(name)
    return bench, bench.pool, bench.replicas[0]


def states(bench):
    return [replica.state for replica in bench.replicas]


def test_silence_counts_only_with_work_and_no_token_anywhere():
    bench, pool, first = busy()
    assert [suspicion(pool, first, now) for now in (59, 61)] == [None, "frozen"]
    first.health.last_token_at = 30
    assert [suspicion(pool, first, now) for now in (61, 91)] == [None, "frozen"]
    for now, tokens in ((50, 1), (80, 2)):
        pool.take_signals(first, Signals(generated_tokens=tokens), now)
    assert suspicion(pool, first, 91) is None
    bench.end("r0", 100)
    assert suspicion(pool, first, 1000) is None
    bench.ask("again", 1000, only=first)
    assert suspicion(pool, first, 1001) is None


def test_clients_that_give_up_one_after_another_do_not_hide_a_freeze():
    bench, pool, first = busy()
    bench.end("r0", 5, "abandoned")
    for now in range(10, 70, 10):
        bench.ask(now, now, only=first)
        bench.end(now, now + 5, "abandoned")
    assert suspicion(pool, first, 66) == "frozen"


def test_a_replica_that_works_for_others_during_the_probe_is_only_busy():
    bench, pool, first = busy()
    first.health.last_token_at = 65
    conclude(pool, first, "frozen", Probe.SILENT, began_at=61, now=71)
    assert (states(bench), bench.cut) == (["healthy"] * 2, [])


@pytest.mark.parametrize(("replicas", "ejected"), [(1, 0), (2, 1), (3, 1), (4, 2)])
def test_at_most_half_a_pool_is_ejected(replicas, ejected):
    bench, pool, _ = busy(replicas)
    for replica in bench.replicas:
        conclude(pool, replica, "frozen", Probe.SILENT, 61, 71)
    assert states(bench).count("ejected") == ejected
    assert sum(kind == "failing" for kind, *_ in bench.events) == replicas - ejected


def test_the_last_replicas_requests_are_left_alone():
    bench, pool, first = busy(1)
    conclude(pool, first, "frozen", Probe.SILENT, 61, 71)
    assert bench.cut == []


def test_when_every_replica_is_frozen_none_is_emptied_into_another():
    bench, pool, _ = busy(2)
    for _ in range(2):
        for replica in bench.replicas:
            conclude(pool, replica, "frozen", Probe.SILENT, 61, 71)
    assert bench.cut == ["r0"]


@pytest.mark.parametrize(("counter", "cut"), [(True, ["r0"]), (False, [])])
def test_unstreamed_calls_are_cut_only_on_the_evidence_of_a_counter(counter, cut):
    bench, pool, first = busy(stream=False)
    if counter:
        pool.take_signals(first, Signals(generated_tokens=5), 70)
    conclude(pool, first, "frozen", Probe.SILENT, 61, 71)
    assert (first.state, bench.cut) == ("ejected", cut)


def test_one_that_cannot_be_probed_gets_one_request_at_a_time_until_it_gives_a_token():
    _, pool, first = busy()
    for now in (71, 90):
        conclude(pool, first, "frozen", Probe.IMPOSSIBLE, now - 1, now)
    assert (first.state, first in pool.serving, first.limit) == ("ejected", True, 1)
    first.health.last_token_at = 95
    readmit_if_recovered(pool, first, 96)
    assert (first.state, first.limit) == ("healthy", None)


@pytest.mark.parametrize("settings", [{"observe": True}, {"engine": "provider"}])
def test_observed_pools_and_providers_are_never_suspected(settings):
    _, pool, first = busy(**settings)
    assert suspicion(pool, first, 1000) is None


def test_a_pod_that_has_closed_its_port_may_finish_its_requests():
    bench, pool, first = busy()
    pool.set_down(first.server, "unreachable", 1)
    conclude(pool, first, "frozen", Probe.REFUSED, 61, 61)
    assert (bench.cut, first.health.ejected) == ([], None)


def test_without_a_probe_neither_a_cancel_nor_errors_eject():
    bench, pool, first = busy()
    bench.end("r0", 1, "abandoned")
    for reason in ("frozen", "errors"):
        conclude(pool, first, reason, Probe.IMPOSSIBLE, 61, 61)
    assert (first.state, first.avoid_until) == ("healthy", 66)


def test_an_engine_that_is_full_and_working_is_not_ejected_for_its_503s():
    _, pool, first = busy()
    first.health.last_counter_move_at = 9
    conclude(pool, first, "errors", Probe.FAILED, 10, 10)
    assert first.state == "healthy"


def test_an_unstreamed_call_does_not_keep_streams_on_a_frozen_replica():
    bench, pool, first = busy(stream=False)
    bench.ask("stream", only=first)
    bench.granted["stream"].cut = lambda: bench.cut.append("stream")
    conclude(pool, first, "frozen", Probe.SILENT, 61, 71)
    assert bench.cut == ["stream"]


def test_a_lone_frozen_replica_gives_its_requests_up_to_a_fallback():
    bench, pool, first = busy(1, fallback={"pool": "spare"})
    conclude(pool, first, "frozen", Probe.SILENT, 61, 71)
    assert (first.state, bench.cut) == ("failing", ["r0"])


def stalled():
    """The first replica has let a request time out, and still writes an older answer."""
    bench, pool, first = busy(routing={"policy": "round_robin"})
    bench.ask("late", only=first)
    bench.end("late", 5, "timed_out")
    bench.granted["r0"].first_token()  # It was sent before the stall, so it proves nothing.
    return bench, pool, first


def sent_to(replica, bench, now):
    """Those of six more requests that it gets."""
    for number in range(6):
        bench.ask((now, number), now)
    return [lease for lease in replica.leases if lease.granted_at == now]


def test_a_stalled_replica_gets_no_request_until_a_probe_starts():
    bench, pool, first = stalled()
    assert suspicion(pool, first, 6) == "stalled"
    conclude(pool, first, "stalled", Probe.SILENT, 6, 16)
    assert (first.state, bench.cut, sent_to(first, bench, 17)) == ("healthy", [], [])
    conclude(pool, first, "stalled", Probe.TOKEN, 17, 18)
    assert (suspicion(pool, first, 20), len(sent_to(first, bench, 20))) == (None, 3)


def test_a_stalled_replica_that_cannot_be_probed_gets_one_request_at_a_time():
    bench, pool, first = stalled()
    conclude(pool, first, "stalled", Probe.IMPOSSIBLE, 6, 6)
    [trial] = sent_to(first, bench, 7)
    trial.first_token()
    assert len(sent_to(first, bench, 8)) == 3


def test_the_probes_of_a_stall_do_not_hide_a_freeze():
    _, pool, first = stalled()
    conclude(pool, first, "stalled", Probe.SILENT, 49, 59)
    assert suspicion(pool, first, 61) == "frozen"


def simulated_prefill(with_metrics, frozen_at=None):
    """When the replica is first suspected during one prompt of 100,000 tokens, if ever."""
    clock, bench = VirtualClock(), Bench(2)
    engine = Engine(clock, EngineConfig(prefill_ms=750, chunk_tokens=2048))
    pool, first = bench.pool, bench.replicas[0]
    bench.ask("long", only=first)
    bench.granted["long"].prompt_tokens = 100_000
    request = engine.submit(Request(Prompt(100_000), 1))
    if frozen_at:
        engine.inject(Fault("freeze", at=frozen_at))
    for now in range(1, 1000):
        clock.run(until=now)
        if request.outcome:
            assert now > pool.timeouts.frozen
            return None
        if with_metrics:
            pool.take_signals(first, parse_signals(render_metrics(engine).encode()).total(), now)
        if suspicion(pool, first, now):
            return now
    raise AssertionError("a freeze went unnoticed")


@pytest.mark.parametrize("with_metrics", [True, False])
def test_a_long_prompt_is_no_freeze(with_metrics):
    assert simulated_prefill(with_metrics) is None


@pytest.mark.parametrize(
    ("with_metrics", "earliest", "latest"), [(True, 69, 72), (False, 500, 502)]
)
def test_a_freeze_during_a_long_prompt_is_still_found(with_metrics, earliest, latest):
    assert earliest <= simulated_prefill(with_metrics, frozen_at=10) <= latest
