"""An upstream's response on its way through: what to forward, and what it says.

It is given bytes and times, and has no I/O or clock of its own. A fault in measuring a response
never harms it: the bytes go on, unmeasured.
"""

import logging
from enum import Enum, auto

from tailgate.gateway.headers import end_to_end
from tailgate.gateway.timing import StreamTimer
from tailgate.net.transport import Headers, Origin
from tailgate.wire.dialect import Event, Problem, Reader
from tailgate.wire.framing import (
    Decoder,
    Framer,
    InflateError,
    JsonArrayFramer,
    SseFramer,
    decoders_for,
    inflate_read,
)
from tailgate.wire.gemini import GEMINI
from tailgate.wire.json_values import Excerpt, identifier
from tailgate.wire.request import Call, with_moved_fields
from tailgate.wire.shapes import Outline, Shape, outline_of, shape_of

log = logging.getLogger(__name__)

_LARGEST_WHOLE_BODY = 256 * 1024  # parsing more would hold up other streams
_FIRST_TOKEN_KIND = Event.REASONING
# Once so many tokens in a row are all unlike, as with log probabilities, we stop comparing them.
_MOST_UNLIKE_TOKENS = 8
_ID_HEADERS = (b"x-request-id", b"request-id", b"apim-request-id")
_PADDING = b" \t\r\n\xef\xbb\xbf"  # keep-alives, and a byte order mark
_SSE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")


class Form(Enum):
    DOCUMENT = auto()
    SSE = auto()
    ARRAY = auto()  # Gemini's stream without `alt=sse`


class UpstreamResponse:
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

        self.reader = call.dialect.reader(call.options) if call.dialect else None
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
        if self._is_read and call.options.stream and self._form is Form.DOCUMENT:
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
        return self._call.dialect is GEMINI and bool(self._call.options.stream)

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
    def is_complete(self) -> bool:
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


class BodyWatch:
    """A response that isn't a stream. Its bytes are forwarded as they are."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._seen: bytearray | Excerpt | None = bytearray()

    def feed(self, data: bytes) -> None:
        if self._seen is None:
            return
        if isinstance(self._seen, Excerpt):
            self._seen.add(data)
            return
        self._seen += data
        if len(self._seen) > _LARGEST_WHOLE_BODY:
            self._seen = Excerpt(bytes(self._seen))

    def finish(self) -> None:
        seen, self._seen = self._seen, None
        try:
            if seen is not None:
                self._reader.read_body(seen if isinstance(seen, Excerpt) else bytes(seen))
        except Exception as error:
            _report(error)


class StreamWatch:
    """A stream of events. Only whole events are forwarded, so an error can always follow them."""

    def __init__(
        self, reader: Reader, framer: Framer, timer: StreamTimer, remove_usage: bool
    ) -> None:
        self._reader = reader
        self.framer = framer
        self._timer = timer
        self._remove_usage = remove_usage
        self._owes_line_feed = False
        # The finishing event waits here for the fields that the engine moves to our usage chunk.
        self.withheld = self._withheld_data = b""
        self._shape: Shape | None = None  # of the last event, if that was a token
        self._outline: Outline | None = None  # of the last token that was parsed
        self._unlike_tokens = 0
        self._last_kind = Event.OTHER
        self.blind = False  # measuring failed, so nothing is known about how the stream ends
        self.over_at: float | None = None  # when the output ended, less the time blocked until then

    def feed(self, data: bytes, now: float, blocked: float) -> bytes:
        if self._owes_line_feed:  # the read before ended in the CR of a removed event
            self._owes_line_feed = False
            data = data.removeprefix(b"\n")
        forward = []
        frames = self.framer.feed(data)
        for frame in frames:
            raw, payload = frame
            if self._shape is not None:
                if self._shape.fullmatch(raw):
                    self._timer.token(self._last_kind, now, blocked)
                    forward.append(raw)
                    continue
                self._shape = None
            if payload and self._read(payload, now, blocked) and self._remove_usage:
                forward.append(self.release(payload))
                self._owes_line_feed = (
                    frame is frames[-1] and raw.endswith(b"\r") and not self.framer.held
                )
                continue
            if self.withheld:
                if raw.isspace():
                    self.withheld += raw
                    continue
                forward.append(self.release())
            if self._remove_usage and type(payload) is bytes and self._awaits_usage:
                self.withheld, self._withheld_data = raw, payload
                continue
            forward.append(raw)
            if self._last_kind >= _FIRST_TOKEN_KIND and type(payload) is bytes:
                self._learn_shape(raw)
        return b"".join(forward)

    @property
    def _awaits_usage(self) -> bool:
        reader = self._reader
        return reader.finished and not (reader.terminal or reader.failed or self.blind)

    def release(self, usage_chunk: bytes | Excerpt | None = None) -> bytes:
        """The withheld event, as the client would have got it had we not asked for usage."""
        event, data = self.withheld, self._withheld_data
        self.withheld = self._withheld_data = b""
        if event and type(usage_chunk) is bytes:
            return event.replace(data, with_moved_fields(data, usage_chunk), 1)
        return event

    @property
    def next_shape(self) -> Shape | None:
        """A next read of this shape needs timing and forwarding, and nothing else."""
        return None if self._shape is None or self.framer.held else self._shape

    def _learn_shape(self, token: bytes) -> None:
        """A shape is dear to make, so it takes two tokens in a row with one outline."""
        if self.over_at is not None or self.blind or self._unlike_tokens > _MOST_UNLIKE_TOKENS:
            return
        before, self._outline = self._outline, outline_of(token)
        self._unlike_tokens += 1
        if before is None or before != self._outline:
            return
        may_bring_id = self._reader.response_id is None and b"id" in before
        if not may_bring_id and (shape := shape_of(before)).fullmatch(token):
            self._shape, self._unlike_tokens = shape, 0

    def read_unterminated(self, now: float, blocked: float) -> None:
        if payload := self.framer.payload(self.framer.held):
            self._read(payload, now, blocked)

    def _read(self, payload: bytes | Excerpt, now: float, blocked: float) -> bool:
        """True for an event that holds usage and nothing else."""
        if self.blind:
            return False
        reader = self._reader
        try:
            self._last_kind = kind = reader.read_event(payload)
            if kind >= _FIRST_TOKEN_KIND:
                self._timer.token(kind, now, blocked)
                self.over_at = None
            elif kind is Event.UNSEEN_WORK:
                self._timer.unseen_work(now)
            if (reader.finished or reader.terminal or reader.failed) and self.over_at is None:
                self.over_at = now - blocked
                self._timer.end_of_output(now, blocked)
        except Exception as error:
            self.blind = True
            _report(error)
            return False
        return kind is Event.USAGE_ONLY


def _report(error: Exception) -> None:
    # The message is left out, because it might quote the answer.
    log.warning("a response was relayed but could not be measured (%s)", type(error).__name__)
