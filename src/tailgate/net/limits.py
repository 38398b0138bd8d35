"""Who has a place on a port. Nothing here runs for a request on a connection that has one.

What a port answers to something that never became a request.

The reading side of a connection to either port: uvicorn's, with a bound on all that it holds.

What is refused here never becomes a request, so it is counted and leaves no record.
"""

import asyncio
import resource
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import httptools
import msgspec
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

MOST_WITHOUT_A_PLACE = 1024  # they are there to be told so, or are health probes
MOST_HELD_BYTES = 32 * 1024 * 1024
_DESCRIPTORS_KEPT_BACK = 3072  # for those, TLS handshakes, the admin port, probes and the store
_SEARCH_EVERY_S = 0.1

REASONS = (
    *("too_many_connections", "heads_full", "head_too_large", "head_timeout", "bad_request"),
    *("too_many_pipelined", "handshake_unfinished", "gave_way"),
)


class Occupant(Protocol):
    def unused_since(self, now: float) -> float | None: ...
    def give_way(self) -> None: ...


class ConnectionLimiter:
    def __init__(self, wanted: Callable[[], int]) -> None:
        self._wanted = wanted
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors == resource.RLIM_INFINITY:
            descriptors = 1 << 30
        # A stream takes a second descriptor, towards its replica.
        self.affordable = (descriptors - min(descriptors // 3, _DESCRIPTORS_KEPT_BACK)) // 2
        self.most_without_a_place = min(descriptors // 16, MOST_WITHOUT_A_PLACE)
        self.placed: set[Occupant] = set()
        self.closed = dict.fromkeys(REASONS, 0)
        self._unplaced: dict[Occupant, None] = {}  # oldest first
        self._unused: list[Occupant] = []  # at the last search, the longest unused last
        self._search_at = 0.0
        self._held: dict[Occupant, int] = {}
        self._held_bytes = 0

    @property
    def limit(self) -> int:
        return min(self._wanted(), self.affordable)

    def enter(self, newcomer: Occupant) -> bool:
        """Whether it has a place. Nobody gives way to it until it has sent a request."""
        if len(self.placed) < self.limit:
            self.placed.add(newcomer)
            return True
        if len(self._unplaced) >= self.most_without_a_place:
            self._evict(next(iter(self._unplaced)))
        self._unplaced[newcomer] = None
        return False

    def find_place(self, occupant: Occupant) -> bool:
        """A free one, or else that of the connection that has been unused the longest."""
        if len(self.placed) >= self.limit:
            if (unused := self._longest_unused()) is None:
                return False
            self._evict(unused)
        self._unplaced.pop(occupant, None)
        self.placed.add(occupant)
        return True

    def hold(self, occupant: Occupant, size: int) -> bool:
        """Make room for a large head, or for requests read ahead, until the connection closes."""
        more = size - self._held.get(occupant, 0)
        if more <= 0:
            return True
        if self._held_bytes + more > MOST_HELD_BYTES:
            now = monotonic()
            for other in list(self._held):
                if other is not occupant and other.unused_since(now) is not None:
                    self._evict(other)
                    if self._held_bytes + more <= MOST_HELD_BYTES:
                        break
            else:
                return False
        self._held[occupant] = size
        self._held_bytes += more
        return True

    def leave(self, occupant: Occupant) -> None:
        self.placed.discard(occupant)
        self._unplaced.pop(occupant, None)
        self._held_bytes -= self._held.pop(occupant, 0)
        if not self._unplaced and len(self.placed) < len(self._unused):
            self._unused.clear()  # or it would keep closed connections alive

    def _evict(self, occupant: Occupant) -> None:
        self.closed["gave_way"] += 1
        self.leave(occupant)
        occupant.give_way()

    def _longest_unused(self) -> Occupant | None:
        now = monotonic()
        while True:
            while self._unused:
                occupant = self._unused.pop()
                if occupant in self.placed and occupant.unused_since(now) is not None:
                    return occupant
            if now < self._search_at:
                return None
            since = {o: at for o in self.placed if (at := o.unused_since(now)) is not None}
            self._unused = sorted(since, key=since.__getitem__, reverse=True)
            # A search of a full port takes milliseconds, and that of a small one next to nothing.
            self._search_at = now + min(_SEARCH_EVERY_S, len(self.placed) * 1e-5)


MAX_HEAD_BYTES = 256 * 1024
MAX_HEADERS = 512
ANSWERS = {
    "bad_request": (400, "the request is not valid HTTP/1.1"),
    "head_timeout": (408, "the request's head did not arrive within timeouts.client"),
    "head_too_large": (
        431,
        f"the request's head has more than {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers",
    ),
    "heads_full": (503, "too many large request heads are being held; try again"),
    "too_many_connections": (503, "all connections are in use (limits.connections); try again"),
}


def answer_to(reason: str) -> bytes:
    """No dialect is known yet, so the body has what each SDK looks for."""
    status, why = ANSWERS[reason]
    kind = "server_error" if status == 503 else "invalid_request_error"
    error = {"message": f"tailgate: {why}", "type": kind, "code": reason}
    body = msgspec.json.encode({"type": "error", "error": error})
    head = STATUS_LINE[status] + (b"retry-after: 1\r\n" if status == 503 else b"")
    head += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return head + b"connection: close\r\n\r\n" + body


MOST_PIPELINED = 64
ORDINARY_HEAD_BYTES = 8 * 1024  # a larger one counts against the port's total
DISCARD_FOR_S = 10.0
HEAD_GRACE_S = 2.0  # before a connection that owes a head may have to give way
_ORDINARY_HEADERS = 48
_BYTES_PER_HEADER, _BYTES_PER_REQUEST = 128, 3072  # of the objects that hold them
_MOST_READ_AHEAD = 8  # pipelined requests
_LARGE_READ = 64 * 1024
_PROBES = (b"/health", b"/healthz", b"/readyz")


class _Refused(Exception):
    """Stops the parser from inside a callback."""


class _Deaf:
    """Takes the parser's place. Closing with bytes unread would reset our last answer away."""

    def feed_data(self, data: bytes) -> None:
        pass


_DEAF: Any = _Deaf()


def _reason_for(error: httptools.HttpParserError) -> str:
    """Apart from the frame that caught it, where the cause would tie up a whole read in a cycle."""
    cause = error.__context__
    return cause.args[0] if isinstance(cause, _Refused) else "bad_request"


class Intake(HttpToolsProtocol):
    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        occupancy: ConnectionLimiter,
        client_timeout_s: float,
    ) -> None:
        # One read can hold 40,000 chunks, so the parser's callback only takes notes.
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # type: ignore[method-assign,assignment]
        super().__init__(config, server_state, app_state)
        self.client_timeout_s = (
            client_timeout_s  # with a client that reads nothing, or doesn't finish a head
        )
        self._occupancy = occupancy
        self._has_place = self._in_head = self._in_request = False
        self._bytes_without_body = self._trailers = 0
        self._heads_ahead: list[int] = []  # the size of each pipelined request's, the oldest first
        self._waiting_since = monotonic()
        self._plain_head: bytes | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def discard_rest_of_request(self) -> None:
        """Closing at once would reset the connection before the client has read our refusal."""
        if self._in_request:
            self._start_timer("request", DISCARD_FOR_S, self.transport.close)

    def unused_since(self, now: float) -> float | None:
        """None if closing the connection would cost its client an answer."""
        if self._is_answering or self.transport.get_write_buffer_size():
            return None
        if (timer := self.timeout_keep_alive_task) is not None:
            return now - self.timeout_keep_alive + timer.when() - self.loop.time()
        return self._waiting_since if now - self._waiting_since > HEAD_GRACE_S else None

    def give_way(self) -> None:
        self.transport.abort()  # a TLS goodbye would hold the descriptor for seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._has_place = self._occupancy.enter(self)
        self._start_timer("request", self.timeout_keep_alive, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it running after a reset
        self._stop_timers(*self._timers)
        self._occupancy.leave(self)
        # Requests that will never start refer back to us.
        self.scope = None  # type: ignore[assignment]
        if self.pipeline:
            self.pipeline.clear()
            self.cycle = self._answering

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        size = len(data)
        self._bytes_without_body += size
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._refuse(_reason_for(error))
        except httptools.HttpParserUpgrade as upgrade:
            if (head := self._plain_head) is not None:
                self._plain_head, self.parser = None, httptools.HttpRequestParser(self)
                self.data_received(head + data[upgrade.args[0] :])
                return
        if self._in_request or self._bytes_without_body or self.pipeline:
            self._check_unfinished(size)

    def on_message_begin(self) -> None:
        self._in_head = self._in_request = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_head:  # a trailer must not pass for a header
            self._trailers += 1
            if self._trailers > MAX_HEADERS:
                raise _Refused("head_too_large")
        elif len(self.headers) >= MAX_HEADERS:
            raise _Refused("head_too_large")
        elif (name := name.lower()) == b"expect":
            super().on_header(name, value)
        else:
            self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self._bytes_without_body > ORDINARY_HEAD_BYTES or len(self.headers) > _ORDINARY_HEADERS:
            self._hold_head()
        if not self._has_place:
            self._find_place()
        self._in_head, self._bytes_without_body, self._trailers = False, 0, 0
        if self._timers:
            self._stop_timers("head", "request")
        if self.parser.should_upgrade() and self._get_upgrade() not in (None, b"websocket"):
            # Java offers h2c by default. The parser would drop the body, so it starts over.
            lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
            lines += [b": ".join(pair) for pair in self.headers if pair[0] != b"upgrade"]
            self._plain_head = b"\r\n".join(lines) + b"\r\n\r\n"
            return
        super().on_headers_complete()
        if self.pipeline:
            self._hold_pipelined()

    def on_message_complete(self) -> None:
        self._in_request = False
        if self._pieces:
            self._pass_on_body()
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()  # after a large last piece, or we'd miss the client leaving
        if self._timers and "request" in self._timers:  # it was refused, and has been discarded
            self._start_timer("request", self.timeout_keep_alive, self.transport.close)
        if self._plain_head is None:
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle  # `self.cycle` is the newest request, which may be a later one
        super()._start_asgi_task(cycle, app)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _pass_on_body(self) -> None:
        self._bytes_without_body = 0
        super().on_body(b"".join(self._pieces))
        self._pieces.clear()

    def _check_unfinished(self, read: int) -> None:
        if self._pieces:
            self._pass_on_body()
        if read >= _LARGE_READ and not self.flow.read_paused:
            self.flow.pause_reading()  # or the loop reads 31 more times before anyone else's turn
            self.loop.call_soon(self._read_on)
        if self.parser is _DEAF:
            return
        if self._in_head and not self._bytes_without_body:  # it began behind another request
            self._bytes_without_body = min(read, MAX_HEAD_BYTES)
        held = self._bytes_without_body + self._bytes_ahead()
        if self._in_head:
            held += _BYTES_PER_HEADER * len(self.headers)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self._refuse("head_too_large")
        elif held > ORDINARY_HEAD_BYTES and not self._occupancy.hold(self, held):
            self._refuse("heads_full")
        elif not self._is_answering:
            self._await_head()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _await_head(self) -> None:
        if self._in_head and "head" not in self._timers:
            self._waiting_since = monotonic()
            self._start_timer("head", self.client_timeout_s, lambda: self._refuse("head_timeout"))
        elif not self._timers:  # blank lines, or the body of a request that has had its answer
            self._start_timer("request", self.timeout_keep_alive, self.transport.close)

    def _hold_head(self, besides: int = 0) -> int:
        size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
        if size > MAX_HEAD_BYTES:
            raise _Refused("head_too_large")
        size += _BYTES_PER_HEADER * len(self.headers) + besides
        if size > ORDINARY_HEAD_BYTES and not self._occupancy.hold(self, size):
            raise _Refused("heads_full")
        return size

    def _hold_pipelined(self) -> None:
        if len(self.pipeline) > MOST_PIPELINED:
            raise _Refused("too_many_pipelined")
        self._heads_ahead.append(0)
        ahead = self._bytes_ahead()
        self._heads_ahead[-1] = self._hold_head(ahead + _BYTES_PER_REQUEST) - ahead
        if len(self.pipeline) <= _MOST_READ_AHEAD:
            self.flow.resume_reading()  # or we would not notice the client leaving

    def _bytes_ahead(self) -> int:
        """Of the pipelined requests that still wait."""
        del self._heads_ahead[: len(self._heads_ahead) - len(self.pipeline)]
        return sum(self._heads_ahead) + sum([len(cycle.body) for cycle, _ in self.pipeline])

    def _find_place(self) -> None:
        if self.url in _PROBES:  # a busy gateway is a healthy one
            self.deadline = 0.0  # so this answer is the connection's last
            return
        self._has_place = self._occupancy.find_place(self)
        if not self._has_place:
            raise _Refused("too_many_connections")

    def _refuse(self, reason: str) -> None:
        """Take no more requests. Those that arrived whole before this one are still answered."""
        self._occupancy.closed[reason] += 1
        self.parser, self.url, self.headers = _DEAF, b"", []
        self.scope = None  # type: ignore[assignment]
        self._pieces.clear()
        self._stop_timers("head")
        self.flow.resume_reading()
        if self.pipeline and self.cycle.more_body:
            self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self._answering
        if self._is_answering and not self.cycle.more_body:
            self.cycle.keep_alive = False
            return
        in_body = self.cycle is not None and self.cycle.more_body and not self._in_head
        if reason in ANSWERS and not (in_body and self.cycle.response_started):
            self.transport.write(answer_to(reason))
        if in_body:
            self.transport.close()
            return
        self._waiting_since = monotonic()
        self._start_timer("request", DISCARD_FOR_S, self.transport.abort)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _start_timer(self, name: str, delay_s: float, action: Callable[[], None]) -> None:
        self._stop_timers(name)
        self._timers[name] = self.loop.call_later(delay_s, action)

    def _stop_timers(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()
