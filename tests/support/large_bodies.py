"""A body read in steps and at once, to compare."""

from contextlib import contextmanager
from unittest.mock import patch

from tailgate.wire import large_json
from tailgate.wire.large_json import large_prompt_parts, read_large_body
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import recognise
from tests.support.events import CHAT


@contextmanager
def everything_is_large(window):
    with (
        patch.object(large_json, "WINDOW", window),
        patch.object(large_json, "LARGEST_LIGHT", 0),
        patch.object(large_json, "LARGEST_LIGHT", 0),
        patch.object(large_json, "is_light", lambda value: False),
    ):
        yield


def at_once(body, path=CHAT):
    (call := recognise("POST", path)).read_body(body)
    return call.options, call.fields and prompt_parts(call.dialect.name, call.fields)


def in_steps(body, path=CHAT):
    finish(read_large_body(call := recognise("POST", path), body))
    return call.options, call.fields and finish(large_prompt_parts(call.dialect.name, call.fields))


def finish(steps):
    """All the steps at once."""
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value
