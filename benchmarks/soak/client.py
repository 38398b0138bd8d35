"""A client that behaves, or misbehaves, as a request's plan says."""

import asyncio
import socket

import httptools

from benchmarks.soak.answers import Received
from benchmarks.soak.replica import reset
from benchmarks.soak.settings import TIMEOUTS_S

_SMALL_WINDOW = 16 * 1024
_LINGER_S = 0.03
_PAUSE_S = 0.3


class Connection(asyncio.Protocol):
    @classmethod
    async def open(cls, port, small_window):
        line, loop = socket.socket(), asyncio.get_running_loop()
        try:
            line.setblocking(False)
            if small_window:
                line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_WINDOW)
            await loop.sock_connect(line, ("127.0.0.1", port))
        except BaseException:
            line.close()
            raise
        return (await loop.create_connection(cls, sock=line))[1]

    def __init__(self):
        self.received = Received()
        self.is_spoilt = False  # by bytes that answer no request
        self._parser = httptools.HttpResponseParser(self)
        self._may_go_on = False
        self._changed = asyncio.Event()

    async def play(self, plan):
        """Fills `received`. Afterwards the connection is closed, or fit for another request."""
        self.received = got = Received("garbled" if self.is_spoilt else None)
        self._may_go_on = False
        manner = plan.kind.client
        if manner.startswith("leaves"):
            await self._go_until_leaving(plan, manner)
            got.end = got.end or "left"
            if plan.resets:
                reset(self.transport)
            self.transport.close()
            return
        request = _head(plan) + plan.body
        self.transport.write(request[:-20] if manner == "stops_uploading" else request)
        if manner in ("reads_slowly", "stops_reading"):
            await self._until(lambda: got.status)
            self.transport.pause_reading()
            longer_than_allowed = 2 * TIMEOUTS_S["client"] + 1.5
            await asyncio.sleep(_PAUSE_S if manner == "reads_slowly" else longer_than_allowed)
            if not self.transport.is_closing():
                self.transport.resume_reading()
        await self._until(lambda: False)
        if got.end != "complete" or plan.closes or manner != "reads":
            self.transport.close()

    async def _go_until_leaving(self, plan, manner):
        write, got = self.transport.write, self.received
        if manner == "leaves_in_head":
            write(_head(plan)[:-20])
            await asyncio.sleep(_LINGER_S)
            return
        # The gateway's "100 Continue" proves that it has taken the request, and so owes a record.
        write(_head(plan, "expect: 100-continue\r\n"))
        await self._until(lambda: self._may_go_on)
        if got.end is None:
            write(plan.body[:-20] if manner == "leaves_in_upload" else plan.body)
        if manner in ("leaves_before_token", "leaves_mid_stream", "leaves_after_finish"):
            size = sum(map(len, plan.expected))
            await self._until(lambda: len(got.body) >= size)
        else:
            await asyncio.sleep(_LINGER_S)

    async def _until(self, condition):
        while not (self.received.end or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _end(self, how):
        self.received.end = self.received.end or how
        self._changed.set()

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self._end("cut")

    def data_received(self, data):
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.is_spoilt, self.received.end = True, "garbled"
        self._changed.set()

    def on_message_begin(self):
        if self.received.end == "complete":
            raise ValueError("a second response")

    def on_header(self, name, value):
        self.received.headers[name.lower()] = value

    def on_headers_complete(self):
        if (status := self._parser.get_status_code()) == 100:
            self._may_go_on = True
        else:
            self.received.status = status

    def on_body(self, piece):
        self.received.body += piece

    def on_message_complete(self):
        if self.received.status is not None:
            self._end("complete")


def _head(plan, more=""):
    return (
        f"POST {plan.path} HTTP/1.1\r\nhost: gateway\r\ncontent-type: application/json\r\n"
        f"x-request-id: {plan.marker}\r\ntraceparent: 00-{plan.marker}-{plan.marker[16:]}-01\r\n"
        f"{more}content-length: {len(plan.body)}\r\n\r\n"
    ).encode()
