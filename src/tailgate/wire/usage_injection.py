"""Asking for usage on a stream whose client did not, without the client seeing a difference."""

import msgspec

from tailgate.wire.call import Call
from tailgate.wire.request import Fields, setting, split_fields

_OPTION = b',"stream_options":{"include_usage":true}'
# vLLM puts the first on a stream's last chunk, and llama.cpp the second.
_ON_THE_LAST_CHUNK = ("system_fingerprint", "timings")
_LARGEST_COPIED = 128 * 1024


class Spliced:
    """A large body with a change, as views of the original: a copy would hold up the loop."""

    def __init__(self, pieces: list[bytes | memoryview]) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


def with_usage(call: Call, body: bytes) -> bytes | Spliced | None:
    """The body with `include_usage` set, or None if it should go as it is."""
    dialect, fields = call.dialect, call.fields
    if dialect is None or fields is None or not (dialect.usage_on_request and call.asked.stream):
        return None
    if "stream_options" not in fields:
        end = body.rindex(b"}")
        pieces: list[bytes | memoryview] = [memoryview(body)[:end], _OPTION, body[end:]]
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
    return b"stream_options" in error_body or b"include_usage" in error_body
