import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgate.gateway.response import StreamWatch
from tailgate.gateway.timing import StreamTimer
from tailgate.wire.dialect import RequestOptions
from tailgate.wire.framing import JsonArrayFramer, SseFramer
from tailgate.wire.json_values import Excerpt
from tailgate.wire.openai import CHAT
from tests.support.events import DONE, chunk, token, usage

CUTS = st.lists(st.integers(0, 400), max_size=30)
SSE_NOISE = st.lists(
    st.sampled_from([b"data: ", b"data:", b"a", b"\n", b"\r", b"\r\n", b"\n\n", b": c", b" "]),
    max_size=60,
).map(b"".join)


def pieces(whole, cuts):
    edges = sorted({0, len(whole), *(cut % (len(whole) + 1) for cut in cuts)})
    return [whole[low:high] for low, high in pairwise(edges)]


def frames_of(framer, whole, cuts=()):
    return [frame for piece in pieces(whole, cuts) for frame in framer.feed(piece)]


def payloads(frames):
    return [payload for _, payload in frames if payload]


def by_the_standard(whole):
    found, data = [], []
    for line in whole.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")[:-1]:
        if not line:
            found.append(b"\n".join(data))
            data = []
        elif line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
    return [payload for payload in found if payload]


@given(SSE_NOISE, CUTS)
def test_sse_events_are_those_of_the_standard_however_the_bytes_are_cut(whole, cuts):
    assert payloads(frames_of(SseFramer(), whole, cuts)) == by_the_standard(whole)


@given(st.sampled_from([SseFramer, JsonArrayFramer]), SSE_NOISE | st.binary(), CUTS, st.integers(1))
def test_no_byte_is_lost_and_no_more_than_the_limit_is_held(kind, whole, cuts, limit):
    framer, passed = kind(limit), b""
    for piece in pieces(whole, cuts):
        passed += b"".join(raw for raw, _ in framer.feed(piece))
        assert len(framer.held) <= limit
    assert passed + framer.held == whole


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_an_injected_usage_chunk_is_removed_exactly_at_every_cut(line_end):
    before, removed, after = (
        part.replace(b"\n", line_end) for part in (token() + chunk("stop"), usage(), DONE)
    )
    whole = before + removed + after
    for cut in range(len(whole)):
        watch = StreamWatch(
            CHAT.reader(RequestOptions()), SseFramer(), StreamTimer(2), remove_usage=True
        )
        assert b"".join(watch.feed(p, 0, 0) for p in pieces(whole, [cut])) == before + after


def test_a_bom_is_skipped_and_unicode_separators_end_no_line():
    text = "a\u2028b\x85c".encode()
    assert payloads(SseFramer().feed(b"\xef\xbb\xbfdata: " + text + b"\n\n")) == [text]


def test_the_event_after_an_oversized_one_is_read():
    framer = SseFramer(max_held=10)
    frames = framer.feed(b'data: {"usage": {"a": 1}, "x": "' + b"y" * 20)
    assert framer.mid_event
    first, second = payloads(frames + framer.feed(b'"}\n') + framer.feed(b"\ndata: 1\n\n"))
    assert (first.fields(), second, framer.mid_event) == ({"usage": {"a": 1}}, b"1", False)


def test_an_excerpt_is_not_fooled_by_an_answer_that_looks_like_usage():
    document = {"text": '"usage": {"output_tokens": 9}, "id": "fake"', "id": "real"}
    assert Excerpt(json.dumps(document).encode()).fields() == {"id": "real"}


TRICKY_TEXT = st.text('{}[]"\\,a é')


@given(st.lists(st.dictionaries(TRICKY_TEXT, TRICKY_TEXT | st.just([{}, []])), max_size=5), CUTS)
def test_array_elements_come_out_whole_however_the_bytes_are_cut(elements, cuts):
    whole = json.dumps(elements, indent=1).encode()
    *found, last = payloads(frames_of(JsonArrayFramer(), whole, cuts))
    assert ([json.loads(element) for element in found], last) == (elements, b"[DONE]")
