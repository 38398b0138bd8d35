"""A large body, read in steps, reads as it would at once."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.prefix.fingerprints import Fingerprinter
from tailgate.wire import large_json
from tailgate.wire.dialect import MOST_FIELDS
from tailgate.wire.large_json import Unbalanced, read_large_body, runs_of
from tailgate.wire.request import recognise, with_usage
from tests.support.events import CHAT, chat_body
from tests.support.large_bodies import at_once, everything_is_large, finish, in_steps
from tests.support.prompt_shapes import PROSE, SHAPES

TRICKY = st.text('\\"[]{},: aé\n', max_size=12)
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=4),
    max_leaves=12,
)
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": VALUES})
TOOLS = st.dictionaries(st.sampled_from(["name", "cache_control"]), VALUES)
BODIES = st.fixed_dictionaries(
    {"model": TRICKY, "messages": st.lists(MESSAGES | VALUES, max_size=5) | TRICKY},
    optional={"tools": st.lists(TOOLS, max_size=3), "system": VALUES, "stream": st.booleans()},
)


@settings(max_examples=150)
@given(st.lists(VALUES, max_size=6), st.sampled_from([None, 1]), st.integers(1, 40))
def test_runs_hold_whole_members_wherever_windows_end(members, indent, window):
    text = json.dumps(members, indent=indent).encode()
    with everything_is_large(window):
        runs = [run for run in runs_of(memoryview(text)) if run is not None]
        decoded = [json.loads(b"[%b]" % run) for run in runs]
        for run, items in zip(runs, decoded, strict=True):
            assert len(items) <= 1 or not large_json.is_one_member(run)
        for broken in (text[:-1], text[:-1] + b"}", text + b"x"):
            with pytest.raises(Unbalanced):
                list(runs_of(memoryview(broken)))
    assert [item for items in decoded for item in items] == members


@settings(max_examples=100)
@given(BODIES, st.sampled_from([None, 1]), st.integers(4, 60))
def test_any_body_reads_alike(document, indent, window):
    body = json.dumps(document, indent=indent).encode()
    for path in (CHAT, "/v1/messages"):
        with everything_is_large(window):
            stepwise = in_steps(body, path)
        assert stepwise == at_once(body, path)


@settings(max_examples=150)
@given(st.text('\\"[]{},:a ', max_size=40), st.integers(1, 9))
def test_no_garbage_raises(garbage, window):
    with everything_is_large(window):
        for body in (f"{{{garbage}}}", f'{{"model":"m","messages":[{garbage}]}}'):
            assert in_steps(body.encode())[0].model in (None, "m")


@pytest.mark.parametrize("size", [300_000, 950_000, 3_000_000])
@pytest.mark.parametrize(
    "shape", [s for s in SHAPES if not s.startswith(("tiny k", "tiny b", "d"))]
)
def test_an_ordinary_prompt_keeps_its_parts_and_switches(shape, size):
    body = f'{{"model":"m",{SHAPES[shape](size)},"stream":true}}'.encode()
    assert in_steps(body) == at_once(body)


@pytest.mark.parametrize(
    "prompt",
    [list(range(60_000)), [list(range(60_000))], [PROSE] * 9000, [[1, 2]] * 50_000, PROSE * 9000],
    ids=["token IDs", "wrapped", "many texts", "many lists", "one text"],
)
def test_completions_keep_their_parts_and_choices(prompt):
    body = json.dumps({"prompt": prompt, "n": 2}).encode()
    assert in_steps(body, "/v1/completions") == at_once(body, "/v1/completions")


def test_what_engines_take_beyond_json_is_read_at_any_size():
    messages = [{"role": "user", "content": text} for text in ("\ud83d", "x" * 9_000_000, "b")]
    body = json.dumps(chat_body(messages=messages, temperature=float("nan")))
    options, [(_, items)] = in_steps(body.encode("utf-8-sig"))
    assert (options.model, options.stream, len(items)) == ("m", True, 2)


@pytest.mark.parametrize("read", [at_once, in_steps])
def test_a_body_with_too_many_fields_is_left_unread(read):
    for count, model in ((MOST_FIELDS - 1, "m"), (MOST_FIELDS, None), (50_000, None)):
        body = json.dumps(dict.fromkeys(range(count), 0) | {"model": "m"})
        assert read(body.encode())[0].model == model


@pytest.mark.parametrize("shape", SHAPES)
def test_the_number_of_steps_follows_the_size(shape):
    def steps(size):
        body = f'{{"model":"m",{SHAPES[shape](size)}}}'.encode()
        return sum(1 for _ in read_large_body(recognise("POST", CHAT), body))

    fewest = 0 if shape == "tiny keys" else 1_000_000 // large_json.WINDOW // 2  # it gives up early
    assert fewest <= steps(1_000_000) <= steps(2_000_000) <= (200 if fewest else 0)


def test_fingerprints_in_steps_are_those_taken_at_once():
    parts = [("cache_salt", [b"s" * 700_000]), ("messages", [PROSE.encode() * 20_000] * 2)]
    fingerprinter = Fingerprinter(b"key")
    assert finish(fingerprinter.read_in_steps("m", parts)) == fingerprinter.read("m", parts)
    assert sum(1 for _ in fingerprinter.read_in_steps("m", parts)) > 10


@pytest.mark.parametrize("options", [{}, {"stream_options": {"other": 1}}])
def test_usage_is_asked_for_without_a_copy(options):
    document = chat_body(padding="x" * 200_000, **options)
    (call := recognise("POST", CHAT)).read_body(body := json.dumps(document).encode())
    spliced = with_usage(call, body)
    asking = options.get("stream_options", {}) | {"include_usage": True}
    assert msgspec.json.decode(sent := b"".join(spliced.pieces)) == document | {
        "stream_options": asking
    }
    assert len(spliced) == len(sent)
    assert sum(len(piece) for piece in spliced.pieces if type(piece) is bytes) < 200
