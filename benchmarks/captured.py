"""Streams of any length, put together from the events that a real vLLM sent."""

import json
import re
from pathlib import Path

MODEL = "smol"
_FOLDER = Path(__file__).parents[1] / "tests/captures/vllm"
_ANSWERS = ("stalled", "usage-no-flags", "multibyte", "reasoning", "queued")
_ID = re.compile(rb'(?<="id":"chatcmpl-)[^"]*')
_CREATED = re.compile(rb'(?<="created":)\d+')
_TEXT = re.compile(rb'(?<="delta":\{"content":)"(?:[^"\\]|\\.)*"')


def _load(name):
    return json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def _body(name):
    return "".join(text for _, text in _load(name)["reads"]).encode()


def _events(name):
    """As one stream's, with a blank for its ID."""
    body = _CREATED.sub(b"1798184221", _body(name).replace(b"%", b"%%"))
    return [_ID.sub(b"%(id)b", event) + b"\n\n" for event in body.split(b"\n\n")[:-1]]


def _with_blanks(text, blanks):
    for before, blank in blanks.items():
        text, found = re.subn(rb"(?<=%b)[\d.e+]+" % re.escape(before), blank, text)
        if found != 1:
            raise ValueError(f"the capture has {before} {found} times")
    return text


def _is_token(event):
    return _TEXT.search(event) and b'"finish_reason":null' in event


def _ending_like(name):
    """Each token as the last, for which vLLM has two forms."""
    (last,) = (event for event in _events(name) if b'"finish_reason":"length"' in event)
    before, after = _TEXT.split(last)
    return [before + _TEXT.search(token)[0] + after for token in TOKENS]


HEAD = b"HTTP/1.1 200 OK\r\n%b\r\n" % b"".join(
    f"{name}: {'%(id)b' if name == 'x-request-id' else value}\r\n".encode()
    for name, value in _load("chat-stream-usage")["headers"]
)
ROLE, *_, _USAGE, DONE = _events("chat-stream-usage")
TOKENS = [
    event for name in _ANSWERS for event in _events(f"chat-stream-{name}") if _is_token(event)
]
TEXTS = [json.loads(_TEXT.search(token)[0]) for token in TOKENS]
LAST = _ending_like("chat-request-id")
LAST_BEFORE_USAGE = _ending_like("chat-stream-usage-no-flags")
USAGE = _with_blanks(
    _USAGE,
    {
        b'"prompt_tokens":': b"%(input)d",
        b'"total_tokens":': b"%(total)d",
        b'"completion_tokens":': b"%(output)d",
        b'"cached_tokens":': b"%(cached)d",
        b'"time_to_first_token_ms":': b"%(ttft_ms)a",
        b'"generation_time_ms":': b"%(decode_ms)a",
    },
)
MODELS = _body("models")
VERSION = json.dumps({"version": _load("models")["version"]}).encode()
_LABELS = b'{engine="0",model_name="smol"} '
METRICS = _with_blanks(
    (_FOLDER / "metrics-idle.txt").read_bytes().replace(b"%", b"%%"),
    {
        b"\nprocess_start_time_seconds ": b"%(started)a",
        b"vllm:num_requests_running" + _LABELS: b"%(running)d.0",
        b"vllm:generation_tokens_total" + _LABELS: b"%(generated)d.0",
        b"vllm:prefix_cache_queries_total" + _LABELS: b"%(input)d.0",
        b"vllm:prefix_cache_hits_total" + _LABELS: b"%(cached)d.0",
    },
)


def answer(seed, tokens):
    """The text of the stream that a request with this `seed` gets."""
    return "".join(TEXTS[(seed + position) % len(TEXTS)] for position in range(tokens))
