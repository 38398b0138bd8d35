"""What the name of an OpenAI model says about the rules that it follows."""

import re
from typing import Any

_GPT = re.compile(r"(?:ft:)?gpt-(\d)(?:\.(\d{1,2}))?(?:[-:]|$)")
_O_SERIES = re.compile(r"(?:ft:)?o\d(?:[-:]|$)")


def gpt_version(model: Any) -> tuple[int, int]:
    """(5, 6) for gpt-5.6-sol, and (0, 0) for a name without a version, such as gpt-oss."""
    found = _GPT.match(model) if type(model) is str else None
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def refuses_max_tokens(model: Any) -> bool:
    """The reasoning models take only `max_completion_tokens`."""
    return gpt_version(model) >= (5, 0) or (type(model) is str and bool(_O_SERIES.match(model)))
