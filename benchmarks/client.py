"""A streaming client that costs little, so that it doesn't starve what it measures."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field

import httptools

from tailgate.sim.answers import word

PROMPT = "Summarise this claim for the file. " * 58  # 2 kB
_CARRIES_TOKEN = re.compile(rb'"content":"[^"]')


class BrokenRun(Exception):
    """Something was lost or refused, so the figures would mean nothing."""


@dataclass
class Reply:
    tokens: int
    sent_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    pieces: list = field(default_factory=list)

    @property
    def ttft_ms(self):
        return (self.first_token_at - self.sent_at) * 1000

    def verify(self):
        """Every token arrived, in order, and the stream ended properly."""
        body = b"".join(self.pieces)
        if self.status != 200 or not body.endswith(b"data: [DONE]\n\n"):
            raise BrokenRun(f"a stream had status {self.status} and ended with {body[-200:]!r}")
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        text = "".join(delta.get("content") or "" for delta in deltas)
        if text != "".join(map(word, range(self.tokens))):
            raise BrokenRun(f"a stream of {self.tokens} tokens read {text!r}")


class Connection(asyncio.Protocol):
    """Kept alive for one request after another."""

    @classmethod
    async def open(cls, port):
        _, self = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return self

    def __init__(self):
        self.reply = None
        self._ended = None
        self._parser = httptools.HttpResponseParser(self)

    async def stream(self, tokens):
        if self._transport.is_closing():
            raise BrokenRun("an idle connection was closed")
        messages = [{"role": "user", "content": PROMPT}]
        request = {"model": "sim", "messages": messages, "stream": True}
        body = json.dumps(request | {"max_tokens": tokens, "ignore_eos": True}).encode()
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        )
        self._ended = asyncio.get_running_loop().create_future()
        self.reply = Reply(tokens)
        self._transport.write(head + body)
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
        self._parser.feed_data(data)

    def on_body(self, piece):
        reply = self.reply
        if reply.first_token_at is None and _CARRIES_TOKEN.search(piece):
            reply.first_token_at = time.perf_counter()
        reply.pieces.append(piece)

    def on_message_complete(self):
        self.reply.status = self._parser.get_status_code()
        self.reply.ended_at = time.perf_counter()
        if not self._ended.done():
            self._ended.set_result(None)
