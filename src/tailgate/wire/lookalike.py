"""Knowing a token event without parsing it: most differ from the one before only in their text."""

import re
from collections.abc import Callable

_TEXT = rb'(?:[^"\\\x00-\x1f]|\\[^\r\n])+'
_TOKEN = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking)": ?"(%b)"' % _TEXT)
_LONGEST_EVENT = 2048
_is_text = re.compile(_TEXT).fullmatch


def lookalikes_of(event: bytes) -> Callable[[bytes], bool] | None:
    """A test for bytes that are this whole event again, with another text that isn't empty."""
    found = _TOKEN.search(event) if len(event) <= _LONGEST_EVENT else None
    if found is None or not event.endswith(b"\n\n"):
        return None
    before, after = event[: found.start(1)], event[found.end(1) :]
    start, from_end = len(before), len(after)

    def is_lookalike(data: bytes) -> bool:
        return (
            data.startswith(before)
            and data.endswith(after)
            and _is_text(data, start, len(data) - from_end) is not None
        )

    return is_lookalike
