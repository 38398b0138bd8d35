import pytest
from pytest import approx

from tailgate.sim import Engine, EngineConfig, Prompt, Request, VirtualClock
from tests.sim.helpers import blocks, complete, gaps, plain_engine, send, watch


@pytest.mark.parametrize(("ttft_ms", "tpot_ms"), [(50, 10), (5, 1000), (0, 0)])
def test_a_flat_engine_keeps_its_two_times_under_any_load(ttft_ms, tpot_ms):
    engine = Engine(VirtualClock(), EngineConfig.flat(ttft_ms=ttft_ms, tpot_ms=tpot_ms))
    requests = [send(engine, 5000, 21) for _ in range(1000)]
    engine.clock.run()
    for request in requests:
        assert request.truth.ttft_s == approx(ttft_ms / 1e3)
        assert request.truth.decode_s == approx(20 * tpot_ms / 1e3)


def test_a_step_grows_with_the_batch():
    engine = plain_engine(batch_ms=2)
    requests = [send(engine, output=11) for _ in range(6)]
    engine.clock.run()
    assert requests[0].truth.decode_s == approx(10 * (0.010 + 5 * 0.002))


def test_a_step_grows_with_the_context():
    engine = plain_engine(context_ms=1)
    _, times = watch(engine, prompt=3999, output=3)
    engine.clock.run()
    assert gaps(times) == approx([0.014, 0.014001])


@pytest.mark.parametrize(("chunk_tokens", "steps"), [(4000, 1), (500, 8)])
def test_prefill_is_linear_plus_quadratic_however_it_is_chunked(chunk_tokens, steps):
    request = complete(plain_engine(attention_ms=10, chunk_tokens=chunk_tokens), prompt=4000)
    assert request.truth.prefill_s == approx(steps * 0.010 + 0.400 + 0.010 * 4 * 4 / 2)


@pytest.mark.parametrize(("chunk_tokens", "worst_gap"), [(8000, 0.510), (501, 0.060)])
def test_a_long_prompt_stalls_its_neighbours_by_one_chunk(chunk_tokens, worst_gap):
    engine = plain_engine(chunk_tokens=chunk_tokens)
    _, times = watch(engine, output=50)
    send(engine, prompt=5000, at=0.1)
    engine.clock.run()
    assert max(gaps(times)) == approx(worst_gap)


def test_a_newcomer_joins_at_the_next_step():
    engine = plain_engine()
    send(engine, output=1000)
    late = send(engine, at=1.005)
    engine.clock.run()
    assert late.truth.scheduled_at == approx(1.011)


def test_requests_beyond_the_slots_wait_in_order_with_memory_free():
    engine = plain_engine(slots=1)
    requests = [send(engine) for _ in range(3)]
    engine.clock.run(until=0.05)
    (stats,) = engine.stats()
    assert (stats.running, stats.waiting) == (1, 2)
    assert stats.kv_usage < 0.001
    engine.clock.run()
    assert [request.truth.queue_s for request in requests] == approx([0, 0.101, 0.202])


def test_a_prompt_waits_for_kv_memory():
    engine = plain_engine(kv_tokens=1000)
    first, second = send(engine, 800), send(engine, 800)
    engine.clock.run()
    assert second.truth.scheduled_at == first.truth.finished_at
    assert second.truth.preemptions == 0


def test_growing_answers_preempt_the_newest_which_then_resumes():
    engine = plain_engine(kv_tokens=300)
    older = send(engine, 50, 200)
    newer, times = watch(engine, 50, 200)
    engine.clock.run()
    assert (older.truth.preemptions, newer.truth.preemptions) == (0, 1)
    assert engine.stats()[0].preemptions == 1
    assert len(times) == 200
    assert max(gaps(times)) == approx(newer.truth.preempted_s)
    assert newer.truth.preempted_s > 0.9


def test_cancelling_hands_the_slot_on_within_a_step():
    engine = plain_engine(slots=1)
    hog, next_in_line = send(engine, output=10_000), send(engine)
    engine.clock.call_at(1.005, engine.cancel, hog)
    engine.clock.run()
    assert (hog.outcome, hog.truth.generated_tokens) == ("cancelled", 100)
    assert next_in_line.truth.scheduled_at == approx(1.011)


@pytest.mark.parametrize(("lockstep", "worst_gap"), [(True, 0.510), (False, 0.010)])
def test_lockstep_spreads_one_ranks_prefill_to_the_other(lockstep, worst_gap):
    engine = plain_engine(ranks=2, lockstep=lockstep)
    _, times = watch(engine, output=50, rank=0)
    send(engine, prompt=5000, at=0.1, rank=1)
    engine.clock.run()
    assert max(gaps(times)) == approx(worst_gap)


def test_unpinned_requests_go_to_the_least_loaded_rank():
    engine = plain_engine(ranks=3)
    requests = [send(engine, rank=0), send(engine), send(engine), send(engine)]
    engine.clock.run()
    assert [request.truth.rank for request in requests] == [0, 1, 2, 0]


def test_jitter_follows_the_seed():
    def total(seed):
        return complete(plain_engine(seed, jitter=0.2), output=50).truth.total_s

    assert total(1) == total(1) != total(2)


def test_an_unwatched_answer_costs_a_few_timers_not_one_a_token():
    engine = plain_engine()
    request = send(engine, output=100_000)
    instants = 0
    while (due := engine.clock.next_due()) is not None:
        engine.clock.run(until=due)
        instants += 1
    assert request.truth.decode_s == approx(999.99)
    assert instants <= 3


def test_callbacks_may_submit_and_cancel():
    engine = plain_engine()
    follow_up = Request(Prompt(10), 1)
    first = send(engine, on_first_token=engine.cancel, on_finish=lambda _: engine.submit(follow_up))
    engine.clock.run()
    assert (first.outcome, follow_up.outcome) == ("cancelled", "ok")


def test_refusals():
    engine = plain_engine(max_queued=1, kv_tokens=1000)
    too_long, bad_rank = send(engine, 995), send(engine, rank=1)
    served, one_too_many = send(engine), send(engine)
    engine.clock.run()
    assert [each.error.status for each in (too_long, bad_rank, one_too_many)] == [400, 400, 503]
    assert (one_too_many.outcome, served.outcome) == ("rejected", "ok")


def test_a_callers_mistakes_raise():
    engine = plain_engine(block_size=16)
    with pytest.raises(ValueError, match="only once"):
        engine.submit(complete(engine))
    with pytest.raises(ValueError, match="blocks of 10"):
        engine.submit(Request(blocks(1), 1))
    with pytest.raises(ValueError, match="output token"):
        engine.submit(Request(Prompt(1), 0))


@pytest.mark.parametrize(("prompt", "step_s"), [(49, 0.010), (50, 0.010), (250, 0.030)])
def test_a_step_computes_its_first_tokens_for_free(prompt, step_s):
    request = complete(plain_engine(free_tokens=50), prompt=prompt)
    assert request.truth.prefill_s == approx(step_s)


def test_a_batch_beyond_the_free_tokens_pays_for_its_own():
    engine = plain_engine(free_tokens=4)
    requests = [send(engine, output=11) for _ in range(9)]
    engine.clock.run()
    assert requests[0].truth.decode_s == approx(10 * (0.010 + 5 * 0.0001))


def test_a_preloaded_prompt_is_cached_but_must_be_tokenized():
    engine, prompt = plain_engine(tokenize_ms=100), Prompt.from_ids(range(10), 101, 10, 10)
    engine.preload(prompt.blocks)
    truth = complete(engine, prompt).truth
    assert (truth.cached_tokens, truth.ttft_s) == (100, approx(0.0101 + 0.0101))
