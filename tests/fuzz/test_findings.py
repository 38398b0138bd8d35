"""Inputs that once broke a property."""

import pytest

from fuzz import samples, targets
from fuzz.case import Case

TOOL_CALL = b'{"candidates":[{"content":{"parts":[{"functionCall":{"args":{}}}]}}]}'

FINDINGS = {
    "an excerpt kept a tool's arguments": (
        "reader",
        Case(TOOL_CALL, samples.PATHS.index(samples.GEMINI)),
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_stays_fixed(finding):
    name, case = FINDINGS[finding]
    targets.load(name).check(case)
