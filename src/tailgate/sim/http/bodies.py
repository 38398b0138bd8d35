"""Response bodies and stream events, with the fields and order of vLLM's."""

from typing import Any

import msgspec

from tailgate.sim.answers import Answer, word
from tailgate.sim.request import ApiError, Request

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
        "content": text(answer.reasoning_tokens, answer.text_tokens) or None,
        "refusal": None,
        "annotations": None,
        "audio": None,
        "function_call": None,
        "reasoning": text(0, answer.reasoning_tokens if show_reasoning else 0) or None,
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


def text(start: int, end: int) -> str:
    return "".join(map(word, range(start, end)))


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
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
