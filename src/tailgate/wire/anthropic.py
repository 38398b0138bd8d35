"""Anthropic's Messages API. Its input count leaves out cached tokens, so we add them back."""

from typing import Any

from tailgate.wire import openai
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
from tailgate.wire.json_values import Json, count, mapping, text, word

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _read_request(fields: Fields) -> RequestOptions:
    thinking = mapping(setting(fields, "thinking"))
    output = mapping(setting(fields, "output_config"))
    if not thinking:
        level = openai.thinking(fields, None)
    elif thinking.get("type") == "disabled":
        level = "off"
    else:
        level = effort_level(output.get("effort")) or "on"
    return RequestOptions(
        model=text(setting(fields, "model")),
        stream=setting(fields, "stream") is True,
        thinking=level,
        max_tokens=count(setting(fields, "max_tokens")),
        choices=1,
        has_tools=filled(fields, "tools"),
        structured_output=bool(output.get("format")) or filled(fields, "output_format"),
        user=text(mapping(setting(fields, "metadata")).get("user_id")),
        thinking_summarised=thinking.get("display") == "summarized",
    )


def _error_body(problem: Problem) -> Json:
    fallback = "invalid_request_error" if problem.status < 500 else "api_error"
    error = {
        "type": _ERROR_TYPES.get(problem.status, fallback),
        "message": problem.message,
        "code": problem.code,
        **(problem.details or {}),
    }
    return {"type": "error", "error": error, "request_id": problem.request_id}


class AnthropicReader(Reader):
    def __init__(self, options: RequestOptions) -> None:
        super().__init__(options)
        self._uncached_tokens: int | None = None

    def _read_event(self, event: Json) -> Event:
        match event.get("type"):
            case "content_block_delta":
                return self._token_in(mapping(event.get("delta")))
            case "content_block_start":
                if mapping(event.get("content_block")).get("type") != "text":
                    return Event.UNSEEN_WORK
            case "message_start":
                self._read_document(mapping(event.get("message")))
                self.output_tokens = None  # a placeholder until message_delta
            case "message_delta":
                self._read_ending(mapping(event.get("delta")).get("stop_reason"), event)
            case "message_stop":
                self.terminal = True
                # vLLM ends an aborted request with a count of its output, and no stop reason.
                if self.finish_reason is None and self.output_tokens is not None:
                    self._abort()
        return Event.OTHER

    def _token_in(self, delta: Json) -> Event:
        if delta.get("text"):
            return Event.TEXT
        if delta.get("thinking"):
            return Event.SUMMARY if self.options.thinking_summarised else Event.REASONING
        if delta.get("partial_json"):
            return Event.TOOL_CALL
        return Event.UNSEEN_WORK if delta.get("signature") else Event.OTHER

    def _read_document(self, document: Json) -> None:
        self._identify(document.get("id"), document.get("model"))
        self._read_ending(document.get("stop_reason"), document)

    def _read_excerpt(self, fields: Json) -> None:
        self._read_document(fields)

    def _read_ending(self, stop_reason: Any, holder: Json) -> None:
        if stop_reason:
            self._see_choice(0, word(stop_reason) or "other")
        usage = mapping(holder.get("usage"))
        thinking = mapping(usage.get("output_tokens_details")).get("thinking_tokens")
        for name, value in (
            ("_uncached_tokens", usage.get("input_tokens")),
            ("cached_tokens", usage.get("cache_read_input_tokens")),
            ("cache_write_tokens", usage.get("cache_creation_input_tokens")),
            ("output_tokens", usage.get("output_tokens")),
            ("reasoning_tokens", thinking),
        ):
            if (tokens := count(value)) is not None:
                setattr(self, name, tokens)
        if self._uncached_tokens is not None:
            cache = (self.cached_tokens or 0) + (self.cache_write_tokens or 0)
            self.input_tokens = self._uncached_tokens + cache


ANTHROPIC = Dialect(
    "anthropic", "chat", _read_request, AnthropicReader, _error_body, error_event_name="error"
)
