"""Small streams in each dialect."""

import json

DONE = b"data: [DONE]\n\n"
CHAT = "/v1/chat/completions"


def sse(data, name=None):
    prefix = f"event: {name}\n" if name else ""
    return f"{prefix}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def typed(name, **fields):
    return sse({"type": name, **fields}, name)


def chunk(finish=None, index=0, usage=None, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    event = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return sse(event | {"choices": [choice]} | ({"usage": usage} if usage else {}))


def token(text="hi"):
    return chunk(content=text)


def usage(prompt=10, output=3, **more):
    counts = {"prompt_tokens": prompt, "completion_tokens": output, **more}
    return sse({"id": "chatcmpl-1", "choices": [], "usage": counts})


def chat_stream(tokens=3):
    return [*(token() for _ in range(tokens)), chunk("stop"), usage(output=tokens), DONE]


def chat_body(stream=True, **fields):
    messages = [{"role": "user", "content": "hello"}]
    return {"model": "m", "messages": messages, "stream": stream, **fields}


def completion(text="hi"):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
    }
    counts = {"prompt_tokens": 10, "completion_tokens": 3}
    return {"id": "chatcmpl-1", "model": "m", "choices": [choice], "usage": counts}


def anthropic_start(**counts):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    counts = {"input_tokens": 10, "output_tokens": 1, **counts}
    return typed("message_start", message=message | {"usage": counts})


def anthropic_block(kind):
    return typed("content_block_start", index=0, content_block={"type": kind, "text": ""})


def anthropic_delta(kind="text_delta", **delta):
    return typed("content_block_delta", index=0, delta={"type": kind, **delta})


def anthropic_end(output=3):
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": output}}
    return typed("message_delta", **ending) + typed("message_stop")


def gemini(*parts, finish=None, **counts):
    candidate = {"content": {"role": "model", "parts": list(parts)}}
    candidate |= {"finishReason": finish} if finish else {}
    return {"candidates": [candidate], "responseId": "g1", "usageMetadata": counts}
