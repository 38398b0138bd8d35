"""Inputs that once broke a property."""

import pytest

from fuzz import samples, targets
from fuzz.case import Case

TOKEN = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n'
BAD_ESCAPES = b"".join(TOKEN % text for text in (b"a", b"a", b"a", b"\\u12", b"a", b"\\x"))
TOOL_CALL = b'{"candidates":[{"content":{"parts":[{"functionCall":{"args":{}}}]}}]}'
INNER = b"GET /inner HTTP/1.1\r\n\r\n"
WITH_INNER = b"POST /health HTTP/1.1\r\n%%b\r\ncontent-length: %d\r\n\r\n%b" % (len(INNER), INNER)

FINDINGS = {
    "an excerpt kept a tool's arguments": (
        "reader",
        Case(TOOL_CALL, samples.PATHS.index(samples.GEMINI)),
    ),
    "a lookalike that is no JSON was a token": ("answer", Case(BAD_ESCAPES)),
    "and so it was in the lane": ("lane", Case(BAD_ESCAPES)),
    "a body behind a WebSocket's offer was read as a request": (
        "data_port",
        Case(WITH_INNER % b"connection: upgrade\r\nupgrade: websocket"),
    ),
    "and so was one behind two Connection headers": (
        "data_port",
        Case(WITH_INNER % b"connection: upgrade\r\nconnection: keep-alive\r\nupgrade: h2c"),
    ),
    "a request without a version was taken": ("data_port", Case(b"GET /\r\n\r\n")),
    "any label was a rank": ("metrics", Case(b'vllm:num_requests_running{engine="0\r\x00"} 1')),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_stays_fixed(finding):
    name, case = FINDINGS[finding]
    targets.load(name).check(case)
