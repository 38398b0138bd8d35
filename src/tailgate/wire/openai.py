"""What OpenAI's dialects share: errors, usage, and the switches that vLLM adds to them."""

from abc import abstractmethod
from typing import Any

from tailgate.wire.dialect import Problem
from tailgate.wire.reader import Event, Reader
from tailgate.wire.request import Asked, Fields, effort_level, filled, setting
from tailgate.wire.values import Json, count, mapping, text, word

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_GUIDED = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_LLAMACPP_GUIDED = ("json_schema", "grammar")


def error_body(problem: Problem) -> Json:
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


def read_request(fields: Fields) -> Asked:
    return Asked(
        model=text(setting(fields, "model")),
        stream=setting(fields, "stream") is True,
        thinking=thinking(fields, setting(fields, "reasoning_effort")),
        max_tokens=count(
            setting(fields, "max_completion_tokens", "max_tokens", "max_output_tokens")
        ),
        choices=count(setting(fields, "n")) or 1,
        has_tools=filled(fields, "tools", "functions"),
        structured_output=is_structured(setting(fields, "response_format"))
        or filled(fields, *_GUIDED, *_LLAMACPP_GUIDED),
        user=text(setting(fields, "user", "safety_identifier")),
    )


def thinking(fields: Fields, effort: Any) -> str | None:
    """On vLLM the template's own switch wins over the effort."""
    template = mapping(setting(fields, "chat_template_kwargs"))
    switch = template.get("enable_thinking", template.get("thinking"))
    level = effort_level(effort or template.get("reasoning_effort"))
    if switch is False:
        return "off"
    return "on" if switch is True and level in (None, "off") else level


def is_structured(response_format: Any) -> bool:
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

    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self._finished_at_last_usage = 0
        self._output_before = 0

    @abstractmethod
    def _token_in(self, choice: Json) -> Event: ...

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
        elif event.get("object") == "error":  # older vLLM and SGLang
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
