"""OpenAI's APIs, with what vLLM, SGLang and llama.cpp add to them.

Chat completions, text completions and embeddings share one form: a list of choices, with usage
beside it. Responses has named events instead.
"""

import contextlib
import re
from typing import Any

import msgspec

from tailgate.wire.dialect import (
    Dialect,
    Event,
    Fields,
    Problem,
    Reader,
    RequestOptions,
    effort_level,
    filled,
    setting,
)
from tailgate.wire.json_values import Json, count, mapping, mappings, text, word

_GPT = re.compile(r"(?:ft:)?gpt-(\d)(?:\.(\d{1,2}))?(?:[-:]|$)")
_O_SERIES = re.compile(r"(?:ft:)?o\d(?:[-:]|$)")

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_GUIDED = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_LLAMACPP_GUIDED = ("json_schema", "grammar")

_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')  # not one prompt of token IDs
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode

_DELTAS = {
    f"response.{name}.delta": kind
    for kind, names in (
        (Event.TEXT, ("output_text", "refusal", "audio", "audio.transcript")),
        (Event.REASONING, ("reasoning_text", "reasoning")),
        (Event.SUMMARY, ("reasoning_summary_text",)),
        (
            Event.TOOL_CALL,
            (
                "function_call_arguments",
                "custom_tool_call_input",
                "mcp_call_arguments",
                "code_interpreter_call_code",
                "shell_call_command",
            ),
        ),
    )
    for name in names
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ITEM_EDGES = ("response.output_item.added", "response.output_item.done")
_FINAL_STATUSES = ("completed", "incomplete", "failed", "cancelled")


def gpt_version(model: Any) -> tuple[int, int]:
    """(5, 6) for gpt-5.6-sol, and (0, 0) for a name without a version, such as gpt-oss."""
    found = _GPT.match(model) if type(model) is str else None
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def refuses_max_tokens(model: Any) -> bool:
    """The reasoning models take only `max_completion_tokens`."""
    return gpt_version(model) >= (5, 0) or (type(model) is str and bool(_O_SERIES.match(model)))


def _error_body(problem: Problem) -> Json:
    fallback = "invalid_request_error" if problem.status < 500 else "server_error"
    return {
        "error": {
            "message": problem.message,
            "type": _ERROR_TYPES.get(problem.status, fallback),
            "param": None,
            "code": problem.code,
            "request_id": problem.request_id,
            **(problem.details or {}),
        }
    }


def _read_request(fields: Fields) -> RequestOptions:
    return RequestOptions(
        model=text(setting(fields, "model")),
        stream=setting(fields, "stream") is True,
        thinking=thinking(fields, setting(fields, "reasoning_effort")),
        max_tokens=count(
            setting(fields, "max_completion_tokens", "max_tokens", "max_output_tokens")
        ),
        choices=count(setting(fields, "n")) or 1,
        has_tools=filled(fields, "tools", "functions"),
        structured_output=_is_structured(setting(fields, "response_format"))
        or filled(fields, *_GUIDED, *_LLAMACPP_GUIDED),
        user=text(setting(fields, "user", "safety_identifier")),
    )


def thinking(fields: Fields, effort: Any) -> str | None:
    """How hard the model is asked to think. On vLLM the template's switch wins over the effort."""
    template = mapping(setting(fields, "chat_template_kwargs"))
    switch = template.get("enable_thinking", template.get("thinking"))
    level = effort_level(effort or template.get("reasoning_effort"))
    if switch is False:
        return "off"
    return "on" if switch is True and level in (None, "off") else level


def _is_structured(response_format: Any) -> bool:
    return mapping(response_format).get("type") not in (None, "text")


def _output_and_reasoning(usage: Json) -> tuple[int | None, int | None]:
    output, total = count(usage.get("completion_tokens")), count(usage.get("total_tokens"))
    details = mapping(usage.get("completion_tokens_details"))
    reasoning = count(usage.get("reasoning_tokens", details.get("reasoning_tokens")))
    if output is None or total is None or not (prompt := count(usage.get("prompt_tokens"))):
        return output, reasoning
    # Gemini's copy of this API counts reasoning in the total, and not in the completion.
    left_out = total - prompt - output
    if left_out > 0 and reasoning in (None, left_out):
        return output + left_out, left_out
    return output, reasoning


class ChoicesReader(Reader):
    """Chat, completions and embeddings: a list of choices, with usage beside it."""

    def __init__(self, options: RequestOptions) -> None:
        super().__init__(options)
        self._finished_at_last_usage = 0
        self._output_before = 0

    def _token_in(self, choice: Json) -> Event:
        return Event.OTHER  # Embeddings have no tokens.

    def _read_event(self, event: Json) -> Event:
        if self.response_id is None:
            self._identify(event.get("id"), event.get("model"))
        kind = Event.OTHER
        choices = event.get("choices")
        if type(choices) is list:
            for choice in choices:
                if type(choice) is dict:
                    token = self._token_in(choice)
                    if token > kind:
                        kind = token
                    if choice.get("finish_reason") or choice.get("index"):
                        self._finish_choice(choice.get("index"), choice.get("finish_reason"))
        elif event.get("object") == "error":  # SGLang and vLLM 0.10.0 don't nest an error.
            self._fail(event)
        if "timings" in event or "metrics" in event:
            self._read_engine_times(event)
        if usage := event.get("usage"):
            self._read_usage(mapping(usage), per_choice="timings" in event)
            if not choices:
                return Event.USAGE_ONLY
        return kind

    def _finish_choice(self, index: Any, reason: Any) -> None:
        self._see_choice(index, (word(reason) or "other") if reason else None)
        if reason == "error":
            self._fail(None)
        elif reason == "abort":
            self._abort()

    def _read_excerpt(self, fields: Json) -> None:
        self._read_event({**fields, "choices": [{"finish_reason": fields.get("finish_reason")}]})

    def _read_usage(self, usage: Json, per_choice: bool) -> None:
        prompt = mapping(usage.get("prompt_tokens_details"))
        output, reasoning = _output_and_reasoning(usage)
        # llama.cpp sends usage as each choice ends, and counts that choice alone.
        if per_choice and output is not None:
            output += self._output_before
            if len(self._choices_finished) > self._finished_at_last_usage and not self.finished:
                self._finished_at_last_usage = len(self._choices_finished)
                self._output_before = output
        for name, value in (
            ("input_tokens", usage.get("prompt_tokens")),
            ("output_tokens", output),
            ("cached_tokens", prompt.get("cached_tokens")),
            ("cache_write_tokens", prompt.get("created_cache_tokens")),
            ("cache_write_tokens", prompt.get("cache_write_tokens")),
            ("reasoning_tokens", reasoning),
        ):
            if value is not None and (tokens := count(value)) is not None:
                setattr(self, name, tokens)


class ChatReader(ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        delta = choice.get("delta")
        if type(delta) is not dict:
            return Event.OTHER
        if delta.get("content") or delta.get("refusal") or delta.get("audio"):
            return Event.TEXT
        if delta.get("reasoning") or delta.get("reasoning_content"):
            return Event.REASONING
        if not (delta.get("tool_calls") or delta.get("function_call")):
            return Event.OTHER
        functions = [mapping(delta.get("function_call"))]
        for call in mappings(delta.get("tool_calls")):
            functions.append(mapping(call.get("function") or call.get("custom")))
        if any(f.get("name") or f.get("arguments") or f.get("input") for f in functions):
            return Event.TOOL_CALL
        return Event.OTHER


def _read_completions_request(fields: Fields) -> RequestOptions:
    """Each prompt of a list gets its own choices."""
    options, prompt = _read_request(fields), fields.get("prompt")
    if prompt is not None and _SEVERAL_PROMPTS.match(memoryview(prompt)):
        with contextlib.suppress(ValueError, RecursionError):
            options.choices = count((options.choices or 1) * len(_decode_list(prompt)))
    return options


class CompletionsReader(ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        return Event.TEXT if choice.get("text") else Event.OTHER


def _read_embeddings_request(fields: Fields) -> RequestOptions:
    return RequestOptions(
        model=text(setting(fields, "model")), stream=False, user=text(setting(fields, "user"))
    )


def _read_responses_request(fields: Fields) -> RequestOptions:
    options = _read_request(fields)
    options.thinking = thinking(fields, mapping(setting(fields, "reasoning")).get("effort"))
    if _is_structured(mapping(setting(fields, "text")).get("format")):
        options.structured_output = True
    return options


def _responses_error_body(problem: Problem) -> Json:
    """The flat fields are the API's own error event; the SDK raises only for the nested form."""
    flat = {"type": "error", "code": problem.code, "message": problem.message, "param": None}
    return _error_body(problem) | flat


def _is_event(fields: Json) -> bool:
    return str(fields.get("type")).startswith("response.")


class ResponsesReader(Reader):
    def _read_event(self, event: Json) -> Event:
        name = event.get("type")
        if type(name) is not str:
            return Event.OTHER
        if kind := _DELTAS.get(name):
            return kind if event.get("delta") else Event.OTHER
        if name in _ITEM_EDGES and mapping(event.get("item")).get("type") != "message":
            return Event.UNSEEN_WORK
        if name == "error":
            self._fail(event)
        elif "response" in event:
            self._read_document(mapping(event["response"]))
        self._end_on(name)
        return Event.OTHER

    def _read_document(self, document: Json) -> None:
        self._identify(document.get("id"), document.get("model"))
        if (status := document.get("status")) in _FINAL_STATUSES:
            why = word(mapping(document.get("incomplete_details")).get("reason"))
            self.finish_reason = why or status
            if status == "failed":
                self._fail(document.get("error"))
            elif status == "cancelled":
                self._abort()
        self._read_engine_times(document)
        if usage := mapping(document.get("usage")):
            given = mapping(usage.get("input_tokens_details"))
            written = mapping(usage.get("output_tokens_details"))
            self.input_tokens = count(usage.get("input_tokens"))
            self.cached_tokens = count(given.get("cached_tokens"))
            self.cache_write_tokens = count(given.get("cache_write_tokens"))
            self.output_tokens = count(usage.get("output_tokens"))
            self.reasoning_tokens = count(written.get("reasoning_tokens"))

    def _read_excerpt(self, fields: Json) -> None:
        self._read_document(fields | {"status": None} if _is_event(fields) else fields)
        self._end_on(fields.get("type", ""))

    def _end_on(self, name: str) -> None:
        if name in _ENDINGS:
            self.terminal = True
            self.finish_reason = self.finish_reason or name.removeprefix("response.")
            self.failed |= name == "response.failed"


CHAT = Dialect("chat", "chat", _read_request, ChatReader, _error_body, usage_on_request=True)
COMPLETIONS = Dialect(
    "completions",
    "text_completion",
    _read_completions_request,
    CompletionsReader,
    _error_body,
    usage_on_request=True,
)
EMBEDDINGS = Dialect(
    "embeddings", "embeddings", _read_embeddings_request, ChoicesReader, _error_body
)
RESPONSES = Dialect(
    "responses",
    "chat",
    _read_responses_request,
    ResponsesReader,
    _responses_error_body,
    error_event_name="error",
)
