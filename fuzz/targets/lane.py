"""A chunked stream from the plain transport through an attempt, and so through the token lane."""

import asyncio
import random
import re
import time
from types import SimpleNamespace

from fuzz import fake_network, full_reading, oracles, samples
from fuzz.case import Case
from tailgate.config import Timeouts
from tailgate.fleet.replica import Health
from tailgate.gateway.attempt import Attempt
from tailgate.gateway.phases import Phase, Timeline
from tailgate.net.connections import Connections
from tailgate.net.transport import Origin, UpstreamRequest
from tailgate.wire.request import recognise

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_TIMEOUTS = Timeouts()


def seeds():
    streams = samples.least_streams()
    token = streams[0][1].partition(b"\n\n")[0] + b"\n\n"
    imitating = token * 3 + oracles.chunk(token)  # a read of the body may look like a whole chunk
    for setting in range(2 * len(_WAYS) ** 2):
        for route, stream in (streams[setting % len(streams)], (0, imitating)):
            yield Case(stream, route + len(samples.PATHS) * setting, setting)


def check(case):
    if case.data.lstrip(b" \t\r\n\xef\xbb\xbf").startswith((b"[", b"{")):
        return  # it is read as JSON whatever its label, and has no lane
    path, injected, chunking, reading = case.choose(samples.PATHS, (True, False), _WAYS, _WAYS)
    call = recognise("POST", path)
    call.read_body(b'{"stream":true}')
    injected = injected and call.dialect.usage_on_request
    expected, kept, events = full_reading.read_stream(call, case.data, injected)
    rng = random.Random(case.cutting)
    chunks = [oracles.chunk(piece) for piece in chunking(events, rng) if piece]
    reads = [_HEAD, *reading([*chunks, oracles.chunk(b"")], rng)]

    attempt, written = fake_network.run(_relay(call, injected, reads))
    assert attempt.failure in (None, "ended_early")
    unsent = attempt.held_body + attempt.response.unfinished_bytes()
    assert oracles.unchunked(written) + unsent == kept
    assert full_reading.findings(attempt.response.reader, attempt.timer) == expected


def _as_they_are(pieces, rng):
    return pieces


def _some_cut(pieces, rng):
    cut = []
    for piece in pieces:
        at = rng.choice((0, 0, 0, 0, -1, -2, -3, -4, 2, 4, rng.randint(0, len(piece))))
        cut += [piece[:at], piece[at:]]
    return cut


def _some_joined(pieces, rng):
    joined, odds = [b""], rng.choice((0.2, 0.9))
    for piece in _some_cut(pieces, rng):
        joined += [joined.pop() + piece if rng.random() < odds else piece]
    return joined


def _cut_after_blank_lines(pieces, rng):
    return re.findall(rb"(?s).*?\n\n(?:\r\n)?|.+", b"".join(pieces))


_WAYS = (_as_they_are, _some_cut, _some_joined, _cut_after_blank_lines)


class _Client:
    blocked_since = None
    chunk_socket = None

    def __init__(self):
        self.socket = fake_network.FakeSocket(None)

    def start(self, attempt, first):
        self.chunk_socket = self.socket
        self.write(first)

    def write(self, data, last=False):
        self.socket.write(oracles.chunk(data) if data else b"")

    def blocked_s(self, now):
        return 0.0


async def _relay(call, injected, reads):
    client, identity = _Client(), SimpleNamespace(upstream_request_id=bytes, attempt_span_id=str)
    timeline = Timeline(time.monotonic())
    timeline.enter(Phase.ROUTING, timeline.came_at)
    request = SimpleNamespace(call=call, timeline=timeline, identity=identity)
    lease = SimpleNamespace(replica=SimpleNamespace(health=Health()), first_token=lambda _: None)
    attempt = Attempt(request, client, lease, _TIMEOUTS, 1, injected, client.start)
    transport = Connections(Origin.parse("http://127.0.0.1"))
    done = attempt.start(transport, UpstreamRequest("POST", b"/", [], b""))
    await asyncio.sleep(0)
    for read in filter(None, reads):
        asyncio.get_running_loop().sockets[-1].receive(read)
    assert done.done()
    await transport.aclose()
    await asyncio.sleep(0)
    return attempt, client.socket.written
