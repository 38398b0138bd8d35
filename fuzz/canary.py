"""Marking everything that a user or a model wrote, to see whether any of it is kept."""

TEXT = "canary"

_PROSE = (
    *("content", "text", "prompt", "input", "system", "instructions", "message", "delta"),
    *("reasoning", "reasoning_content", "thinking", "refusal", "arguments", "partial_json"),
)
_TOOL_ARGUMENTS = ("args", "input")
# A tool's arguments are JSON of the model's own making, so they can use the API's own keys.
_IMITATION = dict.fromkeys(
    ("id", "responseId", "model", "modelVersion", "finish_reason", "finishReason", "stop_reason"),
    TEXT,
)
_QUOTING = f'{TEXT}", "id": "{TEXT}", "stop_reason": "{TEXT}\\'


def planted(value, key=None):
    if type(value) is dict:
        if key in _TOOL_ARGUMENTS:
            return _IMITATION
        return {name: planted(item, name) for name, item in value.items()}
    if type(value) is list:
        return [planted(item, key) for item in value]
    if type(value) is str:
        return _QUOTING if key in _PROSE else value.replace(TEXT, "")
    return value
