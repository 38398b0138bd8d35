"""Recognising a call, reading what it asks for, and the few changes that we make to one.

A call is known by its method and the end of its path. Its body goes upstream as it came, unless we
ask for the usage of a stream, fit it to a fallback model, or shorten it for a warm-up.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import (
    Dialect,
    Fields,
    Problem,
    RequestOptions,
    count_images,
    filled,
    is_form,
    model_in_form,
    setting,
    split_fields,
)
from tailgate.wire.gemini import GEMINI
from tailgate.wire.json_values import count, mapping, text
from tailgate.wire.openai import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RESPONSES,
    gpt_version,
    refuses_max_tokens,
)

_SUFFIXES = (
    ("/chat/completions", CHAT),
    ("/completions", COMPLETIONS),
    ("/embeddings", EMBEDDINGS),
    ("/responses", RESPONSES),
    ("/v1/messages", ANTHROPIC),
)
_USUAL_PATHS = {"/v1" + suffix.removeprefix("/v1"): dialect for suffix, dialect in _SUFFIXES}
_GOOGLE_METHOD = re.compile(r"/([^/]+):(\w+)$")
_GEMINI_ACTIONS = ("generateContent", "streamGenerateContent")
_CLAUDE_ACTIONS = ("rawPredict", "streamRawPredict")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/")

# The server keeps something, or acts by itself. A stored `prompt` may bring tools of its own.
_ACTING_FIELDS = ("store", "background", "conversation", "container", "mcp_servers")
# Tools that the client runs. They are listed, so that a new kind counts as the server's.
_CLIENT_TOOLS = (
    *("function", "custom", "namespace", "local_shell", "apply_patch"),
    *("computer", "browser_toolset", "bash_", "text_editor_", "memory_"),
)
_GEMINI_CLIENT_TOOLS = {"functionDeclarations", "function_declarations"}

_USAGE_OPTION = b',"stream_options":{"include_usage":true}'
# vLLM puts the first on a stream's last chunk, and llama.cpp the second.
_ON_THE_LAST_CHUNK = ("system_fingerprint", "timings")
_LARGEST_COPIED = 128 * 1024

_MIN_CACHED_TOKENS, _GEMINI_MIN_CACHED_TOKENS = 1024, 2048  # for most models
_LAST_BLOCK_BYTES = 256
_USUAL_TTL_S = 300.0
_TTLS_S = {"30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}
_MOST_LOOKS = 4096  # some clients send a null mark with every block
# Inside a JSON string the quotes are escaped, so a prompt's text cannot match.
_MARK = re.compile(rb'"cache_control"\s*:\s*\{([^{}]{0,200})\}')
_MARK_AT_END = re.compile(_MARK.pattern + rb"\s*\}\s*\][^{\[]*\Z")

# These only tune an answer. What shapes it (`stop`, a grammar) stays, even if it is refused.
_SAMPLING = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "chat_template_kwargs", "cache_salt", "priority"),
)

ANTHROPIC_VERSION = "2023-06-01"

_DROPPED_FROM_WARMUPS = (
    *("stream", "stream_options", "n", "best_of", "min_tokens", "ignore_eos", "background"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
_LEAST_WITH_REASONING = 16  # output tokens; OpenAI refuses fewer


@dataclass(slots=True)
class Call:
    """A request as far as it is understood. Without a dialect it is relayed unmeasured."""

    dialect: Dialect | None
    error_dialect: Dialect
    options: RequestOptions = field(default_factory=RequestOptions)
    fields: Fields | None = None  # None until the body is read, or if it is no JSON object

    def read_body(self, body: bytes) -> None:
        if (fields := split_fields(body) if body else None) is None:
            if is_form(body):
                self.options.model = self.options.model or model_in_form(body)
            return
        self.read_fields(fields)
        if self.dialect is not None:
            self.options.images = count_images(body)

    def read_fields(self, fields: Fields) -> None:
        self.fields = fields
        from_path = self.options
        if self.dialect is None:
            from_path.model = from_path.model or text(setting(fields, "model"))
            return
        self.options = self.dialect.read_request(fields)
        self.options.model = from_path.model or self.options.model
        if from_path.stream is not None:
            self.options.stream = from_path.stream

    def error_body(self, problem: Problem) -> bytes:
        return msgspec.json.encode(self.error_dialect.error_body(problem))

    def error_event(self, problem: Problem) -> bytes:
        """A server-sent event that makes this dialect's official SDK raise."""
        name = self.error_dialect.error_event_name
        prefix = f"event: {name}\n".encode() if name else b""
        return b"%bdata: %b\n\n" % (prefix, self.error_body(problem))


def recognise(method: str, path: str, anthropic_client: bool = False) -> Call:
    """The call that a method and path stand for, before its body is read."""
    if method == "POST" and (usual := _USUAL_PATHS.get(path)):
        return Call(usual, usual)
    path = path.removesuffix("/")
    options = RequestOptions()
    dialect = next((dialect for suffix, dialect in _SUFFIXES if path.endswith(suffix)), None)
    guess = ANTHROPIC if anthropic_client or "/v1/messages" in path else CHAT
    if dialect is not None:
        if deployment := _AZURE_DEPLOYMENT.search(path):
            options.model = text(deployment[1])
    elif google := _GOOGLE_METHOD.search(path):
        model, action = google.groups()
        guess = ANTHROPIC if "/publishers/anthropic/" in path else GEMINI
        measured = _CLAUDE_ACTIONS if guess is ANTHROPIC else _GEMINI_ACTIONS
        options.model = text(model)
        if action in measured and model != "count-tokens":
            dialect, options.stream = guess, action.startswith("stream")
    return Call(dialect if method == "POST" else None, dialect or guess, options)


class _Tool(msgspec.Struct):
    type: str | None = None  # Anthropic's own functions have none


def may_have_effects(call: Call) -> bool:
    """Whether a call does more than generate an answer, so that it must not be made twice."""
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


@dataclass(frozen=True, slots=True)
class CacheRequest:
    """What a request asks of a provider's prompt cache, found without decoding the prompt."""

    needs_breakpoints: bool
    min_tokens: int  # usual for the dialect; it varies by model
    head_ttl_s: float | None  # of the last breakpoint in tools and system prompt
    body_ttl_s: float | None  # of the last one in the messages, or of automatic caching
    marks_system: bool = False
    most_blocks: int = 0  # in the messages, besides plain strings; an upper bound
    marks_end: bool = False  # the last block has a breakpoint, as far as can be told
    key: int = 0  # stands for `prompt_cache_key`


def read_cache_request(dialect: str, fields: Fields) -> CacheRequest:
    if dialect != "anthropic":
        return _automatic_caching(dialect, fields)
    tools, system, messages = (bytes(fields.get(n, b"")) for n in ("tools", "system", "messages"))
    body_ttl_s = _last_ttl_s(messages)
    if at_top := mapping(setting(fields, "cache_control")):
        body_ttl_s = _TTLS_S.get(str(at_top.get("ttl")), _USUAL_TTL_S)
    system_ttl_s = _last_ttl_s(system)
    head_ttl_s = system_ttl_s or _last_ttl_s(tools)
    most_blocks = messages.count(b'"type"') if body_ttl_s else 0
    marks_end = bool(at_top) or bool(
        body_ttl_s and _MARK_AT_END.search(messages[-_LAST_BLOCK_BYTES:])
    )
    return CacheRequest(
        True,
        _MIN_CACHED_TOKENS,
        head_ttl_s,
        body_ttl_s,
        system_ttl_s is not None,
        most_blocks,
        marks_end,
    )


def _automatic_caching(dialect: str, fields: Fields) -> CacheRequest:
    options = mapping(setting(fields, "prompt_cache_options"))
    if options.get("mode") == "explicit" and not any(
        b'"prompt_cache_breakpoint"' in bytes(raw) for raw in fields.values()
    ):
        return CacheRequest(True, _MIN_CACHED_TOKENS, None, None)
    version = gpt_version(setting(fields, "model"))
    usual = "30m" if version >= (5, 6) else "24h" if version == (5, 5) else None
    # From 5.6 on, the retention is only an upper limit beside the options' TTL.
    retention = None if version >= (5, 6) else setting(fields, "prompt_cache_retention")
    ttl_s = _TTLS_S.get(str(options.get("ttl") or retention or usual), _USUAL_TTL_S)
    key = hash(bytes(fields.get("prompt_cache_key", b"")))
    least = _GEMINI_MIN_CACHED_TOKENS if dialect == "gemini" else _MIN_CACHED_TOKENS
    return CacheRequest(False, least, None, ttl_s, key=key)


def _last_ttl_s(part: bytes) -> float | None:
    at = len(part)
    for _ in range(_MOST_LOOKS):
        if (at := part.rfind(b'"cache_control"', 0, at)) < 0:
            break
        if (mark := _MARK.match(part, at)) and b'"ephemeral"' in mark[1]:
            return _TTLS_S["1h"] if b'"1h"' in mark[1] else _USUAL_TTL_S
    return None


class Spliced:
    """A large body with a change, as views of the original: a copy would hold up the loop."""

    def __init__(self, pieces: list[bytes | memoryview]) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


def with_usage(call: Call, body: bytes) -> bytes | Spliced | None:
    """The body with `include_usage` set, or None if it should go as it is."""
    dialect, fields = call.dialect, call.fields
    if dialect is None or fields is None or not (dialect.usage_on_request and call.options.stream):
        return None
    if "stream_options" not in fields:
        end = body.rindex(b"}")
        pieces: list[bytes | memoryview] = [memoryview(body)[:end], _USAGE_OPTION, body[end:]]
        return Spliced(pieces) if end > _LARGEST_COPIED else b"".join(pieces)
    options = setting(fields, "stream_options")
    if options is None:
        options = {}
    if type(options) is not dict or options.get("include_usage"):
        return None
    if options.get("continuous_usage_stats"):  # would put usage on every chunk
        return None
    try:
        asking = msgspec.Raw(msgspec.json.encode(options | {"include_usage": True}))
        changed = {**fields, "stream_options": asking}
        return _spliced(changed) if len(body) > _LARGEST_COPIED else msgspec.json.encode(changed)
    except (ValueError, RecursionError):
        return None


def _spliced(fields: Fields) -> Spliced:
    pieces: list[bytes | memoryview] = []
    for name, value in fields.items():
        opening = b"%b%b:" % (b"," if pieces else b"{", msgspec.json.encode(name))
        pieces += (opening, memoryview(value))
    return Spliced([*pieces, b"}"])


def with_moved_fields(finish: bytes, usage: bytes) -> bytes:
    """The finishing chunk, with the fields that it lost to the usage chunk that followed it."""
    has, moved = split_fields(finish), split_fields(usage)
    if not has or not moved:
        return finish
    lost = [name for name in _ON_THE_LAST_CHUNK if name in moved and name not in has]
    added = b"".join(b',"%b":%b' % (name.encode(), bytes(moved[name])) for name in lost)
    end = finish.rindex(b"}")
    return finish[:end] + added + finish[end:]


def blames_injection(error_body: bytes) -> bool:
    """Whether a server refused the request because we had asked it for usage."""
    return b"stream_options" in error_body or b"include_usage" in error_body


def fitted_to(model: str, fields: Fields) -> Fields:
    """A request that was written for one model, in the form that its fallback takes.

    OpenAI's reasoning models answer 400 to sampling options and to `max_tokens`.
    """
    if not refuses_max_tokens(model):
        return fields
    fitted = {name: value for name, value in fields.items() if name not in _SAMPLING}
    if (limit := fitted.pop("max_tokens", None)) is not None:
        fitted.setdefault("max_completion_tokens", limit)
    return fitted | {"model": msgspec.Raw(msgspec.json.encode(model))}


def warming_body(route: str, body: dict[str, Any], default_model: str | None) -> bytes:
    """A request as a warm-up sends it: the same prompt, and as little answer as the API allows."""
    short = {key: value for key, value in body.items() if key not in _DROPPED_FROM_WARMUPS}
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
