"""Watching a response body pass: what to forward, and what it says. No I/O and no clock."""

import logging

from tailgate.gateway.timing import StreamTimer
from tailgate.wire.excerpt import Excerpt
from tailgate.wire.framing import Framer
from tailgate.wire.lookalike import Shape, shape_of
from tailgate.wire.reader import Event, Reader
from tailgate.wire.sse import SseFramer
from tailgate.wire.usage_injection import with_moved_fields

log = logging.getLogger(__name__)
_LARGEST_WHOLE_BODY = 256 * 1024  # parsing more would hold up other streams
_FIRST_TOKEN_KIND = Event.REASONING
_LESSONS = 8  # in a row without a lookalike; some servers number or pad every event


def _report(error: Exception) -> None:
    # The type alone: the message might quote the answer.
    log.warning("a response was relayed but could not be measured (%s)", type(error).__name__)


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
        # The finishing event and its data, while it waits for what our usage chunk took from it.
        self.withheld = self._withheld_data = b""
        self._shape: Shape | None = None  # of the last event, if that was a token
        self._chunks_at_lesson = 0
        self._lessons_left = _LESSONS
        self.last_kind = Event.OTHER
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
                if self._shape.fits(raw):
                    self._timer.token(self.last_kind, now, blocked)
                    forward.append(raw)
                    continue
                self._forget_shape()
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
            if self._timer.chunks > 1 and self._lessons_left and type(payload) is bytes:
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

    def _learn_shape(self, event: bytes) -> None:
        is_token = self.last_kind >= _FIRST_TOKEN_KIND and self.over_at is None and not self.blind
        if is_token and isinstance(self.framer, SseFramer):
            self._lessons_left -= 1
            self._shape, self._chunks_at_lesson = shape_of(event), self._timer.chunks

    def _forget_shape(self) -> None:
        self._shape = None
        if self._timer.chunks > self._chunks_at_lesson:  # it was of use
            self._lessons_left = _LESSONS

    def read_unterminated(self, now: float, blocked: float) -> None:
        if payload := self.framer.payload(self.framer.held):
            self._read(payload, now, blocked)

    def _read(self, payload: bytes | Excerpt, now: float, blocked: float) -> bool:
        """True for an event that holds usage and nothing else."""
        if self.blind:
            return False
        reader = self._reader
        try:
            self.last_kind = kind = reader.read_event(payload)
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
