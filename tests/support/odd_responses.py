"""HTTP responses that are odd, and ones that are wrong. The server closes after each."""

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = b"content-length: 4\r\n\r\nbody"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"
CHUNKS = b"4\r\nbody\r\n0\r\n\r\n"

LEGAL = {
    "sized": OK + SIZED,
    "chunked": CHUNKED + b"2\r\nbo\r\n2\r\ndy\r\n0\r\n\r\n",
    "100 first": b"HTTP/1.1 100 Continue\r\n\r\n" + OK + SIZED,
    "102 and 103 first": b"HTTP/1.1 102 W\r\n\r\nHTTP/1.1 103 H\r\nlink: a\r\n\r\n" + OK + SIZED,
    "unknown 1xx first": b"HTTP/1.1 199 New\r\n\r\n" + OK + SIZED,
    "chunk extensions": CHUNKED + b'4;a=b;c="d;\\"e";f\r\nbody\r\n0;g\r\n\r\n',
    "trailers": CHUNKED + b"4\r\nbody\r\n0\r\nx-sum: 1\r\nx-more: 2\r\n\r\n",
    "upper-case hex": CHUNKED + b"A\r\n0123456789\r\n0\r\n\r\n",
    "zeros before a chunk size": CHUNKED + b"0004\r\nbody\r\n000\r\n\r\n",
    "a chunk that looks like framing": CHUNKED + b"7\r\n\r\n0\r\n\r\n\r\n0\r\n\r\n",
    "no chunks": CHUNKED + b"0\r\n\r\n",
    "upper-case names": OK + b"TRANSFER-ENCODING: Chunked\r\nX-A: B\r\n\r\n" + CHUNKS,
    "zeros before a length": OK + b"content-length: 004\r\n\r\nbody",
    "empty body": OK + b"content-length: 0\r\n\r\n",
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\n" + SIZED,
    "HTTP/1.0 until the close": b"HTTP/1.0 200 OK\r\n\r\nbody",
    "until the close": OK + b"\r\nbody",
    "connection: close": OK + b"connection: close\r\n" + SIZED,
    "no reason phrase": b"HTTP/1.1 200\r\n" + SIZED,
    "empty reason phrase": b"HTTP/1.1 200 \r\n" + SIZED,
    "Latin-1": b"HTTP/1.1 200 Tr\xe8s bien\r\nx-a: caf\xe9\r\n" + SIZED,
    "unknown status": b"HTTP/1.1 599 New\r\n" + SIZED,
    "repeated headers": OK + b"set-cookie: a\r\nx-a: 1\r\nset-cookie: b\r\n" + SIZED,
    "empty headers": OK + b"x-a:\r\nx-b: \r\nx-c: 1\r\n" + SIZED,
    "an empty header last": OK + b"content-length: 4\r\nx-a:\r\n\r\nbody",
    "space around values": OK + b"x-a:\t a\tb \t\r\ncontent-length:4  \r\n\r\nbody",
    "a tab after the length": OK + b"content-length: 4\t\r\n\r\nbody",
    "an offer to upgrade": OK + b"connection: upgrade\r\nupgrade: h2c\r\n" + SIZED,
    "204": b"HTTP/1.1 204 None\r\n\r\n",
    "204 with a length": b"HTTP/1.1 204 None\r\ncontent-length: 9\r\n\r\n",
    "304 with a length": b"HTTP/1.1 304 Same\r\ncontent-length: 9\r\n\r\n",
    "304 that would be chunked": b"HTTP/1.1 304 Same\r\ntransfer-encoding: chunked\r\n\r\n",
    "a line end after the body": OK + SIZED + b"\r\n",
    "more than its length": OK + SIZED + b"more",
    "a second response": (OK + SIZED) * 2,
}

CUT_OFF = {
    "nothing": b"",
    "half a head": OK + b"content-le",
    "only a 100": b"HTTP/1.1 100 Continue\r\n\r\n",
    "less than its length": OK + SIZED[:-1],
    "no last chunk": CHUNKED + b"4\r\nbody\r\n",
    "no line after the last chunk": CHUNKED + CHUNKS[:-2],
}

MALFORMED = {
    "not HTTP": b"SSH-2.0-server\r\n\r\n",
    "a 101 that nobody asked for": b"HTTP/1.1 101 Switch\r\n\r\n" + OK + SIZED,
    "a 1xx with a body": b"HTTP/1.1 150 New\r\n" + SIZED + OK + SIZED,
    "a status below 100": b"HTTP/1.1 099 Low\r\ncontent-length: 0\r\n\r\n" + OK + SIZED,
    "a status of two digits": b"HTTP/1.1 20 OK\r\n" + SIZED,
    "a space before the colon": OK + b"x-a : 1\r\n" + SIZED,
    "no colon": OK + b"x-a\r\n" + SIZED,
    "a NUL in a header": OK + b"x-a: \x00\r\n" + SIZED,
    "a CR in a header": OK + b"x-a: 1\rx-b: 2\r\n" + SIZED,
    "two lengths": OK + b"content-length: 3\r\n" + SIZED,
    "a negative length": OK + b"content-length: -4\r\n\r\nbody",
    "a length with a sign": OK + b"content-length: +4\r\n\r\nbody",
    "a chunk longer than its size": CHUNKED + b"3\r\nbody\r\n0\r\n\r\n",
    "a chunk size that is no number": CHUNKED + b"0x4\r\nbody\r\n0\r\n\r\n",
    "a chunk size that overflows": CHUNKED + b"1%b4\r\nbody\r\n0\r\n\r\n" % (b"0" * 20),
    "chunked twice": CHUNKED[:-2] + b"transfer-encoding: chunked\r\n\r\n" + CHUNKS,
    # Legal only towards a client that sent TE, and the relay never does.
    "gzip, chunked": OK + b"transfer-encoding: gzip, chunked\r\n\r\n" + CHUNKS,
    "gzip until the close": OK + b"transfer-encoding: gzip\r\n\r\nbody",
}

# RFC 9112 lets a recipient either repair these or refuse them.
REPAIRABLE = {
    "a folded header": OK + b"x-a: 1\r\n 2\r\n" + SIZED,
    "bare LF": b"HTTP/1.1 200 OK\ncontent-length: 4\n\nbody",
    "the same length twice": OK + b"content-length: 4\r\n" + SIZED,
    "a list of the same length": OK + b"content-length: 4, 4\r\n\r\nbody",
    "both a length and chunks": CHUNKED[:-2] + b"content-length: 9\r\n\r\n" + CHUNKS,
    "a space after a chunk size": CHUNKED + b"4 \r\nbody\r\n0\r\n\r\n",
}

# Wrong in a part that is neither forwarded nor framing.
HARMLESS = {
    "a line end before the status": b"\r\n" + OK + SIZED,
    "another protocol's name": b"RTSP/1.0 200 OK\r\n" + SIZED,
    "a NUL in the reason phrase": b"HTTP/1.1 200 O\x00K\r\n" + SIZED,
}
