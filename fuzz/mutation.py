"""Changes that keep JSON and HTTP nearly valid, which changes to single bytes seldom do."""

import re
from pathlib import Path

import tailgate

_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\w.+-]+')
_FLAT = re.compile(rb"\{[^{}]*\}|\[[^\[\]]*\]")
_TEXT_START = re.compile(rb'(?:content|text|reasoning|thinking|delta)": ?"')
_LITERAL = re.compile(rb'"[\w.:-]{1,40}"')
_VALUES = [
    *b'null true false 0 1 2 -1 1.0 0.5 1e400 NaN Infinity +Inf 9007199254740992 [] {} ""'.split(),
    *(b"9" * 30, b"[[]]", b"[{}]", b'["a","b"]', b'"\\ud83d"', b'"\\u0000"', b'"\\x"', b'"\xff"'),
    *(b'"\\u12"', b'"\\""', b'"\\\\"', b'"\t"'),
]
_MARKS = [
    *(b"\n", b"\r", b"\r\n", b"\n\n", b"\r\n\r\n", b"\r\r", b"data: ", b"\xef\xbb\xbf", b"\\"),
    *(b'"', b" ", b"\t", b",", b";", b"chunked", b"Content-Length: 3\r\n", b"[DONE]"),
    *(b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n", b"HTTP/1.1 100 Go\r\n\r\n"),
]
# Every key and name that the code looks for, so that a new one is tried without being listed.
_SOURCES = sorted((Path(tailgate.__file__).parent / "wire").glob("*.py"))
_NAMES = sorted({name for path in _SOURCES for name in _LITERAL.findall(path.read_bytes())})


def mutate(data, rng):
    at = rng.randint(0, len(data))
    value = rng.choice(rng.choice((_VALUES, _NAMES)))
    match rng.randrange(8):
        case 0 | 1 | 2 as kind:
            if found := list((_TOKEN if kind else _FLAT).finditer(data)):
                old = rng.choice(found)
                return data[: old.start()] + value + data[old.end() :]
        case 3:
            at = data.find(b"{", at) + 1
            return b"%b%b:%b,%b" % (data[:at], rng.choice(_NAMES), value, data[at:])
        case 4:
            end = rng.choice((b"\n", b"\n\n"))
            parts = data.split(end)
            parts.insert(rng.randrange(len(parts)), rng.choice(parts))
            return end.join(parts)
        case 5:
            at = data.find(b"\n", at) + rng.randint(0, 1)
        case 6:
            if found := list(_TEXT_START.finditer(data)):
                at = rng.choice(found).end()
    return data[:at] + rng.choice(_MARKS) + data[at:]
