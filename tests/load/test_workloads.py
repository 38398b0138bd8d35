import json
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgate.config import ConfigError
from tailgate.load.target import Target
from tailgate.load.traces import TraceRequest
from tailgate.load.workloads import (
    Lengths,
    PromptFile,
    Scale,
    Shape,
    shapes_from_trace,
    workload_from_records,
    zipf_workload,
)
from tailgate.prefix import PrefixTracker
from tailgate.wire.dialect import split_fields
from tailgate.wire.prompt import prompt_parts
from tests.support.records import record
from tests.support.replayed import WORKLOADS

ENGINE = Target(url="http://127.0.0.1", model="m", ignore_eos=True)
ANTHROPIC = replace(ENGINE, api="anthropic")


def rendered(messages):
    return "".join(f"<{message['role']}>{message['content']}" for message in messages)


def prompt(planned, salt="s"):
    return rendered(planned.body(ENGINE, salt)["messages"])


def common(first, second):
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


def reuse(prompts):
    """The share of all text that a cache without limits would serve."""
    longest = (
        max((common(text, before) for before in prompts[:n]), default=0)
        for n, text in enumerate(prompts)
    )
    return sum(longest) / sum(map(len, prompts))


def blocks(shape):
    body = shape.body(ANTHROPIC, "s")
    return [*body.get("system", ()), *body["messages"][0]["content"]]


_SIZES = st.tuples(st.integers(1, 60), st.integers(0, 60), st.integers(0, 70), st.integers(0, 99))


@given(st.lists(_SIZES, min_size=2, max_size=12))
def test_any_family_of_prompts_has_its_lengths_and_shares_what_it_should(sizes):
    shapes, pairs = [], []
    for tokens, system, shared, pick in sizes:
        shape = Shape(input_tokens=tokens, output_tokens=1, system_tokens=system)
        if shapes:
            pairs.append((earlier := shapes[pick % len(shapes)], shape.begin_like(earlier, shared)))
        shapes.append(shape)
    words = {id(shape): "".join(block["text"] for block in blocks(shape)) for shape in shapes}
    for shape in shapes:
        messages = shape.body(ENGINE, "s")["messages"]
        assert "".join(message["content"] for message in messages) == words[id(shape)]
        assert len(words[id(shape)].split()) == shape.input_tokens
        assert all(block["text"] for block in blocks(shape)) and messages[-1]["content"]
        assert sum("cache_control" in block for block in blocks(shape)) <= 4
    for earlier, later in pairs:
        shared = common(words[id(earlier)], words[id(later)]) // 4
        assert later.shared_tokens <= shared <= later.shared_tokens + 3


def test_a_new_salt_shares_nothing():
    shape = Lengths(200, 10, 1).request()
    assert prompt(shape) == prompt(shape)
    assert reuse([prompt(shape, "a"), prompt(shape, "b")]) < 0.02


def test_a_trace_keeps_its_sharing_when_scaled():
    trace = [TraceRequest(0, 1100, 50, (0, 1, 2)), TraceRequest(8, 1500, 10, (0, 1, 3))]
    trace += [TraceRequest(9, 1000, 0, (4, 1)), TraceRequest(9, 700, 1, ())]
    shapes = shapes_from_trace(trace, Scale(speed=4, input=0.5, output=0.1))
    assert [(s.at_s, s.input_tokens, s.shared_tokens, s.output_tokens) for s in shapes] == [
        *((0, 550, 0, 5), (2, 750, 512, 1), (2.25, 500, 0, 1), (2.25, 350, 0, 1))
    ]
    first, second = blocks(shapes[0]), blocks(shapes[1])
    assert first[0] == second[0] and "cache_control" in first[0]
    assert len(first[0]["text"].split()) == 512


def test_zipf_popularity_and_rate():
    settings = {"per_s": 50, "prefixes": 4, "exponent": 1, "lengths": Lengths(20, 5, 1), "seed": 1}
    shapes = zipf_workload(requests=2500, **settings).requests
    counts = Counter(prompt(shape)[:80] for shape in shapes)
    assert sorted(counts.values()) == pytest.approx([300, 400, 600, 1200], rel=0.12)
    assert [s.at_s for s in shapes] == sorted(s.at_s for s in shapes)
    assert shapes[-1].at_s == pytest.approx(50, abs=0.2)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_fingerprints_alone_restore_the_sharing(workload):
    tracker, start = PrefixTracker(b"key"), datetime.now(UTC)
    originals, records = [], []
    for number, messages in enumerate(workload(Random(1), 80)):
        fields = split_fields(json.dumps({"messages": messages}).encode())
        originals.append(rendered(messages))
        records.append(
            record(
                started_at=start + timedelta(seconds=number),
                prefix=tracker.read("m", prompt_parts("chat", fields)).stored(),
                input_tokens=len(originals[-1]) // 4,
                output_tokens=number + 1,
            )
        )
    shapes = workload_from_records(records, Scale(), "").requests
    assert [(s.at_s, s.input_tokens, s.output_tokens) for s in shapes] == [
        (n, r.input_tokens, n + 1) for n, r in enumerate(records)
    ]
    assert reuse([prompt(shape) for shape in shapes]) == pytest.approx(reuse(originals), abs=0.05)


def test_records_that_lack_counts_are_estimated_and_owned_up_to():
    records = [record(input_tokens=10, output_tokens=7), record(prompt_bytes=400)]
    workload = workload_from_records(records, Scale(), "")
    assert [(s.input_tokens, s.output_tokens) for s in workload.requests] == [(10, 7), (100, 7)]
    assert "2 records have no `prefix`" in workload.warnings[0]
    assert "1 records lack a token count" in workload.warnings[1]


def prompt_file(tmp_path, *bodies, api=None):
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    return PromptFile(path, api, output_tokens=9)


def test_own_prompts_keep_their_fields_and_get_a_salt(tmp_path):
    system = {"role": "system", "content": "rules " * 50}
    tool = {"type": "function", "function": {"name": "f"}}
    first = {"messages": [system, {"role": "user", "content": "a"}], "max_completion_tokens": 5}
    second = {"messages": [system, {"role": "user", "content": "b"}], "temperature": 0}
    file = prompt_file(tmp_path, first, second, {"prompt": "c", "model": "x", "tools": [tool]})
    planned = file.workload(3, per_s=1, seed=0).requests
    a, b, c = (request.body(ENGINE, "s") for request in planned)
    assert a["messages"][0] == b["messages"][0] == system | {"content": "[s] " + "rules " * 50}
    assert (a["max_tokens"], b["max_tokens"], b["temperature"], c["model"]) == (5, 9, 0, "m")
    assert c["messages"] == [{"role": "user", "content": "[s] c"}]
    assert c["tools"][0]["function"] == {"name": "f", "description": "[s] "}
    assert not {"ignore_eos", "max_completion_tokens"} & a.keys()
    assert [request.shared_tokens > 70 for request in planned] == [False, True, False]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": "secret"}, "needs `messages`"),
        ({"prompt": "secret", "max_tokens": "many"}, "`max_tokens` must be a whole number"),
        ({"prompt": "secret \ud800"}, "half a character"),
        ({"system": "secret", "messages": [{"role": "user"}]}, "in the anthropic style"),
    ],
)
def test_a_prompt_that_cannot_be_sent_is_named_by_its_line(tmp_path, body, cause):
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}") as raised:
        prompt_file(tmp_path, {"prompt": "fine"}, body, api="openai")
    assert "secret" not in str(raised.value)
