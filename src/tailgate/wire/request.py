"""What a request body asks for, read without decoding the prompt."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tailgate.wire.values import load

Fields = dict[str, msgspec.Raw]

MOST_FIELDS = 1024  # a body with more is relayed unread

_decode_fields = msgspec.json.Decoder(Fields).decode
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EMPTY = re.compile(rb"null|false|\[\s*\]|\{\s*\}")
_IMAGE = re.compile(
    rb'"(?:type"\s*:\s*"(?:image_url|input_image|image)"|mime_?[tT]ype"\s*:\s*"image/)'
)
# .NET leaves the name unquoted.
_FORM_MODEL = re.compile(rb'; ?name="?model"?\r\n(?:[^\r]{1,256}\r\n){0,8}\r\n([^\r]{1,256})\r\n--')
LONGEST_FORM_MODEL = 4096  # the field, with its headers
_LARGEST_SETTING = 256 * 1024


@dataclass(slots=True)
class Asked:
    """The switches of a request that bear on its speed."""

    model: str | None = None
    stream: bool | None = None
    thinking: str | None = None
    max_tokens: int | None = None
    choices: int | None = None
    has_tools: bool | None = None
    structured_output: bool | None = None
    images: int | None = None
    user: str | None = None
    thinking_summarised: bool = False


def split_fields(body: bytes, lenient: bool = True) -> Fields | None:
    """The top-level fields as views of the body, or None unless it is a JSON object."""
    try:
        fields = _decode_fields(body)
        return fields if len(fields) <= MOST_FIELDS else None
    except (ValueError, RecursionError):
        if not lenient:
            return None
    # Engines take a BOM, NaN, and the half of an emoji that JavaScript leaves when it cuts text.
    try:
        document = json.loads(body.decode("utf-8-sig"))
        if len(document) > MOST_FIELDS:
            return None
        return {name: msgspec.Raw(json.dumps(v).encode()) for name, v in document.items()}
    except (ValueError, RecursionError, AttributeError, TypeError):
        return None


def is_form(body: bytes) -> bool:
    """A multipart upload, such as audio."""
    return body.startswith((b"--", b"\r\n--"))


def model_in_form(body: bytes) -> str | None:
    found = _FORM_MODEL.search(body)
    return found[1].decode(errors="replace") if found else None


def setting(fields: Fields, *names: str) -> Any:
    """The first of these fields that has a value."""
    for name in names:
        raw = fields.get(name)
        if raw is not None and len(raw) <= _LARGEST_SETTING and (value := load(raw)) is not None:
            return value
    return None


def filled(fields: Fields, *names: str) -> bool:
    given = fields.keys() & names
    return bool(given) and not all(_EMPTY.fullmatch(memoryview(fields[name])) for name in given)


def count_images(body: bytes) -> int:
    if b"image" in body and (b'"image' in body or b'_image"' in body):
        return len(_IMAGE.findall(body))
    return 0


def effort_level(effort: Any) -> str | None:
    """`off`, a known level, or `on`: a client's own text never reaches the record."""
    if type(effort) is not str:
        return None
    effort = effort.lower()
    return "off" if effort == "none" else effort if effort in _EFFORTS else "on"
