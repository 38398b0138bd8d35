"""OpenAI chat completions."""

from tailgate.wire import openai
from tailgate.wire.dialect import Dialect
from tailgate.wire.reader import Event
from tailgate.wire.values import Json, mapping, mappings


class ChatReader(openai.ChoicesReader):
    def _token_in(self, choice: Json) -> Event:
        delta = choice.get("delta")
        if type(delta) is not dict:
            return Event.OTHER
        if delta.get("content") or delta.get("refusal") or delta.get("audio"):
            return Event.TEXT
        if delta.get("reasoning") or delta.get("reasoning_content"):
            return Event.REASONING
        if not (delta.get("tool_calls") or delta.get("function_call")):
            return Event.OTHER
        functions = [mapping(delta.get("function_call"))]
        for call in mappings(delta.get("tool_calls")):
            functions.append(mapping(call.get("function") or call.get("custom")))
        if any(f.get("name") or f.get("arguments") or f.get("input") for f in functions):
            return Event.TOOL_CALL
        return Event.OTHER


CHAT = Dialect(
    "chat", "chat", openai.read_request, ChatReader, openai.error_body, usage_on_request=True
)
