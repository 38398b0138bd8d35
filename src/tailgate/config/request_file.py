"""Files of request bodies: JSON Lines, or a JSON object or array. No message quotes a prompt."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from tailgate.config.errors import ConfigError
from tailgate.config.file import read_text

MAX_MIB = 64
_MAX_WARMUP_MIB = 8  # a gateway holds it, and reads it again at each reload

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # a BOM too, where files were joined
_SPREAD_OVER_LINES = re.compile(r"\{[ \t]*\n")
_PROMPT_KEYS = ("messages", "prompt", "input")
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
_ANTHROPIC_ROUTE = "/v1/messages"
_ANTHROPIC_KEYS = ("system", "cache_control", "input_schema", "tool_use_id")


@dataclass(frozen=True, repr=False)
class FiledRequest:
    line: int
    route: str
    body: dict[str, Any]


@dataclass(frozen=True)
class WarmupFile:
    path: Path
    requests: tuple[FiledRequest, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, tuple(read_filed_requests(path, _MAX_WARMUP_MIB)))


def read_filed_requests(path: Path | str, max_mib: int = MAX_MIB) -> list[FiledRequest]:
    """In order. There is at least one."""
    path = Path(path)
    text = re.sub(r"\r\n?", "\n", read_text(path, max_mib, "split it, or keep a sample"))
    requests = [_request(path, line, value) for line, value in _values(path, text)]
    if not requests:
        raise ConfigError(f"{path}: holds no request; write one JSON request body on each line")
    return requests


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top or in an array there, with the line on which it starts."""
    decoder = json.JSONDecoder(parse_constant=_not_a_number)
    line, start, end = 1, 0, 0
    array_line = None
    while (at := _after_gap(text, end)) < len(text):
        line += text.count("\n", start, at)
        start = at
        if text[at] == ("]" if array_line else "["):
            array_line, end = None if array_line else line, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that was cut short is only found out on the next one.
            line = error.lineno if _SPREAD_OVER_LINES.match(text, at) else line
            _refuse(path, line, f"is not valid JSON: {error.msg.removesuffix(' at').lower()}")
        except (ValueError, RecursionError):
            _refuse(path, line, "is not valid JSON: it has NaN or Infinity, or nests too deeply")
        yield line, value
    if array_line:
        _refuse(path, array_line, "opens an array that is never closed; is the file complete?")


def _after_gap(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    return gap.end() if gap else at


def _not_a_number(name: str) -> NoReturn:
    raise ValueError(name)


def _request(path: Path, line: int, value: Any) -> FiledRequest:
    route = None
    if isinstance(value, dict) and isinstance(value.get("body"), dict):  # OpenAI's batch form
        route, value = value.get("url"), value["body"]
    elif isinstance(value, dict) and isinstance(value.get("params"), dict) and "custom_id" in value:
        route, value = _ANTHROPIC_ROUTE, value["params"]
    key = next((k for k in _PROMPT_KEYS if k in value), None) if isinstance(value, dict) else None
    if key is None:
        _refuse(path, line, "is not a request; it needs `messages`, `prompt` or `input`")
    prompt = value[key]
    if key == "messages":
        if not (prompt and isinstance(prompt, list) and all(map(_is_message, prompt))):
            _refuse(path, line, "`messages` must be a list of objects that each have a `role`")
    elif not (prompt and isinstance(prompt, str | list)):
        _refuse(path, line, f"`{key}` must be text or a list, and not empty")
    if not isinstance(value.get("model"), str | None):
        _refuse(path, line, "`model` must be text")
    if route is not None and route not in (*_ROUTES, _ANTHROPIC_ROUTE):
        _refuse(path, line, f"`url` must be one of {', '.join(_ROUTES)} or {_ANTHROPIC_ROUTE}")
    return FiledRequest(line, route or _route_of(key, value), value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def _route_of(key: str, body: dict[str, Any]) -> str:
    if key != "messages":
        return "/v1/completions" if key == "prompt" else "/v1/responses"
    tools = body.get("tools")
    blocks = [*tools] if isinstance(tools, list) else []
    for message in body["messages"]:
        if message["role"] in ("system", "developer", "tool"):
            return "/v1/chat/completions"
        if isinstance(content := message.get("content"), list):
            blocks += content
    anthropic = any(
        isinstance(part, dict) and not part.keys().isdisjoint(_ANTHROPIC_KEYS)
        for part in (body, *blocks)
    )
    return _ANTHROPIC_ROUTE if anthropic else "/v1/chat/completions"


def _refuse(path: Path, line: int, problem: str) -> NoReturn:
    raise ConfigError(f"{path}, line {line}: {problem}")
