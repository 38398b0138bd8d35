"""A request that was written for one model, in the form that its fallback takes."""

import msgspec

from tailgate.wire.openai_models import refuses_max_tokens
from tailgate.wire.request import Fields

# These only tune an answer. What shapes it (`stop`, a grammar) stays, even if it is refused.
_SAMPLING = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "chat_template_kwargs", "cache_salt", "priority"),
)


def fitted_to(model: str, fields: Fields) -> Fields:
    """OpenAI's reasoning models answer 400 to sampling options and to `max_tokens`."""
    if not refuses_max_tokens(model):
        return fields
    fitted = {name: value for name, value in fields.items() if name not in _SAMPLING}
    if (limit := fitted.pop("max_tokens", None)) is not None:
        fitted.setdefault("max_completion_tokens", limit)
    return fitted | {"model": msgspec.Raw(msgspec.json.encode(model))}
