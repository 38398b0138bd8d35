"""What each request and its answer are, in every dialect, from the seed and its number alone.

The client and the replica both work this out, so each can check every byte that it gets.
"""

import json
import random
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

MODEL, NARROW_MODEL, UNREACHABLE_MODEL = "main", "narrow", "unreachable"
_SYSTEMS = [f"You work in {team}. Answer from the file. " * 8 for team in ("loans", "cards", "tax")]
# The gateway remembers 100,000 IDs of Responses, which would take the whole run to fill.
_ANSWER_IDS = 4000
DONE = b"data: [DONE]\n\n"
STREAMED_DIALECTS = ("chat", "completions", "responses", "anthropic", "gemini")
DIALECTS = (*STREAMED_DIALECTS, "embeddings")
_PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "embeddings": "/v1/embeddings",
}
_INPUT_TOKENS = 90


@dataclass(frozen=True)
class Kind:
    name: str
    per_deck: int
    sees: str  # what its client sees, unless a replica is made to fail: see `clients.Seen`
    replica: str = "answers"
    client: str = "reads"
    stream: bool = True
    model: str | None = MODEL
    status: int = 200
    tokens: int | None = None
    pace_s: float = 0.003
    padding: int = 0  # of each token


def _leaves(phase, replica, **more):
    return Kind(f"leaves_{phase}", 3, "left", replica, f"leaves_{phase}", **more)


_LARGE = {"tokens": 64, "padding": 12_000}  # more than the sockets on the way hold
KINDS = (
    Kind("stream", 300, "whole"),
    Kind("unstreamed", 130, "whole", stream=False),
    Kind("long_stream", 8, "whole", tokens=30, pace_s=0.03),
    Kind("large_upload", 1, "whole", client="uploads_much"),
    Kind("reads_slowly", 1, "whole", client="reads_slowly", **_LARGE),
    Kind("stops_reading", 1, "broken", client="stops_reading", **_LARGE),
    Kind("stops_uploading", 1, "gateway_error", client="stops_uploading"),
    _leaves("in_head", "answers"),
    _leaves("in_upload", "answers"),
    _leaves("connecting", "answers", model=UNREACHABLE_MODEL),
    _leaves("before_head", "hangs_before_head"),
    _leaves("unstreamed", "hangs_before_head", stream=False),
    _leaves("before_token", "hangs_before_token"),
    _leaves("mid_stream", "hangs_mid_stream"),
    _leaves("after_finish", "hangs_after_finish"),
    Kind("reset_mid_stream", 4, "broken", "resets"),
    Kind("reset_mid_body", 2, "broken", "resets", stream=False),
    Kind("ends_early", 4, "broken", "ends_early"),
    Kind("error_event", 3, "replica_error", "sends_error_event"),
    Kind("never_answers", 1, "gateway_error", "hangs_before_head"),
    Kind("falls_silent", 1, "broken", "hangs_mid_stream"),
    *(Kind(f"status_{n}", 2, "replica_error", "refuses", status=n) for n in (400, 429, 500, 503)),
    Kind("unknown_model", 3, "gateway_error", model=None),
)
# These come together, so that the first holds the pool's one slot while the others queue.
_QUEUEING = (
    Kind("holds_slot", 1, "whole", model=NARROW_MODEL, tokens=10, pace_s=0.02),
    *(_leaves("queued", "hangs_before_head", model=NARROW_MODEL),) * 2,
    Kind("queues", 1, "whole", model=NARROW_MODEL),
)
BY_NAME = {kind.name: kind for kind in (*KINDS, *_QUEUEING)}
DECK_SIZE = sum(kind.per_deck for kind in KINDS) + len(_QUEUEING)


@cache
def _deck(seed):
    kinds = [kind for kind in KINDS for _ in range(kind.per_deck)]
    random.Random(seed).shuffle(kinds)
    return [*kinds, *_QUEUEING]


class Plan:
    def __init__(self, seed, number):
        self.number = number
        self.kind = kind = _deck(seed)[number % DECK_SIZE]
        chance = random.Random(f"{seed}/{number}")
        self.marker = f"{number + 1:012x}{chance.getrandbits(80):020x}"  # also its trace ID
        self.dialect = chance.choice(STREAMED_DIALECTS if kind.stream else DIALECTS)
        self.model = kind.model or f"unknown-{number}"
        self.asks_usage = chance.random() < 0.3
        self.resets = chance.random() < 0.5  # if its client leaves
        self.closes = chance.random() < 0.05  # its connection, afterwards
        self.cut = chance.random()  # where writes split an event
        self._system = chance.choice(_SYSTEMS)
        self._tokens = kind.tokens or chance.randint(2, 9)

    @staticmethod
    def number_in(marker):
        return int(marker[:12], 16) - 1

    @property
    def path(self):
        return _path(self.dialect, self.model, self.kind.stream)

    @cached_property
    def body(self):
        kind = self.kind
        # One prompt for the small pools, whose prefix indexes would take the whole run to fill.
        question = f"What of claim {self.marker}, señor?" if kind.model == MODEL else "Hello"
        question *= 4000 if kind.client == "uploads_much" else 1
        fields = _request(self.dialect, self.model, kind.stream, self._system, question)
        if self.asks_usage and kind.stream and self.dialect in ("chat", "completions"):
            fields["stream_options"] = {"include_usage": True}
        return encode(fields | {"soak": self.marker})

    def parts(self, with_usage):
        """What the replica sends, event by event, before it ends, hangs or resets."""
        kind, answer_id = self.kind, f"answer-{self.number % _ANSWER_IDS}"
        if kind.replica == "refuses":
            return [encode(_error(kind.status, self.marker))]
        words = [f" {self.marker}·{n}{'.' * kind.padding}" for n in range(self._tokens)]
        if not kind.stream:
            return [_unstreamed(self.dialect, answer_id, words)]
        opening, tokens, finish, closing = _streamed(self.dialect, answer_id, words, with_usage)
        match kind.replica:
            case "hangs_before_head":
                return []
            case "hangs_before_token":
                return [opening]
            case "hangs_mid_stream" | "ends_early" | "resets":
                return [opening, *tokens]
            case "sends_error_event":
                return [opening, *tokens, _error_event(self.dialect, self.marker)]
        return [opening, *tokens, finish, closing]

    @cached_property
    def expected(self):
        """The same as the client should get it: without usage that it didn't ask for."""
        return self.parts(self.asks_usage)


class Stream(NamedTuple):
    opening: bytes
    tokens: list[bytes]
    finish: bytes  # once this has arrived, nothing of the answer is missing
    closing: bytes


def encode(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _event(value):
    return b"data: %b\n\n" % encode(value)


def _typed(name, **fields):
    return b"event: %b\n%b" % (name.encode(), _event({"type": name, **fields}))


def _path(dialect, model, stream):
    action = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return _PATHS.get(dialect) or f"/v1beta/models/{model}:{action}"


def _request(dialect, model, stream, system, question):
    user = {"role": "user", "content": question}
    common = {"model": model, "stream": stream}
    match dialect:
        case "chat":
            return common | {"messages": [{"role": "system", "content": system}, user]}
        case "completions":
            return common | {"prompt": system + question}
        case "responses":
            return common | {"instructions": system, "input": question}
        case "anthropic":
            return common | {"system": system, "messages": [user], "max_tokens": 500}
        case "gemini":
            contents = [{"role": "user", "parts": [{"text": question}]}]
            return {"systemInstruction": {"parts": [{"text": system}]}, "contents": contents}
    return {"model": model, "input": question}


def _choice(dialect, text, finish=None, key="delta"):
    said = {"text": text} if dialect == "completions" else {key: {"content": text}}
    return [{"index": 0, **said, "finish_reason": finish}]


def _usage(dialect, count):
    names = {
        "responses": ("input_tokens", "output_tokens"),
        "anthropic": ("input_tokens", "output_tokens"),
        "gemini": ("promptTokenCount", "candidatesTokenCount"),
    }.get(dialect, ("prompt_tokens", "completion_tokens"))
    return dict(zip(names, (_INPUT_TOKENS, count), strict=True))


def _gemini(answer_id, text, count=None):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}}
    if count is None:
        return {"candidates": [candidate], "responseId": answer_id}
    ended = {"candidates": [candidate | {"finishReason": "STOP"}], "responseId": answer_id}
    return ended | {"usageMetadata": _usage("gemini", count)}


def _streamed(dialect, answer_id, words, with_usage):
    usage, named = _usage(dialect, len(words)), {"id": answer_id}
    match dialect:
        case "responses":
            ended = named | {"status": "completed", "usage": usage}
            return Stream(
                _typed("response.created", response=named | {"status": "in_progress"}),
                [_typed("response.output_text.delta", delta=word) for word in words],
                _typed("response.completed", response=ended),
                b"",
            )
        case "anthropic":
            deltas = [{"type": "text_delta", "text": word} for word in words]
            return Stream(
                _typed("message_start", message=named | {"usage": usage}),
                [_typed("content_block_delta", index=0, delta=delta) for delta in deltas],
                _typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
                _typed("message_stop"),
            )
        case "gemini":
            tokens = [_event(_gemini(answer_id, word)) for word in words]
            opening = _event(_gemini(answer_id, ""))
            return Stream(opening, tokens, _event(_gemini(answer_id, "", len(words))), b"")
    return Stream(
        _event(named | {"choices": _choice(dialect, "")}),
        [_event(named | {"choices": _choice(dialect, word)}) for word in words],
        _event(named | {"choices": _choice(dialect, "", "stop")}),
        (_event(named | {"choices": [], "usage": usage}) if with_usage else b"") + DONE,
    )


def _unstreamed(dialect, answer_id, words):
    text, common = "".join(words), {"id": answer_id, "usage": _usage(dialect, len(words))}
    match dialect:
        case "responses":
            output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
            return encode(common | {"status": "completed", "output": output})
        case "anthropic":
            content = [{"type": "text", "text": text}]
            return encode(common | {"content": content, "stop_reason": "end_turn"})
        case "gemini":
            return encode(_gemini(answer_id, text, len(words)))
        case "embeddings":
            return encode(common | {"data": [{"index": 0, "embedding": text}]})
    return encode(common | {"choices": _choice(dialect, text, "stop", "message")})


def _error(status, message):
    return {"error": {"code": status, "message": message, "type": "replica_error"}}


def _error_event(dialect, message):
    body = _error(500, message)
    return _typed("error", **body) if dialect in ("responses", "anthropic") else _event(body)
