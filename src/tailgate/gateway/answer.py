"""One upstream response on its way through: how its body is read, and which headers go on."""

from enum import Enum, auto

from tailgate.fleet.origin import Origin
from tailgate.gateway.headers import end_to_end
from tailgate.gateway.timing import StreamTimer
from tailgate.gateway.transport.base import Headers
from tailgate.gateway.watch import BodyWatch, StreamWatch
from tailgate.wire.call import Call
from tailgate.wire.dialect import Problem
from tailgate.wire.gemini import GEMINI
from tailgate.wire.inflate import Decoder, InflateError, decoders_for, inflate_read
from tailgate.wire.json_array import JsonArrayFramer
from tailgate.wire.sse import SseFramer
from tailgate.wire.values import identifier

_ID_HEADERS = (b"x-request-id", b"request-id", b"apim-request-id")
_PADDING = b" \t\r\n\xef\xbb\xbf"  # keep-alives, and a byte order mark
_SSE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")


class Form(Enum):
    DOCUMENT = auto()
    SSE = auto()
    ARRAY = auto()  # Gemini's stream without `alt=sse`


class Answer:
    """Its first bytes decide how a body is read, since proxies and servers mislabel them."""

    def __init__(
        self, call: Call, status: int, headers: Headers, timer: StreamTimer, injected: bool
    ) -> None:
        self._call = call
        self._timer = timer
        self._injected = injected
        self.status = status
        self._header_list = headers
        self.headers = dict(headers)
        declared = self.headers.get(b"content-length", b"")
        self._bytes_left = int(declared) if declared.isdigit() else -1

        self.reader = call.dialect.reader(call.asked) if call.dialect else None
        self._is_read = self.reader is not None and 200 <= status < 300
        self._decoders: list[Decoder] = []
        if self._is_read and b"content-encoding" in self.headers:
            try:
                self._decoders = decoders_for(headers)
            except InflateError:
                self._is_read = False
        # A compressed body goes on as it came, unless our usage chunk has to come out of it.
        self._is_read_from_a_copy = bool(self._decoders) and not injected
        self._is_sent_decoded = False  # from its first read on, if that could be decoded

        self.stream: StreamWatch | None = None
        self._body: BodyWatch | None = None
        self._start: bytes | None = b""  # until it shows the form
        self._form = self._labelled_form()
        if self._is_read and call.asked.stream and self._form is Form.DOCUMENT:
            self._form = Form.SSE  # so that a stream's timeouts hold until the first bytes
        self._watch()

    def feed(self, data: bytes, now: float, blocked: float) -> bytes:
        """What to forward. Raises InflateError if nothing can be."""
        self._bytes_left -= len(data)
        if not self._is_read:
            return data
        try:
            plain = inflate_read(self._decoders, data) if self._decoders else data
        except InflateError:
            if self._is_sent_decoded:
                raise
            self._is_read, self._body, self._is_read_from_a_copy = False, None, True
            if self.stream is not None:
                self.stream.blind = True
            return data
        if self._decoders:
            self._is_sent_decoded = not self._is_read_from_a_copy
        if self._start is None:
            passed = self._read(plain, now, blocked)
        else:
            passed = self._read_start(plain, now, blocked)
        return data if self._is_read_from_a_copy else passed

    def _read_start(self, data: bytes, now: float, blocked: float) -> bytes:
        start = self._start + data if self._start else data.lstrip(_PADDING)
        padding = data[: max(len(data) - len(start), 0)]
        if start.startswith(_SSE_STARTS):
            form = Form.SSE
        elif any(opening.startswith(start) for opening in _SSE_STARTS):
            self._start = start
            return padding
        elif start.startswith(b"["):
            form = Form.ARRAY if self._may_be_array else Form.DOCUMENT
        else:
            form = Form.DOCUMENT if start.startswith(b"{") else self._labelled_form()
        self._start = None
        self._settle(form)
        return padding + self._read(start, now, blocked)

    def _read(self, data: bytes, now: float, blocked: float) -> bytes:
        if self.stream is not None:
            return self.stream.feed(data, now, blocked)
        if self._body is not None:
            self._body.feed(data)
            if self._bytes_left == 0:  # now, so that its ID can go in our headers
                self._body.finish()
        return data

    @property
    def _may_be_array(self) -> bool:
        return self._call.dialect is GEMINI and bool(self._call.asked.stream)

    def _labelled_form(self) -> Form:
        if self.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            return Form.SSE
        return Form.ARRAY if self._may_be_array else Form.DOCUMENT

    def _settle(self, form: Form) -> None:
        if form is not self._form:
            self._form = form
            self._watch()

    def _watch(self) -> None:
        self.stream = self._body = None
        if self.reader is None or not self._is_read:
            return
        if self._form is Form.DOCUMENT:
            self._body = BodyWatch(self.reader)
        else:
            framer = SseFramer() if self._form is Form.SSE else JsonArrayFramer()
            self.stream = StreamWatch(self.reader, framer, self._timer, self._injected)

    def at_end_of_body(self, now: float, blocked: float) -> None:
        if self._start is not None:
            self._settle(self._labelled_form())
        if self._body is not None:
            self._body.finish()
        elif self.stream and self._call.error_dialect.reads_unterminated_event:
            self.stream.read_unterminated(now, blocked)

    @property
    def is_stream(self) -> bool:
        return 200 <= self.status < 300 and self._form is not Form.DOCUMENT

    @property
    def is_compressed(self) -> bool:
        return bool(self._decoders)

    @property
    def _reframed(self) -> bool:
        """Only whole events are forwarded."""
        return self.stream is not None and not self._is_read_from_a_copy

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
        if self._is_read_from_a_copy:
            return b""
        return self._start or (self.stream.framer.held if self.stream else b"")

    def error_event(self, problem: Problem) -> bytes:
        if not self._reframed or self.is_mid_event:
            return b""
        if self._form is Form.SSE:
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
        if self._is_sent_decoded:
            without += (b"content-encoding", b"content-length")
        if self._reframed or self.status in (204, 304) or b"transfer-encoding" in self.headers:
            without.append(b"content-length")
        headers = end_to_end(self._header_list, self.headers, without)
        if b"location" in self.headers:  # or a client that follows it would bypass the gateway
            headers = [(n, origin.relative(v) if n == b"location" else v) for n, v in headers]
        return [*headers, (b"x-accel-buffering", b"no")] if self.is_stream else headers
