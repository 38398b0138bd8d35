import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.config import ConfigError
from tailgate.config.files import MAX_MIB, read_filed_requests

USER = {"role": "user", "content": "SECRET Zürich\u2028"}
BODIES = [{"model": "m", "messages": [USER]}, {"prompt": "SECRET"}, {"input": "SECRET"}]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "r.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ", \n\n"),
        "".join(f"\ufeff{line}\n" for line in LINES),
        json.dumps(BODIES),
        json.dumps(BODIES, indent=2),
        "\n".join(json.dumps(body, indent=2) for body in BODIES),
        "\n".join(json.dumps({"custom_id": "a", "body": body}) for body in BODIES),
    ],
)
def test_every_way_to_save_it_reads_the_same(saved, content):
    assert [request.body for request in read_filed_requests(saved(content))] == BODIES


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Zürich: 5 €, “café”", "cp1252"), ("é", "cp1252"), ("→ü", "utf-8"), ("°本🎉🎉", "utf-8")],
)
def test_a_prompt_keeps_its_letters(saved, prompt, encoding):
    (request,) = read_filed_requests(saved(f'{{"prompt": "{prompt}"}}'.encode(encoding)))
    assert request.body == {"prompt": prompt}


@pytest.mark.parametrize(
    ("value", "route"),
    [
        (BODIES[0], "/v1/chat/completions"),
        (BODIES[1], "/v1/completions"),
        (BODIES[2], "/v1/responses"),
        (BODIES[0] | {"system": "s"}, "/v1/messages"),
        (BODIES[0] | {"tools": [{"input_schema": {}}]}, "/v1/messages"),
        ({"custom_id": "a", "params": BODIES[0]}, "/v1/messages"),
        ({"url": "/v1/embeddings", "body": BODIES[2]}, "/v1/embeddings"),
    ],
)
def test_the_route_follows_from_the_body(saved, value, route):
    (request,) = read_filed_requests(saved("\n" + json.dumps(value)))
    assert (request.line, request.route) == (2, route)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:-1]}\n{LINES[2]}", "line 3: is not valid JSON"),
        ('{\n "prompt": "SECRET",\n SECRET\n}', "line 3: is not valid JSON"),
        (CLEAN + "SECRET words", "line 4: is not valid JSON"),
        (CLEAN + '{"prompt": "a", "n": NaN}', "line 4: is not valid JSON"),
        (CLEAN + '{"text": "SECRET"}', "line 4: is not a request"),
        (f'[\n{LINES[0]},\n"SECRET"]', "line 3: is not a request"),
        (f"[\n{LINES[0]},\n", "line 1: opens an array that is never closed"),
        ('{"messages": ["SECRET"]}', "line 1: `messages` must be a list of objects"),
        ('{"prompt": ""}', "line 1: `prompt` must be text"),
        ('{"url": "/SECRET", "body": {"prompt": "a"}}', "line 1: `url` must be one of"),
        ('{"a":' * 100_000, "line 1: is not valid JSON"),
        ('\n{"prompt": "SECRET はい。"}'.encode("shift_jis"), "line 2: is not UTF-8 or cp1252"),
        (" \n[]", "holds no request"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_and_not_quoted(saved, content, message):
    with pytest.raises(ConfigError) as raised:
        read_filed_requests(saved(content))
    assert message in str(raised.value)
    assert "SECRET" not in str(raised.value)


def test_a_file_past_the_limit_is_refused(saved):
    path = saved("")
    with path.open("wb") as file:
        file.truncate((MAX_MIB << 20) + 1)
    with pytest.raises(ConfigError, match="larger than 64 MiB"):
        read_filed_requests(path)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text('{}[]",:\n\\1', max_size=3))
def test_damage_gives_requests_or_one_message(tmp_path_factory, at, removed, added):
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    path.write_text(CLEAN[:at] + added + CLEAN[at + removed :])
    try:
        assert len(read_filed_requests(path)) == len(BODIES)
    except ConfigError as error:
        assert ", line " in str(error) and "SECRET" not in str(error)
