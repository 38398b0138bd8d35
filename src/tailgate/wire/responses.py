"""OpenAI Responses."""

from tailgate.wire import openai
from tailgate.wire.dialect import Dialect, Problem
from tailgate.wire.reader import Event, Reader
from tailgate.wire.request import Asked, Fields, setting
from tailgate.wire.values import Json, count, mapping, word

_DELTAS = {
    f"response.{name}.delta": kind
    for kind, names in (
        (Event.TEXT, ("output_text", "refusal", "audio", "audio.transcript")),
        (Event.REASONING, ("reasoning_text", "reasoning")),
        (Event.SUMMARY, ("reasoning_summary_text",)),
        (
            Event.TOOL_CALL,
            (
                "function_call_arguments",
                "custom_tool_call_input",
                "mcp_call_arguments",
                "code_interpreter_call_code",
                "shell_call_command",
            ),
        ),
    )
    for name in names
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ITEM_EDGES = ("response.output_item.added", "response.output_item.done")
_FINAL_STATUSES = ("completed", "incomplete", "failed", "cancelled")


def _read_request(fields: Fields) -> Asked:
    asked = openai.read_request(fields)
    asked.thinking = openai.thinking(fields, mapping(setting(fields, "reasoning")).get("effort"))
    if openai.is_structured(mapping(setting(fields, "text")).get("format")):
        asked.structured_output = True
    return asked


def _error_body(problem: Problem) -> Json:
    """The flat fields are the API's own error event; the SDK raises only for the nested form."""
    flat = {"type": "error", "code": problem.code, "message": problem.message, "param": None}
    return openai.error_body(problem) | flat


def _is_event(fields: Json) -> bool:
    return str(fields.get("type")).startswith("response.")


class ResponsesReader(Reader):
    def _read_event(self, event: Json) -> Event:
        name = event.get("type")
        if type(name) is not str:
            return Event.OTHER
        if kind := _DELTAS.get(name):
            return kind if event.get("delta") else Event.OTHER
        if name in _ITEM_EDGES and mapping(event.get("item")).get("type") != "message":
            return Event.UNSEEN_WORK
        if name == "error":
            self._fail(event)
        elif "response" in event:
            self._read_document(mapping(event["response"]))
        self._end_on(name)
        return Event.OTHER

    def _read_document(self, document: Json) -> None:
        self._identify(document.get("id"), document.get("model"))
        if (status := document.get("status")) in _FINAL_STATUSES:
            why = word(mapping(document.get("incomplete_details")).get("reason"))
            self.finish_reason = why or status
            if status == "failed":
                self._fail(document.get("error"))
            elif status == "cancelled":
                self._abort()
        self._read_engine_times(document)
        if usage := mapping(document.get("usage")):
            given = mapping(usage.get("input_tokens_details"))
            written = mapping(usage.get("output_tokens_details"))
            self.input_tokens = count(usage.get("input_tokens"))
            self.cached_tokens = count(given.get("cached_tokens"))
            self.cache_write_tokens = count(given.get("cache_write_tokens"))
            self.output_tokens = count(usage.get("output_tokens"))
            self.reasoning_tokens = count(written.get("reasoning_tokens"))

    def _read_excerpt(self, fields: Json) -> None:
        self._read_document(fields | {"status": None} if _is_event(fields) else fields)
        self._end_on(fields.get("type", ""))

    def _end_on(self, name: str) -> None:
        if name in _ENDINGS:
            self.terminal = True
            self.finish_reason = self.finish_reason or name.removeprefix("response.")
            self.failed |= name == "response.failed"


RESPONSES = Dialect(
    "responses", "chat", _read_request, ResponsesReader, _error_body, error_event_name="error"
)
