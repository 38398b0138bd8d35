"""What the fuzzer starts from: the captures, and by hand what no captured engine speaks."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tests.support import events

CAPTURES = Path(__file__).parents[1] / "tests" / "captures"
GEMINI = "/v1beta/models/g:streamGenerateContent"
PATHS = (events.CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages", GEMINI)

_MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_ANTHROPIC_REQUEST = {
    "model": "m",
    "system": [{"type": "text", "text": "Be brief.", **_MARK}],
    "tools": [{"name": "f", "input_schema": {}, **_MARK}],
    "thinking": {"type": "adaptive", "display": "summarized"},
    "metadata": {"user_id": "u"},
    "messages": [{"role": "user", "content": [{"type": "image", "source": {}, **_MARK}]}],
}
_ANTHROPIC_ANSWER = {
    "id": "msg_1",
    "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"city": "Oslo"}}],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 9, "cache_read_input_tokens": 4, "output_tokens": 5},
}
_GEMINI_REQUEST = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [{"role": "user", "parts": [{"inlineData": {"mimeType": "image/png"}}]}],
    "generationConfig": {"candidateCount": 1, "thinkingConfig": {"thinking_budget": 0}},
}
GEMINI_EVENTS = [
    events.gemini({"text": "Hm", "thought": True}),
    *(events.gemini({"text": text}) for text in ("a", 'b"}]', "c\\", "d")),
    events.gemini({"functionCall": {"name": "f", "args": {"city": "Oslo"}}}),
    events.gemini(finish="STOP", promptTokenCount=9, candidatesTokenCount=5, thoughtsTokenCount=2),
]
_LEAST_TOKENS = [  # by route
    (0, b'{"choices":[{"delta":{"content":"a"}}]}'),
    (0, b'{"choices":[{"index":1,"delta":{"reasoning":"a"}}]}'),
    (0, b'{"id":"c","created":1,"choices":[{"delta":{"content":"a"}}],"obfuscation":"x" }'),
    (0, b'{"choices":[{"delta":{"tool_calls":[{"function":{"arguments":"a"}}]}}]}'),
    (1, b'{"choices":[{"text":"a"}]}'),
    (3, b'{"type":"response.output_text.delta","delta":"a","sequence_number":1}'),
    (4, b'{"type":"content_block_delta","delta":{"text":"a"}}'),
    (5, b'{"candidates":[{"content":{"parts":[{"text":"a"}]}}]}'),
    (5, b'{"candidates":[{"content":{"parts":[{"text":"a","thought":true}]}}]}'),
]


class Exchange(NamedTuple):
    route: int  # in PATHS
    request: bytes
    reads: list[bytes]

    @property
    def is_stream(self):
        return self.reads[0].startswith((b"data:", b"event:", b":"))


def exchanges():
    by_hand = [
        (PATHS[4], _ANTHROPIC_REQUEST, [json.dumps(_ANTHROPIC_ANSWER).encode()]),
        (GEMINI, _GEMINI_REQUEST, list(map(events.sse, GEMINI_EVENTS))),
        (events.CHAT, events.chat_body(stream_options={}), events.chat_stream(5)),
    ]
    return [
        Exchange(PATHS.index(path), json.dumps(request).encode(), reads)
        for path, request, reads in (*by_hand, *_captured())
        if path in PATHS and reads
    ]


def least_streams():
    """With little else in them to change, the fuzzer soon gets to lookalikes."""
    usage = b'data: {"usage":{"prompt_tokens":1}}\n\n'
    return [(route, b"data: %b\n\n" % token * 6 + usage) for route, token in _LEAST_TOKENS]


def keys_in(text):
    """Samples with the same keys teach the fuzzer the same."""
    return frozenset(re.findall(rb'"(\w+)":', text))


def _captured():
    for path in sorted(CAPTURES.glob("*/*.json")):
        capture = json.loads(path.read_bytes())
        reads = [text.encode() for _, text in capture["reads"]]
        # A long stream is the same event many times over, and would only slow each execution.
        reads[6:-4] = []
        yield capture["request"]["path"], capture["request"].get("body"), reads
