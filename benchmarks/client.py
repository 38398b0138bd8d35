"""A streaming client that costs little, so that it doesn't starve what it measures."""

import asyncio
import json
import re
import secrets
import time
from dataclasses import dataclass, field

import httptools

from benchmarks import captured
from benchmarks.processes import HOST, BrokenRun

KEY = f"sk-{secrets.token_hex(16)}"  # LiteLLM wants one, so every route is sent it
_CARRIES_TOKEN = re.compile(rb'"content":"[^"]')


@dataclass
class Reply:
    seed: int
    tokens: int
    sent_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    ended_at: float | None = None
    pieces: list = field(default_factory=list)
    read_at: list = field(default_factory=list)  # from the first token on

    @property
    def first_token_at(self):
        return self.read_at[0]

    @property
    def ttft_ms(self):
        return (self.first_token_at - self.sent_at) * 1000

    def verify(self, answer=captured.answer):
        """Every token arrived, in order, and the stream ended properly."""
        body = b"".join(self.pieces)
        if self.status != 200 or not body.endswith(b"data: [DONE]\n\n"):
            raise BrokenRun(f"a stream had status {self.status} and ended with {body[-200:]!r}")
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        text = "".join(delta.get("content") or "" for delta in deltas)
        if text != (expected := answer(self.seed, self.tokens)):
            raise BrokenRun(f"a stream read {text!r} in place of {expected!r}")


class Connection(asyncio.Protocol):
    """Kept alive for one request after another."""

    @classmethod
    async def open(cls, port):
        _, self = await asyncio.get_running_loop().create_connection(cls, HOST, port)
        return self

    def __init__(self):
        self.reply = None
        self._ended = None
        self._parser = httptools.HttpResponseParser(self)

    @property
    def is_open(self):
        return not self._transport.is_closing()

    async def stream(self, seed, tokens, body, headers=""):
        if not self.is_open:
            raise BrokenRun("an idle connection was closed")
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: {HOST}\r\nauthorization: Bearer {KEY}\r\n"
            f"{headers}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._ended = asyncio.get_running_loop().create_future()
        self.reply = Reply(seed, tokens)
        self._transport.writelines((head.encode(), body))
        await self._ended
        return self.reply

    def close(self):
        self._transport.close()

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        if self._ended and not self._ended.done():
            self._ended.set_exception(BrokenRun("a connection closed before its stream ended"))

    def data_received(self, data):
        now = time.perf_counter()
        self._parser.feed_data(data)
        if self.reply.read_at or _CARRIES_TOKEN.search(data):
            self.reply.read_at.append(now)

    def on_body(self, piece):
        self.reply.pieces.append(piece)

    def on_message_complete(self):
        self.reply.status = self._parser.get_status_code()
        self.reply.ended_at = time.perf_counter()
        if not self._ended.done():
            self._ended.set_result(None)
