"""The errors an engine gives, in vLLM's words where vLLM has them."""

from tailgate.sim.request import ApiError

BUSY = ApiError(
    503,
    "Service Unavailable",
    "The engine is currently busy and cannot accept new requests. "
    "Please try again later or on a different instance.",
)
CORE_DIED = ApiError(
    500,
    "InternalServerError",
    "EngineCore encountered an issue. See stack trace (above) for the root cause.",
    in_stream=True,
)


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "BadRequestError", message, param)


def unknown_model(asked: str, served: str) -> ApiError:
    message = f"The model `{asked}` does not exist. Valid aliases: {served}."
    return ApiError(404, "NotFoundError", message, "model")


def unknown_rank(rank: int, ranks: int) -> ApiError:
    message = f"data_parallel_rank {rank} is out of range [0, {ranks})."
    return ApiError(400, "BadRequestError", message, in_stream=True)


def too_long(prompt_tokens: int, output_tokens: int, limit: int) -> ApiError:
    return bad_request(
        f"This model's maximum context length is {limit} tokens. However, you requested "
        f"{output_tokens} output tokens and your prompt contains {prompt_tokens} input tokens. "
        "Please reduce the length of the input prompt or the number of requested output tokens.",
        "input_tokens",
    )


def injected(status: int, retry_after_s: float | None) -> ApiError:
    kind = {429: "rate_limit_error", 529: "overloaded_error"}.get(status, "api_error")
    return ApiError(status, kind, f"Simulated {status} answer.", retry_after_s=retry_after_s)
