"""A call that may have done something is not made twice."""

import pytest

from tests.gateway.test_pools import pool
from tests.gateway.test_retries import fleet, resets
from tests.support.events import CHAT
from tests.support.upstream import replies

RESPONSES, MESSAGES, GEMINI = "/v1/responses", "/v1/messages", "/v1beta/models/m:generateContent"
UNSTORED = {"store": False}


def tools(*kinds):
    return {"tools": [{"type": kind} for kind in kinds]}


@pytest.mark.parametrize(
    ("path", "body", "deliveries"),
    [
        (RESPONSES, {}, 1),
        (RESPONSES, {"store": None}, 1),
        (RESPONSES, UNSTORED | {"background": True}, 1),
        (RESPONSES, UNSTORED | {"conversation": "conv_1"}, 1),
        (RESPONSES, UNSTORED | {"prompt": {"id": "pmpt_1"}}, 1),
        (RESPONSES, UNSTORED | tools("function", "mcp"), 1),
        (RESPONSES, UNSTORED | tools("not_invented_yet"), 1),
        (RESPONSES, UNSTORED | tools("function", "apply_patch"), 2),
        (CHAT, {"store": True}, 1),
        (CHAT, {"web_search_options": {}}, 1),
        (CHAT, UNSTORED | tools("function"), 2),
        ("/v1/completions", {"prompt": "a"}, 2),
        (MESSAGES, tools("code_execution_20250825"), 1),
        (MESSAGES, {"mcp_servers": [{"name": "s"}]}, 1),
        (MESSAGES, {"tools": [{"name": "own"}, {"type": "bash_20250124"}]}, 2),
        (GEMINI, {"tools": [{"codeExecution": {}}]}, 1),
        (GEMINI, {"tools": [{"functionDeclarations": []}]}, 2),
    ],
)
async def test_deliveries_after_a_reset(harness, path, body, deliveries):
    asked, gateway = await fleet(harness, resets)
    received = await gateway.send({"model": "m"} | body, path)
    assert (len(asked), received.status) == (deliveries, 502 if deliveries == 1 else 200)


@pytest.mark.parametrize(("status", "deliveries"), [(429, 2), (502, 1), (503, 1)])
async def test_only_a_rate_limit_proves_that_nothing_was_done(harness, status, deliveries):
    asked, gateway = await fleet(harness, replies({}, status))
    await gateway.send({"model": "m"}, RESPONSES)
    assert len(asked) == deliveries


async def test_it_falls_back_only_if_it_was_never_sent(harness):
    first, spare = await harness.upstream(resets), await harness.upstream(engine="vllm")
    pools = [pool("a", first, fallback={"pool": "b"}), pool("b", spare)]
    gateway = await harness.gateway(pools=pools)
    assert ((await gateway.send({"model": "m"}, RESPONSES)).status, spare.calls) == (502, [])
    await first.stop()
    assert (await gateway.send({"model": "m"}, RESPONSES)).status == 200
