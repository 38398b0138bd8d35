"""The HTTP client on a fake socket, judged by h11."""

import asyncio
import re

import h11

from fuzz import fake_network, oracles, samples
from fuzz.case import Case
from tailgate.net.connections import Connections
from tailgate.net.transport import Origin, UpstreamRequest
from tests.support.odd_responses import CHUNKED, CUT_OFF, HARMLESS, LEGAL, MALFORMED, REPAIRABLE
from tests.support.receiver import Heard

_HOST = [(b"host", b"replica")]
_FRAMING = (b"content-length", b"transfer-encoding")
_NEXT = b"HTTP/1.1 201 Next\r\nx-next: 1\r\ntransfer-encoding: chunked\r\n\r\n"
# What llhttp takes and h11 doesn't. None of it moves the end of a response.
_LENIENT = re.compile(
    rb"(?:\A|\r\n\r\n)(?:[\r\n]+HTTP|[\r\n]*(?:RTSP|ICE))/"  # before the version
    rb"|HTTP/\d\.\d \d{3} [^\r\n]*[\x00\x0b\x0c]"  # in the reason phrase, which we drop
    rb"|\r\n0+(?:;.*)?\r\n(?:.+\r\n)*(?i:transfer-encoding|content-length):"  # as a trailer, too
)


def seeds():
    listed = LEGAL | CUT_OFF | MALFORMED | REPAIRABLE | HARMLESS
    for number, raw in enumerate(listed.values()):
        yield from (Case(raw, variant, number) for variant in range(2))
    for each in samples.exchanges()[:6]:
        yield Case(CHUNKED + _chunked(each.reads[-3:]))


def check(case):
    (method,) = case.choose(("POST", "HEAD"))
    ours = _ours(method, [case.data])
    # After a head, cut as a live stream is: one chunk to a read.
    by_chunk = re.split(rb"(?<=\r\n)(?=[0-9a-f]+\r\n)", case.data)
    assert _ours(method, case.cut(case.data)) == _ours(method, by_chunk) == ours

    judged = _by_h11(method, case.data)
    # We may refuse what h11 repairs, but never accept what it refuses, or read it another way.
    assert ours in (None, judged) or (judged is None and _LENIENT.search(case.data))
    if judged is not None and judged[0] <= 599 and not re.search(rb"[^\t -~]", _values(judged)):
        assert _ours(method, case.cut(_well_formed(*judged, case))) is not None


def _values(response):
    return b"".join(value for _, value in response[1])


def _chunked(pieces):
    return b"".join(map(oracles.chunk, (*pieces, b"")))


def _well_formed(status, headers, body, case):
    lines = [b"HTTP/1.1 %d X" % status, *map(b": ".join, headers), b"transfer-encoding: chunked"]
    return b"\r\n".join([*lines, b"", _chunked(case.cut(body))])


def _response(status, headers, body):
    return status, [pair for pair in headers if pair[0] not in _FRAMING], body


def _by_h11(method, raw):
    connection, head, body = h11.Connection(h11.CLIENT), None, b""
    connection.send(h11.Request(method=method, target="/", headers=_HOST))
    connection.send(h11.EndOfMessage())
    connection.receive_data(raw)
    connection.receive_data(b"")
    try:
        while type(event := connection.next_event()) is not h11.EndOfMessage:
            if type(event) is h11.Response:
                head = event
            elif type(event) is h11.Data:
                body += event.data
    except h11.RemoteProtocolError:
        return None
    return _response(head.status_code, head.headers, body)


def _ours(method, reads):
    """The whole response, or None if the receiver was told of an error."""
    return fake_network.run(_two_calls(method, reads))


async def _two_calls(method, reads):
    sockets = asyncio.get_running_loop().sockets
    transport = Connections(Origin.parse("http://127.0.0.1"))
    first = await _call(transport, method, sockets, reads)
    # Whatever came before, the next caller gets its own answer and nothing else.
    second = await _call(transport, "POST", sockets, [_NEXT, b"4\r\nnext\r\n", b"0\r\n\r\n"])
    await transport.aclose()
    await asyncio.sleep(0)
    assert first.in_legal_order and second.in_legal_order
    assert all(socket.is_closing() for socket in sockets)
    assert _outcome(second) == (201, [(b"x-next", b"1")], b"next")
    return _outcome(first)


async def _call(transport, method, sockets, reads):
    transport.send(UpstreamRequest(method, b"/", _HOST, b""), heard := Heard())
    await asyncio.sleep(0)
    for read in filter(None, reads):
        sockets[-1].receive(read)
    if not heard.ending.done():
        sockets[-1].close()
    await asyncio.sleep(0)
    return heard


def _outcome(heard):
    whole = heard.ending.result() == "end"
    return _response(heard.status, heard.headers, heard.body) if whole else None
