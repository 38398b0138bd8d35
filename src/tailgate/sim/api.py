"""The two dialects that the simulator speaks: vLLM's and OpenAI's, then Anthropic's.

Each has the request fields that matter here, and an exchange that writes the answer as the engine
generates it, with the fields and the order of the real server. Other request fields are ignored.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil
from typing import Annotated, Any, Literal, Protocol

import msgspec

from tailgate.sim.engine import Engine, Provider
from tailgate.sim.request import (
    BYTES_PER_TOKEN,
    Answer,
    ApiError,
    Block,
    MarkedPrompt,
    Prompt,
    Request,
    word,
)

VLLM_VERSION = "0.32.0"
_DONE = b"data: [DONE]\n\n"
_EVENT_STREAM = ("content-type", "text/event-stream; charset=utf-8")
_SIGNATURE = "c2ltdWxhdGVk"  # Anthropic's SDK wants one on each thinking block.
_ANTHROPIC_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}

Json = dict[str, Any]
Headers = Iterable[tuple[str, str]]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Response(Protocol):
    """Where an answer goes: either whole, or as a stream."""

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None: ...
    def start_stream(self, headers: Headers) -> None: ...
    def send(self, data: bytes) -> None: ...
    def end_stream(self, data: bytes) -> None: ...
    def abort(self) -> None: ...


def respond_json(response: Response, status: int, body: Json, headers: Headers) -> None:
    headers = [("content-type", "application/json"), *headers]
    response.respond(status, headers, msgspec.json.encode(body))


def error_body(error: ApiError) -> Json:
    fields = {"message": error.message, "type": error.kind, "param": error.param}
    return {"error": fields | {"code": error.status}}


def anthropic_error_body(error: ApiError) -> Json:
    kind = _ANTHROPIC_ERROR_TYPES.get(error.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def respond_error(
    response: Response,
    error: ApiError,
    headers: Headers,
    body_of: Callable[[ApiError], Json] = error_body,
) -> None:
    if error.retry_after_s is not None:
        headers = [*headers, ("retry-after", str(ceil(error.retry_after_s)))]
    respond_json(response, error.status, body_of(error), headers)


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def _answer_text(start: int, end: int) -> str:
    return "".join(map(word, range(start, end)))


def _render_part(part: Json) -> bytes:
    text = part.get("text")
    return text.encode() if isinstance(text, str) else msgspec.json.encode(part)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Params(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    max_tokens: _Positive | None = None
    min_tokens: _Count | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None


class CompletionParams(Params, kw_only=True):
    prompt: str | list[_TokenId | str]
    max_tokens: _Positive | None = 16

    def render(self) -> bytes:
        match self.prompt:
            case str(text) | [str(text)]:
                return text.encode()
            case parts if all(isinstance(part, int) for part in parts):
                return b"".join(int(part).to_bytes(BYTES_PER_TOKEN) for part in parts)
        raise ValueError("The simulator takes one prompt per request.")


class Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None

    def render(self) -> bytes:
        if isinstance(self.content, list):
            content = b"".join(_render_part(part) for part in self.content)
        else:
            content = (self.content or "").encode()
        calls = msgspec.json.encode(self.tool_calls) if self.tool_calls else b""
        return b"<%b>%b%b\n" % (self.role.encode(), content, calls)


class ChatParams(Params, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    tools: list[Any] | None = None
    max_completion_tokens: _Positive | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: _Count | None = None
    include_reasoning: bool | None = None

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def render(self) -> bytes:
        """The chat template: tools, then messages in order."""
        tools = msgspec.json.encode(self.tools) if self.tools else b""
        return tools + b"".join(message.render() for message in self.messages)

    def effort(self, thinks_by_default: bool) -> str | None:
        """None when the model will not reason."""
        asked = self.reasoning_effort
        thinking = (self.chat_template_kwargs or {}).get("enable_thinking")
        if thinking is None:
            thinking = thinks_by_default if asked is None else asked != "none"
        return (asked or "medium") if thinking else None


class Exchange:
    """One chat or completions call, with an engine request for each choice."""

    def __init__(
        self,
        engine: Engine,
        response: Response,
        params: Params,
        request_id: str,
        headers: Headers,
    ) -> None:
        self.requests: list[Request] = []
        self._engine = engine
        self._response = response
        self._headers = headers
        self._stream = bool(params.stream)
        self._options = params.stream_options or StreamOptions()
        self._chat = isinstance(params, ChatParams)
        self._at_provider = isinstance(engine, Provider)
        hidden = self._at_provider or getattr(params, "include_reasoning", None) is False
        self._show_reasoning = not hidden
        self._answers: list[Answer] = []
        self._sent: list[int] = []
        self._finished = 0
        self._over = False
        self._last_events = b""  # Held for an instant, to leave in one write with the ending.
        self._events: dict[tuple[int, str, str], bytes] = {}
        chat_object = "chat.completion.chunk" if self._stream else "chat.completion"
        self._envelope: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(engine.clock.epoch + engine.clock.now),
            "model": engine.config.model,
        }

    def start(self, prompt: Prompt, answers: list[Answer], rank: int | None) -> None:
        self._answers = answers
        self._sent = [0] * len(answers)
        for index, answer in enumerate(answers):
            request = Request(
                prompt,
                answer.tokens,
                rank,
                answer.finish_reason,
                on_tokens=partial(self._send_tokens, index) if self._stream else None,
                on_finish=self._choice_finished,
            )
            self.requests.append(self._engine.submit(request))
            if request.error and not request.error.in_stream:
                self.cancel()
                respond_error(self._response, request.error, self._headers)
                return
        if self._stream:
            self._response.start_stream([_EVENT_STREAM, *self._headers])

    def cancel(self) -> None:
        self._over = True
        for request in self.requests:
            self._engine.cancel(request)
            # Requests are kept for their truth, and must not keep this exchange alive.
            request.on_tokens = request.on_finish = None

    def _send_tokens(self, index: int, request: Request, count: int) -> None:
        start = self._sent[index]
        end = self._sent[index] = start + count
        data = self._token_event(index, start)
        if count > 1:
            data += b"".join(self._token_event(index, each) for each in range(start + 1, end))
        if start == 0:
            if self._chat:
                role = {"role": "assistant", "content": ""}
                opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
                data = self._chunk(opening, 0) + data
            request.truth.first_token_late_s = self._engine.clock.late_s
        if end == request.output_tokens:
            request.truth.last_token_late_s = self._engine.clock.late_s
        if end == request.output_tokens and len(self.requests) == 1:
            self._last_events = data
        elif data:
            self._response.send(data)

    def _token_event(self, index: int, position: int) -> bytes:
        answer = self._answers[index]
        field = "reasoning" if position < answer.reasoning_tokens else "content"
        hidden = field == "reasoning" and not self._show_reasoning
        text = "" if hidden or position >= answer.text_tokens else word(position)
        if position + 1 == answer.tokens:
            return self._chunk(self._choice(index, field, text, answer.finish_reason), position + 1)
        if hidden:
            return b""
        # The vocabulary is tiny, so nearly every event has been encoded before.
        data = self._events.get((index, field, text))
        if data is None or self._options.continuous_usage_stats:
            data = self._chunk(self._choice(index, field, text, None), position + 1)
            self._events[index, field, text] = data
        return data

    def _choice(self, index: int, field: str, text: str, finish_reason: str | None) -> Json:
        if not self._chat:
            return _completion_choice(index, text, finish_reason)
        delta = {field: text} if text else {}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return choice | ({"stop_reason": None} if finish_reason else {}) | {"token_ids": None}

    def _chunk(self, choice: Json, tokens_so_far: int) -> bytes:
        body = self._envelope | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            body["usage"] = _usage_counts(self.requests[0].prompt.tokens, tokens_so_far)
        return _event(body)

    def _choice_finished(self, request: Request) -> None:
        self._finished += 1
        if self._over or (request.outcome == "ok" and self._finished < len(self.requests)):
            return
        self.cancel()
        if request.outcome == "ok":
            self._succeed()
        elif request.error is None:
            self._response.abort()
        elif self._stream:
            error = _event(error_body(request.error))
            self._response.end_stream(error + _DONE)
        else:
            respond_error(self._response, request.error, self._headers)

    def _succeed(self) -> None:
        if not self._stream:
            respond_json(self._response, 200, self._summary(self._whole_choices()), self._headers)
            return
        usage = _event(self._summary([])) if self._options.include_usage else b""
        self._response.end_stream(self._last_events + usage + _DONE)

    def _whole_choices(self) -> list[Json]:
        return [
            _chat_choice(index, answer, self._show_reasoning)
            if self._chat
            else _completion_choice(
                index, _answer_text(0, answer.text_tokens), answer.finish_reason
            )
            for index, answer in enumerate(self._answers)
        ]

    def _summary(self, choices: list[Json]) -> Json:
        config, first = self._engine.config, self.requests[0]
        usage = _usage_counts(first.prompt.tokens, sum(answer.tokens for answer in self._answers))
        if config.prompt_tokens_details:
            details = usage["prompt_tokens_details"] = {"cached_tokens": first.truth.cached_tokens}
            if not self._at_provider:
                details["created_cache_tokens"] = first.truth.cache_write_tokens
        if reasoning_tokens := sum(answer.reasoning_tokens for answer in self._answers):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        body = self._envelope | {
            "choices": choices,
            "usage": usage,
            "system_fingerprint": "fp_sim" if self._at_provider else f"vllm-{VLLM_VERSION}-sim",
        }
        if config.per_request_metrics and len(self.requests) == 1:
            body["metrics"] = _request_metrics(first)
        return body


def _chat_choice(index: int, answer: Answer, show_reasoning: bool) -> Json:
    message = {
        "role": "assistant",
        "content": _answer_text(answer.reasoning_tokens, answer.text_tokens) or None,
        "refusal": None,
        "annotations": None,
        "audio": None,
        "function_call": None,
        "reasoning": _answer_text(0, answer.reasoning_tokens if show_reasoning else 0) or None,
    }
    return {
        "index": index,
        "message": message,
        "logprobs": None,
        "finish_reason": answer.finish_reason,
        "stop_reason": None,
        "token_ids": None,
    }


def _completion_choice(index: int, content: str, finish_reason: str | None) -> Json:
    return {
        "index": index,
        "text": content,
        "logprobs": None,
        "finish_reason": finish_reason,
        "stop_reason": None,
        "prompt_token_ids": None,
        "token_ids": None,
    }


def _usage_counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }


def _request_metrics(request: Request) -> Json:
    """vLLM's first-token time leaves out the queue, and its rate includes prefill."""
    truth, tokens = request.truth, request.output_tokens
    prefill_s, decode_s = truth.prefill_s or 0.0, truth.decode_s or 0.0
    return {
        "time_to_first_token_ms": prefill_s * 1e3,
        "generation_time_ms": decode_s * 1e3,
        "queue_time_ms": (truth.queue_s or 0.0) * 1e3,
        "mean_itl_ms": decode_s * 1e3 / (tokens - 1) if tokens > 1 else None,
        "tokens_per_second": tokens / (prefill_s + decode_s) if prefill_s + decode_s else None,
    }


class _CacheControl(msgspec.Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class _Thinking(msgspec.Struct):
    type: str
    budget_tokens: _Count | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: str | list[Json]


class MessagesParams(msgspec.Struct, kw_only=True):
    model: str
    max_tokens: _Positive
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    thinking: _Thinking | None = None
    cache_control: _CacheControl | None = None
    stream: bool | None = None

    def prompt(self) -> MarkedPrompt:
        blocks = [*_blocks(self.tools or []), *_blocks(self.system or [])]
        settings = msgspec.json.encode([self.tool_choice, self.thinking])
        for message in self.messages:
            blocks += _blocks(message.content, b"<%b>" % message.role.encode(), settings)
        if self.cache_control and blocks:
            blocks[-1] = blocks[-1]._replace(ttl=self.cache_control.ttl)
        return MarkedPrompt.from_blocks(blocks)


def _blocks(content: str | list[Json], role: bytes = b"", settings: bytes = b"") -> Iterator[Block]:
    for block in [{"text": content}] if isinstance(content, str) else content:
        mark = msgspec.convert(block.pop("cache_control", None), _CacheControl | None)
        yield Block(role + _render_part(block), mark.ttl if mark else None, settings)
        role = b""


class MessagesExchange:
    """One call of Anthropic's /v1/messages."""

    def __init__(
        self, engine: Engine, response: Response, answer: Answer, name: str, headers: Headers
    ) -> None:
        self._engine = engine
        self._response = response
        self._answer = answer
        self._id = f"msg_{name}"
        self._headers = headers
        self._stop_reason = "max_tokens" if answer.finish_reason == "length" else "end_turn"
        self._sent = 0

    def start(self, prompt: MarkedPrompt, stream: bool) -> Request:
        answer = self._answer
        request = Request(prompt, answer.tokens, None, answer.finish_reason)
        request.on_tokens = self._send_tokens if stream else None
        request.on_finish = self._finish
        return self._engine.submit(request)

    def _send_tokens(self, request: Request, count: int) -> None:
        data = b""
        if not self._sent:
            self._response.start_stream([_EVENT_STREAM, *self._headers])
            data = _named_event("message_start", message=self._message(request, [], None, 1))
        first, self._sent = self._sent, self._sent + count
        if data := data + b"".join(map(self._token_events, range(first, self._sent))):
            self._response.send(data)

    def _token_events(self, position: int) -> bytes:
        thoughts, end = self._answer.reasoning_tokens, self._answer.text_tokens
        if position >= end:
            return b""
        kind, index = ("thinking", 0) if position < thoughts else ("text", int(thoughts > 0))
        delta = {"type": f"{kind}_delta", kind: word(position)}
        data = _named_event("content_block_delta", index=index, delta=delta)
        if position in (0, thoughts):
            block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            data = _named_event("content_block_start", index=index, content_block=block) + data
        if position + 1 == thoughts:
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            data += _named_event("content_block_delta", index=index, delta=signed)
        if position + 1 in (thoughts, end):
            data += _named_event("content_block_stop", index=index)
        return data

    def _finish(self, request: Request) -> None:
        # Requests are kept for their truth, and must not keep this exchange alive.
        request.on_tokens = request.on_finish = None
        response, tokens = self._response, self._answer.tokens
        if request.outcome == "ok" and self._sent:
            delta = {"stop_reason": self._stop_reason, "stop_sequence": None}
            ending = _named_event("message_delta", delta=delta, usage={"output_tokens": tokens})
            response.end_stream(ending + _named_event("message_stop"))
        elif request.outcome == "ok":
            message = self._message(request, self._content(), self._stop_reason, tokens)
            respond_json(response, 200, message, self._headers)
        elif request.error is None:
            response.abort()
        elif self._sent:
            response.end_stream(
                _named_event("error", error=anthropic_error_body(request.error)["error"])
            )
        else:
            respond_error(response, request.error, self._headers, anthropic_error_body)

    def _content(self) -> list[Json]:
        thoughts, content = self._answer.reasoning_tokens, []
        if thinking := _answer_text(0, thoughts):
            content.append({"type": "thinking", "thinking": thinking, "signature": _SIGNATURE})
        if text := _answer_text(thoughts, self._answer.text_tokens):
            content.append({"type": "text", "text": text})
        return content

    def _message(
        self, request: Request, content: list[Json], stop_reason: str | None, tokens: int
    ) -> Json:
        truth = request.truth
        written, long = truth.cache_write_tokens, truth.long_cache_write_tokens
        usage = {
            "input_tokens": request.prompt.tokens - truth.cached_tokens - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": truth.cached_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written - long,
                "ephemeral_1h_input_tokens": long,
            },
            "output_tokens": tokens,
        }
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._engine.config.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }


def _named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _event({"type": kind} | fields))
