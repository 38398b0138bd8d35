"""A replica that answers as each request's plan says: `python -m ... PORT SEED [CERT KEY]`.

SIGUSR1 freezes or thaws its engine, while /health goes on answering. SIGUSR2 resets every
connection.
"""

import asyncio
import signal
import socket
import ssl
import struct
import sys
import time

import httptools
import uvloop

from benchmarks.soak.plans import MODEL, NARROW_MODEL, Plan, encode

WRONG_REQUEST = 418
_USAGE_OPTION = b',"stream_options":{"include_usage":true}'
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_LAST_CHUNK = b"0\r\n\r\n"


def reset(transport):
    if not transport.is_closing():
        at_once = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        transport.abort()


def _response(body, status=200):
    head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\nretry-after: 0\r\n" % status
    return head + b"content-length: %d\r\n\r\n%b" % (len(body), body)


def writes_for(plan, with_usage):
    kind, parts = plan.kind, plan.parts(with_usage)
    if kind.replica == "hangs_before_head":
        return []
    if kind.replica == "refuses" or not kind.stream:
        whole = _response(parts[0], kind.status)
        return [whole[: -len(parts[0]) // 2] if kind.replica == "resets" else whole]
    body = b"".join(parts) + (b'data: {"unfini' if kind.replica == "resets" else b"")
    count = 3 if kind.padding else kind.tokens or 3
    edges = [0, *(int(len(body) * (n + plan.cut) / count) for n in range(count - 1)), len(body)]
    pieces = filter(None, map(body.__getitem__, map(slice, edges, edges[1:])))
    writes = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces]
    writes[0] = _STREAM_HEAD + writes[0]
    if kind.replica != "resets" and not kind.replica.startswith("hangs"):
        writes[-1] += _LAST_CHUNK
    return writes


class Engine:
    def __init__(self, seed):
        self.seed = seed
        self.connections = set()
        self.frozen = False
        self.writes = 0
        self._started = time.time()

    def freeze_or_thaw(self):
        self.frozen = not self.frozen

    def reset_all(self):
        for transport in list(self.connections):
            reset(transport)

    def page(self, path):
        if path == b"/metrics":
            return (
                f"vllm:num_requests_waiting 0\nvllm:generation_tokens_total {self.writes}\n"
                f"process_start_time_seconds {self._started}\n"
            ).encode()
        models = [{"id": name, "owned_by": "vllm"} for name in (MODEL, NARROW_MODEL)]
        return encode({"data": models, "version": "0.0"})


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport
        self._engine.connections.add(transport)

    def connection_lost(self, error):
        self._engine.connections.discard(self._transport)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._marker, self._body = b"", None, bytearray()

    def on_url(self, url):
        self._path += url

    def on_header(self, name, value):
        if name.lower() == b"x-request-id":
            self._marker = value

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        if self._parser.get_method() == b"GET":
            self._transport.write(_response(self._engine.page(self._path)))
        elif self._marker is None:  # the gateway's one-token probe
            self._play([_response(b'{"choices":[]}')], 0.01, False)
        else:
            self._answer(Plan(self._engine.seed, Plan.number_in(self._marker)))

    def _answer(self, plan):
        injected = plan.body[:-1] + _USAGE_OPTION + b"}"
        if self._body not in (plan.body, injected) or self._path.decode() != plan.path:
            self._transport.write(_response(b"{}", WRONG_REQUEST))
            return
        writes = writes_for(plan, _USAGE_OPTION in self._body)
        self._play(writes, plan.kind.pace_s, plan.kind.replica == "resets")

    def _play(self, writes, pace_s, then_reset):
        if self._transport.is_closing():
            return
        if writes and not self._engine.frozen:
            self._transport.write(writes.pop(0))
            self._engine.writes += 1
        elif then_reset and not writes:
            reset(self._transport)
        if writes or then_reset:
            asyncio.get_running_loop().call_later(pace_s, self._play, writes, pace_s, then_reset)


async def serve(port, seed, *files):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if files else None
    if tls:
        tls.load_cert_chain(*files)
    engine, loop = Engine(seed), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, engine.freeze_or_thaw)
    loop.add_signal_handler(signal.SIGUSR2, engine.reset_all)
    server = await loop.create_server(
        lambda: Connection(engine), "127.0.0.1", port, backlog=1024, ssl=tls
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:3]), *sys.argv[3:]))
