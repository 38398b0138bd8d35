"""Gemini's counts are proto3 integers, which its JSON leaves out when they are zero."""

import pytest

from tests.support.events import gemini, sse
from tests.support.upstream import replies, streams

BODY = {"contents": [{"role": "user", "parts": [{"text": "word " * 3000}]}]}
PRICES = {"g": {"input": 1, "cached": 0.25, "output": 10}}
ANSWER = gemini({"text": "a"}, finish="STOP", promptTokenCount=3000, candidatesTokenCount=100)
BLOCKED = {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 3000}}
START = gemini({"text": "a"}, promptTokenCount=3000)


@pytest.mark.parametrize(
    ("action", "handler", "cost"),
    [
        ("generateContent", replies(ANSWER), 0.004),
        ("streamGenerateContent?alt=sse", streams(sse(START), sse(ANSWER)), 0.004),
        ("generateContent", replies(BLOCKED), 0.003),
    ],
)
async def test_the_first_call_is_a_miss_with_its_cost(harness, action, handler, cost):
    _, gateway = await harness.pair(handler, prices=PRICES)
    await gateway.send(BODY, f"/v1beta/models/g:{action}")
    record = await gateway.record()
    assert (record.cached_tokens, record.cache, record.miss_reason) == (0, "miss", "first_seen")
    assert record.cost == pytest.approx(cost)


async def test_a_stream_that_breaks_off_has_no_count(harness):
    _, gateway = await harness.pair(streams(sse(START)), prices=PRICES)
    await gateway.send(BODY, "/v1beta/models/g:streamGenerateContent?alt=sse")
    record = await gateway.record()
    assert (record.input_tokens, record.cached_tokens, record.cost) == (3000, None, None)
