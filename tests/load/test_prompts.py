import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.load.traces import TraceRequest
from tailgate.load.workloads import chat_body, replay, synthesize_prompt


def words(tokens, ids=(), salt="s", index=0, scale=1.0):
    request = TraceRequest(0, tokens, 1, tuple(ids))
    return synthesize_prompt(request, salt=salt, index=index, scale=scale).split(" ")


def shared(first, second):
    return next((i for i, word in enumerate(first) if word != second[i]), len(first))


def test_a_long_prompt_has_four_bytes_a_token_and_does_not_repeat_itself():
    text = " ".join(words(126_195, range(247))).encode()
    assert len(text) == 4 * 126_195 - 1
    assert len(zlib.compress(text, 1)) > 126_195 * 7 / 8


def test_the_text_depends_on_the_salt_and_on_nothing_hidden():
    assert words(600, [0, 1], index=1) == words(600, [0, 1], index=2)
    assert shared(words(600, [0, 1]), words(600, [0, 1], salt="t")) < 3


def test_text_without_block_ids_is_shared_with_no_other_request():
    assert shared(words(600, index=1), words(600, index=2)) < 3
    assert 512 <= shared(words(600, [0], index=1), words(600, [0], index=2)) < 515


def test_a_partial_block_begins_like_the_full_one():
    assert words(1024, [0, 1])[:600] == words(600, [0, 1])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(common=st.integers(0, 20), own=st.integers(1, 512), scale=st.floats(0.001, 2))
def test_length_and_shared_prefix_scale_together(common, own, scale):
    tokens = 512 * common + own
    first, second = (words(tokens, [*range(common), last], scale=scale) for last in (100, 101))
    assert len(first) == max(1, round(tokens * scale))
    assert all(len(word) == 3 and word.isalpha() for word in first)
    assert 0 <= shared(first, second) - round(512 * common * scale) < 4  # a word or two by chance


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf")])
def test_a_senseless_scale(scale):
    with pytest.raises(ValueError, match="scale"):
        words(10, scale=scale)


def test_replay_scales_time_and_lengths():
    trace = [TraceRequest(0, 100, 0), TraceRequest(10, 200, 50)]
    arrivals = list(replay(trace, model="m", salt="s", speed=4, input_scale=0.5, output_scale=0.1))
    bodies = [json.loads(arrival.body) for arrival in arrivals]
    assert [arrival.at_s for arrival in arrivals] == [0, 2.5]
    assert [len(body["messages"][0]["content"].split()) for body in bodies] == [50, 100]
    assert [body["max_tokens"] for body in bodies] == [1, 5]
    assert bodies[0]["stream_options"] == {"include_usage": True}


def test_ignore_eos_can_be_left_out_for_providers():
    assert json.loads(chat_body("m", "hi", 1))["ignore_eos"] is True
    assert "ignore_eos" not in json.loads(chat_body("m", "hi", 1, ignore_eos=False))
