"""The inflater gives back what was compressed, however it is cut, and never more than its bound."""

import gzip
import zlib

from fuzz import samples
from fuzz.case import Case
from tailgate.wire.framing import (
    MAX_INFLATED_LINES,
    MAX_INFLATED_READ,
    InflateError,
    decoders_for,
    inflate_read,
)

_PACKINGS = (
    (b"gzip", lambda data: gzip.compress(data, 1, mtime=0)),
    (b"deflate", lambda data: zlib.compress(data, 1)),
    (b"deflate", lambda data: zlib.compress(data, 1, wbits=-zlib.MAX_WBITS)),
    (b"gzip", lambda data: b"".join(gzip.compress(p, 1, mtime=0) for p in data.partition(b"\n"))),
)


def seeds():
    for variant, (_, pack) in enumerate(_PACKINGS):
        for each in samples.exchanges()[:8]:
            yield Case(pack(each.reads[0]), variant, variant)


def check(case):
    ((encoding, pack),) = case.choose(_PACKINGS)
    assert _inflate(encoding, case.cut(pack(case.data))) == case.data

    # Now the input itself is the compressed body. Only its size may refuse one cut and not another.
    whole, in_pieces = _inflate(encoding, [case.data]), _inflate(encoding, case.cut(case.data))
    assert whole == in_pieces or (whole is None and len(in_pieces) > MAX_INFLATED_LINES)


def _inflate(encoding, reads):
    decoders = decoders_for([(b"content-encoding", encoding)])
    try:
        pieces = [inflate_read(decoders, read) for read in reads]
    except InflateError:
        return None
    assert all(len(piece) <= MAX_INFLATED_READ for piece in pieces)
    return b"".join(pieces)
