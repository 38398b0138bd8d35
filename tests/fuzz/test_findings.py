"""Inputs that once broke a property."""

import pytest

from fuzz import samples, targets
from fuzz.case import Case

TOKEN = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n'
BAD_ESCAPES = b"".join(TOKEN % text for text in (b"a", b"a", b"a", b"\\u12", b"a", b"\\x"))
TOOL_CALL = b'{"candidates":[{"content":{"parts":[{"functionCall":{"args":{}}}]}}]}'

FINDINGS = {
    "an excerpt kept a tool's arguments": (
        "reader",
        Case(TOOL_CALL, samples.PATHS.index(samples.GEMINI)),
    ),
    "a lookalike that is no JSON was a token": ("answer", Case(BAD_ESCAPES)),
    "and so it was in the lane": ("lane", Case(BAD_ESCAPES)),
    "any label was a rank": ("metrics", Case(b'vllm:num_requests_running{engine="0\r\x00"} 1')),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_stays_fixed(finding):
    name, case = FINDINGS[finding]
    targets.load(name).check(case)
