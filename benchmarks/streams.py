"""Streamed requests like an application's, and replies that are timed and checked."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from random import Random

from benchmarks.processes import BrokenRun
from benchmarks.replay_engine import MODEL, answer

_SYSTEM_PROMPTS, _SYSTEM_BYTES = 8, 1200
_QUESTION_BYTES = (400, 1200)
_VOCABULARY = (
    "the of and to in for on with claim account customer payment policy branch statement interest "
    "summarise explain transfer balance dispute mortgage limit review file. today, 2,400 17 why? "
    'Zürich €90 "urgent"'
)
_CARRIES_TOKEN = re.compile(rb'"(content|arguments|text|delta)":"[^"]')
_TOOL = {"type": "function", "function": {"name": "file_case", "parameters": {"type": "object"}}}
CHAT, TOOLS, RESPONSES, ANTHROPIC = "chat", "tools", "responses", "anthropic"
PATHS = {
    CHAT: "/v1/chat/completions",
    TOOLS: "/v1/chat/completions",
    RESPONSES: "/v1/responses",
    ANTHROPIC: "/v1/messages",
}
_ENDINGS = (b"data: [DONE]\n\n", b'"type":"response.completed"}\n\n', b'"message_stop"}\n\n')


class Prompts:
    """A few system prompts, and a new question each time. Every instance gives the same ones."""

    def __init__(self):
        self._random = random = Random(0)
        words = _VOCABULARY.split()
        lines = (" ".join(random.choices(words, k=random.randint(5, 40))) for _ in range(2000))
        self._text = "\n".join(lines)
        self._systems = [self._passage(_SYSTEM_BYTES) for _ in range(_SYSTEM_PROMPTS)]
        self._count = 0

    def next(self, tokens, kind=CHAT):
        """A request's seed, which chooses its answer, and its body."""
        self._count += 1
        question = self._passage(self._random.randint(*_QUESTION_BYTES))
        messages = [
            {"role": "system", "content": self._random.choice(self._systems)},
            {"role": "user", "content": f"Case {self._count}: {question}"},
        ]
        request = {"model": MODEL, "stream": True}
        if kind == RESPONSES:
            request |= {"input": messages, "max_output_tokens": tokens}
        elif kind == ANTHROPIC:
            system, *turns = messages
            request |= {"system": system["content"], "messages": turns, "max_tokens": tokens}
        else:
            request |= {"messages": messages, "seed": self._count}
            request |= {"max_tokens": tokens, "ignore_eos": True}
        if kind == TOOLS:
            request["tools"] = [_TOOL]
        return self._count, json.dumps(request, ensure_ascii=False).encode()

    def _passage(self, size):
        start = self._random.randrange(len(self._text) - size)
        return self._text[start : start + size]


def _text_of(event):
    match event:
        case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]}:
            return text
        case {"choices": [{"delta": {"content": str(text)}}]}:
            return text
        case {"delta": str(text)} | {"delta": {"text": text}}:
            return text
    return ""


@dataclass
class Reply:
    """A transport's receiver. It wakes no task for a token, so it can't starve what it measures."""

    seed: int
    tokens: int
    sent_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    ended_at: float | None = None  # stays None if the answer broke off
    pieces: list = field(default_factory=list)
    read_at: list = field(default_factory=list)  # from the first token on
    is_over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ttft_ms(self):
        return (self.read_at[0] - self.sent_at) * 1000

    @property
    def is_served(self):
        return bool(self.status == 200 and self.ended_at and self.read_at)

    def verify(self, answer=answer):
        """Every token arrived, in order, and the stream ended properly."""
        body = b"".join(self.pieces)
        if self.status != 200 or not body.endswith(_ENDINGS):
            raise BrokenRun(f"a stream had status {self.status} and ended with {body[-200:]!r}")
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
        text = "".join(map(_text_of, events))
        if text != (expected := answer(self.seed, self.tokens)):
            raise BrokenRun(f"a stream read {text!r} in place of {expected!r}")

    def on_sending(self, reused):
        pass

    def on_head(self, status, headers):
        self.status = status

    def on_body(self, data, last=False):
        self.pieces.append(data)
        if self.read_at or _CARRIES_TOKEN.search(data):
            self.read_at.append(time.perf_counter())

    def on_end(self):
        self.ended_at = time.perf_counter()
        self.is_over.set()

    def on_error(self, reason):
        self.is_over.set()
