"""OpenAI embeddings: input tokens and a duration, never a stream."""

from tailgate.wire import openai
from tailgate.wire.dialect import Dialect
from tailgate.wire.reader import Event
from tailgate.wire.request import Asked, Fields, setting
from tailgate.wire.values import Json, text


def _read_request(fields: Fields) -> Asked:
    return Asked(
        model=text(setting(fields, "model")), stream=False, user=text(setting(fields, "user"))
    )


class EmbeddingsReader(openai.ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        return Event.OTHER


EMBEDDINGS = Dialect("embeddings", "embeddings", _read_request, EmbeddingsReader, openai.error_body)
