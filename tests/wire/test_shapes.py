"""An event that is taken for another like the last must count as it would if it were parsed."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.gateway.response import StreamWatch
from tailgate.gateway.timing import StreamTimer
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import RequestOptions
from tailgate.wire.framing import SseFramer
from tailgate.wire.openai import CHAT, RESPONSES
from tailgate.wire.shapes import shape_of
from tests.support.events import anthropic_delta, chunk, sse, token, typed, usage


def watched(dialect, reads):
    reader, timer = dialect.reader(RequestOptions()), StreamTimer(2)
    watch = StreamWatch(reader, SseFramer(), timer, remove_usage=False)
    passed = b"".join(watch.feed(read, 0, 0) for read in reads)
    return timer.chunks, timer.answer_chunks, passed, vars(reader)


def padded_chat(text, n):
    choices = [{"delta": {"content": text}}]
    return sse({"id": "c", "created": n, "choices": choices, "obfuscation": "x" * (n % 3 + 1)})


def response_delta(name):
    def event(text, n):
        return typed(f"response.{name}.delta", item_id="m", delta=text, sequence_number=n)

    return event


def padded_anthropic(text, n):
    return anthropic_delta(text=text).replace(b"}\n\n", b" " * (n % 5) + b"}\n\n")


# Each makes an event from a text and a number.
STREAMS = {
    "chat": (CHAT, lambda text, n: token(text)),
    "padded chat": (CHAT, padded_chat),
    "reasoning, twice": (CHAT, lambda text, n: chunk(reasoning=text, reasoning_content=text)),
    "tool call": (CHAT, lambda text, n: chunk(tool_calls=[{"function": {"arguments": text}}])),
    "responses": (RESPONSES, response_delta("output_text")),
    "responses' tool call": (RESPONSES, response_delta("function_call_arguments")),
    "anthropic": (ANTHROPIC, padded_anthropic),
    "anthropic's thinking": (ANTHROPIC, lambda text, n: anthropic_delta(thinking=text)),
    "anthropic's tool call": (ANTHROPIC, lambda text, n: anthropic_delta(partial_json=text)),
}


@pytest.mark.parametrize(("dialect", "event"), STREAMS.values(), ids=STREAMS)
def test_lookalikes_are_not_parsed(monkeypatch, dialect, event):
    parsed = []
    monkeypatch.setattr("tailgate.wire.dialect.load", lambda e: parsed.append(e) or json.loads(e))
    assert watched(dialect, [event(f'"é{n}\n', n) for n in range(120)])[0] == 120
    assert len(parsed) == 2


VALUES = st.sampled_from(["a", "b", "", '"', "\\", "\n", "é", '","finish_reason":"stop', 0, 7])
OTHERS = st.sampled_from([chunk("stop", content="a"), usage(), b": c\n\n", b"data: ", b"\n"])
DAMAGE = st.sampled_from(
    [(b": 1", b": 01"), (b'"a"', b'"\\x"'), (b'"b"', b'"\t"'), (b"}\n", b"\n")]
)


@st.composite
def streams(draw):
    dialect, event = draw(st.sampled_from([*STREAMS.values()]))
    tokens = st.builds(event, VALUES, st.integers(0, 12))
    damaged = st.builds(lambda each, change: each.replace(*change), tokens, DAMAGE)
    mixed = VALUES.map(lambda value: chunk(content=value, reasoning="a"))
    events = draw(st.lists(st.one_of(tokens, tokens, damaged, mixed, OTHERS), max_size=10))
    return dialect, [event("a", 0), event("b", 1), *events]


@settings(max_examples=200)
@given(streams())
def test_events_taken_as_lookalikes_read_as_they_would_be_parsed(stream):
    dialect, reads = stream
    with mock.patch("tailgate.gateway.response.outline_of", return_value=None):
        parsed = watched(dialect, reads)
    assert watched(dialect, reads) == watched(dialect, [b"".join(reads)]) == parsed


def test_a_number_in_the_place_of_a_text_does_not_stand_for_one():
    events = [chunk(content=0, reasoning="a")] * 3 + [chunk(content="b", reasoning="a")]
    assert watched(CHAT, events)[:2] == (4, 1)


def test_an_id_that_comes_late_is_read():
    events = [token().replace(b"chatcmpl-1", "é".encode())] * 3 + [token()]
    assert watched(CHAT, events)[3]["response_id"] == "chatcmpl-1"


def test_streams_share_a_shape_and_tokens_that_all_differ_make_none():
    shape_of.cache_clear()
    for name in (b"one", b"two"):
        watched(CHAT, [token().replace(b"chatcmpl-1", name)] * 3)
    watched(CHAT, [chunk(content="a", logprob=-n / 7) for n in range(20)])
    assert shape_of.cache_info().currsize == 1
