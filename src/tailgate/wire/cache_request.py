"""What a request asks of a provider's prompt cache, found without decoding the prompt."""

import re
from dataclasses import dataclass

from tailgate.wire.openai_models import gpt_version
from tailgate.wire.request import Fields, setting
from tailgate.wire.values import mapping

_USUAL_TTL_S = 300.0
_TTLS_S = {"30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}
_MOST_LOOKS = 4096  # some clients send a null mark with every block
# Inside a JSON string the quotes are escaped, so a prompt's text cannot match.
_MARK = re.compile(rb'"cache_control"\s*:\s*\{([^{}]{0,200})\}')
_MARK_AT_END = re.compile(_MARK.pattern + rb"\s*\}\s*\][^{\[]*\Z")


@dataclass(frozen=True, slots=True)
class CacheRequest:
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
        return _automatic(dialect, fields)
    tools, system, messages = (bytes(fields.get(n, b"")) for n in ("tools", "system", "messages"))
    body_ttl_s = _last_ttl_s(messages)
    if at_top := mapping(setting(fields, "cache_control")):
        body_ttl_s = _TTLS_S.get(str(at_top.get("ttl")), _USUAL_TTL_S)
    system_ttl_s = _last_ttl_s(system)
    head_ttl_s = system_ttl_s or _last_ttl_s(tools)
    most_blocks = messages.count(b'"type"') if body_ttl_s else 0
    marks_end = bool(at_top) or bool(body_ttl_s and _MARK_AT_END.search(messages[-256:]))
    return CacheRequest(
        True, 1024, head_ttl_s, body_ttl_s, system_ttl_s is not None, most_blocks, marks_end
    )


def _automatic(dialect: str, fields: Fields) -> CacheRequest:
    options = mapping(setting(fields, "prompt_cache_options"))
    if options.get("mode") == "explicit" and not any(
        b'"prompt_cache_breakpoint"' in bytes(raw) for raw in fields.values()
    ):
        return CacheRequest(True, 1024, None, None)
    version = gpt_version(setting(fields, "model"))
    usual = "30m" if version >= (5, 6) else "24h" if version == (5, 5) else None
    # From 5.6 on, the retention is only an upper limit beside the options' TTL.
    retention = None if version >= (5, 6) else setting(fields, "prompt_cache_retention")
    ttl_s = _TTLS_S.get(str(options.get("ttl") or retention or usual), _USUAL_TTL_S)
    key = hash(bytes(fields.get("prompt_cache_key", b"")))
    return CacheRequest(False, 2048 if dialect == "gemini" else 1024, None, ttl_s, key=key)


def _last_ttl_s(part: bytes) -> float | None:
    at = len(part)
    for _ in range(_MOST_LOOKS):
        if (at := part.rfind(b'"cache_control"', 0, at)) < 0:
            break
        if (mark := _MARK.match(part, at)) and b'"ephemeral"' in mark[1]:
            return _TTLS_S["1h"] if b'"1h"' in mark[1] else _USUAL_TTL_S
    return None
