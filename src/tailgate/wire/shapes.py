"""Recognising a token's event without parsing it.

A stream's token events are alike but for their text, a counter and some padding. What is left
without those is an `Outline`. Its `Shape` is a pattern for every event that a reader would take in
the same way. IDs are left open too, so that all streams of one engine share a few patterns.
"""

import re
from functools import lru_cache

# Literal bytes, and between each two the name of a member whose value is left open.
Outline = tuple[bytes, ...]
Shape = re.Pattern[bytes]

LONGEST_EVENT = 2048  # that has a shape
MOST_SHAPES = 256  # that are kept
_END = b"}\n\n"  # Anthropic pads an event with spaces before this

_PLAIN = rb'[^"\\\x00-\x1f]*+'
_ESCAPE = rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_STRING = rb'"%b(?:%b%b)*+"' % (_PLAIN, _ESCAPE, _PLAIN)
_TEXT = rb'(?!"")' + _STRING  # an event without text is no token
_COUNTER = rb"(?:0|[1-9][0-9]{0,17}+)"
# Once a reader has the response's ID, it asks nothing of these values but whether they are empty.
_OPEN_VALUES = {
    **dict.fromkeys((b"content", b"text", b"delta", b"arguments", b"partial_json"), _TEXT),
    **dict.fromkeys((b"reasoning", b"reasoning_content", b"thinking"), _TEXT),
    **dict.fromkeys((b"id", b"item_id", b"model", b"obfuscation"), _STRING),
    **dict.fromkeys((b"created", b"sequence_number"), _COUNTER),
}
_OPEN_MEMBER = re.compile(rb'"(%b)": ?(?:%b|[0-9]+)' % (b"|".join(_OPEN_VALUES), _TEXT))


def outline_of(event: bytes) -> Outline | None:
    if len(event) > LONGEST_EVENT or not event.endswith(_END):
        return None
    return tuple(_OPEN_MEMBER.split(event.removesuffix(_END).rstrip(b" ")))


@lru_cache(MOST_SHAPES)
def shape_of(outline: Outline) -> Shape:
    """A new one takes about a millisecond. It vouches only for an event that it fits itself."""
    pieces = [*map(re.escape, outline)]
    pieces[1::2] = [b'"%b": ?+%b' % (name, _OPEN_VALUES[name]) for name in outline[1::2]]
    return re.compile(b"".join(pieces) + b" *+" + re.escape(_END))
