"""What holds for every framer, whatever it is fed."""

from tailgate.wire.json_values import Excerpt

_SMALL_LIMITS = (1, 7, 64, 300)


def checked_payloads(framer_class, case):
    """The events' data, which must not depend on the cuts. A limit only turns some to excerpts."""
    reads = case.cut(case.data)
    whole = _payloads(framer_class, [case.data], len(case.data))
    assert _payloads(framer_class, reads, len(case.data)) == whole
    limited = _payloads(framer_class, reads, *case.choose(_SMALL_LIMITS))
    kept = [payload for payload in limited if not isinstance(payload, Excerpt)]
    remaining = iter(whole)
    assert all(payload in remaining for payload in kept) and len(limited) >= len(whole)
    return whole


def _payloads(framer_class, reads, limit):
    framer, passed, payloads = framer_class(limit), b"", []
    for read in reads:
        frames = framer.feed(read)
        assert len(framer.held) <= limit
        passed += b"".join(raw for raw, _ in frames)
        payloads += [payload for _, payload in frames if payload]
    assert passed + framer.held == b"".join(reads)
    return payloads
