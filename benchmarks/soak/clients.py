"""Clients that behave or misbehave as their plans say, and judge what they get byte for byte.

They speak HTTP themselves, since no sound client leaves in the middle of its own request's head.
"""

import asyncio
import json
import re
import socket
import time
from dataclasses import dataclass, field

import httptools

from benchmarks.processes import HOST
from benchmarks.soak.plans import Kind, Plan
from benchmarks.soak.replica import WRONG_REQUEST, reset
from benchmarks.soak.stage import TIMEOUTS_S

ENDS_WITHIN_S = 30  # well beyond every timeout that the gateway is given
_MOST_OPEN = 150
_MOST_BEHIND_S = 0.05
_SMALL_WINDOW = 16 * 1024
_LINGER_S = 0.03
_PAUSE_S = 0.3
_ERROR_EVENT = re.compile(rb"(?:event: error\n)?data: (\{[^\n]*\})\n\n")


class Traffic:
    def __init__(self, port, seed, rate, tls=None):
        self._port, self._seed, self._rate, self._tls = port, seed, rate, tls
        self.sent = 0
        self.seen = []
        self._open = {}  # from a plan to its connection
        self._idle = []
        self._room = asyncio.Semaphore(_MOST_OPEN)

    async def flow(self, is_done):
        """Returns once `is_done()`, with every request ended and every connection closed."""
        async with asyncio.TaskGroup() as requests:
            due = time.monotonic()
            while not is_done():
                await self._room.acquire()
                requests.create_task(self._send(Plan(self._seed, self.sent)))
                self.sent += 1
                due = max(due + 1 / self._rate, time.monotonic() - _MOST_BEHIND_S)
                await asyncio.sleep(due - time.monotonic())
        while self._idle:
            self._idle.pop().transport.close()

    def replica_in_mid_stream(self, among):
        """One of these that has just begun a long stream, which a fault will therefore hit."""
        for plan, connection in self._open.items():
            got = connection.received
            name = got.headers.get(b"x-tailgate-replica", b"").decode()
            if plan.kind.name == "long_stream" and name in among and len(got.body) < 1500:
                return name
        return None

    async def _send(self, plan):
        began, connection = time.time(), None
        try:
            async with asyncio.timeout(ENDS_WITHIN_S):
                self._open[plan] = connection = await self._connection_for(plan)
                await connection.play(plan)
        except OSError as error:  # TimeoutError is one
            end = "unended" if isinstance(error, TimeoutError) else "cut"
            received = connection.received if connection else Received()
            received.end = end
            if connection:
                connection.transport.abort()
        else:
            received = connection.received
            if not connection.transport.is_closing():
                self._idle.append(connection)
        self._open.pop(plan, None)
        self._room.release()
        self.seen.append(seen(plan, received, began, time.time()))

    async def _connection_for(self, plan):
        small_window = plan.kind.padding > 0
        while self._idle and not small_window:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return await Connection.open(self._port, small_window, self._tls)


class Connection(asyncio.Protocol):
    @classmethod
    async def open(cls, port, small_window, tls):
        line, loop = socket.socket(), asyncio.get_running_loop()
        try:
            line.setblocking(False)
            if small_window:
                line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_WINDOW)
            await loop.sock_connect(line, (HOST, port))
        except BaseException:
            line.close()
            raise
        return (
            await loop.create_connection(cls, sock=line, ssl=tls, server_hostname=tls and HOST)
        )[1]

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


@dataclass
class Received:
    """`end` is `complete` or `cut`, as HTTP has it, or `left`, `unended` or `garbled`."""

    end: str | None = None
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class Seen:
    """`saw` is `whole`, `replica_error`, `gateway_error`, `broken`, `left` or `unended`.

    Two more are always a failure: `wrong_bytes`, and `hidden_break`.
    """

    marker: str
    kind: Kind
    began: float  # Unix time
    ended: float
    saw: str
    code: str | None = None  # in the gateway's own error
    status: int | None = None
    replica: str | None = None
    finished: bool = False  # the whole answer had arrived


def seen(plan, received, began, ended):
    saw, code = _judge(plan, received)
    replica = received.headers.get(b"x-tailgate-replica")
    name = replica and replica.decode()
    finished = received.status == 200 and _has_finish(plan, received.body)
    return Seen(plan.marker, plan.kind, began, ended, saw, code, received.status, name, finished)


def _judge(plan, received):
    end, status, body = received.end, received.status, bytes(received.body)
    if end == "garbled" or status == WRONG_REQUEST:
        return "wrong_bytes", None
    if status is None:
        return ("broken" if end == "cut" else end), None
    if received.headers.get(b"x-request-id") != plan.marker.encode():
        return "wrong_bytes", None
    expected = b"".join(plan.expected)
    if status == plan.kind.status and expected.startswith(body):
        if end != "complete":
            return ("broken" if end == "cut" else end), None
        if plan.kind.sees == "replica_error" and body == expected:
            return "replica_error", None
        at_an_edge = not _after_whole_events(plan, body)
        return ("whole" if at_an_edge and _has_finish(plan, body) else "hidden_break"), None
    if status != 200:
        code = _own_error(plan, body)
        return ("gateway_error" if code and end == "complete" else "wrong_bytes"), code
    event = _ERROR_EVENT.fullmatch(_after_whole_events(plan, body))
    if not (code := event and _own_error(plan, event[1])):
        return "wrong_bytes", None
    return {"complete": "hidden_break", "cut": "broken"}.get(end, end), code


def _after_whole_events(plan, body):
    offset = 0
    for part in plan.expected:
        for event in re.split(rb"(?<=\n\n)", part):
            if not body.startswith(event, offset):
                return body[offset:]
            offset += len(event)
    return body[offset:]


def _has_finish(plan, body):
    if plan.kind.replica not in ("answers", "hangs_after_finish"):
        return False
    parts = plan.expected[:-1] if plan.kind.stream else plan.expected
    return len(body) >= sum(map(len, parts))


def _own_error(plan, text):
    """The code, if it is the gateway's error for this very request."""
    try:
        error = json.loads(text)["error"]
        is_ours = error["message"].endswith(f"(request {plan.marker})")
        return (error.get("reason") or error["code"]) if is_ours else None
    except (ValueError, LookupError, TypeError):
        return None
