"""What a response says about itself, gathered event by event."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any

from tailgate.wire.excerpt import Excerpt
from tailgate.wire.framing import END_MARKER
from tailgate.wire.request import Asked
from tailgate.wire.values import Json, count, identifier, load, mapping, milliseconds, text

_MOST_CHOICES = 65_536
_STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "too_many_requests": 429,  # Azure
    "no_capacity": 429,  # Azure
    "internal_error": 500,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class Event(IntEnum):
    """What an event means for timing. From REASONING on, it carries a token."""

    OTHER = 0
    USAGE_ONLY = 1
    UNSEEN_WORK = 2  # the model is thinking or running a tool out of the client's sight
    REASONING = 3
    SUMMARY = 4  # a digest of reasoning, written well after the tokens it stands for
    TOOL_CALL = 5
    TEXT = 6


class Reader(ABC):
    """One per response. Token counts follow the Record: input includes cached, and so on."""

    def __init__(self, asked: Asked) -> None:
        self.asked = asked
        self.response_id: str | None = None
        self.model: str | None = None
        self.finish_reason: str | None = None
        self.finished = False  # every choice has its finish reason
        self.terminal = False  # the dialect's last event has come
        self.failed = False
        self.error_status: int | None = None
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.cache_write_tokens: int | None = None
        self.output_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.queue_ms: float | None = None
        self.prefill_ms: float | None = None
        self._choices_seen = {0}
        self._choices_finished: set[int] = set()

    def read_event(self, payload: bytes | Excerpt) -> Event:
        if isinstance(payload, Excerpt):
            self._read_excerpt(fields := payload.fields())
            name = fields.get("type", "")
            self.failed |= name == "error"
            repeats = name.startswith("response.") and not name.endswith((".delta", "_image"))
            return Event.OTHER if repeats or self.failed else Event.TEXT
        if payload.startswith(END_MARKER):
            self.terminal = True
            # vLLM 0.32 leaves out the finish reason of a request that it aborts in its queue.
            if self.output_tokens == 0 and self.finish_reason is None:
                self._abort()
            return Event.OTHER
        event = load(payload)
        if type(event) is not dict:
            return Event.OTHER
        if event.get("error"):
            self._fail(event["error"])
            return Event.OTHER
        return self._read_event(event)

    def read_body(self, body: bytes | Excerpt) -> None:
        """A response that was not streamed."""
        if isinstance(body, Excerpt):
            self._read_excerpt(body.fields())
            return
        document = mapping(load(body))
        if document.get("error"):
            self._fail(document["error"])
        self._read_document(document)

    @abstractmethod
    def _read_event(self, event: Json) -> Event: ...

    def _read_document(self, document: Json) -> None:
        self._read_event(document)

    @abstractmethod
    def _read_excerpt(self, fields: Json) -> None: ...

    def _identify(self, response_id: Any, model: Any) -> None:
        self.response_id = self.response_id or identifier(response_id)
        self.model = self.model or text(model)

    def _see_choice(self, index: Any, finish_reason: str | None) -> None:
        choice = min(count(index) or 0, _MOST_CHOICES)
        self._choices_seen.add(choice)
        if finish_reason:
            self.finish_reason = finish_reason
            self._choices_finished.add(choice)
        expected = max(len(self._choices_seen), self.asked.choices or 1)
        self.finished = len(self._choices_finished) >= expected

    @property
    def choices_seen(self) -> int:
        return len(self._choices_seen)

    def _read_engine_times(self, holder: Json) -> None:
        if metrics := mapping(holder.get("metrics")):  # vLLM; its first token excludes the queue
            self.queue_ms = milliseconds(metrics.get("queue_time_ms"))
            self.prefill_ms = milliseconds(metrics.get("time_to_first_token_ms"))
        elif timings := mapping(holder.get("timings")):  # llama.cpp
            self.prefill_ms = milliseconds(timings.get("prompt_ms"))

    def _abort(self) -> None:
        """The engine gave the request up, as it does when it is paused or stopped."""
        self.failed = True
        self.error_status = self.error_status or 503

    def _fail(self, error: Any) -> None:
        self.failed = True
        for key in ("code", "type"):
            value = mapping(error).get(key)
            status = _STATUS_OF_ERROR.get(value) if type(value) is str else count(value)
            if status is not None and 400 <= status <= 599:
                self.error_status = status
                return
