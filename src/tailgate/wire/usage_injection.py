"""Asking for usage on a stream whose client did not: the one change made to a request body."""

import msgspec

from tailgate.wire.call import Call
from tailgate.wire.request import setting

_OPTION = b',"stream_options":{"include_usage":true}'


def with_usage(call: Call, body: bytes) -> bytes | None:
    """The body with `include_usage` set, or None if it should go as it is."""
    dialect, fields = call.dialect, call.fields
    if dialect is None or fields is None or not (dialect.usage_on_request and call.asked.stream):
        return None
    if "stream_options" not in fields:
        end = body.rindex(b"}")
        return b"".join((memoryview(body)[:end], _OPTION, body[end:]))
    options = setting(fields, "stream_options")
    if options is None:
        options = {}
    if type(options) is not dict or options.get("include_usage"):
        return None
    if options.get("continuous_usage_stats"):  # would put usage on every chunk
        return None
    try:
        return msgspec.json.encode({**fields, "stream_options": options | {"include_usage": True}})
    except (ValueError, RecursionError):
        return None


def blames_injection(error_body: bytes) -> bool:
    return b"stream_options" in error_body or b"include_usage" in error_body
