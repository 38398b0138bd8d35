"""Recognising a call by its method and the end of its path, and reading what it asks for."""

import re
from dataclasses import dataclass, field

import msgspec

from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.chat import CHAT
from tailgate.wire.completions import COMPLETIONS
from tailgate.wire.dialect import Dialect, Problem
from tailgate.wire.embeddings import EMBEDDINGS
from tailgate.wire.gemini import GEMINI
from tailgate.wire.request import (
    Asked,
    Fields,
    count_images,
    is_form,
    model_in_form,
    setting,
    split_fields,
)
from tailgate.wire.responses import RESPONSES
from tailgate.wire.values import text

_SUFFIXES = (
    ("/chat/completions", CHAT),
    ("/completions", COMPLETIONS),
    ("/embeddings", EMBEDDINGS),
    ("/responses", RESPONSES),
    ("/v1/messages", ANTHROPIC),
)
_USUAL = {"/v1" + suffix.removeprefix("/v1"): dialect for suffix, dialect in _SUFFIXES}
_GOOGLE_METHOD = re.compile(r"/([^/]+):(\w+)$")
_GEMINI_ACTIONS = ("generateContent", "streamGenerateContent")
_CLAUDE_ACTIONS = ("rawPredict", "streamRawPredict")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/")


@dataclass(slots=True)
class Call:
    """A request as far as it is understood. Without a dialect it is relayed unmeasured."""

    dialect: Dialect | None
    error_dialect: Dialect
    asked: Asked = field(default_factory=Asked)
    fields: Fields | None = None  # None until the body is read, or if it is no JSON object

    def read_body(self, body: bytes) -> None:
        if (fields := split_fields(body) if body else None) is None:
            if is_form(body):
                self.asked.model = self.asked.model or model_in_form(body)
            return
        self.read_fields(fields)
        if self.dialect is not None:
            self.asked.images = count_images(body)

    def read_fields(self, fields: Fields) -> None:
        self.fields = fields
        from_path = self.asked
        if self.dialect is None:
            from_path.model = from_path.model or text(setting(fields, "model"))
            return
        self.asked = self.dialect.read_request(fields)
        self.asked.model = from_path.model or self.asked.model
        if from_path.stream is not None:
            self.asked.stream = from_path.stream

    def error_body(self, problem: Problem) -> bytes:
        return msgspec.json.encode(self.error_dialect.error_body(problem))

    def error_event(self, problem: Problem) -> bytes:
        """A server-sent event that makes this dialect's official SDK raise."""
        name = self.error_dialect.error_event_name
        prefix = f"event: {name}\n".encode() if name else b""
        return b"%bdata: %b\n\n" % (prefix, self.error_body(problem))


def recognise(method: str, path: str, anthropic_client: bool = False) -> Call:
    if method == "POST" and (usual := _USUAL.get(path)):
        return Call(usual, usual)
    path = path.removesuffix("/")
    asked = Asked()
    dialect = next((dialect for suffix, dialect in _SUFFIXES if path.endswith(suffix)), None)
    guess = ANTHROPIC if anthropic_client or "/v1/messages" in path else CHAT
    if dialect is not None:
        if deployment := _AZURE_DEPLOYMENT.search(path):
            asked.model = text(deployment[1])
    elif google := _GOOGLE_METHOD.search(path):
        model, action = google.groups()
        guess = ANTHROPIC if "/publishers/anthropic/" in path else GEMINI
        measured = _CLAUDE_ACTIONS if guess is ANTHROPIC else _GEMINI_ACTIONS
        asked.model = text(model)
        if action in measured and model != "count-tokens":
            dialect, asked.stream = guess, action.startswith("stream")
    return Call(dialect if method == "POST" else None, dialect or guess, asked)
