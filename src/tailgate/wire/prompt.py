"""A request's prompt as plain bytes, in the order an engine renders it.

Two requests that an engine can serve from one cached prefix get parts that begin alike, whatever
their JSON layout, their cache markers and whatever else the engine drops before it renders them.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Raw

# "system", "tools", "messages", "prompt" or a parameter's name, with the items it holds.
Part = tuple[str, list[bytes]]

MAX_BYTES = 2 << 20  # read from one part
MAX_ITEMS = 2048  # messages or tools
_MAX_BLOCKS = 256  # in one message; a longer list is taken whole, which is cheaper
MAX_DECODED = 1 << 20  # decoding can take 25 times the memory of the JSON
_MEDIA_BYTES = 4096  # an image costs about as many tokens as this much text
_MEDIA_KEYS = frozenset(
    ("image_url", "input_audio", "audio_url", "video_url", "file", "file_data", "source")
) | {"inlineData", "inline_data"}
NULL = Raw(b"null")
_SYSTEM_ROLES = (b"system\n", b"developer\n")
# Claude Code begins its system prompt with this line, which changes with every call.
_BILLING_HEADER = "x-anthropic-billing-header"
# What a chat template may be given of a message, besides its role and content.
_RENDERED_FIELDS = frozenset(
    (
        *("name", "tool_calls", "tool_call_id", "function_call", "tools", "task", "refusal"),
        *("reasoning", "reasoning_content", "audio"),
    )
)
UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)

# The chat templates of Qwen and gpt-oss put the system prompt ahead of the tools.
_TEMPLATE_PARAMETERS = ("cache_salt", "chat_template", "chat_template_kwargs")
_FIELD_ORDER = {
    "chat": (*_TEMPLATE_PARAMETERS, "reasoning_effort", "tools", "functions", "messages"),
    "completions": ("cache_salt", "prompt"),
    "responses": (*_TEMPLATE_PARAMETERS, "reasoning", "instructions", "tools", "input"),
    "anthropic": (
        *("cache_salt", "chat_template_kwargs"),
        *("tools", "system", "tool_choice", "thinking", "messages"),
    ),
    "gemini": (
        *("cachedContent", "cached_content", "systemInstruction", "system_instruction"),
        *("tools", "contents"),
    ),
}
_KIND_OF_FIELD = {
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(
        ("system", "instructions", "systemInstruction", "system_instruction"), "system"
    ),
    **dict.fromkeys(("messages", "input", "contents"), "messages"),
}
# By dialect, its fields in order and the kind of part that each gives.
KINDS = {
    dialect: [(name, _KIND_OF_FIELD.get(name, name)) for name in names]
    for dialect, names in _FIELD_ORDER.items()
} | {"embeddings": [("cache_salt", "cache_salt"), ("input", "prompt")]}


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["user", "assistant", "system"]  # decodes without making a string
    content: str


# Decoding an array into this skips what follows its first items, without building any of it.
_FirstItems = msgspec.defstruct(
    "_FirstItems", [(f"item{n}", Raw, Raw()) for n in range(MAX_ITEMS)], array_like=True
)
_decode = msgspec.json.decode
_encode = msgspec.json.encode
_decode_plain = msgspec.json.Decoder(list[_PlainMessage]).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def prompt_parts(dialect: str, fields: Mapping[str, Raw]) -> list[Part]:
    """Each kind of part appears at most once and is never empty. No input makes this raise."""
    parts: dict[str, list[bytes]] = {}
    for name, kind in KINDS.get(dialect, ()):
        if name in fields and (raw := fields[name]) != NULL:
            parts[kind] = items_of(kind, raw)
    return in_order(parts)


def items_of(kind: str, raw: Raw) -> list[bytes]:
    """One field's messages or tools, or its whole value as one item."""
    if kind == "messages":
        return _messages(raw)
    if kind == "tools":
        return _tools(raw)
    return [_whole(raw, {"prompt": _prompt, "system": _system}.get(kind, _sorted_json))]


def one_item(kind: str, raw: Raw) -> bytes:
    """A message or a tool, as it reads in its list."""
    if kind == "messages":
        return _whole(raw, _message)
    return _tools(Raw(b"[%b]" % bytes(raw)))[0]


def in_order(parts: dict[str, list[bytes]]) -> list[Part]:
    """The parts that aren't empty, in the order that an engine renders them."""
    return [(kind, items) for kind, items in _with_system_lifted(parts) if any(items)]


def _with_system_lifted(parts: dict[str, list[bytes]]) -> list[Part]:
    """Leading system messages are the system prompt."""
    messages = parts.get("messages", [])
    texts = []
    for message in messages:
        if not message.startswith(_SYSTEM_ROLES):
            break
        texts.append(message[message.index(b"\n") + 1 :])
    if not texts:
        return list(parts.items())
    del messages[: len(texts)]
    if "system" in parts:
        parts["system"] = [b"\n".join(parts["system"] + texts)]
        return list(parts.items())
    ordered = list(parts.items())
    ordered.insert(-2 if "tools" in parts else -1, ("system", [b"\n".join(texts)]))
    return ordered


def plain_messages(raw: Raw) -> list[bytes] | None:
    """The usual shape, at half the cost. None if any message is more than a role and a text."""
    try:
        return [
            f"{m.role}\n{_system_text(m.content) if m.role == 'system' else m.content}".encode()
            for m in _decode_plain(raw)[:MAX_ITEMS]
        ]
    except UNREADABLE:
        return None


def _messages(raw: Raw) -> list[bytes]:
    if len(raw) <= MAX_DECODED:
        if (plain := plain_messages(raw)) is not None:
            return plain
        with suppress(*UNREADABLE):  # one bad message must not change how the others read
            value = _decode(raw)
            if type(value) is not list:
                value = [{"role": "user", "content": value}]
            return list(map(_message, value[:MAX_ITEMS]))
    return [_whole(item, _message) for item in _first_items(raw)]


def _tools(raw: Raw) -> list[bytes]:
    """Schemas stay JSON: they are slow to decode, and engines render their keys as given."""
    if len(raw) <= MAX_DECODED:
        with suppress(*UNREADABLE):
            compact = msgspec.json.format(raw, indent=-1)
            tools = map(bytes, _decode_items(compact)[:MAX_ITEMS])
            return list(map(_unmarked, tools) if b'"cache_control"' in compact else tools)
    return list(map(verbatim, _first_items(raw)))


def _unmarked(tool: bytes) -> bytes:
    """A tool without its cache marker, which the model never sees."""
    fields = _decode_object(tool)
    return _encode(fields) if fields.pop("cache_control", None) else tool


def _first_items(raw: Raw) -> Iterator[Raw]:
    try:
        items = msgspec.structs.astuple(_decode(raw, type=_FirstItems))
    except UNREADABLE:
        items = (raw,)
    room = MAX_BYTES
    for item in items:
        if room <= 0 or not len(item):
            return
        room -= len(item)
        yield item


def _whole(raw: Raw, render: Callable[[Any], bytes]) -> bytes:
    if len(raw) <= MAX_DECODED:
        with suppress(*UNREADABLE):
            return render(_decode(raw))
    return verbatim(raw)


def verbatim(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:MAX_BYTES])


def _prompt(value: Any) -> bytes:
    if type(value) is list and len(value) == 1:
        value = value[0]
    return value.encode() if type(value) is str else _encode(value)


def _system(value: Any) -> bytes:
    if type(value) is dict:
        return _text(value.get("parts", value)).encode()
    if type(value) is list:  # on Anthropic's API, vLLM drops the header's whole block
        value = [block for block in value if not _text_in(block).startswith(_BILLING_HEADER)]
    return _system_text(value).encode()


def _system_text(content: Any) -> str:
    """Without the billing header, which vLLM takes off the start of each text."""
    if type(content) is str:
        return content.partition("\n")[2] if content.startswith(_BILLING_HEADER) else content
    if type(content) is not list or len(content) > _MAX_BLOCKS:
        return _text(content)
    blocks = []
    for block in content:
        if not (text := _text_in(block)).startswith(_BILLING_HEADER):
            blocks.append(block)
        elif rest := _system_text(text):
            blocks.append(rest)
    return _text(blocks)


def _text_in(block: Any) -> str:
    text = block.get("text") if type(block) is dict else block
    return text if type(text) is str else ""


def _message(message: Any) -> bytes:
    """Its role, its text, and whatever else of it a chat template may render."""
    if type(message) is not dict:
        return _encode(message)
    role = message.pop("role", "")
    content = message.pop("content", None)
    if role == "system" and content:
        content = _system_text(content)
    elif type(content) is not str:
        content = _text(content or message.pop("parts", ""))
    if message:
        # Clients echo an answer back with whatever empty fields their SDK adds.
        rest = {key: value for key, value in message.items() if value and key != "cache_control"}
        if rest.get("type") == "message":
            del rest["type"]
        elif role:  # and not one of the Responses API's other items
            rest = {key: rest[key] for key in rest.keys() & _RENDERED_FIELDS}
        if rest:
            content += _sorted_json(rest).decode()
    return f"{role}\n{content}".encode()


def _text(content: Any) -> str:
    """A string and a list of one text block read alike: clients switch to add a cache marker."""
    if type(content) is str:
        return content
    if type(content) is list and len(content) <= _MAX_BLOCKS:
        return "\n".join(map(_block, content))
    return _encode(content).decode()


def _block(block: Any) -> str:
    if type(block) is not dict:
        return _text(block)
    text = block.get("text")
    if type(text) is str:
        return text
    block.pop("cache_control", None)
    nested = _text(block.pop("content", ""))
    encoded = _sorted_json(block)
    if len(encoded) > _MEDIA_BYTES and not _MEDIA_KEYS.isdisjoint(block):
        return f"{zlib.crc32(encoded):08x}{len(encoded)}".ljust(_MEDIA_BYTES)
    return encoded.decode() + nested


def _sorted_json(value: Any) -> bytes:
    return _encode(value, order="sorted")
