"""Random traffic on engines so small that slots, memory and the token budget all run out."""

from collections import Counter
from dataclasses import asdict
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tailgate.sim import Engine, EngineConfig, Fault, Prompt, VirtualClock
from tests.sim.helpers import send

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)

configs = st.builds(
    EngineConfig,
    slots=st.integers(1, 8),
    chunk_tokens=st.sampled_from([8, 30, 500]),
    kv_tokens=st.sampled_from([130, 250, 2000]),
    block_size=st.sampled_from([1, 4, 16]),
    context_ms=st.sampled_from([0, 31.7]),
    cache_ttl_s=st.sampled_from([None, 0.3]),
    ranks=st.integers(1, 3),
    lockstep=st.booleans(),
)
seeds = st.integers(0, 2**32)


def play(config, seed, watched):
    """Times are random reals, because the order of two events at one instant is arbitrary."""
    random = Random(seed)
    engine = Engine(VirtualClock(), config)
    clock, requests, finishes, tokens, samples = engine.clock, [], Counter(), Counter(), []
    for _ in range(30):
        ids = [random.randrange(2) for _ in range(8)]
        prompt = Prompt.from_ids(ids, random.randint(1, 64), config.block_size, tokens_per_id=8)
        at = random.uniform(0, 3)
        request = send(
            engine,
            prompt,
            random.randint(1, 64),
            at,
            on_tokens=(lambda each, count: tokens.update({each: count})) if watched else None,
            on_finish=lambda each: finishes.update([each]),
        )
        requests.append(request)
        if random.random() < 0.2:
            clock.call_at(at + random.uniform(0, 0.5), engine.cancel, request)
        clock.call_at(random.uniform(0, 4), lambda: samples.extend(engine.stats()))
    for kind in random.choices(["slow", "freeze", "restart", "reject"], k=random.randrange(4)):
        engine.inject(Fault(kind, at=random.uniform(0, 3), duration=random.uniform(0, 0.5)))
    clock.run()
    return engine, requests, finishes, tokens, samples


@quick
@given(configs, seeds)
def test_every_request_ends_once_and_nothing_is_left(config, seed):
    engine, requests, finishes, tokens, samples = play(config, seed, watched=True)
    assert finishes == Counter(requests)
    assert engine.open_requests == 0
    assert {(each.running, each.waiting, each.kv_usage) for each in engine.stats()} == {(0, 0, 0)}
    assert all(each.running <= config.slots and 0 <= each.kv_usage <= 1 for each in samples)
    for request in requests:
        truth = request.truth
        assert tokens[request] == truth.generated_tokens
        assert truth.cached_tokens + truth.lost_tokens < request.prompt.tokens
        if request.outcome == "ok":
            assert tokens[request] == request.output_tokens
            assert min(truth.queue_s, truth.prefill_s, truth.decode_s) >= 0


@quick
@given(configs, seeds)
def test_skipping_steps_changes_nothing(config, seed):
    _, stepped, _, _, stepped_samples = play(config, seed, watched=True)
    _, skipped, _, _, skipped_samples = play(config, seed, watched=False)
    # A block that is overwritten shortly before its TTL ends may get either reason.
    ignored = {"miss_reason": None} if config.cache_ttl_s else {}
    for one, other in zip(stepped, skipped, strict=True):
        assert one.outcome == other.outcome
        assert asdict(one.truth) | ignored == approx(asdict(other.truth) | ignored)
    for one, other in zip(stepped_samples, skipped_samples, strict=True):
        assert asdict(one) == approx(asdict(other))
