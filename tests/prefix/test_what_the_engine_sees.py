"""What vLLM drops before it renders a prompt has no part in the fingerprints."""

import json

import msgspec
import pytest

from tailgate.prefix.fingerprints import Fingerprinter
from tailgate.wire.large_json import large_prompt_parts
from tests.prefix.support import KEY, parts_of, prose

HEADER = "x-anthropic-billing-header: cc_version=2.1.37; cch={};"
SYSTEM = "Be brief."
HELLO = {"role": "user", "content": "hello"}


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def system(content):
    return {"messages": [{"role": "system", "content": content}, HELLO]}


def read_in_steps(body, dialect):
    fields = msgspec.json.decode(json.dumps(body), type=dict[str, msgspec.Raw])
    steps = large_prompt_parts(dialect, fields)
    with pytest.raises(StopIteration) as done:
        while True:
            next(steps)
    return done.value.value


@pytest.mark.parametrize("read", [parts_of, read_in_steps])
@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("anthropic", {"system": blocks(HEADER, SYSTEM), "messages": [HELLO]}),
        ("anthropic", {"system": blocks(f"{HEADER}\nmore of it", SYSTEM), "messages": [HELLO]}),
        ("anthropic", {"system": f"{HEADER}\n{SYSTEM}", "messages": [HELLO]}),
        ("anthropic", system(blocks(HEADER, SYSTEM))),
        ("chat", system(f"{HEADER}\n{SYSTEM}")),
        ("chat", system(blocks(HEADER, SYSTEM))),
        ("chat", system(blocks(f"{HEADER}\n{SYSTEM}"))),
        ("responses", {"instructions": f"{HEADER}\n{SYSTEM}", "input": "hello"}),
        ("chat", {"messages": [{"role": "system", "content": SYSTEM, "id": "7"}, HELLO]}),
    ],
)
def test_what_the_engine_drops_is_left_out(read, dialect, body):
    assert read(body, dialect) == [("system", [b"Be brief."]), ("messages", [b"user\nhello"])]


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("chat", system(f"{SYSTEM}\n{HEADER}")),
        ("chat", {"messages": [{"role": "user", "content": HEADER}]}),
        ("chat", {"messages": [{"role": "developer", "content": blocks(HEADER)}]}),
        ("chat", {"messages": [HELLO | {"name": HEADER}]}),
        ("anthropic", {"messages": [HELLO], "chat_template_kwargs": {"date": HEADER}}),
    ],
)
def test_what_the_engine_keeps_is_kept(dialect, body):
    assert any(HEADER.encode() in item for _, items in parts_of(body, dialect) for item in items)


@pytest.mark.parametrize(
    ("dialect", "released"), [("chat", "482d8cd795f23872"), ("anthropic", "f947336dff119562")]
)
def test_an_ordinary_prompt_keeps_the_fingerprint_that_stores_hold(dialect, released):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    result = {"role": "tool", "tool_call_id": "1", "content": blocks("4")}
    body = {
        "system": blocks("One.", "Two."),
        "tools": [{"name": "f"}],
        "messages": [*system(blocks(SYSTEM, "Be kind."))["messages"], call, result],
    }
    assert Fingerprinter(KEY).read("m", parts_of(body, dialect)).stored()[-1][1] == released


async def test_claude_codes_turns_stay_on_their_replica(harness):
    engines = await harness.simulated(4, prompt_tokens_details=False)
    gateway = await harness.gateway(*engines)
    for user in range(6):
        messages, records = [], []
        for turn in range(4):
            messages.append({"role": "user", "content": prose(800, f"{user} {turn}")})
            head = blocks(HEADER.format(f"{user}{turn}"), prose(4000, "system"))
            body = {"model": "m", "max_tokens": 2, "system": head, "messages": messages}
            await gateway.send(body, "/v1/messages")
            records.append(await gateway.record())
            messages.append({"role": "assistant", "content": "Done."})
        first, *follow_ups = records
        assert {(r.replica, r.miss_reason) for r in follow_ups} == {(first.replica, None)}
