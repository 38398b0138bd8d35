"""A request as a warm-up sends it: the same prompt, and as little answer as the API allows."""

import json
from typing import Any

from tailgate.wire.openai_models import refuses_max_tokens
from tailgate.wire.values import count, mapping

ANTHROPIC_VERSION = "2023-06-01"

_DROPPED = (
    *("stream", "stream_options", "n", "best_of", "min_tokens", "ignore_eos", "background"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
_LEAST_WITH_REASONING = 16  # OpenAI refuses less


def warming_body(route: str, body: dict[str, Any], default_model: str | None) -> bytes:
    short = {key: value for key, value in body.items() if key not in _DROPPED}
    if not short.get("model") and default_model:
        short["model"] = default_model
    if route.endswith("/responses"):
        short["max_output_tokens"] = _LEAST_WITH_REASONING
    elif "max_completion_tokens" in body or (
        route.endswith("/chat/completions") and refuses_max_tokens(short.get("model"))
    ):
        short["max_completion_tokens"] = _LEAST_WITH_REASONING
    elif not route.endswith("/embeddings"):
        # Anthropic wants room for the thinking budget, and changing that would void the cache.
        short["max_tokens"] = (count(mapping(body.get("thinking")).get("budget_tokens")) or 0) + 1
    return json.dumps(short, separators=(",", ":")).encode()
