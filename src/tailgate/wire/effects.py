"""Whether a call does more than generate an answer, so that it must not be made twice."""

import msgspec

from tailgate.wire.call import Call
from tailgate.wire.gemini import GEMINI
from tailgate.wire.request import filled, setting
from tailgate.wire.responses import RESPONSES

# The server keeps something, or acts by itself. A stored `prompt` may bring tools of its own.
_ACTING_FIELDS = ("store", "background", "conversation", "container", "mcp_servers")
# Tools that the client runs. They are listed, so that a new kind counts as the server's.
_CLIENT_TOOLS = (
    *("function", "custom", "namespace", "local_shell", "apply_patch"),
    *("computer", "browser_toolset", "bash_", "text_editor_", "memory_"),
)
_GEMINI_CLIENT_TOOLS = {"functionDeclarations", "function_declarations"}


class _Tool(msgspec.Struct):
    type: str | None = None  # Anthropic's own functions have none


def may_have_effects(call: Call) -> bool:
    fields = call.fields
    if fields is None:  # nothing says that it doesn't store
        return call.dialect is RESPONSES
    # OpenAI stores a Response unless it is told not to.
    if call.dialect is RESPONSES and (
        setting(fields, "store") is not False or filled(fields, "prompt")
    ):
        return True
    if filled(fields, *_ACTING_FIELDS) or setting(fields, "web_search_options") is not None:
        return True
    return filled(fields, "tools") and _has_server_tools(call, fields["tools"])


def _has_server_tools(call: Call, tools: msgspec.Raw) -> bool:
    try:
        if call.dialect is GEMINI:
            kinds = msgspec.json.decode(tools, type=list[dict[str, msgspec.Raw]])
            return not all(_GEMINI_CLIENT_TOOLS.issuperset(tool) for tool in kinds)
        typed = msgspec.json.decode(tools, type=list[_Tool])
    except (ValueError, RecursionError):
        return True
    return any(tool.type and not tool.type.startswith(_CLIENT_TOOLS) for tool in typed)
