"""An `UpstreamResponse`, against one that is split by the standard and parsed in full."""

import gzip
import json

from fuzz import full_reading, samples
from fuzz.case import Case
from tailgate.gateway.response import UpstreamResponse
from tailgate.gateway.timing import StreamTimer
from tailgate.wire.request import recognise

_SSE, _JSON = b"text/event-stream", b"application/json"


def seeds():
    routes = len(samples.PATHS)
    array = json.dumps(samples.GEMINI_EVENTS).encode()
    yield Case(array, samples.PATHS.index(samples.GEMINI) + routes)
    for number, (route, stream) in enumerate(samples.least_streams() * 4):
        stream = stream.replace(b"\n", (b"\n", b"\r\n", b"\r")[number % 3])
        yield Case(stream, route + 2 * routes * (number % 8), number)
    unlike = {(e.route, samples.keys_in(b"".join(e.reads))): e for e in samples.exchanges()}
    for number, each in enumerate(unlike.values()):
        variant = each.route + routes * (not each.is_stream) + 2 * routes * (number % 8)
        yield Case(b"".join(each.reads), variant, number)


def check(case):
    path, media_type, injected, zipped, choices = case.choose(
        samples.PATHS, (_SSE, _JSON), (True, False), (False, True), (1, 2)
    )
    call = recognise("POST", path)
    call.read_body(b'{"stream":true,"n":%d}' % choices)
    injected = injected and call.dialect.usage_on_request
    headers = [(b"content-type", media_type), *[(b"content-encoding", b"gzip")] * zipped]

    data = case.data.lstrip(b" \t\r\n\xef\xbb\xbf")
    padding = case.data.removesuffix(data)
    is_sse, is_stream = _form(data, media_type, path)
    if is_stream:
        expected, kept, pieces = full_reading.read_stream(call, data, injected, is_sse)
    else:
        expected, kept, pieces = full_reading.read_body(call, data), data, [data]
    pieces = [padding, *pieces]
    if zipped:
        pieces = [gzip.compress(piece, 1, mtime=0) for piece in pieces]
    sent = b"".join(pieces)
    for reads in (pieces, case.cut(sent)):
        forwarded, found = _relay(call, headers, injected, reads)
        assert forwarded == (padding + kept if injected else sent)
        assert found == expected


def _form(data, media_type, path):
    """Whether it is server-sent events, and whether it is a stream at all."""
    if data.startswith((b"data:", b"event:", b"id:", b"retry:", b":")):
        return True, True
    if data.startswith((b"{", b"[")):
        return False, data.startswith(b"[") and path == samples.GEMINI
    return media_type == _SSE, media_type == _SSE or path == samples.GEMINI


def _relay(call, headers, injected, reads):
    timer = StreamTimer(stall_s=2)
    answer = UpstreamResponse(call, 200, headers, timer, injected)
    forwarded = [answer.feed(read, now, 0.0) for now, read in enumerate(reads, 1) if read]
    forwarded.append(answer.stream.release() if answer.stream else b"")
    answer.at_end_of_body(len(reads) + 1, 0.0)
    assert answer.is_measured_stream == answer.is_stream
    found = full_reading.findings(answer.reader, timer)
    return b"".join(forwarded) + answer.unfinished_bytes(), found
