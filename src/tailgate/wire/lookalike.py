"""Knowing a token event without parsing it: most differ from the one before only in their text."""

import re
from typing import NamedTuple

_PLAIN = rb'[^"\\\x00-\x1f]*'
_ESCAPE = rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_TEXT = rb"%b(?:%b%b)*" % (_PLAIN, _ESCAPE, _PLAIN)
_TOKEN = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking)": ?"(?!")(%b)"' % _TEXT
)
LONGEST_EVENT = 2048
is_text = re.compile(_TEXT).fullmatch


class Shape(NamedTuple):
    """A whole event, less the text of its token."""

    before: bytes
    after: bytes

    def fits(self, event: bytes) -> bool:
        """Whether it is this event again, with any text that isn't empty."""
        start, end = len(self.before), len(event) - len(self.after)
        return (
            start < end
            and event.startswith(self.before)
            and event.endswith(self.after)
            and is_text(event, start, end) is not None
        )


def shape_of(event: bytes) -> Shape | None:
    found = _TOKEN.search(event) if len(event) <= LONGEST_EVENT else None
    if found is None or not event.endswith(b"\n\n"):
        return None
    return Shape(event[: found.start(1)], event[found.end(1) :])
