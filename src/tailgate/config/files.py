"""The files that a user gives: settings in YAML, requests in JSON, and keys that rotate.

An error names the file and the line, and never quotes it: a line may hold a prompt or a key.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, Self, TypeVar

import charset_normalizer
import yaml

from tailgate.errors import ConfigError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1024 * 1024  # of the settings file
_MOST_VALUES = 100_000  # in it, once its YAML aliases are expanded
_FREE_FORM = ("labels", "prices", "templates")  # their keys are the user's own words

MAX_MIB = 64  # of a file of requests
_MAX_WARMUP_MIB = 8  # a gateway holds it, and reads it again at each reload

_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # Files that were joined have a BOM in the middle.
_SPREAD_OVER_LINES = re.compile(r"\{[ \t]*\n")
_PROMPT_KEYS = ("messages", "prompt", "input")
_CHAT_ROUTE, _ANTHROPIC_ROUTE = "/v1/chat/completions", "/v1/messages"
_ROUTES = (_CHAT_ROUTE, "/v1/completions", "/v1/responses", "/v1/embeddings")
_ANTHROPIC_KEYS = ("system", "cache_control", "input_schema", "tool_use_id")

T = TypeVar("T")


def _read_text(path: Path, max_mib: int, if_larger: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > max_mib << 20:
        raise ConfigError(f"{path}: is larger than {max_mib} MiB; {if_larger}")
    try:
        # Valid UTF is never left to a guess, which takes `→ü` for cp1252 and would change a prompt.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    if (windows := charset_normalizer.from_bytes(content, cp_isolation=["cp1252"]).best()) is None:
        raise ConfigError(f"{path}, line {line}: is not UTF-8 or cp1252; save the file as UTF-8")
    log.warning("%s, line %d: is not UTF-8, so the file is read as cp1252", path, line)
    return str(windows)


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema: YAML would turn 1.10 into 1.1, and 010 into 8."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._free_form: set[yaml.Node] = set()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                name = key.value if node in self._free_form else _plain_key(key.value)
                if name in _FREE_FORM and node not in self._free_form:
                    self._free_form.add(value)
                if name in seen:
                    problem = f"{key.value} is set twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(name)
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_settings_file(path: Path) -> dict[str, Any]:
    return parse_settings(path, _read_text(path, MAX_FILE_BYTES >> 20, "is it the settings file?"))


def parse_settings(path: Path | str, source: str) -> dict[str, Any]:
    """The settings in a YAML text, with plain keys. `path` names the source in errors."""
    document = _parse_yaml(path, source)
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: must hold `key: value` lines, such as `listen: 127.0.0.1:8080`")
    try:
        settings: dict[str, Any] = _with_plain_keys(document, [_MOST_VALUES])
    except RecursionError:
        raise ConfigError(f"{path}: its aliases expand too far; write the values out") from None
    return settings


def _parse_yaml(path: Path | str, source: str) -> Any:
    source = source.replace("\xa0", " ")  # as pasted from a web page
    # YAML takes a tab for indentation even at the end of a line.
    source = "\n".join(line.rstrip(" \t\r") for line in source.split("\n"))
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line: it might hold a key pasted by mistake.
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        if "alias" in f"{error.context} {error.problem}":
            problem = "put a glob that starts with * in quotes, or define the alias"
        raise ConfigError(f"{path}{where}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{path}: is not valid YAML text") from None


def _plain_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _with_plain_keys(value: Any, budget: list[int], free_form: bool = False) -> Any:
    """`budget` counts down the values, since a few aliases can expand to millions."""
    budget[0] -= 1
    if budget[0] < 0:
        raise RecursionError
    if isinstance(value, list):
        return [_with_plain_keys(item, budget) for item in value]
    if not isinstance(value, dict):
        return value
    if free_form:
        return {key: _with_plain_keys(item, budget) for key, item in value.items()}
    return {
        _plain_key(key): _with_plain_keys(item, budget, _plain_key(key) in _FREE_FORM)
        for key, item in value.items()
    }


@dataclass(frozen=True, repr=False)
class FiledRequest:
    """A request from a file. It has no repr, so that no log can show its prompt."""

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
    """The requests in JSON Lines, or in a JSON object or array. There is at least one."""
    path = Path(path)
    text = re.sub(r"\r\n?", "\n", _read_text(path, max_mib, "split it, or keep a sample"))
    requests = [_request(path, line, value) for line, value in _json_values(path, text)]
    if not requests:
        raise ConfigError(f"{path}: holds no request; write one JSON request body on each line")
    return requests


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top or in an array there, with the line on which it starts."""
    decoder = json.JSONDecoder(parse_constant=_not_a_number)
    line, start, end = 1, 0, 0
    array_line = None
    while found := _NEXT_VALUE.search(text, end):
        at = found.start()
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
    """A body that names no route goes to the API whose keys it uses."""
    if key != "messages":
        return "/v1/completions" if key == "prompt" else "/v1/responses"
    tools = body.get("tools")
    blocks = [*tools] if isinstance(tools, list) else []
    for message in body["messages"]:
        if message["role"] in ("system", "developer", "tool"):
            return _CHAT_ROUTE
        if isinstance(content := message.get("content"), list):
            blocks += content
    anthropic = any(
        isinstance(part, dict) and not part.keys().isdisjoint(_ANTHROPIC_KEYS)
        for part in (body, *blocks)
    )
    return _ANTHROPIC_ROUTE if anthropic else _CHAT_ROUTE


def _refuse(path: Path, line: int, problem: str) -> NoReturn:
    raise ConfigError(f"{path}, line {line}: {problem}")


class Watched(Generic[T]):
    """What `read` makes of some files, read again when they change.

    Keys and certificates are replaced while the gateway runs. Only the first read may raise: after
    that, a bad file leaves the last good value in use.
    """

    def __init__(self, read: Callable[[], T], files: Iterable[Path | None] = ()) -> None:
        self._read = read
        self._files = [file for file in files if file is not None]
        self._versions = [_version(file) for file in self._files]
        self._value = read()

    def current(self) -> T:
        if self._files and (versions := [_version(f) for f in self._files]) != self._versions:
            self._versions = versions
            try:
                self._value = self._read()
            except ConfigError as error:
                log.warning("%s. What was read before stays in use", error)
        return self._value


def _version(file: Path) -> tuple[int, int, int] | None:
    """It follows links, because Kubernetes updates a Secret by swapping one."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
