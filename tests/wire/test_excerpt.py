"""What is read from the two ends of an oversized event or body."""

import json

import pytest

from fuzz import oracles, samples
from tailgate.wire.json_values import EDGE_BYTES, Excerpt
from tailgate.wire.request import recognise
from tests.support import events

LONG = 'a "word" {[ \\' * EDGE_BYTES


def facts(path, body):
    call = recognise("POST", path)
    reader = call.dialect.reader(call.options)
    reader.read_body(body)
    return oracles.facts_of(reader)


@pytest.mark.parametrize("place", ["head", "tail"])
def test_a_tool_s_arguments_are_not_taken_for_facts(place):
    arguments = {"responseId": "secret", "modelVersion": "secret", "finishReason": "secret"}
    arguments |= {"type": "error", "usageMetadata": {"promptTokenCount": 1}}
    parts = [{"functionCall": {"name": "f", "args": arguments}}, {"text": LONG}]
    document = {"candidates": [{"content": {"parts": parts if place == "head" else parts[::-1]}}]}
    assert Excerpt(json.dumps(document).encode()).fields() == {}


def test_a_key_that_ends_like_a_fact_s_is_not_one():
    document = {'a"id': "secret", "b\\": LONG, 'c"stop_reason': "secret"}
    assert Excerpt(json.dumps(document).encode()).fields() == {}


@pytest.mark.parametrize("reason", ["STOP", 1])
def test_the_first_element_of_an_array_is_read_at_its_own_depth(reason):
    element = events.gemini({"text": LONG}, finish=reason, promptTokenCount=9)
    fields = Excerpt(b"[" + json.dumps({"modelVersion": "g"} | element).encode()).fields()
    usage = {"promptTokenCount": 9}
    assert fields == {"modelVersion": "g", "finishReason": reason, "usageMetadata": usage}


def test_the_last_event_of_a_long_response_gives_its_usage():
    response = {"id": "r", "output": [{"id": "item", "text": LONG}], "usage": {"input_tokens": 9}}
    fields = Excerpt(events.typed("response.completed", response=response)).fields()
    assert fields == {"type": "response.completed", "id": "r", "usage": {"input_tokens": 9}}


def test_the_excerpt_of_a_captured_body_says_what_the_whole_does():
    bodies = [(samples.PATHS[each.route], b"".join(each.reads)) for each in samples.exchanges()]
    answers = [(path, body) for path, body in bodies if body[:1] == b"{" and b'"usage"' in body]
    assert answers
    for path, body in answers:
        assert facts(path, Excerpt(body)) == facts(path, body)
