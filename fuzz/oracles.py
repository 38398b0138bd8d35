"""Slow and plain second opinions, which share no code with tailgate's parsers."""

import json
import re
from dataclasses import asdict

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_BOM = b"\xef\xbb\xbf"


def sse_events(stream):
    """Each finished event's bytes and data, line by line as the HTML standard reads them."""
    start, position, data = 0, 0, []
    while line := _LINE.match(stream, position):
        # The standard drops one BOM. We drop one before any event, as each may be encoded apart.
        text = line[1].removeprefix(_BOM) if position == start else line[1]
        name, colon, value = text.partition(b":")
        position = line.end()
        if not line[1]:
            yield stream[start:position], b"\n".join(data)
            start, data = position, []
        elif name == b"data" and colon:
            data.append(value.removeprefix(b" "))


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def unchunked(chunks):
    body = b""
    while chunks:
        size, _, rest = chunks.partition(b"\r\n")
        data = rest[: int(size, 16)]
        assert data and chunks.startswith(chunk(data))
        body, chunks = body + data, chunks[len(chunk(data)) :]
    return body


def json_object(text):
    """As an engine written in Python reads it, or None."""
    try:
        document = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return document if type(document) is dict else None


def facts_of(reader):
    """All that a response's reader offers to the record."""
    public = {name: value for name, value in vars(reader).items() if not name.startswith("_")}
    return public | {"options": asdict(reader.options), "choices_seen": reader.choices_seen}


def assert_storable(facts):
    for name, value in facts.items():
        if type(value) is str:
            assert len(value) <= 256 and value.encode(), name
        elif type(value) in (int, float):
            assert 0 <= value < 2**63, name
        elif type(value) is dict:
            assert name == "options"
        else:
            assert value is None or type(value) is bool, name
