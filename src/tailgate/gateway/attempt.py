"""Writing to the client straight from the upstream's read callback.

One call to one replica, from connecting to the last byte.

What an attempt's end means for the replica's standing.
"""

import asyncio
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Any, cast

from starlette.types import Message, Send

from tailgate.config import Timeouts
from tailgate.fleet.admission import may_say_not_here, says_not_here
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Lease, Result
from tailgate.gateway.headers import retry_after_s
from tailgate.gateway.overload import TURN_S, TURNS_TO_CONNECT, TURNS_TO_READ
from tailgate.gateway.request import ClientRequest
from tailgate.gateway.response import UpstreamResponse
from tailgate.gateway.timing import StreamTimer, TokenLane
from tailgate.net.server import ClientConnection
from tailgate.net.transport import Headers, Transfer, Transport, UpstreamRequest
from tailgate.record import REASONS, Reason, Retry
from tailgate.wire.dialect import Reader
from tailgate.wire.framing import InflateError
from tailgate.wire.request import Call, blames_injection, read_cache_request

_CHUNK = b"%x\r\n%b\r\n"


class Client:
    def __init__(self, send: Send, connection: ClientConnection) -> None:
        self._send = send
        self.connection = connection
        self.status: int | None = None
        self.over = False
        self._chunked = False
        self._last_bytes = b""
        self.blocked_since: float | None = None
        self._blocked_s = 0.0

    def start(self, status: int, headers: Headers, first: bytes = b"") -> None:
        """The head and a stream's first bytes leave together, and so wake the client once."""
        socket = self.connection.transport
        if socket.is_closing():
            self.abort()
        if self.over:
            return
        head = self.connection.begin_response(status, headers)
        self.status, self._chunked = status, self.connection.sends_chunks
        if self._chunked and first:
            socket.write(head + _CHUNK % (len(first), first))
        else:
            socket.write(head)
            self.write(first)

    def write_before_end(self, data: bytes) -> None:
        """A stream's last bytes leave with whatever ends it, and so wake the client once."""
        if self._chunked:
            self._last_bytes = data
        else:
            self.write(data)

    def write(self, data: bytes) -> None:
        data, self._last_bytes = self._last_bytes + data, b""
        if not data:
            return
        if not (self._chunked or self.connection.ends_by_closing):
            self._push({"type": "http.response.body", "body": data, "more_body": True})
        elif not self.over and not (socket := self.connection.transport).is_closing():
            socket.write(_CHUNK % (len(data), data) if self._chunked else data)  # cheaper than send

    @property
    def takes_chunks(self) -> bool:
        """Whether a whole chunk may be written straight to the connection."""
        return self._chunked and not self.over and self.blocked_since is None

    def end(self, data: bytes = b"") -> None:
        if self.connection.ends_by_closing:  # `send` takes only chunks, or bytes that were declared
            self.write(data)
            data = b""
        self._push({"type": "http.response.body", "body": self._last_bytes + data})
        self.over, self._last_bytes = True, b""

    def answer(self, status: int, body: bytes, headers: Headers) -> None:
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        self.start(status, framing + headers)
        self.end(body)

    def abort(self) -> None:
        """Leave the body unfinished, which every HTTP client reports as an error."""
        if not self.over:
            self.write(b"")
            self.over = True
            self.connection.hang_up()

    def block(self, now: float) -> None:
        self.blocked_since = now

    def unblock(self, now: float) -> None:
        self._blocked_s = self.blocked_s(now)
        self.blocked_since = None

    def blocked_s(self, now: float) -> float:
        since = self.blocked_since
        return self._blocked_s if since is None else self._blocked_s + now - since

    def _push(self, message: Message) -> None:
        if self.connection.transport.is_closing():
            self.abort()
        if self.over:
            return
        # On a ClientConnection `send` never suspends, so one step runs it to its end.
        try:
            cast(Coroutine[Any, Any, None], self._send(message)).send(None)
        except StopIteration:
            return
        raise RuntimeError("the server's send suspended")


RETRIED_STATUSES = {int(code[-3:]): REASONS[code] for code in REASONS if code.startswith("status_")}
REJECTING_STATUSES = (400, 422)

_LARGEST_HELD_ANSWER = 256 * 1024
_LAST_BYTES_WAIT_S = 2.0  # for usage after the finish reason, or for an error's body
_STALE_WITHIN_S = 0.5
_USAGE_WAIT_S = 0.05  # an engine writes its usage chunk right behind the finishing one


class Attempt:
    """Forwards the response as it comes, unless it is an error that a retry might spare the client.

    `on_first_bytes` starts the client's response with them.
    """

    def __init__(
        self,
        inbound: ClientRequest,
        client: Client,
        lease: Lease,
        timeouts: Timeouts,
        number: int,
        injected: bool,
        on_first_bytes: "OnFirstBytes",
        is_fallback: bool = False,
    ) -> None:
        self._inbound = inbound
        self._client = client
        self._timeouts = timeouts
        self._on_first_bytes: OnFirstBytes | None = on_first_bytes
        self.lease = lease
        self.replica = lease.replica
        self.injected = injected
        self.is_fallback = is_fallback
        self.request_id = inbound.identity.upstream_request_id(number)
        self.span_id = inbound.identity.attempt_span_id(number)
        self.timer = StreamTimer(timeouts.stall)
        self.started_at = monotonic()
        self.sent_at: float | None = None
        self.head_at: float | None = None
        self.ended_at: float | None = None
        self.answer: UpstreamResponse | None = None
        self.held_body: bytearray | None = None
        self.forwarding = False
        self.failure: Reason | None = None  # why the body didn't reach its end
        self.result = Result()
        self._reused = False
        self._transfer: Transfer | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._watchdog_due = inf
        self._turns_overdue = 0
        self._phase_watched: object = None
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, transport: Transport, request: UpstreamRequest) -> asyncio.Future[None]:
        self.started_at = monotonic()
        self._transfer = transport.send(request, self)
        self._watch()
        return self._done

    def stop(self, failure: Reason | None) -> None:
        if self.ended_at is not None:
            return
        self._pass_on_finish()
        self.ended_at = now = monotonic()
        self.failure = failure
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._transfer is not None:
            self._transfer.close()
        self._transfer = self._watchdog = self._on_first_bytes = None
        if self.answer and self.answer.stream and self.answer.stream.over_at is None:
            self.timer.end_of_output(now, self._client.blocked_s(now))
        if not self._done.done():
            self._done.set_result(None)

    def pause(self) -> None:
        if self._transfer is not None:
            self._transfer.pause()

    def resume(self) -> None:
        if self._transfer is not None:
            self._transfer.resume()
            self._watch()

    @property
    def length_s(self) -> float:
        return (self.ended_at or monotonic()) - self.started_at

    @property
    def is_not_here(self) -> bool:
        if self.answer is None or self.held_body is None or self.is_fallback:
            return False
        return says_not_here(self.lease, self.answer.status, bytes(self.held_body))

    def is_stalled(self, now: float) -> bool:
        stream = self.answer.stream if self.answer else None
        if stream is None or stream.blind or stream.over_at is not None:
            return False
        return self.timer.is_stalled(now, self._client.blocked_s(now))

    def why_failed(self) -> Reason | None:
        """None unless the client has nothing yet and another attempt could do better."""
        answer, failure = self.answer, self.failure
        if self.forwarding:
            return None
        if answer is None or self.held_body is None:
            failure = Reason.RESET if failure is Reason.ENDED_EARLY else failure
            return None if failure is None or failure.retry is Retry.NEVER else failure
        if self.is_not_here:
            return Reason.NOT_HERE
        # Until a server has taken the usage option once, any rejection may be about that.
        doubtful = (
            answer.status in REJECTING_STATUSES and not self.replica.server.takes_usage_option
        )
        if self.injected and (doubtful or blames_injection(bytes(self.held_body))):
            return Reason.USAGE_REJECTED
        if answer.reported_error:
            return Reason.ERROR_EVENT
        otherwise = Reason.FALLBACK_REFUSED if self.is_fallback else None
        return RETRIED_STATUSES.get(answer.status, otherwise)

    def on_sending(self, reused: bool) -> None:
        self.sent_at = monotonic()
        self._reused = reused

    def on_head(self, status: int, headers: Headers) -> None:
        self.head_at = monotonic()
        if not 200 <= status <= 599:
            self.stop(Reason.BAD_RESPONSE)
            return
        self.answer = UpstreamResponse(
            self._inbound.call, status, headers, self.timer, self.injected
        )
        if status >= 400 and self._may_be_spared(status):
            self.held_body = bytearray()
        if self._client.blocked_since is not None:  # by the response before, on this connection
            self.pause()
        if self.held_body is not None or not self._inbound.call.asked.stream:
            self._watch()  # otherwise no deadline has come nearer

    def on_body(self, data: bytes, last: bool = False) -> TokenLane | None:
        now = monotonic()
        answer, client = self.answer, self._client
        assert answer is not None
        blocked = client.blocked_s(now)
        try:
            data = answer.feed(data, now, blocked)
        except InflateError:
            self.stop(Reason.BAD_RESPONSE)
            return None
        if not self.forwarding:
            self._hold_or_begin(answer, data)
        elif last:
            client.write_before_end(data)
        else:
            client.write(data)
        if (stream := answer.stream) is None:
            return None
        if stream.withheld:
            self._done.get_loop().call_later(_USAGE_WAIT_S, self._pass_on_finish)
        health = self.replica.health
        if self.timer.last_at == now:
            health.last_token_at = now
        # A deadline comes nearer only at the first token and at the end of the output.
        phase = stream.over_at or self.timer.first_at
        if phase != self._phase_watched:
            self._phase_watched = phase
            self.lease.first_token()
            if not last:
                self._watch()
        if (shape := stream.next_shape) and client.takes_chunks and not answer.is_compressed:
            socket = client.connection.transport
            return TokenLane(shape, stream.last_kind, self.timer, blocked, health, socket)
        return None

    def on_end(self) -> None:
        now = monotonic()
        answer = self.answer
        assert answer is not None
        answer.at_end_of_body(now, self._client.blocked_s(now))
        if answer.is_measured_stream and not (answer.is_complete or answer.reported_error):
            self.stop(Reason.ENDED_EARLY)
            return
        if answer.status == 200 and self._inbound.call.dialect and not answer.is_stream:
            self.replica.health.last_token_at = now
        self.stop(None)

    def on_error(self, reason: Reason) -> None:
        at_once = self.sent_at is not None and monotonic() - self.sent_at < _STALE_WITHIN_S
        stale = reason is Reason.RESET and self._reused and self.head_at is None and at_once
        self.stop(Reason.STALE_CONNECTION if stale else reason)

    def _may_be_spared(self, status: int) -> bool:
        """Whether the client might get something better than this error."""
        if self.is_fallback or status in RETRIED_STATUSES:
            return True
        if may_say_not_here(self.lease, status):
            return True
        is_untried = not self.replica.server.takes_usage_option
        return self.injected and (is_untried or status in REJECTING_STATUSES)

    def _pass_on_finish(self) -> None:
        """The finishing event waits no longer for the usage chunk."""
        answer = self.answer
        if answer is None or answer.stream is None or not (event := answer.stream.release()):
            return
        if self.forwarding:
            self._client.write(event)
        else:
            self._hold_or_begin(answer, event)

    def _hold_or_begin(self, answer: UpstreamResponse, data: bytes) -> None:
        # A dying vLLM tells the streams in its queue with an error event, under status 200.
        opens_with_error = answer.reported_error and not self.timer.chunks
        if (self.held_body is None and opens_with_error) and (
            answer.began_with_server_error
            or self.is_fallback
            or (self.injected and blames_injection(data))
        ):
            self.held_body = bytearray()
        if self.held_body is not None:
            self.held_body += data
            if len(self.held_body) <= _LARGEST_HELD_ANSWER:
                return
            data, self.held_body = bytes(self.held_body), None
        if data and self._on_first_bytes is not None:
            self.forwarding = True
            self._on_first_bytes(self, data)

    def _watch(self) -> None:
        """One timer, due by the nearest deadline. Tokens move deadlines without touching it."""
        if self.ended_at is not None or self._client.blocked_since is not None:
            return
        now = monotonic()
        left_s, reason = self._nearest_deadline(now)
        self._turns_overdue = self._turns_overdue + 1 if left_s <= 0 else 0
        if self._turns_overdue > (TURNS_TO_CONNECT if self.sent_at is None else TURNS_TO_READ):
            self.stop(reason)
        elif now + left_s < self._watchdog_due - TURN_S:
            if self._watchdog is not None:
                self._watchdog.cancel()
            self._watchdog_due = now + left_s
            delay_s = max(left_s, 0) + TURN_S
            self._watchdog = self._done.get_loop().call_later(delay_s, self._on_due)

    def _on_due(self) -> None:
        self._watchdog_due = inf
        self._watch()

    def _nearest_deadline(self, now: float) -> tuple[float, Reason]:
        limits, answer = self._timeouts, self.answer
        blocked = self._client.blocked_s(now)
        stream = answer.stream if answer and answer.is_measured_stream else None
        deadlines = [(self._inbound.at + limits.response + blocked - now, Reason.RESPONSE_TIMEOUT)]
        if self.sent_at is None:
            deadlines.append((self.started_at + limits.connect - now, Reason.CONNECT_TIMEOUT))
        if stream and stream.over_at is not None:
            wait_s = min(_LAST_BYTES_WAIT_S, limits.idle)
            deadlines.append((stream.over_at + blocked + wait_s - now, Reason.IDLE_TIMEOUT))
        elif self.held_body is not None and self.head_at is not None:
            deadlines.append((self.head_at + _LAST_BYTES_WAIT_S - now, Reason.IDLE_TIMEOUT))
        elif stream and self.timer.first_at is not None:
            deadlines.append(
                (limits.idle - self.timer.silence_s(now, blocked), Reason.IDLE_TIMEOUT)
            )
        elif stream or (answer is None and self._inbound.call.asked.stream):
            left_s = self.started_at + limits.first_token + blocked - now
            deadlines.append((left_s, Reason.FIRST_TOKEN_TIMEOUT))
        return min(deadlines)


OnFirstBytes = Callable[[Attempt, bytes], None]


_CUTS = (Reason.RESET, Reason.ENDED_EARLY, Reason.BAD_RESPONSE)
_LONGEST_RETRY_AFTER_S = 600.0


def result_of(attempt: Attempt, dialect: str | None) -> Result:
    answer, failure = attempt.answer, attempt.failure
    reader = answer.reader if answer else None
    if failure and failure.retry is Retry.UNSENT:
        return Result("unreachable")
    if attempt.is_not_here:
        return Result("not_here")
    if failure is Reason.FIRST_TOKEN_TIMEOUT:
        return Result("timed_out")
    if answer is not None and answer.status >= 400:
        return _refused(attempt, answer.status, retry_after_s(answer.headers))
    if reader and dialect and (attempt.timer.chunks or (failure is None and not reader.failed)):
        cached = reader.cached_tokens
        if (
            reader.terminal or failure is None
        ) and not reader.failed:  # until then, the count may be yet to come
            cached = attempt.replica.server.cached_count(dialect, reader.input_tokens, cached)
        return served(reader, cached)
    if reader and reader.failed:
        return _refused(attempt, reader.error_status or 500, None)
    if failure in _CUTS:
        return Result("error")
    return Result("declined" if failure is None else "abandoned")


def served(reader: Reader, cached_tokens: int | None) -> Result:
    counts = (reader.input_tokens, cached_tokens, reader.output_tokens)
    return Result("served", *counts, cache_write_tokens=reader.cache_write_tokens)


def note_cache_request(pool: Pool, lease: Lease, call: Call) -> None:
    """Once the answer has begun, so that it adds nothing to the time to first token."""
    if lease.visit is None or call.dialect is None or call.fields is None:
        return
    if lease.replica.server.caches_like_a_provider(call.dialect.name):
        asked = read_cache_request(call.dialect.name, call.fields)
        pool.tracker.provider_answers(lease.visit, asked, monotonic())


def _refused(attempt: Attempt, status: int, wait_s: float | None) -> Result:
    # llama.cpp answers a body that isn't JSON with a 500, and that is the caller's mistake.
    understood = attempt.lease.demand.prompt is not None
    result = Result("error" if understood and status >= 500 and status != 529 else "declined")
    if status in RETRIED_STATUSES:
        result.busy = True
        result.retry_after_s = min(wait_s, _LONGEST_RETRY_AFTER_S) if wait_s else None
    return result
