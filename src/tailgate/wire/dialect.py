"""What all API dialects have in common.

A `Dialect` reads a request's options from its top-level fields, without decoding the prompt. Its
`Reader` gathers what a response says about itself, event by event.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import msgspec

from tailgate.wire.framing import END_MARKER
from tailgate.wire.json_values import (
    Excerpt,
    Json,
    count,
    identifier,
    load,
    mapping,
    milliseconds,
    text,
)

Fields = dict[str, msgspec.Raw]

MOST_FIELDS = 1024  # a body with more is relayed unread

_decode_fields = msgspec.json.Decoder(Fields).decode
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EMPTY = re.compile(rb"null|false|\[\s*\]|\{\s*\}")
_IMAGE = re.compile(
    rb'"(?:type"\s*:\s*"(?:image_url|input_image|image)"|mime_?[tT]ype"\s*:\s*"image/)'
)
# The model field of a multipart form. .NET leaves its name unquoted.
_FORM_MODEL = re.compile(rb'; ?name="?model"?\r\n(?:[^\r]{1,256}\r\n){0,8}\r\n([^\r]{1,256})\r\n--')
LONGEST_FORM_MODEL = 4096  # the field, with its headers
_LARGEST_SETTING = 256 * 1024  # a larger field is not decoded

_MOST_CHOICES = 65_536
_ABORTED_STATUS = 503
_ERROR_STATUSES = range(400, 600)
# The HTTP status that an error inside a stream stands for, by its code or type.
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


@dataclass(slots=True)
class RequestOptions:
    """The switches of a request that bear on its speed."""

    model: str | None = None
    stream: bool | None = None
    thinking: str | None = None
    max_tokens: int | None = None
    choices: int | None = None
    has_tools: bool | None = None
    structured_output: bool | None = None
    images: int | None = None
    user: str | None = None
    thinking_summarised: bool = False


@dataclass(frozen=True, slots=True)
class Problem:
    """An error of tailgate's own."""

    status: int
    code: str
    message: str
    request_id: str
    details: Json | None = None


class Reader(ABC):
    """Reads one response. Token counts follow the Record: input includes cached, and so on."""

    def __init__(self, options: RequestOptions) -> None:
        self.options = options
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
        expected = max(len(self._choices_seen), self.options.choices or 1)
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
        self.error_status = self.error_status or _ABORTED_STATUS

    def _fail(self, error: Any) -> None:
        self.failed = True
        for key in ("code", "type"):
            value = mapping(error).get(key)
            status = _STATUS_OF_ERROR.get(value) if type(value) is str else count(value)
            if status is not None and status in _ERROR_STATUSES:
                self.error_status = status
                return


@dataclass(frozen=True, slots=True)
class Dialect:
    """One API: how to read its requests and responses, and how to word an error in it."""

    name: str
    operation: str  # as the GenAI semantic conventions name it
    read_request: Callable[[Fields], RequestOptions]
    reader: Callable[[RequestOptions], Reader]
    error_body: Callable[[Problem], Json]
    error_event_name: str | None = None
    usage_on_request: bool = False  # a stream has usage only with stream_options.include_usage
    reads_unterminated_event: bool = False  # its SDK takes a last event with no blank line


def split_fields(body: bytes, lenient: bool = True) -> Fields | None:
    """The top-level fields as views of the body, or None unless it is a JSON object."""
    try:
        fields = _decode_fields(body)
        return fields if len(fields) <= MOST_FIELDS else None
    except (ValueError, RecursionError):
        if not lenient:
            return None
    # Engines take a BOM, NaN, and the half of an emoji that JavaScript leaves when it cuts text.
    try:
        document = json.loads(body.decode("utf-8-sig"))
        if len(document) > MOST_FIELDS:
            return None
        return {name: msgspec.Raw(json.dumps(v).encode()) for name, v in document.items()}
    except (ValueError, RecursionError, AttributeError, TypeError):
        return None


def is_form(body: bytes) -> bool:
    """A multipart upload, such as audio."""
    return body.startswith((b"--", b"\r\n--"))


def model_in_form(body: bytes) -> str | None:
    found = _FORM_MODEL.search(body)
    return found[1].decode(errors="replace") if found else None


def setting(fields: Fields, *names: str) -> Any:
    """The first of these fields that has a value."""
    for name in names:
        raw = fields.get(name)
        if raw is not None and len(raw) <= _LARGEST_SETTING and (value := load(raw)) is not None:
            return value
    return None


def filled(fields: Fields, *names: str) -> bool:
    """Whether any of these fields has a value other than null, false, [] or {}."""
    given = fields.keys() & names
    return bool(given) and not all(_EMPTY.fullmatch(memoryview(fields[name])) for name in given)


def count_images(body: bytes) -> int:
    if b"image" in body and (b'"image' in body or b'_image"' in body):
        return len(_IMAGE.findall(body))
    return 0


def effort_level(effort: Any) -> str | None:
    """`off`, a known level, or `on`: a client's own text never reaches the record."""
    if type(effort) is not str:
        return None
    effort = effort.lower()
    return "off" if effort == "none" else effort if effort in _EFFORTS else "on"
