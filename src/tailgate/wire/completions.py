"""OpenAI text completions."""

import contextlib
import re

import msgspec

from tailgate.wire import openai
from tailgate.wire.dialect import Dialect
from tailgate.wire.reader import Event
from tailgate.wire.request import Asked, Fields
from tailgate.wire.values import Json, count

_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')  # not one prompt of token IDs
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def _read_request(fields: Fields) -> Asked:
    """Each prompt of a list gets its own choices."""
    asked, prompt = openai.read_request(fields), fields.get("prompt")
    if prompt is not None and _SEVERAL_PROMPTS.match(memoryview(prompt)):
        with contextlib.suppress(ValueError, RecursionError):
            asked.choices = count((asked.choices or 1) * len(_decode_list(prompt)))
    return asked


class CompletionsReader(openai.ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        return Event.TEXT if choice.get("text") else Event.OTHER


COMPLETIONS = Dialect(
    "completions",
    "text_completion",
    _read_request,
    CompletionsReader,
    openai.error_body,
    usage_on_request=True,
)
