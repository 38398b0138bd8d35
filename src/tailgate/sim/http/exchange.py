"""One inference call: an engine request per choice, and the answer written as it is generated."""

from functools import partial
from math import ceil

import msgspec

from tailgate.sim.answers import Answer, word
from tailgate.sim.engine import Engine
from tailgate.sim.http import bodies
from tailgate.sim.http.bodies import Json
from tailgate.sim.http.connection import Connection, Headers
from tailgate.sim.http.params import ChatParams, Params, StreamOptions
from tailgate.sim.prompt import Prompt
from tailgate.sim.provider import Provider
from tailgate.sim.request import ApiError, Request

EVENT_STREAM = ("content-type", "text/event-stream; charset=utf-8")


def respond_json(connection: Connection, status: int, body: Json, headers: Headers) -> None:
    headers = [("content-type", "application/json"), *headers]
    connection.respond(status, headers, msgspec.json.encode(body))


def respond_error(connection: Connection, error: ApiError, headers: Headers) -> None:
    if error.retry_after_s is not None:
        headers = [*headers, ("retry-after", str(ceil(error.retry_after_s)))]
    respond_json(connection, error.status, bodies.error_body(error), headers)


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
            data = self._chunk(bodies.role_choice(index), 0) + data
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
            return bodies.chat_delta(index, {field: text} if text else {}, finish_reason)
        return bodies.completion_choice(index, text, finish_reason)

    def _chunk(self, choice: Json, tokens_so_far: int) -> bytes:
        body = self._envelope | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            body["usage"] = bodies.usage(self.requests[0].prompt.tokens, tokens_so_far)
        return bodies.event(body)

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
            error = bodies.event(bodies.error_body(request.error))
            self._connection.end_stream(error + bodies.DONE)
        else:
            respond_error(self._connection, request.error, self._headers)

    def _succeed(self) -> None:
        if not self._stream:
            respond_json(self._connection, 200, self._summary(self._whole_choices()), self._headers)
            return
        usage = bodies.event(self._summary([])) if self._options.include_usage else b""
        self._connection.end_stream(self._last_events + usage + bodies.DONE)

    def _whole_choices(self) -> list[Json]:
        return [
            bodies.chat_choice(index, answer, self._show_reasoning)
            if self._chat
            else bodies.completion_choice(
                index, bodies.text(0, answer.text_tokens), answer.finish_reason
            )
            for index, answer in enumerate(self._answers)
        ]

    def _summary(self, choices: list[Json]) -> Json:
        config, first = self._engine.config, self.requests[0]
        usage = bodies.usage(first.prompt.tokens, sum(answer.tokens for answer in self._answers))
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
            "system_fingerprint": "fp_sim" if self._at_provider else bodies.FINGERPRINT,
        }
        if config.per_request_metrics and len(self.requests) == 1:
            body["metrics"] = bodies.request_metrics(first)
        return body
