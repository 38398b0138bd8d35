import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.wire.dialect import Event
from tailgate.wire.framing import SseFramer
from tailgate.wire.json_values import Excerpt
from tailgate.wire.request import recognise, warming_body, with_usage
from tests.support import events
from tests.support.events import CHAT, chunk, sse, typed

RESPONSES, MESSAGES, GEMINI = "/v1/responses", "/v1/messages", "/v1/models/g:generateContent"
VERTEX = "/v1/projects/p/locations/l/publishers"


def call_for(path, body):
    call = recognise("POST", path)
    call.read_body(json.dumps(body).encode())
    return call


def read(path, stream, body=None):
    call = call_for(path, body or {})
    reader = call.dialect.reader(call.options)
    return reader, [reader.read_event(data) for _, data in SseFramer().feed(stream) if data]


def counts(reader):
    names = ("input", "cached", "cache_write", "output", "reasoning")
    return tuple(getattr(reader, f"{name}_tokens") for name in names)


@pytest.mark.parametrize(
    ("path", "dialect", "model", "stream"),
    [
        (CHAT, "chat", "body", False),
        ("/v1/completions", "completions", "body", False),
        ("/openai/deployments/d/embeddings", "embeddings", "d", False),
        ("/openai/responses", "responses", "body", False),
        ("/anthropic/v1/messages", "anthropic", "body", False),
        (f"{VERTEX}/anthropic/models/c@1:streamRawPredict", "anthropic", "c@1", True),
        (f"{VERTEX}/google/models/g:streamGenerateContent", "gemini", "g", True),
        ("/v1/messages/count_tokens", None, "body", None),
        ("/v1/threads/t/messages", None, "body", None),
        ("/v1beta/models/g:countTokens", None, "g", None),
    ],
)
def test_calls_are_recognised(path, dialect, model, stream):
    call = call_for(path, {"model": "body"})
    found = (call.dialect and call.dialect.name, call.options.model, call.options.stream)
    assert found == (dialect, model, stream)


ON, OFF = ({"chat_template_kwargs": {"enable_thinking": switch}} for switch in (True, False))


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, {}, {"thinking": None, "has_tools": False, "choices": 1, "images": 0}),
        (CHAT, {"reasoning_effort": "high"}, {"thinking": "high"}),
        (CHAT, {"reasoning_effort": "none"}, {"thinking": "off"}),
        (CHAT, {"reasoning_effort": "high", **OFF}, {"thinking": "off"}),
        (CHAT, ON, {"thinking": "on"}),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2, "n": 3}, {"max_tokens": 2}),
        (CHAT, {"max_tokens": 1e30, "n": True}, {"max_tokens": None, "choices": 1}),
        (CHAT, {"tools": [], "response_format": {"type": "text"}}, {"structured_output": False}),
        (CHAT, {"tools": [{}], "guided_json": {"a": 1}}, {"has_tools": True}),
        (CHAT, {"response_format": {"type": "json_object"}}, {"structured_output": True}),
        (CHAT, {"messages": [{"type": "image_url"}, '"type": "image"']}, {"images": 1}),
        (RESPONSES, {"reasoning": {"effort": "low"}, "max_output_tokens": 5}, {"thinking": "low"}),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, {"structured_output": True}),
        (RESPONSES, {"input": [{"type": "input_image"}] * 2}, {"images": 2}),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"thinking": "off"}),
        (MESSAGES, {"thinking": {"type": "enabled"}, "metadata": {"user_id": "u"}}, {"user": "u"}),
        (
            MESSAGES,
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            {"thinking": "max"},
        ),
        (
            GEMINI,
            {"generationConfig": {"maxOutputTokens": 4, "thinkingConfig": {"thinking_budget": 0}}},
            {"max_tokens": 4, "thinking": "off"},
        ),
        (GEMINI, {"contents": [{"inlineData": {"mimeType": "image/png"}}]}, {"images": 1}),
    ],
)
def test_the_switches_of_a_request(path, body, expected):
    options = call_for(path, body).options
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("path", "event", "kind"),
    [
        (CHAT, chunk(role="assistant", content=""), Event.OTHER),
        (CHAT, chunk(refusal="no"), Event.TEXT),
        (CHAT, chunk(tool_calls=[{"id": "1", "function": {"arguments": ""}}]), Event.OTHER),
        (CHAT, chunk(function_call={"name": "f"}), Event.TOOL_CALL),
        (CHAT, sse({"choices": [], "prompt_filter_results": []}), Event.OTHER),
        (CHAT, events.usage(), Event.USAGE_ONLY),
        (CHAT, chunk("stop", usage={"prompt_tokens": 1}), Event.OTHER),
        (CHAT, b'data: {"choices":[{"delta":{"content":"\\ud83d"},"x":NaN}]}\n\n', Event.TEXT),
        (RESPONSES, typed("response.created", response={}), Event.OTHER),
        (RESPONSES, typed("response.output_text.done", text="a"), Event.OTHER),
        (RESPONSES, typed("response.reasoning_text.delta", delta="a"), Event.REASONING),
        (RESPONSES, typed("response.reasoning_summary_text.delta", delta="a"), Event.SUMMARY),
        (RESPONSES, typed("response.function_call_arguments.delta", delta="{"), Event.TOOL_CALL),
        (
            RESPONSES,
            typed("response.output_item.added", item={"type": "reasoning"}),
            Event.UNSEEN_WORK,
        ),
        (MESSAGES, typed("ping"), Event.OTHER),
        (MESSAGES, events.anthropic_block("thinking"), Event.UNSEEN_WORK),
        (MESSAGES, events.anthropic_delta("thinking_delta", thinking="a"), Event.REASONING),
        (MESSAGES, events.anthropic_delta("input_json_delta", partial_json=""), Event.OTHER),
        (MESSAGES, events.anthropic_delta("input_json_delta", partial_json="{"), Event.TOOL_CALL),
        (GEMINI, sse(events.gemini({"text": "a", "thought": True})), Event.SUMMARY),
        (GEMINI, sse(events.gemini({"functionCall": {"name": "f"}})), Event.TOOL_CALL),
        (GEMINI, sse(events.gemini({"text": "", "thoughtSignature": "s"})), Event.OTHER),
        (GEMINI, sse(events.gemini({"toolCall": {"id": "1"}})), Event.UNSEEN_WORK),
    ],
)
def test_which_events_carry_a_token(path, event, kind):
    assert read(path, event)[1] == [kind]


def test_anthropic_input_includes_the_cache_and_the_last_usage_overwrites():
    start = events.anthropic_start(cache_read_input_tokens=100, cache_creation_input_tokens=20)
    assert counts(read(MESSAGES, start)[0]) == (130, 100, 20, None, None)
    reader, _ = read(MESSAGES, start + events.anthropic_end(7))
    assert counts(reader) == (130, 100, 20, 7, None)
    assert (reader.terminal, reader.finish_reason) == (True, "end_turn")


def test_gemini_output_includes_thoughts():
    used = {"promptTokenCount": 9, "cachedContentTokenCount": 4}
    used |= {"candidatesTokenCount": 5, "thoughtsTokenCount": 30}
    reader, _ = read(GEMINI, sse(events.gemini({"text": "a"}, finish="STOP", **used)))
    assert (counts(reader), reader.finished) == ((9, 4, None, 35, 30), True)


@pytest.mark.parametrize(
    ("given", "reason"),
    [(1, "STOP"), (2, "MAX_TOKENS"), (10, "OTHER"), (0, None), ("FINISH_REASON_UNSPECIFIED", None)],
)
def test_gemini_finish_reasons_as_numbers_and_unspecified(given, reason):
    reader, _ = read(GEMINI, sse({"candidates": [{"finishReason": given}]}))
    assert (reader.finish_reason, reader.finished) == (reason, reason is not None)


@pytest.mark.parametrize(
    ("more", "output", "reasoning"),
    [
        ({"total_tokens": 105}, 96, 93),  # Gemini's /v1beta/openai
        ({"total_tokens": 105, "completion_tokens_details": {"reasoning_tokens": 93}}, 96, 93),
        ({"total_tokens": 12, "completion_tokens_details": {"reasoning_tokens": 2}}, 3, 2),
        ({"total_tokens": 105, "completion_tokens_details": {"reasoning_tokens": 0}}, 3, 0),
        ({"total_tokens": 12}, 3, None),
    ],
)
def test_output_includes_reasoning_that_only_the_total_counts(more, output, reasoning):
    reader, _ = read(CHAT, events.usage(9, 3, **more))
    assert (reader.output_tokens, reader.reasoning_tokens) == (output, reasoning)


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        *((name, "max_completion_tokens") for name in ("gpt-5-mini", "gpt-6.1-sol", "o3")),
        *((name, "max_tokens") for name in ("gpt-4.1", "gpt-oss-120b", "olmo", None, 5)),
    ],
)
def test_a_warm_up_is_limited_by_the_field_that_its_model_takes(model, limit):
    assert set(json.loads(warming_body(CHAT, {"model": model}, None))) == {"model", limit}


def test_a_blocked_gemini_prompt_is_a_finished_answer():
    reader, _ = read(GEMINI, sse({"promptFeedback": {"blockReason": "SAFETY"}}))
    assert (reader.finished, reader.finish_reason) == (True, "SAFETY")


def test_an_incomplete_response_names_its_reason():
    response = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    reader, _ = read(RESPONSES, typed("response.incomplete", response=response))
    assert (reader.terminal, reader.failed, reader.finish_reason) == (
        *(True, False, "max_output_tokens"),
    )


@pytest.mark.parametrize(
    ("path", "event", "status"),
    [
        (MESSAGES, typed("error", error={"type": "overloaded_error"}), 529),
        (RESPONSES, typed("error", code="rate_limit_exceeded"), 429),
        (RESPONSES, typed("response.failed", response={"status": "failed"}), None),
        (GEMINI, sse({"error": {"code": 503}}), 503),
        (CHAT, sse({"object": "error", "code": 400}), 400),
        (CHAT, chunk("error"), None),
        (RESPONSES, typed("error", error={"type": "too_many_requests"}), 429),
        (RESPONSES, typed("error", code="no_capacity"), 429),
        (RESPONSES, typed("error", code="context_length_exceeded"), 400),
        (MESSAGES, typed("error", error={"type": "invalid_request_error"}), 400),
        (MESSAGES, typed("error", error={"type": "timeout_error"}), 504),
    ],
)
def test_errors_inside_a_stream(path, event, status):
    reader, _ = read(path, event)
    assert (reader.failed, reader.error_status) == (True, status)


NAMES = """model stream stream_options n max_tokens thinking reasoning tools type id choices delta
usage index finish_reason error response status message candidates content parts usageMetadata
prompt_tokens input_tokens metrics timings generationConfig response_format"""
KEYS = st.sampled_from(NAMES.split())
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.just("message_delta")
ANY_JSON = st.dictionaries(
    KEYS,
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
    ),
)


@settings(max_examples=60)
@given(ANY_JSON)
def test_any_json_is_read_without_error_into_counts_that_can_be_stored(document):
    body = json.dumps(document).encode()
    for path in (CHAT, "/v1/completions", "/v1/embeddings", RESPONSES, MESSAGES, GEMINI):
        call = call_for(path, document)
        with_usage(call, body)
        reader = call.dialect.reader(call.options)
        reader.read_event(body)
        reader.read_body(body)
        numbers = [*counts(reader), call.options.max_tokens, call.options.choices]
        assert msgspec.convert(numbers, list[int | None]) == numbers
        assert all(0 <= number < 2**63 for number in numbers if number is not None)


@pytest.mark.parametrize(
    ("start", "kind", "failed"),
    [
        (b"event: response.created\n", Event.OTHER, False),
        (b"event: response.output_text.delta\n", Event.TEXT, False),
        (b"event: error\n", Event.OTHER, True),
    ],
)
def test_an_oversized_event_is_judged_by_its_name(start, kind, failed):
    reader, _ = read(RESPONSES, b"")
    excerpt = Excerpt(start + b'data: {"item": {"status": "failed"}, "x": "')
    assert (reader.read_event(excerpt), reader.failed) == (kind, failed)
