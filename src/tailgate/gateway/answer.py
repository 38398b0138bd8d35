"""One upstream response on its way through: how its body is read, and which headers go on."""

from tailgate.fleet.origin import Origin
from tailgate.gateway.headers import end_to_end
from tailgate.gateway.timing import StreamTimer
from tailgate.gateway.transport.base import Headers
from tailgate.gateway.watch import BodyWatch, StreamWatch
from tailgate.wire.call import Call
from tailgate.wire.dialect import Problem
from tailgate.wire.gemini import GEMINI
from tailgate.wire.inflate import ENCODINGS, InflateError, Inflater
from tailgate.wire.json_array import JsonArrayFramer
from tailgate.wire.sse import SseFramer
from tailgate.wire.values import identifier

_ID_HEADERS = (b"x-request-id", b"request-id", b"apim-request-id")


class Answer:
    def __init__(
        self, call: Call, status: int, headers: Headers, timer: StreamTimer, injected: bool
    ) -> None:
        self._call = call
        self.status = status
        self._header_list = headers
        self.headers = dict(headers)
        media_type = self.headers.get(b"content-type", b"").lower()
        encoding = self.headers.get(b"content-encoding", b"").lower()
        self._inflater = Inflater(encoding) if encoding in ENCODINGS else None
        readable = self._inflater is not None or encoding in (b"", b"identity")
        succeeded = 200 <= status < 300
        self._is_sse = media_type.startswith(b"text/event-stream")
        is_array = call.dialect is GEMINI and bool(call.asked.stream) and not self._is_sse
        self.is_stream = succeeded and (self._is_sse or is_array)

        self.reader = call.dialect.reader(call.asked) if call.dialect else None
        self.stream: StreamWatch | None = None
        self._body: BodyWatch | None = None
        if self.reader and readable and self.is_stream:
            framer = SseFramer() if self._is_sse else JsonArrayFramer()
            self.stream = StreamWatch(self.reader, framer, timer, remove_usage=injected)
        elif self.reader and readable and succeeded:
            self._body = BodyWatch(self.reader, self._inflater)
        # A compressed stream goes on as it came, unless our usage chunk has to come out of it.
        self._reframed = self.stream is not None and (self._inflater is None or injected)
        declared = self.headers.get(b"content-length", b"")
        self._bytes_left = int(declared) if declared.isdigit() else -1

    def feed(self, data: bytes, now: float, blocked: float) -> bytes:
        """What to forward. Raises InflateError if nothing can be."""
        if self.stream is None:
            self._bytes_left -= len(data)
            if self._body is not None:
                self._body.feed(data)
                if self._bytes_left == 0:  # now, so that its ID can go in our headers
                    self._body.finish()
            return data
        if self._inflater is None:
            return self.stream.feed(data, now, blocked)
        if self._reframed:
            return self.stream.feed(self._inflater.feed(data), now, blocked)
        try:
            if not self.stream.blind:
                self.stream.feed(self._inflater.feed(data), now, blocked)
        except InflateError:
            self.stream.blind = True
        return data

    def at_end_of_body(self, now: float, blocked: float) -> None:
        if self._body is not None:
            self._body.finish()
        elif self.stream and self._call.error_dialect.reads_unterminated_event:
            self.stream.read_unterminated(now, blocked)

    @property
    def is_compressed(self) -> bool:
        return self._inflater is not None

    @property
    def is_measured_stream(self) -> bool:
        return self.stream is not None and not self.stream.blind

    @property
    def said_it_all(self) -> bool:
        """Nothing is missing if it ends here: a stream has finished, or a body has its length."""
        if self.stream is None or self.reader is None:
            return self._bytes_left == 0
        return not self.stream.blind and (self.reader.finished or self.reader.terminal)

    @property
    def reported_error(self) -> bool:
        return self.reader is not None and self.reader.failed

    @property
    def began_with_server_error(self) -> bool:
        status = self.reader.error_status if self.stream and self.reader else None
        return status is not None and (status >= 500 or status == 429)

    @property
    def is_mid_event(self) -> bool:
        return self._reframed and self.stream is not None and self.stream.framer.mid_event

    def unfinished_bytes(self) -> bytes:
        return self.stream.framer.held if self.stream and self._reframed else b""

    def error_event(self, problem: Problem) -> bytes:
        if not self._reframed or self.is_mid_event:
            return b""
        if self._is_sse:
            return self._call.error_event(problem)
        return b",%b" % self._call.error_body(problem)

    def upstream_request_id(self, sent: bytes) -> str | None:
        """The ID to quote to whoever runs the upstream. An echo of ours is the last resort."""
        given = next(filter(None, map(self.headers.get, _ID_HEADERS)), b"")
        in_header = identifier(given.decode("latin-1"))
        in_body = self.reader.response_id if self.reader else None
        return (in_body or in_header) if given == sent else (in_header or in_body)

    def forwarded_headers(self, origin: Origin) -> Headers:
        without = [b"x-request-id"]
        if self.is_stream:
            without.append(b"x-accel-buffering")
        if self._reframed:
            without.append(b"content-encoding")
        if self._reframed or self.status in (204, 304) or b"transfer-encoding" in self.headers:
            without.append(b"content-length")
        headers = end_to_end(self._header_list, self.headers, without)
        if b"location" in self.headers:  # or a client that follows it would bypass the gateway
            headers = [(n, origin.relative(v) if n == b"location" else v) for n, v in headers]
        return [*headers, (b"x-accel-buffering", b"no")] if self.is_stream else headers
