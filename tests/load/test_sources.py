"""A sweep with recorded prompts, and a slice of a trace."""

import json

import pytest

from tests.support.planning import recorded, stored


@pytest.fixture
def trace(tmp_path):
    """A request a minute, out of order. All begin with one block, and each is a token longer."""
    rows = (
        {"timestamp": 5000 + 60_000 * n, "input_length": 600 + n, "output_length": 2}
        | {"hash_ids": [0, n + 1]}
        for n in (3, 0, 5, 1, 4, 2)
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def words_sent(upstream):
    return [
        "".join(message["content"] for message in call.json()["messages"]).split()
        for call in upstream.posts[1:]
    ]


@pytest.mark.parametrize(
    ("part", "lengths"), [("1m-3m", [601, 602]), ("4m-", [604, 605]), ("-1m", [600])]
)
async def test_a_replay_takes_a_slice_of_a_trace(load, scripted, trace, part, lengths):
    upstream = await scripted(owner="vllm")
    await load("replay", upstream, "--speed 3000 --trace", trace, f"--slice={part}")
    assert [len(words) for words in words_sent(upstream)] == lengths


async def test_a_sweep_goes_round_a_trace_with_new_text(load, scripted, trace):
    upstream = await scripted(owner="vllm")
    await load("sweep", upstream, "--concurrency 1 --requests 8 --trace", trace)
    sent = words_sent(upstream)
    assert [len(words) for words in sent] == [*range(600, 606), 600, 601]
    assert sent[0][:512] == sent[5][:512] != sent[6][:512] == sent[7][:512]


async def test_a_sweep_takes_the_records_lengths_and_prefixes(load, scripted, tmp_path):
    upstream, records = await scripted(owner="vllm"), recorded(without="search")[:6]
    store = tmp_path / stored(tmp_path, records)
    await load("sweep", upstream, "--concurrency 1 --requests 6 --records", store)
    sent = words_sent(upstream)
    assert [len(words) for words in sent] == [record.input_tokens for record in records]
    assert len({tuple(words[:500]) for words in sent}) == 1


@pytest.mark.parametrize(
    ("test", "flags", "said"),
    [
        ("replay", "--slice 10m-", "no request lies in that slice. The trace lasts 300 s"),
        ("replay", "--slice 2m-1m", "must end after it begins"),
        ("replay", "--slice 1-2m", "give both ends of '1-2m' a unit"),
        ("replay", "--slice 2m", "is not FROM-TO"),
        ("sweep", "--question-tokens 5", "is for made-up prompts, not for --trace"),
    ],
)
async def test_a_flag_that_cannot_work_is_refused(load, scripted, trace, test, flags, said):
    ran = await load(test, await scripted(), flags, "--trace", trace)
    assert ran.code == 2 and said in ran.err
