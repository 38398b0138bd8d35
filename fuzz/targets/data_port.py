"""The data port on a fake socket, judged by h11. Its app reads each request and answers it."""

import asyncio
import functools
import re
import socket

import h11
from uvicorn.server import ServerState

from fuzz import fake_network, oracles
from fuzz.case import Case
from tailgate.net.limits import Arrivals, ConnectionLimiter
from tailgate.net.server import CONNECTION, ClientConnection, server_config

_HOST = b"host: gateway\r\n"
_POST = b"POST /v1/chat/completions?a=b HTTP/1.1\r\n" + _HOST
_SIZED = _POST + b"content-length: 4\r\n\r\nbody"
_CHUNKS = b"\r\n2;a=b\r\nbo\r\n2\r\ndy\r\n0\r\nx-trailer: 1\r\n\r\n"
_CHUNKED = _POST + b"transfer-encoding: chunked\r\n" + _CHUNKS
_GET = b"GET /a%20b HTTP/1.1\r\n" + _HOST + b"X-A:  1 \r\n\r\n"
_H2C = b"connection: Upgrade\r\nupgrade: h2c\r\n"
_SEEDS = (
    *(_SIZED, _CHUNKED, _GET, _SIZED + _CHUNKED + _GET, _GET * 12, b"\r\n" + _SIZED[:-1]),
    *(_GET.replace(b"GET", b"HEAD"), _GET.replace(b"/a", b"http://b/a"), b"GET / HTTP/1.0\r\n\r\n"),
    *(
        request.replace(_HOST, _HOST + line) + _GET
        for request in (_SIZED, _CHUNKED, _GET)
        for line in (
            *(_H2C, _H2C.replace(b"h2c", b"websocket"), b"connection: close\r\n"),
            *(b"expect: 100-continue\r\n", b"content-length: 5\r\n", b"x: a\r\n b\r\n", b"x: a\n"),
            *(b"transfer-encoding: gzip\r\n", b"content-length : 4\r\n"),
        )
    ),
    b"CONNECT a:443 HTTP/1.1\r\n" + _HOST + b"\r\n" + _GET,
)
_ANSWER = b"HTTP/1.1 200 OK\r\nx-number: %d\r\ncontent-length: 0\r\n\r\n"
_TURNS_TO_ANSWER = 4
_UNJUDGED = (b"host", b"x-host", b"upgrade", b"transfer-encoding", b"content-length")
# The relay undoes a coding before `chunked`, which h11 refuses.
_OTHER_CODING = re.compile(rb"(?i)\ntransfer-encoding:(?! *chunked *\r)")


def seeds():
    for number, raw in enumerate(_SEEDS):
        yield from (Case(raw, variant, number) for variant in range(2))


def check(case):
    (waits,) = case.choose((True, False))
    ours = fake_network.run(_serve([case.data], waits))
    assert fake_network.run(_serve(case.cut(case.data), waits)) == ours

    judged = _by_h11(case.data)
    # We may refuse what h11 repairs, but never accept what it refuses, or read it another way.
    both = min(len(ours), len(judged))
    assert ours[:both] == judged[:both]
    assert len(ours) == both or _OTHER_CODING.search(case.data)
    if ours := [request for request in ours if request[0] != "CONNECT"]:
        again = b"".join(_well_formed(*request, case) for request in ours)
        assert fake_network.run(_serve(case.cut(again), waits)) == ours


def _request(method, path, query, headers, body):
    return method, path, query, [pair for pair in headers if pair[0] not in _UNJUDGED], body


def _well_formed(method, path, query, headers, body, case):
    lines = [b"%b %b?%b HTTP/1.1" % (method.encode(), path, query), *map(b": ".join, headers)]
    chunks = b"".join(map(oracles.chunk, (*case.cut(body), b"")))
    return b"\r\n".join([*lines, b"transfer-encoding: chunked", b"", chunks])


def _by_h11(raw):
    requests = []
    while raw := raw.lstrip(b"\r\n"):
        reader, body = h11.Connection(h11.SERVER), b""
        head, end, rest = raw.partition(b"\r\n\r\n")
        head = re.sub(rb"\A(\S+) +(\S+) +", rb"\1 \2 ", head)  # llhttp takes several spaces
        # We don't use Host, so we don't mind if there is none, or two.
        head = re.sub(rb"(?i)\r\nhost:", b"\r\nx-host:", head) + b"\r\nhost: gateway"
        reader.receive_data(head + end + rest)
        reader.receive_data(b"")
        try:
            head = reader.next_event()
            while head.method != b"CONNECT" and type(event := reader.next_event()) is h11.Data:
                body += event.data
        except h11.RemoteProtocolError:
            break
        path, _, query = head.target.partition(b"#")[0].partition(b"?")
        path = re.sub(rb"^[a-zA-Z]+://[^/]*", b"", path)
        requests.append(_request(head.method.decode(), path, query, head.headers, body))
        raw = reader.trailing_data[0]
    return requests


async def _serve(reads, waits):
    """The requests that were answered. With `waits`, the app has its turns between two reads."""
    state, limiter = ServerState(), ConnectionLimiter(lambda: 1)
    connection = ClientConnection(_config(), state, Arrivals(_unconnected(), False), limiter, 60)
    connection.answered = answered = []
    connection.connection_made(client := fake_network.FakeSocket(connection))
    for read in filter(None, reads):
        client.receive(read)
        if waits:
            await _settle(client)
    await _settle(client)
    client.close()
    await _settle(client)

    assert not (state.connections or state.tasks or limiter.placed)
    # Each answer is whole and in its request's place, and only a refusal may follow them.
    answers = b"".join(_ANSWER % number for number in range(len(answered)))
    written = re.sub(rb"HTTP/1.1 100 Continue\r\n\r\n|connection: close\r\n", b"", client.written)
    assert re.fullmatch(rb"%b(HTTP/1.1 4\d\d [^{]*\{.*\})?" % answers, written)
    return answered


async def _settle(client):
    written = None
    while written != client.written:
        written = client.written
        for _ in range(_TURNS_TO_ANSWER):
            await asyncio.sleep(0)


async def _app(scope, receive, send):
    connection, body, more = scope["state"][CONNECTION], b"", True
    while more:
        if (message := await receive())["type"] == "http.disconnect":
            return
        body, more = body + message["body"], message["more_body"]
    if connection.transport.is_closing():
        connection.hang_up()
        return
    headers = [(b"x-number", b"%d" % len(connection.answered)), (b"content-length", b"0")]
    parts = (scope[key] for key in ("method", "raw_path", "query_string", "headers"))
    connection.answered.append(_request(*parts, body))
    connection.begin_response(200, headers)
    connection.end_response()


_config = functools.cache(lambda: server_config(_app))
_unconnected = functools.cache(socket.socket)
