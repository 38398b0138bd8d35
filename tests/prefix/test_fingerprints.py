import pickle
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.prefix import PrefixTracker
from tailgate.prefix.fingerprints import Fingerprinter
from tests.prefix.support import KEY, chat, completion, prose, serve, tool

TEXT = prose(500_000, "text")
SYSTEM = prose(20_000, "system")


def read(parts, key=KEY, model="m"):
    return PrefixTracker(key).read(model, parts)


def test_key_model_and_salt_each_change_every_fingerprint():
    parts = chat(SYSTEM, "hello")
    stored = set(read(parts).stored())
    assert stored == set(read(parts).stored())
    salted = read(chat(SYSTEM, "hello", cache_salt="x"))
    for other in (read(parts, key=b"k" * 100), read(parts, model="n"), salted):
        assert stored.isdisjoint(other.stored())
        assert other.routing_key != read(parts).routing_key


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(256, 400_000), st.integers(1, 100_000), st.integers(1, 100_000))
def test_stored_fingerprints_show_what_two_prompts_share(shared, ours, theirs):
    first = read(completion(TEXT[:shared] + "1" * ours))
    second = read(completion(TEXT[:shared] + "2" * theirs))
    stored = first.stored()
    assert len(stored) <= 32
    assert stored == sorted(stored)
    assert stored[-1][0] == first.size
    assert shared / 2 < max(set(stored) & set(second.stored()))[0] <= shared


def test_the_end_of_the_system_prompt_is_stored():
    first, second = read(chat(SYSTEM, TEXT)), read(chat(SYSTEM, "x" + TEXT))
    assert max(set(first.stored()) & set(second.stored()))[0] == len(SYSTEM)


def test_the_routing_key_follows_a_conversation_and_not_its_system_prompt():
    assert len({read(chat(SYSTEM, f"question {n}")).routing_key for n in range(40)}) == 40
    turns = ["question", "answer", "another"]
    assert read(chat(SYSTEM, turns[0])).routing_key == read(chat(SYSTEM, *turns)).routing_key


@pytest.mark.parametrize("shape", [completion, lambda text: chat("", text)])
def test_the_routing_key_sees_past_a_first_block_that_all_share(shape):
    def key(conversation, size):
        return read(shape(TEXT[:2048] + prose(8000, conversation)[:size])).routing_key

    assert key(1, 3000) == key(1, 8000)
    assert key(1, 3000) != key(2, 3000)


def test_no_text_stays_in_memory():
    tracker = PrefixTracker(KEY)
    parts = chat("canary " * 50, "canary, canary. " * 500, tools=[tool("canary")])
    serve(tracker, parts)
    prompt = tracker.read("m", parts)
    visit = tracker.dispatched(prompt, "a", 0)

    class Dump(pickle.Pickler):
        def persistent_id(self, value):
            return "hasher" if type(value).__name__ == "blake2b" else None

    chunks = []
    Dump(type("Sink", (), {"write": lambda _, data: chunks.append(data)})()).dump((tracker, visit))
    assert prompt.template.encode() in b"".join(chunks)
    assert b"canary" not in b"".join(chunks)


def test_a_remembered_head_has_the_fingerprints_of_a_fresh_reading():
    rng, remembering = Random(0), Fingerprinter(b"key")
    texts = [rng.randbytes(size) for size in (10, 40, 1500, 1500, 20_000)]
    for _ in range(300):
        kinds = [kind for kind in ("cache_salt", "system", "tools") if rng.random() < 0.7]
        parts = [(kind, rng.sample(texts[2:], rng.randint(1, 2))) for kind in kinds]
        parts.append(("messages", [rng.choice(texts)]))
        model = rng.choice("ab")
        assert remembering.read(model, parts) == Fingerprinter(b"key").read(model, parts)
