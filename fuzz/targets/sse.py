"""The SSE framer finds the events that the standard does."""

from fuzz import framing, oracles, samples
from fuzz.case import Case
from tailgate.wire.framing import SseFramer


def seeds():
    streams = [b"".join(each.reads[-2:]) for each in samples.exchanges() if each.is_stream]
    for number, stream in enumerate([*streams, b"data: a\n\n", b": c\ndata:a\ndata: b\n\n"]):
        for line_end in (b"\n", b"\r\n", b"\r"):
            yield Case(stream.replace(b"\n", line_end), number, number)


def check(case):
    expected = [data for _, data in oracles.sse_events(case.data) if data]
    assert framing.checked_payloads(SseFramer, case) == expected
