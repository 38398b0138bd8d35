"""The array framer finds the elements that a JSON parser does."""

import json

from fuzz import framing, samples
from fuzz.case import Case
from tailgate.wire.framing import END_MARKER, JsonArrayFramer


def seeds():
    for size in range(len(samples.GEMINI_EVENTS) + 1):
        for indent in (None, 1):
            yield Case(json.dumps(samples.GEMINI_EVENTS[:size], indent=indent).encode(), size, size)


def check(case):
    payloads = framing.checked_payloads(JsonArrayFramer, case)
    try:
        elements = json.loads(case.data.decode())
    except (ValueError, RecursionError):
        return
    if type(elements) is list and all(type(element) is dict for element in elements):
        assert payloads.pop() == END_MARKER
        assert json.dumps(list(map(json.loads, payloads))) == json.dumps(elements)
