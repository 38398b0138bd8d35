"""Replicas that replay a real vLLM's events at a set pace, and cost little whatever the load.

A request's first token comes after a fixed time. Its others come with the replica's steps, each of
which gives every stream a token.
"""

import argparse
import asyncio
import gc
import random
import time

import httptools
import msgspec

from benchmarks import captured
from benchmarks.processes import HOST

_BYTES_PER_TOKEN = 4


class Request(msgspec.Struct):
    messages: list[msgspec.Raw]
    max_tokens: int
    seed: int = 0
    stream_options: dict | None = None


class Replica:
    def __init__(self, ttft_s, step_s, phase_s):
        self.ttft_s = ttft_s
        self.decoding = {}  # an ordered set
        self.figures = dict.fromkeys((b"running", b"generated", b"input", b"cached"), 0)
        self.figures[b"started"] = time.time() - 3600
        self._step_s, self._phase_s = step_s, phase_s
        self._openings = set()
        self._is_stepping = False

    def cached_tokens(self, messages):
        """A first message that it has seen before is a hit."""
        opening = hash(bytes(messages[0]))
        is_known = opening in self._openings
        self._openings.add(opening)
        return is_known * len(messages[0]) // _BYTES_PER_TOKEN

    def join_steps(self, stream):
        self.decoding[stream] = None
        if not self._is_stepping:
            self._plan_step()

    def _plan_step(self):
        self._is_stepping = True
        loop = asyncio.get_running_loop()
        loop.call_later((self._phase_s - loop.time()) % self._step_s, self._step)

    def _step(self):
        for stream in list(self.decoding):
            stream.send_token()
        self._is_stepping = False
        if self.decoding:
            self._plan_step()


class Stream:
    def __init__(self, replica, transport, request_id, body):
        request = msgspec.json.decode(body, type=Request)
        self._replica, self._write = replica, transport.write
        self._arrived_at = time.monotonic()
        self._position, self._left = request.seed, request.max_tokens
        self._wants_usage = (request.stream_options or {}).get("include_usage")
        prompt_tokens = sum(map(len, request.messages)) // _BYTES_PER_TOKEN
        self._blanks = {
            b"id": request_id or b"%016x" % random.getrandbits(64),
            b"input": prompt_tokens,
            b"output": request.max_tokens,
            b"total": prompt_tokens + request.max_tokens,
            b"cached": replica.cached_tokens(request.messages),
        }
        replica.figures[b"running"] += 1
        for name in (b"input", b"cached"):
            replica.figures[name] += self._blanks[name]
        self._write(captured.HEAD % self._blanks)
        self._prefill = asyncio.get_running_loop().call_later(replica.ttft_s, self._begin)

    def _begin(self):
        self._began_at = time.monotonic()
        self._replica.join_steps(self)
        self._write(self._chunk(captured.ROLE))
        self.send_token()

    def send_token(self):
        token = self._position % len(captured.TOKENS)
        self._position += 1
        self._replica.figures[b"generated"] += 1
        if self._left > 1:
            self._left -= 1
            self._write(self._chunk(captured.TOKENS[token]))
            return
        if self._wants_usage:
            self._write(self._chunk(captured.LAST_BEFORE_USAGE[token]))
            self._blanks[b"ttft_ms"] = (self._began_at - self._arrived_at) * 1000
            self._blanks[b"decode_ms"] = (time.monotonic() - self._began_at) * 1000
        closing = captured.USAGE if self._wants_usage else captured.LAST[token]
        self._write(self._chunk(closing) + self._chunk(captured.DONE) + b"0\r\n\r\n")
        self.end()

    def end(self):
        if self._left:
            self._left = 0
            self._prefill.cancel()
            self._replica.decoding.pop(self, None)
            self._replica.figures[b"running"] -= 1

    def _chunk(self, template):
        event = template % self._blanks
        return b"%x\r\n%b\r\n" % (len(event), event)


class Server(asyncio.Protocol):
    def __init__(self, replica):
        self._replica = replica
        self._parser = httptools.HttpRequestParser(self)
        self._stream = None

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        if self._stream:
            self._stream.end()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._request_id, self._body = b"", None, bytearray()

    def on_url(self, piece):
        self._path += piece

    def on_header(self, name, value):
        if name.lower() == b"x-request-id":
            self._request_id = value

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        match self._path:
            case b"/v1/chat/completions":
                self._stream = Stream(self._replica, self._transport, self._request_id, self._body)
            case b"/metrics":
                self._answer(captured.METRICS % self._replica.figures, kind=b"text/plain")
            case b"/v1/models":
                self._answer(captured.MODELS)
            case b"/version":
                self._answer(captured.VERSION)
            case b"/health":
                self._answer(b"")
            case _:
                self._answer(b'{"detail":"Not Found"}', b"404 Not Found")

    def _answer(self, body, status=b"200 OK", kind=b"application/json"):
        head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, kind, len(body)) + body)


async def listen(replica):
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: Server(replica), HOST, 0, backlog=4096)


async def serve(options):
    step_s = options.tpot_ms / 1000
    for number in range(options.replicas):
        phase_s = 0 if options.in_step else step_s * number / options.replicas
        server = await listen(Replica(options.ttft_ms / 1000, step_s, phase_s))
        print("port", server.sockets[0].getsockname()[1], flush=True)
    gc.freeze()
    await asyncio.Future()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--ttft-ms", type=float, required=True)
    parser.add_argument("--tpot-ms", type=float, required=True)
    parser.add_argument("--in-step", action="store_true", help="all replicas step at one instant")
    # Not uvloop, which would join the writes that the captures show apart.
    asyncio.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
