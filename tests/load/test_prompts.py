"""The made-up text of a trace's requests."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.load.target import Target
from tailgate.load.traces import TraceRequest
from tailgate.load.workloads import Scale, shapes_from_trace

ENGINE = Target(url="http://127.0.0.1", model="m", ignore_eos=True)


def planned(*requests, scale=1.0):
    """Each request is its tokens and its block IDs."""
    trace = [TraceRequest(0, tokens, 1, tuple(ids)) for tokens, ids in requests]
    return shapes_from_trace(trace, Scale(input=scale))


def words(shape, salt="s"):
    return shape.body(ENGINE, salt)["messages"][0]["content"].split()


def shared(first, second):
    return next((i for i, word in enumerate(first) if word != second[i]), len(first))


def test_a_long_prompt_has_four_bytes_a_token_and_does_not_repeat_itself():
    (shape,) = planned((126_195, range(247)))
    text = shape.body(ENGINE, "s")["messages"][0]["content"].encode()
    assert len(text) == 4 * 126_195
    assert len(zlib.compress(text, 1)) > 126_195 * 7 / 8


def test_the_text_depends_on_the_salt_and_on_nothing_hidden():
    first, second = planned((600, [0, 1]), (600, [0, 1]))
    assert words(first) == words(second)
    assert shared(words(first), words(first, salt="t")) < 3


def test_text_without_block_ids_is_shared_with_no_other_request():
    assert shared(*map(words, planned((600, []), (600, [])))) < 3
    assert 512 <= shared(*map(words, planned((600, [0]), (600, [0])))) < 515


def test_a_partial_block_begins_like_the_full_one():
    full, partial = map(words, planned((1024, [0, 1]), (600, [0, 1])))
    assert full[:600] == partial


@settings(derandomize=True, max_examples=60, deadline=None)
@given(common=st.integers(0, 20), own=st.integers(1, 512), scale=st.floats(0.001, 2))
def test_length_and_shared_prefix_scale_together(common, own, scale):
    tokens = 512 * common + own
    requests = [(tokens, [*range(common), last]) for last in (100, 101)]
    first, second = map(words, planned(*requests, scale=scale))
    assert len(first) == max(1, round(tokens * scale))
    assert all(len(word) == 3 and word.isalpha() for word in first)
    assert 0 <= shared(first, second) - round(512 * common * scale) < 4  # a word or two by chance


def test_time_and_lengths_scale():
    trace = [TraceRequest(0, 100, 0), TraceRequest(10, 200, 50)]
    shapes = shapes_from_trace(trace, Scale(speed=4, input=0.5, output=0.1))
    bodies = [shape.body(ENGINE, "s") for shape in shapes]
    assert [shape.at_s for shape in shapes] == [0, 2.5]
    assert [len(words(shape)) for shape in shapes] == [50, 100]
    assert [body["max_tokens"] for body in bodies] == [1, 5]
    assert bodies[0]["stream_options"] == {"include_usage": True}


def test_ignore_eos_can_be_left_out_for_providers():
    assert ENGINE.settings(1)["ignore_eos"] is True
    assert "ignore_eos" not in Target(url=ENGINE.url, model="m").settings(1)
