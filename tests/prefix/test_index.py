import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.prefix import PrefixTracker
from tailgate.prefix.fingerprints import Fingerprinter
from tailgate.prefix.index import Cache, WarmIndex
from tests.prefix.support import KEY, chat, completion, prose, serve, warm

TEXT = prose(500_000, "text")
SYSTEM = prose(50_000, "system")


@pytest.mark.parametrize("shared", [200, 1000, 33_333, 450_000])
def test_a_shared_prefix_is_found_to_within_a_fifth(shared):
    tracker = PrefixTracker(KEY)
    serve(tracker, completion(TEXT[:shared] + "1" * shared))
    assert 0.8 * shared <= warm(tracker, completion(TEXT[:shared] + "2" * shared))["a"] <= shared


def test_conversations_are_told_apart_behind_a_long_system_prompt():
    tracker = PrefixTracker(KEY)
    for n in range(40):
        serve(tracker, chat(SYSTEM, prose(300, n)), f"r{n % 4}")
    for n in range(40):
        found = warm(tracker, chat(SYSTEM, prose(300, n), "answer", prose(300, "next")))
        assert found.pop(f"r{n % 4}") == tracker.read("m", chat(SYSTEM, prose(300, n))).size
        assert list(found.values()) == [len(SYSTEM)] * 3


def test_a_replica_that_restarted_or_left_is_cold():
    tracker = PrefixTracker(KEY)
    parts = completion(TEXT[:1000])
    for replica in "abc":
        serve(tracker, parts, replica)
    tracker.restarted("a")
    tracker.forget("b")
    assert warm(tracker, parts) == {"c": 1000}
    serve(tracker, parts, "a")
    assert warm(tracker, parts) == {"a": 1000, "c": 1000}


def test_what_the_cache_has_no_room_for_is_cold_but_a_busy_system_prompt_is_not():
    tracker = PrefixTracker(KEY)
    tracker.set_capacity("a", 5000)
    first = chat(SYSTEM[:1000], prose(4000, "first"))
    serve(tracker, first)
    found = []
    for n in range(8):
        serve(tracker, chat(SYSTEM[:1000], prose(4000, n)), cached=0.2)
        found.append(warm(tracker, first)["a"])
    assert found[:4] == [5005] * 4
    assert found[5:] == [1000] * 3


def test_what_has_outlived_the_ttl_is_cold():
    tracker = PrefixTracker(KEY, ttl=300)
    serve(tracker, completion(TEXT[:1000]))
    assert warm(tracker, completion(TEXT[:1000]), now=299) == {"a": 1000}
    assert warm(tracker, completion(TEXT[:1000]), now=301) == {}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from("xy"), st.booleans())), st.randoms())
def test_failed_attempts_leave_no_trace_in_whatever_order_they_end(requests, rng):
    def parts(length, branch):
        return completion(TEXT[: 256 * length] + branch * 256)

    tracker, without_failures = PrefixTracker(KEY), PrefixTracker(KEY)
    visits = []
    for length, branch, works in requests:
        visits.append((tracker.dispatched(tracker.read("m", parts(length, branch)), "a", 0), works))
        if works:
            serve(without_failures, parts(length, branch))
    rng.shuffle(visits)
    for visit, works in visits:
        tracker.finished(visit, None, None, 0) if works else tracker.abandoned(visit)
    for probe in [parts(length, branch) for length in range(1, 5) for branch in "xy"]:
        assert warm(tracker, probe) == warm(without_failures, probe)


def test_100_000_distinct_prompts_level_off_at_the_bound():
    index, cache, fingerprinter = WarmIndex(1 << 20), Cache("a"), Fingerprinter(KEY)
    favourite = fingerprinter.read("m", completion("f" * 100))
    for n in range(100_000):
        prints = fingerprinter.read("m", [("prompt", [b"%-100d" % n])]) if n % 100 else favourite
        index.note(prints, cache, n)
        assert index.bytes_used <= 1 << 20
    assert index.matches(favourite) == index.matches(prints) == {"a": 100}
    assert index.matches(fingerprinter.read("m", completion(f"{1:<100}"))) == {}


@pytest.mark.parametrize(("size", "replicas", "repeats"), [(20_000, 4, 1), (100, 100, 100)])
def test_real_memory_stays_within_the_bound(size, replicas, repeats):
    tracemalloc.start()
    tracker = PrefixTracker(KEY, max_bytes=500_000)
    for n in range(1500):
        serve(tracker, completion(f"{n // repeats} {TEXT[:size]}"), f"r{n % replicas}", n)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 100_000 < held < 600_000


def test_a_prompt_too_large_to_remember_is_still_served():
    tracker = PrefixTracker(KEY, max_bytes=2000)
    assert serve(tracker, completion(TEXT[:1000])).miss_reason == "first_seen"
