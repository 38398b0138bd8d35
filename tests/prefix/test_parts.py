import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.prefix import PrefixTracker
from tailgate.wire.prompt import MAX_BYTES, MAX_ITEMS
from tests.prefix.support import KEY, parts_of, tool

DIALECTS = ("chat", "completions", "responses", "embeddings", "anthropic", "gemini")
MARK = {"cache_control": {"type": "ephemeral"}}
HELLO = {"role": "user", "content": "héllo"}
USER = ("messages", ["user\nhéllo".encode()])
SYSTEM = ("system", [b"Be brief."])
TOOLS = ("tools", [b'{"name":"f"}'])
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [{"role": "user", "parts": [{"text": "héllo"}]}],
}


@pytest.mark.parametrize(
    ("dialect", "body", "expected"),
    [
        (
            "chat",
            {"messages": [{"role": "developer", "content": "Be brief."}, HELLO], "cache_salt": "s"},
            [("cache_salt", [b'"s"']), SYSTEM, TOOLS, USER],
        ),
        ("responses", {"instructions": "Be brief.", "input": "héllo"}, [SYSTEM, TOOLS, USER]),
        ("responses", {"input": [HELLO | {"type": "message"}]}, [TOOLS, USER]),
        ("anthropic", {"system": "Be brief.", "messages": [HELLO]}, [TOOLS, SYSTEM, USER]),
        ("gemini", GEMINI, [SYSTEM, TOOLS, USER]),
        ("completions", {"prompt": ["Once"], "cache_salt": None}, [("prompt", [b"Once"])]),
        ("embeddings", {"input": [1, 2]}, [("prompt", [b"[1,2]"])]),
    ],
)
def test_parts_come_in_the_order_they_are_rendered(dialect, body, expected):
    assert parts_of(body | {"tools": [{"name": "f"}], "temperature": 1}, dialect) == expected


def test_json_layout_changes_nothing():
    body = {"messages": [HELLO, {"content": 'a "b"\n', "role": "assistant"}], "tools": [tool("f")]}
    assert parts_of(body, indent=2) == parts_of(body, ensure_ascii=False, separators=(",", ":"))


def test_cache_markers_change_nothing():
    def body(mark):
        result = {"type": "tool_result", "content": [{"type": "text", "text": "4"} | mark]} | mark
        text = [{"type": "text", "text": "Be brief."} | mark] if mark else "Be brief."
        messages = [{"role": "user", "content": text}, {"role": "user", "content": [result]}]
        return {"system": text, "tools": [{"name": "f"} | mark], "messages": messages}

    assert parts_of(body(MARK), "anthropic") == parts_of(body({}), "anthropic")


@pytest.mark.parametrize(
    "addition",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "user", "content": "too large a number"},
        {"role": "user", "content": "x" * 1_100_000},
    ],
    ids=["tool call", "unreadable", "huge"],
)
def test_a_later_message_leaves_earlier_ones_as_they_were(addition):
    body = json.dumps({"messages": [HELLO, addition]}).encode()
    [(_, messages)] = parts_of(body.replace(b'"too large a number"', b"1e999"))
    assert messages[:1] == USER[1]
    assert len(messages) == 2


def test_empty_fields_that_sdks_echo_change_nothing():
    echoed = HELLO | {"refusal": None, "tool_calls": []}
    assert parts_of({"messages": [echoed]}) == [USER]


def test_tool_calls_are_part_of_a_message():
    def call(arguments):
        return parts_of({"messages": [{"role": "assistant", "tool_calls": [arguments]}]})

    assert call({"x": 1}) != call({"x": 2})


def test_an_image_weighs_its_tokens_and_not_its_base64():
    def message(data):
        content = [{"type": "image_url", "image_url": {"url": data * 500_000}}]
        return parts_of({"messages": [{"role": "user", "content": content}]})[0][1][0]

    assert len(message("A")) < 5000
    assert message("A") != message("B")


@pytest.mark.parametrize(
    "messages",
    [
        lambda: json.dumps([HELLO] * 100_000).encode(),
        lambda: b'[{"role":"user","content":"' + b"x" * (16 << 20) + b'"}]',
        lambda: b"[" + b"{}," * 2_000_000 + b"{}]",
    ],
    ids=["many", "long", "empty objects"],
)
def test_a_huge_prompt_takes_bounded_memory(messages):
    body = b'{"messages":' + messages() + b"}"
    tracemalloc.start()
    parts = parts_of(body)
    prompt = PrefixTracker(KEY).read("m", parts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < prompt.size <= MAX_BYTES
    assert len(parts[0][1]) <= MAX_ITEMS
    assert peak < 3 * MAX_BYTES


def test_deep_nesting_is_still_read():
    body = b'{"messages":[{"content":' + b'[{"content":' * 400 + b"1" + b"}]" * 400 + b"}]}"
    assert [kind for kind, _ in parts_of(body)] == ["messages"]


KEYS = st.sampled_from(["role", "content", "parts", "text", "type", "cache_control", "source"])
LEAVES = st.sampled_from([None, True, 0, 1.5, 10**40, "", "system", "text", "é", "system\nx"])
VALUES = st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=8)
FIELDS = st.sampled_from(
    ["messages", "tools", "system", "input", "prompt", "contents", "instructions", "cache_salt"]
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(FIELDS, VALUES, max_size=4))
def test_any_shape_is_read_and_can_be_served(body):
    tracker = PrefixTracker(KEY)
    for dialect in DIALECTS:
        parts = parts_of(body, dialect)
        assert len(dict(parts)) == len(parts)
        assert all(type(item) is bytes for _, items in parts for item in items)
        visit = tracker.dispatched(tracker.read("m", parts), "a", 0)
        assert tracker.finished(visit, 100, 0, 0).miss_reason
