"""The words that logs use for outcomes and for yes and no. An unknown one raises KeyError."""

import re
from typing import get_args

from tailgate.record import Outcome

SOURCES = ["gateway", "import", "load", "warmup"]


def _words(**spellings: str) -> dict[str, str]:
    return {word: value for value, words in spellings.items() for word in (value, *words.split())}


_YES, _NO = "true t yes y 1 1.0 wahr vrai", "false f no n 0 0.0 falsch faux"
_BOOLEANS = {word: word in _YES.split() for word in f"{_YES} {_NO}".split()}
_OUTCOMES = {outcome: outcome for outcome in get_args(Outcome)} | _words(
    ok="success succeeded successful completed complete done true",
    upstream_error="error errored failure failed fail false rate_limited",
    cancelled="canceled aborted abort",
    response_timeout="timeout timed_out",
)
WORDS: dict[str, dict[str, str]] = {
    "outcome": _OUTCOMES | _words(ok="1 yes", upstream_error="0 no"),
    "source": {source: source for source in SOURCES},
    "cache": _words(hit=_YES, miss=_NO, unknown=""),
    "thinking": _words(on=f"{_YES} enabled", off=f"{_NO} disabled none")
    | {level: level for level in ("minimal", "low", "medium", "high", "xhigh", "max")},
}


def read_boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


def read_thinking(text: str) -> str:
    is_budget = re.fullmatch(r"[1-9]\d+", text)
    return "on" if is_budget else read_word("thinking", text)


def read_error(text: str) -> str:
    """Only whether there was one: its text may quote a prompt."""
    return "no" if text.lower() in (*_NO.split(), "ok", "{}", "[]") else "yes"


def read_word(field: str, text: str) -> str:
    return WORDS[field][text.lower().replace(" ", "_")]


def read_status(text: str) -> str:
    """An HTTP status, or an outcome where the log has words. 0 is for no answer at all."""
    if code := re.fullmatch(r"([1-9]\d\d)(?:[.,]0+| [A-Za-z -]+)?", text):
        return code[1]
    return "upstream_error" if text == "0" else _OUTCOMES[text.lower().replace(" ", "_")]
