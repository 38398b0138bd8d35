"""OpenAI text completions."""

from tailgate.wire import openai
from tailgate.wire.dialect import Dialect
from tailgate.wire.reader import Event
from tailgate.wire.values import Json


class CompletionsReader(openai.ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        return Event.TEXT if choice.get("text") else Event.OTHER


COMPLETIONS = Dialect(
    "completions",
    "text_completion",
    openai.read_request,
    CompletionsReader,
    openai.error_body,
    usage_on_request=True,
)
