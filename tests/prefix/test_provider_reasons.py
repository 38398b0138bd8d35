import json
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.prefix import PrefixTracker
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import read_cache_request
from tests.prefix.support import KEY, prose
from tests.support.miss_reasons import agreement
from tests.support.provider_misses import run_provider_trial

SYSTEM = prose(8000, "system")
CHAT = {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hi"}]}


def fields_of(body):
    return msgspec.json.decode(json.dumps(body), type=dict[str, msgspec.Raw])


def claude(**mark):
    block = {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral", **mark}}
    return {"system": [block], "messages": [{"role": "user", "content": "Hi"}]}


def serve(tracker, body, now, cached=0, written=2000, lasts=0, tokens=2002):
    dialect, fields = "anthropic" if "system" in body else "chat", fields_of(body)
    prompt = tracker.read("m", prompt_parts(dialect, fields))
    visit = tracker.dispatched(prompt, "p", now, at_provider=True)
    tracker.provider_answers(visit, read_cache_request(dialect, fields), now)
    written = written - cached if dialect == "anthropic" else None
    verdict = tracker.finished(visit, tokens, cached, now + lasts, cache_write_tokens=written)
    return verdict.miss_reason or verdict.cache


@pytest.mark.parametrize(
    ("body", "ttl"),
    [
        (claude(), 300),
        (claude(ttl="1h"), 3600),
        (CHAT, 300),
        (CHAT | {"prompt_cache_retention": "24h"}, 86_400),
        (CHAT | {"prompt_cache_options": {"ttl": "30m"}}, 1800),
        (CHAT | {"model": "gpt-5.4-mini"}, 300),
        (CHAT | {"model": "gpt-5.5-2026-04-23"}, 86_400),
        (CHAT | {"model": "gpt-5.6-sol"}, 1800),
        (CHAT | {"model": "gpt-6-luna", "prompt_cache_retention": "24h"}, 1800),
        (CHAT | {"model": "gpt-35-turbo"}, 300),
    ],
)
def test_expired_follows_the_ttl_asked_for_from_the_start_of_the_last_answer(body, ttl):
    tracker = PrefixTracker(KEY)
    assert serve(tracker, body, 0) == "first_seen"
    assert serve(tracker, body, ttl - 1, lasts=100) == "unknown"
    assert serve(tracker, body, 2 * ttl) == "expired"


def test_openai_caches_nothing_in_explicit_mode_without_a_breakpoint():
    tracker, body = PrefixTracker(KEY), CHAT | {"prompt_cache_options": {"mode": "explicit"}}
    assert [serve(tracker, body, now) for now in (0, 10)] == ["no_breakpoint"] * 2
    block = {"type": "text", "text": SYSTEM, "prompt_cache_breakpoint": {"mode": "explicit"}}
    marked = body | {"messages": [{"role": "user", "content": [block]}]}
    assert not read_cache_request("chat", fields_of(marked)).needs_breakpoints


def test_a_shorter_ttl_is_learnt():
    tracker, now = PrefixTracker(KEY), 0
    for idle in [0, 10, 90, 20, 100, 30, 80, 15, 95, 85]:
        now += idle
        reason = serve(tracker, claude(), now, cached=2000 * (0 < idle < 60))
    assert reason == "expired"


def test_another_cache_key_is_another_machine():
    tracker = PrefixTracker(KEY)
    serve(tracker, CHAT | {"prompt_cache_key": "a"}, 0)
    assert serve(tracker, CHAT | {"prompt_cache_key": "b"}, 1) == "other_replica"


def test_a_provider_that_caches_without_breakpoints_is_not_blamed_for_their_lack():
    tracker, body = PrefixTracker(KEY), claude() | {"system": SYSTEM}
    serve(tracker, body, 0, written=0)
    serve(tracker, body, 1, cached=2000)
    assert serve(tracker, body, 400, written=0) == "expired"


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["1h", "ephemeral", '"cache_control":{']),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["cache_control", "type", "ttl"]), inner)
    ),
    max_leaves=8,
)
NAMES = ("system", "tools", "messages", "cache_control", "prompt_cache_options")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(["anthropic", "chat"]), st.dictionaries(st.sampled_from(NAMES), JSON))
def test_any_body_asks_for_a_known_ttl(dialect, body):
    asked = read_cache_request(dialect, fields_of(body))
    assert {asked.head_ttl_s, asked.body_ttl_s} <= {None, 300, 3600}


def test_reasons_match_the_simulated_provider():
    outcomes = sum((run_provider_trial(seed, 50)[1] for seed in range(5)), Counter())
    assert {truth for truth, _ in outcomes} >= {"no_breakpoint", "too_short", "expired"}
    assert agreement(outcomes) >= 0.9


def test_a_marked_prompt_that_is_not_written_shows_a_higher_minimum():
    tracker, unmarked = PrefixTracker(KEY), claude() | {"system": SYSTEM[:7000]}
    assert serve(tracker, unmarked, 0, written=0, tokens=1752) == "no_breakpoint"
    assert serve(tracker, claude(), 1, written=0) == "too_short"
    assert serve(tracker, unmarked, 2, written=0, tokens=1752) == "too_short"


def test_a_model_that_writes_nothing_past_any_minimum_never_caches():
    tracker = PrefixTracker(KEY)
    assert serve(tracker, claude(), 0, written=0, tokens=6000) == "never_caches"
    assert serve(tracker, claude(), 1, written=0) == "never_caches"
    assert serve(tracker, claude(), 2, written=6000, tokens=6002) != "never_caches"
