"""Gemini's generateContent API. The model and whether to stream are in the path, not the body."""

import re
from typing import Any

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
from tailgate.wire.json_values import Json, count, mapping, mappings, word

_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    501: "UNIMPLEMENTED",
    504: "DEADLINE_EXCEEDED",
}
# Google's generated REST clients ask for enums as numbers. Past these, the Gemini API and Vertex AI
# may number them differently.
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION"}
_BLOCK_REASONS = {1: "SAFETY"}
_UNDERSCORE = re.compile(r"_([a-z])")


def _camel_keys(value: Any) -> Json:
    """The API takes snake_case as well, and Google's own SDK sends some keys that way."""
    return {
        _UNDERSCORE.sub(lambda letter: letter[1].upper(), key): item
        for key, item in mapping(value).items()
    }


def _read_request(fields: Fields) -> RequestOptions:
    config = _camel_keys(setting(fields, "generationConfig", "generation_config"))
    thinking = _camel_keys(config.get("thinkingConfig"))
    given = thinking.get("thinkingLevel")
    level = None if given == "THINKING_LEVEL_UNSPECIFIED" else effort_level(given)
    if level is None and (budget := thinking.get("thinkingBudget")) is not None:
        level = "off" if budget == 0 else "on"
    return RequestOptions(
        thinking=level,
        max_tokens=count(config.get("maxOutputTokens")),
        choices=count(config.get("candidateCount")) or 1,
        has_tools=filled(fields, "tools"),
        structured_output=config.get("responseMimeType") not in (None, "text/plain")
        or bool(config.get("responseSchema") or config.get("responseJsonSchema")),
    )


def _error_body(problem: Problem) -> Json:
    fallback = "INVALID_ARGUMENT" if problem.status < 500 else "UNAVAILABLE"
    return {
        "error": {
            "code": problem.status,
            "message": problem.message,
            "status": _STATUS_NAMES.get(problem.status, fallback),
            "reason": problem.code,
            "request_id": problem.request_id,
            **(problem.details or {}),
        }
    }


def _reason(value: Any, by_number: dict[int, str]) -> str | None:
    if type(value) is int:
        return by_number.get(value, "OTHER") if value else None
    return None if value == "FINISH_REASON_UNSPECIFIED" else word(value)


def _token_in(part: Json) -> Event:
    if part.get("functionCall") or part.get("executableCode"):
        return Event.TOOL_CALL
    if part.get("text") or part.get("inlineData"):
        return Event.SUMMARY if part.get("thought") else Event.TEXT
    ran_tool = part.get("codeExecutionResult") or part.get("toolCall") or part.get("toolResponse")
    return Event.UNSEEN_WORK if ran_tool else Event.OTHER


class GeminiReader(Reader):
    def _read_event(self, event: Json) -> Event:
        if self.response_id is None:
            self._identify(event.get("responseId"), event.get("modelVersion"))
        kind = Event.OTHER
        for candidate in mappings(event.get("candidates")):
            for part in mappings(mapping(candidate.get("content")).get("parts")):
                kind = max(kind, _token_in(part))
            reason = _reason(candidate.get("finishReason"), _FINISH_REASONS)
            self._see_choice(candidate.get("index"), reason)
        feedback = mapping(event.get("promptFeedback"))
        if feedback and (blocked := _reason(feedback.get("blockReason"), _BLOCK_REASONS)):
            self.finish_reason, self.finished = blocked, True
        usage = mapping(event.get("usageMetadata"))
        if (prompt := count(usage.get("promptTokenCount"))) is not None:
            answer = count(usage.get("candidatesTokenCount"))
            self.input_tokens = prompt + (count(usage.get("toolUsePromptTokenCount")) or 0)
            self.cached_tokens = count(usage.get("cachedContentTokenCount", self.cached_tokens))
            self.reasoning_tokens = count(usage.get("thoughtsTokenCount"))
            if answer is not None or self.reasoning_tokens is not None:
                self.output_tokens = (answer or 0) + (self.reasoning_tokens or 0)
        # Google's JSON leaves out a count of zero. Until the end, it may be yet to come.
        if self.finished and self.input_tokens is not None:
            self.cached_tokens = self.cached_tokens or 0
            self.output_tokens = self.output_tokens or 0
        return kind

    def _read_excerpt(self, fields: Json) -> None:
        self._read_event({**fields, "candidates": [{"finishReason": fields.get("finishReason")}]})


GEMINI = Dialect(
    "gemini",
    "generate_content",
    _read_request,
    GeminiReader,
    _error_body,
    reads_unterminated_event=True,
)
