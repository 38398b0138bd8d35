"""Watching a response body pass: what to forward, and what it says. No I/O and no clock."""

import logging
from collections.abc import Callable

from tailgate.gateway.timing import StreamTimer
from tailgate.wire.excerpt import Excerpt
from tailgate.wire.framing import Frame, Framer
from tailgate.wire.inflate import InflateError, Inflater
from tailgate.wire.lookalike import lookalikes_of
from tailgate.wire.reader import Event, Reader

log = logging.getLogger(__name__)
_LARGEST_WHOLE_BODY = 256 * 1024  # parsing more would hold up other streams
_FIRST_TOKEN_KIND = Event.REASONING
_LESSONS = 8  # in a row without a lookalike; some servers number or pad every event


def _report(error: Exception) -> None:
    # The type alone: the message might quote the answer.
    log.warning("a response was relayed but could not be measured (%s)", type(error).__name__)


class BodyWatch:
    """A response that isn't a stream. Its bytes are forwarded as they are."""

    def __init__(self, reader: Reader, inflater: Inflater | None) -> None:
        self._reader = reader
        self._inflater = inflater
        self._seen: bytearray | Excerpt | None = bytearray()

    def feed(self, data: bytes) -> None:
        if self._seen is None:
            return
        try:
            data = self._inflater.feed(data) if self._inflater else data
        except InflateError:
            self._seen = None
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
        self._is_lookalike: Callable[[bytes], bool] | None = None
        self._last_kind = Event.OTHER
        self._lessons_left = _LESSONS
        self.blind = False  # measuring failed, so nothing is known about how the stream ends
        self.over_at: float | None = None  # when the output ended, less the time blocked until then

    def feed(self, data: bytes, now: float, blocked: float) -> bytes:
        if self._is_lookalike is not None and self._is_lookalike(data):
            self._timer.token(self._last_kind, now, blocked)
            self._lessons_left = _LESSONS
            return data
        self._is_lookalike = None
        if self._owes_line_feed:  # the read before ended in the CR of a removed event
            self._owes_line_feed = False
            data = data.removeprefix(b"\n")
        forward = []
        frames = self.framer.feed(data)
        for frame in frames:
            raw, payload = frame
            if payload and self._read(payload, now, blocked) and self._remove_usage:
                self._owes_line_feed = (
                    frame is frames[-1] and raw.endswith(b"\r") and not self.framer.held
                )
            else:
                forward.append(raw)
        if frames and self._lessons_left and self._timer.chunks > 1:
            self._learn_shape(frames[-1])
        return b"".join(forward)

    def _learn_shape(self, last: Frame) -> None:
        raw, payload = last
        between_events = not (self.framer.held or self.framer.mid_event)
        is_token = type(payload) is bytes and self._last_kind >= _FIRST_TOKEN_KIND
        if is_token and between_events and self.over_at is None and not self.blind:
            self._lessons_left -= 1
            self._is_lookalike = lookalikes_of(raw)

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
