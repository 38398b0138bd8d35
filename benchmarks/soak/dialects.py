"""A request and its answer in each dialect, as bytes."""

import json
from typing import NamedTuple

DONE = b"data: [DONE]\n\n"
STREAMED = ("chat", "completions", "responses", "anthropic", "gemini")
ALL = (*STREAMED, "embeddings")
_PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "embeddings": "/v1/embeddings",
}
_INPUT_TOKENS = 90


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


def path(dialect, model, stream):
    action = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return _PATHS.get(dialect) or f"/v1beta/models/{model}:{action}"


def request(dialect, model, stream, system, question):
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


def streamed(dialect, answer_id, words, with_usage):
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


def unstreamed(dialect, answer_id, words):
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


def error(status, message):
    return {"error": {"code": status, "message": message, "type": "replica_error"}}


def error_event(dialect, message):
    body = error(500, message)
    return _typed("error", **body) if dialect in ("responses", "anthropic") else _event(body)
