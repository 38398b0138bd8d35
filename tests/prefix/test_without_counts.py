"""Miss reasons on an engine that gives no cached count, as vLLM does on its stock flags."""

import pytest

from tailgate.prefix import PrefixTracker, Verdict
from tests.prefix.support import KEY, chat, prose
from tests.support.harness import samples
from tests.support.traffic import ask

SYSTEM = prose(8000, "system")
PROMPT = chat(SYSTEM, "hello")


@pytest.fixture
def tracker():
    return PrefixTracker(KEY)


def serve(tracker, parts, replica="a", **usage):
    prompt = tracker.read("m", parts)
    visit = tracker.dispatched(prompt, replica, 0)
    return tracker.finished(visit, prompt.size // 4, None, 0, **usage)


def test_what_the_replica_was_never_sent_has_its_reason(tracker):
    assert serve(tracker, PROMPT) == Verdict("unknown", "first_seen")
    assert serve(tracker, PROMPT) == Verdict("unknown")
    assert serve(tracker, PROMPT, "b") == Verdict("unknown", "other_replica")
    tracker.restarted("a")
    assert serve(tracker, PROMPT) == Verdict("unknown", "replica_restarted")
    assert serve(tracker, PROMPT) == Verdict("unknown")
    assert serve(tracker, chat("", "hello there")) == Verdict("unknown", "too_short")


def test_an_eviction_is_not_guessed(tracker):
    tracker.set_capacity("a", 3000)
    serve(tracker, PROMPT)
    serve(tracker, chat("", prose(50_000, "filler")))
    assert serve(tracker, PROMPT) == Verdict("unknown")


def test_only_the_first_of_a_burst_is_sure_to_miss(tracker):
    visits = [tracker.dispatched(tracker.read("m", PROMPT), "a", 0) for _ in range(3)]
    reasons = [tracker.finished(visit, 2000, None, 1).miss_reason for visit in visits]
    assert reasons == ["first_seen", None, None]


@pytest.mark.parametrize(("output_tokens", "reason"), [(1000, None), (10, "first_seen")])
def test_the_replicas_own_answer_is_not_new_to_it(tracker, output_tokens, reason):
    question, long_text = prose(400, "question"), prose(4000, "long")
    serve(tracker, chat("", question), output_tokens=output_tokens)
    assert serve(tracker, chat("", question, long_text, "and then?")).miss_reason == reason


async def test_an_app_that_breaks_its_prefix_shows_in_records_and_metrics(harness):
    (engine,) = await harness.simulated(1, prompt_tokens_details=False)
    gateway = await harness.gateway(engine)
    for stamp in ["10:00"] * 5 + [f"10:{minute}" for minute in range(10, 15)]:
        await gateway.send(ask("question", system=f"{SYSTEM[:120]}{stamp}{SYSTEM[120:]}"))
    records = [await gateway.record() for _ in range(10)]
    assert {(r.cache, r.cached_tokens) for r in records} == {("unknown", None)}
    assert [r.miss_reason for r in records] == ["first_seen", *[None] * 4, *["prefix_changed"] * 5]
    assert records[-1].changed_part == "system"
    assert records[-1].changed_offset == pytest.approx(120, abs=16)
    misses = samples(await gateway.metrics(), "tailgate_template_cache_misses_total")
    counted = {s.labels["reason"]: s.value for s in misses if s.value}
    assert counted == {"first_seen": 1, "prefix_changed": 5}
    prompt_bytes = [r.prefix[-1][0] for r in records]
    assert await gateway.metric("tailgate_template_prompt_bytes_total") == sum(prompt_bytes)
    warm = await gateway.metric("tailgate_template_warm_bytes_total")
    assert warm == pytest.approx(sum(prompt_bytes[1:5]), rel=0.03)
