"""A small HTTP/1.1 server connection.

Not ASGI, so that a token costs one socket write and no task switch, and so that a crash can
really drop its sockets.

The fields of a chat or completions request that matter here. Others are ignored.

Response bodies and stream events, with the fields and order of vLLM's.

One inference call: an engine request per choice, and the answer written as it is generated.

Anthropic's messages dialect: the request, and the answer written as it is generated.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from http.client import responses
from math import ceil
from typing import Annotated, Any, Literal, cast

import httptools
import msgspec

from tailgate.sim.engine import Engine
from tailgate.sim.provider import Block, MarkedPrompt, Provider
from tailgate.sim.request import BYTES_PER_TOKEN, Answer, ApiError, Prompt, Request, word

Headers = Iterable[tuple[str, str]]

_IDLE_TIMEOUT_S = 5.0  # vLLM's, which a client's connection pool has to cope with.
_MAX_REQUEST_BYTES = 128 * 2**20


@dataclass(slots=True)
class HttpRequest:
    method: str = ""
    target: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    keep_alive: bool = False


class Connection(asyncio.Protocol):
    """Hands requests to `handle` one at a time. It answers with `respond` or a stream."""

    _transport: asyncio.Transport

    def __init__(
        self,
        handle: Callable[[HttpRequest, "Connection"], None],
        on_open: Callable[["Connection"], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.on_abandoned: Callable[[], None] | None = None  # The client left in mid-answer.
        self._handle = handle
        self._on_open = on_open
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._incoming = HttpRequest()
        self._incoming_bytes = 0
        self._received: deque[HttpRequest] = deque()
        self._answering: HttpRequest | None = None
        self._draining = False
        self._idle_timer: asyncio.TimerHandle | None = None

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None:
        self._write(_head(status, [*headers, ("content-length", str(len(body)))]) + body)
        self._finish()

    def start_stream(self, headers: Headers) -> None:
        self._write(_head(200, [*headers, ("transfer-encoding", "chunked")]))

    def send(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        self._finish()

    def close_when_idle(self) -> None:
        self._draining = True
        if self._answering is None and not self._received and not self._incoming_bytes:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self) -> None:
        answered, self._answering, self.on_abandoned = self._answering, None, None
        if self._draining or answered is None or not answered.keep_alive:
            self._transport.close()
        elif self._received:
            self._loop.call_soon(self._answer_next)
        elif not self._incoming_bytes:
            self._idle_timer = self._loop.call_later(_IDLE_TIMEOUT_S, self._transport.close)

    def _answer_next(self) -> None:
        if self._received and self._answering is None and not self._transport.is_closing():
            self._answering = self._received.popleft()
            self._handle(self._answering, self)

    def _refuse(self, status: int) -> None:
        if self._answering is None:
            self.respond(status, [("connection", "close")])
        self._transport.close()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        self._stop_idle_timer()
        self._incoming_bytes += len(data)
        if self._incoming_bytes > _MAX_REQUEST_BYTES:
            self._refuse(413)
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400)
        else:
            self._answer_next()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_idle_timer()
        if self.on_abandoned:
            self.on_abandoned()
        self._on_close(self)

    # Called by httptools.

    def on_url(self, url: bytes) -> None:
        self._incoming.target += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._incoming.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._incoming.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._incoming.body += body

    def on_message_complete(self) -> None:
        self._incoming.method = self._parser.get_method().decode()
        self._incoming.keep_alive = self._parser.should_keep_alive()
        self._received.append(self._incoming)
        self._incoming, self._incoming_bytes = HttpRequest(), 0


def _head(status: int, headers: Headers) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{lines}\r\n".encode("latin-1")


_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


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


def _render_part(part: dict[str, Any]) -> bytes:
    text = part.get("text")
    return text.encode() if isinstance(text, str) else msgspec.json.encode(part)


Json = dict[str, Any]

VLLM_VERSION = "0.32.0"
FINGERPRINT = f"vllm-{VLLM_VERSION}-sim"
DONE = b"data: [DONE]\n\n"


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def error_body(error: ApiError) -> Json:
    fields = {"message": error.message, "type": error.kind, "param": error.param}
    return {"error": fields | {"code": error.status}}


def role_choice(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def chat_delta(index: int, delta: Json, finish_reason: str | None) -> Json:
    choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    if finish_reason:
        choice["stop_reason"] = None
    choice["token_ids"] = None
    return choice


def chat_choice(index: int, answer: Answer, show_reasoning: bool) -> Json:
    message = {
        "role": "assistant",
        "content": answer_text(answer.reasoning_tokens, answer.text_tokens) or None,
        "refusal": None,
        "annotations": None,
        "audio": None,
        "function_call": None,
        "reasoning": answer_text(0, answer.reasoning_tokens if show_reasoning else 0) or None,
    }
    return {
        "index": index,
        "message": message,
        "logprobs": None,
        "finish_reason": answer.finish_reason,
        "stop_reason": None,
        "token_ids": None,
    }


def completion_choice(index: int, content: str, finish_reason: str | None) -> Json:
    return {
        "index": index,
        "text": content,
        "logprobs": None,
        "finish_reason": finish_reason,
        "stop_reason": None,
        "prompt_token_ids": None,
        "token_ids": None,
    }


def answer_text(start: int, end: int) -> str:
    return "".join(map(word, range(start, end)))


def usage_counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }


def request_metrics(request: Request) -> Json:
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


def model_list(model: str, created: int, max_model_len: int) -> Json:
    card = {
        "id": model,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": model,
        "parent": None,
        "max_model_len": max_model_len,
        "permission": [],
    }
    return {"object": "list", "data": [card]}


EVENT_STREAM = ("content-type", "text/event-stream; charset=utf-8")


def respond_json(connection: Connection, status: int, body: Json, headers: Headers) -> None:
    headers = [("content-type", "application/json"), *headers]
    connection.respond(status, headers, msgspec.json.encode(body))


def respond_error(connection: Connection, error: ApiError, headers: Headers) -> None:
    if error.retry_after_s is not None:
        headers = [*headers, ("retry-after", str(ceil(error.retry_after_s)))]
    respond_json(connection, error.status, error_body(error), headers)


class Exchange:
    def __init__(
        self,
        engine: Engine,
        connection: Connection,
        params: Params,
        request_id: str,
        headers: Headers,
    ) -> None:
        self.requests: list[Request] = []
        self._engine = engine
        self._connection = connection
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
                respond_error(self._connection, request.error, self._headers)
                return
        if self._stream:
            self._connection.start_stream([EVENT_STREAM, *self._headers])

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
        if start == 0 and self._chat:
            data = self._chunk(role_choice(index), 0) + data
        if start == 0:
            request.truth.first_token_late_s = self._engine.clock.late_s
        if end == request.output_tokens:
            request.truth.last_token_late_s = self._engine.clock.late_s
        if end == request.output_tokens and len(self.requests) == 1:
            self._last_events = data
        elif data:
            self._connection.send(data)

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
        if self._chat:
            return chat_delta(index, {field: text} if text else {}, finish_reason)
        return completion_choice(index, text, finish_reason)

    def _chunk(self, choice: Json, tokens_so_far: int) -> bytes:
        body = self._envelope | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            body["usage"] = usage_counts(self.requests[0].prompt.tokens, tokens_so_far)
        return event(body)

    def _choice_finished(self, request: Request) -> None:
        self._finished += 1
        if self._over or (request.outcome == "ok" and self._finished < len(self.requests)):
            return
        self.cancel()
        if request.outcome == "ok":
            self._succeed()
        elif request.error is None:
            self._connection.abort()
        elif self._stream:
            error = event(error_body(request.error))
            self._connection.end_stream(error + DONE)
        else:
            respond_error(self._connection, request.error, self._headers)

    def _succeed(self) -> None:
        if not self._stream:
            respond_json(self._connection, 200, self._summary(self._whole_choices()), self._headers)
            return
        usage = event(self._summary([])) if self._options.include_usage else b""
        self._connection.end_stream(self._last_events + usage + DONE)

    def _whole_choices(self) -> list[Json]:
        return [
            chat_choice(index, answer, self._show_reasoning)
            if self._chat
            else completion_choice(index, answer_text(0, answer.text_tokens), answer.finish_reason)
            for index, answer in enumerate(self._answers)
        ]

    def _summary(self, choices: list[Json]) -> Json:
        config, first = self._engine.config, self.requests[0]
        usage = usage_counts(first.prompt.tokens, sum(answer.tokens for answer in self._answers))
        if config.prompt_tokens_details:
            usage["prompt_tokens_details"] = {
                "cached_tokens": first.truth.cached_tokens,
                "created_cache_tokens": first.truth.cache_write_tokens,
            }
            if self._at_provider:
                del usage["prompt_tokens_details"]["created_cache_tokens"]
        if reasoning_tokens := sum(answer.reasoning_tokens for answer in self._answers):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        body = self._envelope | {
            "choices": choices,
            "usage": usage,
            "system_fingerprint": "fp_sim" if self._at_provider else FINGERPRINT,
        }
        if config.per_request_metrics and len(self.requests) == 1:
            body["metrics"] = request_metrics(first)
        return body


_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_SIGNATURE = "c2ltdWxhdGVk"


class _CacheControl(msgspec.Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class _Thinking(msgspec.Struct):
    type: str
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: str | list[Json]


class MessagesParams(msgspec.Struct, kw_only=True):
    model: str
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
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
        text = block.get("text")
        data = text.encode() if isinstance(text, str) else msgspec.json.encode(block)
        yield Block(role + data, mark.ttl if mark else None, settings)
        role = b""


def refuse_message(connection: Connection, error: ApiError, headers: Headers) -> None:
    if error.retry_after_s is not None:
        headers = [*headers, ("retry-after", str(ceil(error.retry_after_s)))]
    respond_json(connection, error.status, _error_body(error), headers)


def _error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind} | fields))


class MessagesExchange:
    def __init__(
        self, engine: Engine, connection: Connection, answer: Answer, name: str, headers: Headers
    ) -> None:
        self._engine = engine
        self._connection = connection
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
            self._connection.start_stream([EVENT_STREAM, *self._headers])
            data = _event("message_start", message=self._message(request, [], None, 1))
        first, self._sent = self._sent, self._sent + count
        if data := data + b"".join(map(self._token_events, range(first, self._sent))):
            self._connection.send(data)

    def _token_events(self, position: int) -> bytes:
        thoughts, end = self._answer.reasoning_tokens, self._answer.text_tokens
        if position >= end:
            return b""
        kind, index = ("thinking", 0) if position < thoughts else ("text", int(thoughts > 0))
        delta = {"type": f"{kind}_delta", kind: word(position)}
        data = _event("content_block_delta", index=index, delta=delta)
        if position in (0, thoughts):
            block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            data = _event("content_block_start", index=index, content_block=block) + data
        if position + 1 == thoughts:
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            data += _event("content_block_delta", index=index, delta=signed)
        if position + 1 in (thoughts, end):
            data += _event("content_block_stop", index=index)
        return data

    def _finish(self, request: Request) -> None:
        # Requests are kept for their truth, and must not keep this exchange alive.
        request.on_tokens = request.on_finish = None
        connection, tokens = self._connection, self._answer.tokens
        if request.outcome == "ok" and self._sent:
            delta = {"stop_reason": self._stop_reason, "stop_sequence": None}
            ending = _event("message_delta", delta=delta, usage={"output_tokens": tokens})
            connection.end_stream(ending + _event("message_stop"))
        elif request.outcome == "ok":
            message = self._message(request, self._content(), self._stop_reason, tokens)
            respond_json(connection, 200, message, self._headers)
        elif request.error is None:
            connection.abort()
        elif self._sent:
            connection.end_stream(_event("error", error=_error_body(request.error)["error"]))
        else:
            refuse_message(connection, request.error, self._headers)

    def _content(self) -> list[Json]:
        thoughts, content = self._answer.reasoning_tokens, []
        if thinking := answer_text(0, thoughts):
            content.append({"type": "thinking", "thinking": thinking, "signature": _SIGNATURE})
        if text := answer_text(thoughts, self._answer.text_tokens):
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
