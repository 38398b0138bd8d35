"""One call to one replica, from connecting to the last byte, and what its end means.

The transport pushes each read to the attempt, which times it and writes it to the client within
the same callback. A token costs no task switch, timer or log call.
"""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from tailgate.config import Timeouts
from tailgate.fleet.admission import may_say_not_here, says_not_here
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Lease, Result
from tailgate.gateway.client import Client
from tailgate.gateway.headers import retry_after_s
from tailgate.gateway.phases import OK, STOPS, Ending, Phase
from tailgate.gateway.request import ClientRequest
from tailgate.gateway.response import UpstreamResponse
from tailgate.gateway.timing import TURN_S, TURNS_TO_CONNECT, TURNS_TO_READ, StreamTimer, TokenLane
from tailgate.net.transport import FAILURES, Headers, Transfer, Transport, UpstreamRequest
from tailgate.record import REASONS, Outcome, Reason, Retry
from tailgate.wire.dialect import Reader
from tailgate.wire.framing import InflateError
from tailgate.wire.request import Call, blames_injection, read_cache_request

_RETRIED_STATUSES = {
    int(code[-3:]): REASONS[code] for code in REASONS if code.startswith("status_")
}
_REJECTING_STATUSES = (400, 422)
_CUTS = (Reason.RESET, Reason.ENDED_EARLY, Reason.BAD_RESPONSE)
_LARGEST_HELD_BODY = 256 * 1024
_LAST_BYTES_WAIT_S = 2.0  # for usage after the finish reason, or for an error's body
_STALE_WITHIN_S = 0.5  # a kept connection that breaks this soon had been closed before we wrote
_USAGE_WAIT_S = 0.05  # an engine writes its usage chunk right behind the finishing one
_LONGEST_RETRY_AFTER_S = 600.0

OnFirstBytes = Callable[["Attempt", bytes], None]  # starts the client's response with them


class Attempt:
    """Moves its request from CONNECTING on. Once it has ended, `phase` says how far it got."""

    def __init__(
        self,
        request: ClientRequest,
        client: Client,
        lease: Lease,
        timeouts: Timeouts,
        number: int,
        injected: bool,
        on_first_bytes: OnFirstBytes,
        is_fallback: bool = False,
    ) -> None:
        self._request = request
        self._client = client
        self._timeouts = timeouts
        self._on_first_bytes: OnFirstBytes | None = on_first_bytes
        self.lease = lease
        self.replica = lease.replica
        self.injected = injected  # we asked for usage, and the client didn't
        self.is_fallback = is_fallback
        self.request_id = request.identity.upstream_request_id(number)
        self.span_id = request.identity.attempt_span_id(number)
        self.phase = Phase.ROUTING
        self.entered: dict[Phase, float] = {}
        self.ended_at: float | None = None
        self.timer = StreamTimer(timeouts.stall)
        self.response: UpstreamResponse | None = None
        self.failure: Reason | None = None  # why the body didn't reach its end
        self.came_at_once = False  # the body's first bytes for the client are also its last
        self.result = Result()
        self._held: bytearray | None = None
        self._reused = False
        self._transfer: Transfer | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._usage_wait: asyncio.TimerHandle | None = None
        self._watchdog_due = inf
        self._turns_overdue = 0
        self._milestone: float | None = None
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, transport: Transport, request: UpstreamRequest) -> asyncio.Future[None]:
        self._enter(Phase.CONNECTING)
        self._transfer = transport.send(request, self)
        self._watch()
        return self._done

    def stop(self, failure: Reason | None) -> None:
        if self.ended_at is not None:
            return
        self._pass_on_finish()
        self.ended_at = now = monotonic()
        self.failure = failure
        following = Phase.FINISHING if self.phase is Phase.FORWARDING else Phase.ROUTING
        self._request.timeline.enter(following, now)
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._usage_wait is not None:
            self._usage_wait.cancel()
        if self._transfer is not None:
            self._transfer.close()
        self._transfer = self._watchdog = self._usage_wait = self._on_first_bytes = None
        if self.response and self.response.stream and self.response.stream.over_at is None:
            self.timer.end_of_output(now, self._client.blocked_s(now))
        if not self._done.done():
            self._done.set_result(None)

    def pause(self) -> None:
        if self._transfer is not None:
            self.lease.is_paused = True
            self._transfer.pause()

    def resume(self) -> None:
        if self._transfer is not None:
            self.lease.is_paused = False
            self._transfer.resume()
            self._watch()

    def _enter(self, phase: Phase) -> None:
        self.entered[phase] = now = monotonic()
        self._request.timeline.enter(phase, now)
        self.phase = phase

    # What the transport tells us.

    def on_sending(self, reused: bool) -> None:
        self._enter(Phase.AWAITING_HEAD)
        self._reused = reused

    def on_head(self, status: int, headers: Headers) -> None:
        if not 200 <= status <= 599:
            self.stop(Reason.BAD_RESPONSE)
            return
        self._enter(Phase.AWAITING_BODY)
        call = self._request.call
        self.response = UpstreamResponse(call, status, headers, self.timer, self.injected)
        if status >= 400 and self._may_be_spared(status):
            self._hold()
        if self._client.blocked_since is not None:  # by the response before, on this connection
            self.pause()
        if self.phase is Phase.HOLDING or not call.options.stream:
            self._watch()  # otherwise no deadline has come nearer

    def on_body(self, data: bytes, last: bool = False) -> TokenLane | None:
        """Times and forwards one read. A lane, if it returns one, takes the next reads instead."""
        now = monotonic()
        response, client = self.response, self._client
        assert response is not None
        blocked = client.blocked_s(now)
        try:
            data = response.feed(data, now, blocked)
        except InflateError:
            self.stop(Reason.BAD_RESPONSE)
            return None
        if self.phase is Phase.FORWARDING:
            client.write(data, last)
        else:
            self.came_at_once = last
            self._hold_or_begin(response, data)
        if (stream := response.stream) is None:
            return None
        if stream.withheld and self._usage_wait is None and not last:
            self._usage_wait = self._done.get_loop().call_later(_USAGE_WAIT_S, self._on_no_usage)
        health = self.replica.health
        if self.timer.last_at == now:
            health.last_token_at = now
        # A deadline comes nearer only at the first token and at the end of the output.
        if (milestone := stream.over_at or self.timer.first_at) != self._milestone:
            self._milestone = milestone
            # Several choices get a chunk each in one step, so their gaps don't show the pace.
            shows_pace = (self._request.call.options.choices or 1) == 1
            self.lease.first_token(self.timer if shows_pace else None)
            if not last and self._usage_wait is None:
                self._watch()
        shape = stream.next_shape
        if shape and not response.is_compressed and (socket := client.chunk_socket):
            return TokenLane(shape, self.timer, health, socket)
        return None

    def on_end(self) -> None:
        now = monotonic()
        response = self.response
        assert response is not None
        response.at_end_of_body(now, self._client.blocked_s(now))
        if response.is_measured_stream and not (response.is_complete or response.reported_error):
            self.stop(Reason.ENDED_EARLY)
            return
        if response.status == 200 and self._request.call.dialect and not response.is_stream:
            self.replica.health.last_token_at = now
        self.stop(None)

    def on_error(self, reason: Reason) -> None:
        unanswered = self.phase is Phase.AWAITING_HEAD and reason is Reason.RESET
        if unanswered and self._reused and monotonic() - self.entered[self.phase] < _STALE_WITHIN_S:
            reason = Reason.STALE_CONNECTION
        self.stop(reason)

    # Whether to hold the response back.

    def _may_be_spared(self, status: int) -> bool:
        """Whether another attempt might spare the client this error."""
        if self.is_fallback or status in _RETRIED_STATUSES or may_say_not_here(self.lease, status):
            return True
        is_untried = not self.replica.server.takes_usage_option
        return self.injected and (is_untried or status in _REJECTING_STATUSES)

    def _hold(self) -> None:
        self._enter(Phase.HOLDING)
        self._held = bytearray()

    def _hold_or_begin(self, response: UpstreamResponse, data: bytes) -> None:
        """Keeps an error's bytes for a retry to replace, or starts the client's response."""
        # A dying vLLM tells the streams in its queue with an error event, under status 200.
        is_first = self.phase is Phase.AWAITING_BODY and not self.timer.chunks
        opens_with_error = is_first and response.reported_error
        if opens_with_error and (
            response.began_with_server_error
            or self.is_fallback
            or (self.injected and blames_injection(data))
        ):
            self._hold()
        if self._held is not None:
            self._held += data
            if len(self._held) <= _LARGEST_HELD_BODY:
                return
            data, self._held = bytes(self._held), None
        if data and self._on_first_bytes is not None:
            self._enter(Phase.FORWARDING)
            self._on_first_bytes(self, data)

    def _on_no_usage(self) -> None:
        self._usage_wait = None
        self._pass_on_finish()
        self._watch()

    def _pass_on_finish(self) -> None:
        """The finishing event waits no longer for the usage chunk."""
        response = self.response
        if response is None or response.stream is None or not (event := response.stream.release()):
            return
        if self.phase is Phase.FORWARDING:
            self._client.write(event)
        else:
            self._hold_or_begin(response, event)

    # Timeouts.

    def _watch(self) -> None:
        """One timer, due by the nearest deadline. Tokens move deadlines without touching it."""
        if self.ended_at is not None or self._client.blocked_since is not None:
            return
        now = monotonic()
        left_s, reason = self._nearest_deadline(now)
        self._turns_overdue = self._turns_overdue + 1 if left_s <= 0 else 0
        turns_allowed = TURNS_TO_CONNECT if self.phase is Phase.CONNECTING else TURNS_TO_READ
        if self._turns_overdue > turns_allowed:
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
        """The seconds that are left. Those that the client held us up for don't count."""
        limits, response, request = self._timeouts, self.response, self._request
        blocked = self._client.blocked_s(now)
        stream = response.stream if response and response.is_measured_stream else None
        due = [(request.timeline.came_at + limits.response + blocked, Reason.RESPONSE_TIMEOUT)]
        if self.phase is Phase.CONNECTING:
            due.append((self.started_at + limits.connect, Reason.CONNECT_TIMEOUT))
        if stream and stream.over_at is not None:
            wait_s = min(_LAST_BYTES_WAIT_S, limits.idle)
            due.append((stream.over_at + blocked + wait_s, Reason.IDLE_TIMEOUT))
        elif self.phase is Phase.HOLDING:
            head_at = self.entered[Phase.AWAITING_BODY]
            due.append((head_at + _LAST_BYTES_WAIT_S, Reason.IDLE_TIMEOUT))
        elif stream and self.timer.first_at is not None:
            silence_s = self.timer.silence_s(now, blocked)
            due.append((now - silence_s + limits.idle, Reason.IDLE_TIMEOUT))
        elif stream or (response is None and request.call.options.stream):
            due.append((self.started_at + limits.first_token + blocked, Reason.FIRST_TOKEN_TIMEOUT))
        deadline, reason = min(due)
        return deadline - now, reason

    # What others ask of it.

    @property
    def started_at(self) -> float:
        return self.entered[Phase.CONNECTING]

    @property
    def sent_at(self) -> float | None:
        return self.entered.get(Phase.AWAITING_HEAD)

    @property
    def length_s(self) -> float:
        return (self.ended_at or monotonic()) - self.started_at

    @property
    def held_body(self) -> bytes:
        return bytes(self._held or b"")

    @property
    def upstream_request_id(self) -> str | None:
        return self.response.upstream_request_id(self.request_id) if self.response else None

    @property
    def is_not_here(self) -> bool:
        """The replica says that it lacks what the request names, which another may have."""
        if self.phase is not Phase.HOLDING or self.response is None or self.is_fallback:
            return False
        return says_not_here(self.lease, self.response.status, self.held_body)

    def is_stalled(self, now: float) -> bool:
        stream = self.response.stream if self.response else None
        if stream is None or stream.blind or stream.over_at is not None:
            return False
        return self.timer.is_stalled(now, self._client.blocked_s(now))

    def why_failed(self) -> Reason | None:
        """The reason for the retry rules. None if the client has bytes, or no retry could help."""
        response, failure = self.response, self.failure
        if self.phase is Phase.FORWARDING:
            return None
        if self.phase is not Phase.HOLDING or response is None:
            failure = Reason.RESET if failure is Reason.ENDED_EARLY else failure
            return None if failure is None or failure.retry is Retry.NEVER else failure
        if self.is_not_here:
            return Reason.NOT_HERE
        # Until a server has taken the usage option once, any rejection may be about that.
        is_untried = not self.replica.server.takes_usage_option
        doubtful = is_untried and response.status in _REJECTING_STATUSES
        if self.injected and (doubtful or blames_injection(self.held_body)):
            return Reason.USAGE_REJECTED
        if response.reported_error:
            return Reason.ERROR_EVENT
        otherwise = Reason.FALLBACK_REFUSED if self.is_fallback else None
        return _RETRIED_STATUSES.get(response.status, otherwise)

    def ending(self) -> Ending:
        """How the request ends, if this attempt is the final one."""
        response, failure = self.response, self.failure
        if response is not None:
            # A head whose body broke off before its first byte is no answer to pass on.
            is_answer = self.phase is not Phase.AWAITING_BODY or failure is None
            if response.status >= 400 and is_answer:
                is_callers = is_callers_fault(response.status)
                return Ending("client_error" if is_callers else "upstream_error")
            if response.reported_error:
                return Ending("upstream_error", Reason.ERROR_EVENT)
            if response.is_complete and is_answer:
                return OK
        if failure is None:
            return OK
        if failure is Reason.REPLICA_FROZEN:  # the timeout that it was heading for, reached early
            outcome: Outcome = "idle_timeout" if self.timer.chunks else "first_token_timeout"
            outcome = outcome if self.lease.demand.stream else "response_timeout"
            return Ending(outcome, failure, f"replica {self.replica.name} is frozen")
        if failure in STOPS:
            return STOPS[failure]
        if self.phase is Phase.FORWARDING:
            return Ending("truncated", failure, "the upstream ended the response early")
        why = FAILURES.get(failure, FAILURES[Reason.RESET])
        return Ending("upstream_error", failure, f"no answer from the upstream: {why}")

    def result_for_pool(self) -> Result:
        """What the pool learns about the replica's health and cache."""
        response, failure, dialect = self.response, self.failure, self._request.call.dialect
        reader = response.reader if response else None
        if failure and failure.retry is Retry.UNSENT:
            return Result("unreachable")
        if self.is_not_here:
            return Result("not_here")
        if failure is Reason.FIRST_TOKEN_TIMEOUT:
            return Result("timed_out")
        if response is not None and response.status >= 400:
            return self._refused(response.status, retry_after_s(response.headers))
        if reader and dialect and (self.timer.chunks or (failure is None and not reader.failed)):
            cached = reader.cached_tokens
            # A count that is missing from a stream that broke off may have been yet to come.
            if (reader.terminal or failure is None) and not reader.failed:
                cached = self.replica.server.cached_count(dialect.name, reader.input_tokens, cached)
            return served(reader, cached)
        if reader and reader.failed:
            return self._refused(reader.error_status or 500, None)
        if failure in _CUTS:
            return Result("error")
        return Result("declined" if failure is None else "abandoned")

    def _refused(self, status: int, wait_s: float | None) -> Result:
        # llama.cpp answers a body that isn't JSON with a 500, and that is the caller's mistake.
        understood = self.lease.demand.prompt is not None
        result = Result("error" if understood and status >= 500 and status != 529 else "declined")
        if status in _RETRIED_STATUSES:
            result.busy = True
            result.retry_after_s = min(wait_s, _LONGEST_RETRY_AFTER_S) if wait_s else None
        return result


def is_callers_fault(status: int) -> bool:
    return 400 <= status < 500 and status != 429


def served(reader: Reader, cached_tokens: int | None) -> Result:
    counts = (reader.input_tokens, cached_tokens, reader.output_tokens)
    return Result("served", *counts, cache_write_tokens=reader.cache_write_tokens)


def note_cache_request(pool: Pool, lease: Lease, call: Call) -> None:
    """Reads a provider's cache marks. It runs after the first bytes, so TTFT doesn't grow."""
    if lease.visit is None or call.dialect is None or call.fields is None:
        return
    if lease.replica.server.caches_like_a_provider(call.dialect.name):
        cache_request = read_cache_request(call.dialect.name, call.fields)
        pool.tracker.provider_answers(lease.visit, cache_request, monotonic())
