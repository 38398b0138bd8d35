from collections import Counter

import pytest

from tailgate.prefix import PrefixTracker, Verdict
from tailgate.record import is_one_edit
from tailgate.text import describe_change
from tests.prefix.support import KEY, chat, completion, prose, serve, tool, warm
from tests.support.miss_reasons import agreement, run_trial

SYSTEM = prose(8000, "system")
PROMPT = chat(SYSTEM, "hello")
TOOLS = [tool(f"tool{n}", 1000) for n in range(6)]
TURNS = [prose(1000, n) for n in range(9)]


@pytest.fixture
def tracker():
    return PrefixTracker(KEY)


def fill(tracker, size, seed, now=0.0):
    serve(tracker, completion(f"{seed} " + "x" * size), now=now)


def test_hits_and_repeats_without_a_count_have_no_reason(tracker):
    assert serve(tracker, PROMPT, cached=0.9) == Verdict("hit")
    visit = tracker.dispatched(tracker.read("m", PROMPT), "a", 0)
    assert tracker.finished(visit, 2000, None, 0) == Verdict("unknown")


def test_a_long_new_question_is_first_seen_whatever_the_system_prompt_did(tracker):
    assert serve(tracker, chat(SYSTEM[:500], TURNS[0])).miss_reason == "first_seen"
    assert serve(tracker, chat(SYSTEM[:500], TURNS[1]), cached=0.33).miss_reason == "first_seen"
    assert serve(tracker, chat("10:41 " + SYSTEM[:500], TURNS[2])).miss_reason == "first_seen"


def test_too_short_follows_the_block_size_that_counts_reveal(tracker):
    assert serve(tracker, chat("", "hello there")).miss_reason == "too_short"
    assert serve(tracker, chat("", TURNS[0][:400])).miss_reason == "first_seen"
    for blocks in range(2, 8):
        visit = tracker.dispatched(tracker.read("m", PROMPT), "a", 0)
        tracker.finished(visit, 2000, blocks * 128, 0)
    assert serve(tracker, chat("", TURNS[1][:400])).miss_reason == "too_short"


def test_too_short_follows_a_told_minimum():
    assert serve(PrefixTracker(KEY, min_tokens=4096), PROMPT).miss_reason == "too_short"


def test_never_caches_takes_several_repeats_and_ends_with_one_hit(tracker):
    reasons = [serve(tracker, PROMPT).miss_reason for _ in range(5)]
    assert reasons == ["first_seen", "unknown", "unknown", "never_caches", "never_caches"]
    serve(tracker, PROMPT, cached=1)
    assert {serve(tracker, PROMPT).miss_reason for _ in range(5)} == {"unknown"}


@pytest.mark.parametrize("at", [0, 120, 1000, 3000])
def test_a_timestamp_is_located(tracker, at):
    for time in ("9:59", "10:00"):
        verdict = serve(tracker, chat(f"{SYSTEM[:at]}{time}{SYSTEM[at:]}", "hello"))
    assert (verdict.miss_reason, verdict.changed_part) == ("prefix_changed", "system")
    assert verdict.changed_offset == pytest.approx(at, rel=0.13, abs=16)


@pytest.mark.parametrize(
    ("before", "after", "part"),
    [
        (chat("", "hi", tools=TOOLS), chat("", "hi", tools=TOOLS[::-1]), "tools reordered"),
        (chat("", "hi", tools=TOOLS), chat("", "hi", tools=[tool("x"), *TOOLS]), "tools"),
        (chat(SYSTEM, tools=TOOLS[:2]), chat(SYSTEM, tools=TOOLS[1::-1]), "tools reordered"),
        (chat(SYSTEM, cache_salt="a"), chat(SYSTEM, cache_salt="b"), "cache_salt"),
        (chat(SYSTEM, reasoning_effort="low"), chat(SYSTEM), "reasoning_effort"),
        (chat("At 9", *TURNS[:7]), chat("Ten o'clock", *TURNS), "system"),
        (chat("", *TURNS[:7]), chat("", *TURNS[:2], "shortened", *TURNS[3:]), "message 3"),
        (chat("", *TURNS[:7]), chat("", *TURNS[2:]), "message 1"),
    ],
)
def test_the_changed_part_is_named(tracker, before, after, part):
    serve(tracker, before)
    verdict = serve(tracker, after)
    assert (verdict.miss_reason, verdict.changed_part) == ("prefix_changed", part)


def test_a_new_document_before_the_usual_question_is_no_change(tracker):
    for document in TURNS[:3]:
        verdict = serve(tracker, chat("Help.", document, "ok", "Summarise it."))
        assert verdict.miss_reason == "first_seen"


@pytest.mark.parametrize(
    ("part", "offset", "words"),
    [
        ("system", 118, "system prompt, about 120 bytes in"),
        ("system", 16, "system prompt, at the start"),
        ("message 3", 12_345, "message 3, about 12,000 bytes in"),
        ("tools reordered", 40, "tools reordered"),
        ("tools", None, "tools added or removed"),
        ("cache_salt", None, "the cache_salt parameter"),
    ],
)
def test_a_change_in_words(part, offset, words):
    assert describe_change(part, offset) == words


def test_other_replica(tracker):
    serve(tracker, PROMPT, "a")
    assert serve(tracker, PROMPT, "b").miss_reason == "other_replica"


@pytest.mark.parametrize(("event", "replica"), [("restarted", "a"), ("forget", "a's successor")])
def test_replica_restarted(tracker, event, replica):
    serve(tracker, PROMPT, "a")
    getattr(tracker, event)("a")
    assert serve(tracker, PROMPT, replica).miss_reason == "replica_restarted"


def test_evicted_needs_evidence(tracker):
    serve(tracker, PROMPT, cached=1)
    fill(tracker, 50_000, 1)
    assert serve(tracker, PROMPT).miss_reason == "unknown"
    assert serve(tracker, PROMPT, kv_usage=0.97).miss_reason == "evicted"
    tracker.set_capacity("a", 10_000)
    assert serve(tracker, PROMPT).miss_reason == "unknown"
    fill(tracker, 50_000, 2)
    assert serve(tracker, PROMPT).miss_reason == "evicted"


def test_capacity_is_learnt_from_misses(tracker):
    serve(tracker, PROMPT)
    for n, size in enumerate([1000, 80_000, 20_000, 70_000, 30_000, 90_000, 5000, 60_000]):
        fill(tracker, size, n)
        verdict = serve(tracker, PROMPT, cached=size < 50_000)
    assert verdict.miss_reason == "evicted"
    fill(tracker, 30_000, "a")
    assert "a" in warm(tracker, PROMPT)
    fill(tracker, 70_000, "b")
    assert warm(tracker, PROMPT) == {}


def test_a_ttl_is_told_or_learnt(tracker):
    told = PrefixTracker(KEY, ttl=300)
    serve(told, PROMPT)
    assert serve(told, PROMPT, now=301).miss_reason == "expired"
    now = 0
    for idle in [0, 10, 400, 100, 500, 200, 350, 20, 600, 450]:
        now += idle
        verdict = serve(tracker, PROMPT, now=now, cached=0 < idle < 300)
    assert verdict.miss_reason == "expired"
    assert warm(tracker, PROMPT, now + 700) == {}


def test_a_burst_on_one_cold_prefix_misses_for_one_reason(tracker):
    def burst():
        visits = [tracker.dispatched(tracker.read("m", PROMPT), "a", 0) for _ in range(6)]
        return {tracker.finished(visit, 2000, 0, 1).miss_reason for visit in reversed(visits)}

    assert burst() == {"first_seen"}
    tracker.restarted("a")
    assert burst() == {"replica_restarted"}


def test_overlapping_requests_do_not_inherit_a_reason_for_ever(tracker):
    visit = tracker.dispatched(tracker.read("m", PROMPT), "a", 0)
    for now in range(1, 5):
        ending, visit = visit, tracker.dispatched(tracker.read("m", PROMPT), "a", now)
        tracker.finished(ending, 2000, 1984, now)
    assert tracker.finished(visit, 2000, 0, 5).miss_reason == "unknown"


def test_a_failed_attempt_warms_nothing(tracker):
    prompt = tracker.read("m", PROMPT)
    tracker.abandoned(tracker.dispatched(prompt, "a", 0))
    assert (
        tracker.finished(tracker.dispatched(prompt, "b", 0), 2000, 0, 1).miss_reason == "first_seen"
    )


def test_only_the_first_end_of_a_visit_counts(tracker):
    visit = tracker.dispatched(tracker.read("m", PROMPT), "a", 0)
    verdict = tracker.finished(visit, 2000, 0, 1)
    tracker.abandoned(visit)
    assert tracker.finished(visit, 2000, 2000, 2) == verdict
    assert "a" in warm(tracker, PROMPT)


def test_a_prompt_that_is_mostly_out_of_sight_is_not_explained(tracker):
    visit = tracker.dispatched(tracker.read("m", chat("", "and then?")), "a", 0)
    assert tracker.finished(visit, 9000, 0, 1).miss_reason == "unknown"


def test_reasons_match_the_simulator():
    outcomes = sum((run_trial(seed, conversations=150)[1] for seed in range(5)), Counter())
    assert len({truth for truth, _ in outcomes}) >= 7
    assert agreement(outcomes) >= 0.95


@pytest.mark.parametrize("at", [0, 700, 2000])
@pytest.mark.parametrize(
    ("value", "one_edit"),
    [(lambda call: "v2", True), (lambda call: f"{call}", False), (lambda call: call // 5, False)],
    ids=["an edit", "every call", "every minute"],
)
def test_stored_prefixes_tell_one_edit_from_a_changing_value(tracker, at, value, one_edit):
    def call(number, inserted, turns):
        history = [prose(3000, f"{number} {turn}") for turn in range(turns)]
        parts = chat(f"{SYSTEM[:at]}{inserted}{SYSTEM[at:2000]}", *history)
        return serve(tracker, parts, cached=0.1).miss_reason, tracker.read("m", parts).stored()

    earlier = [call(number, "v1", 5)[1] for number in range(20)]
    reasons, changed = zip(*(call(number, value(number), 7) for number in range(20)), strict=True)
    assert set(reasons) == {"prefix_changed"}
    assert is_one_edit(earlier, changed) is one_edit
