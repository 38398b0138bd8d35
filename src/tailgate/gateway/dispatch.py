"""A request's attempts: where each goes, and whether another follows."""

from collections.abc import Callable
from time import monotonic

from tailgate.fleet.pool import Lease, Pool
from tailgate.gateway.attempt import REJECTING_STATUSES, RETRIED_STATUSES, Attempt
from tailgate.gateway.client import Client
from tailgate.gateway.headers import retry_after_s
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.outbound import upstream_request
from tailgate.gateway.routes import Route
from tailgate.gateway.services import Services
from tailgate.wire.usage_injection import blames_injection, with_usage

_LONGEST_AVOIDANCE_S = 600.0


class Dispatch:
    def __init__(self, services: Services, inbound: Inbound, client: Client, pool: Pool) -> None:
        self._services = services
        self._inbound = inbound
        self._client = client
        self.pool = pool
        self.attempts: list[Attempt] = []
        self.reasons: dict[Attempt, str] = {}  # of those that failed before the client got a byte
        self.wait_s = 0.0
        self.stopped: str | None = None
        self._retries_left = pool.retries
        self._usage_rejected = False

    async def run(self, on_first_bytes: Callable[[Attempt], None]) -> None:
        now = monotonic()
        self.pool.budget.count_request(now)
        replica = self.pool.choose(now)
        assert replica is not None
        lease: Lease | None = Lease(replica, now)
        while lease is not None:
            try:
                attempt = await self._attempt(lease, on_first_bytes)
            finally:
                lease.release()
            lease = self._after(attempt)

    def stop(self, reason: str) -> bool:
        """End the current attempt and make no other. False if none has begun."""
        self.stopped = self.stopped or reason
        if self.attempts:
            self.attempts[-1].stop(reason)
        return bool(self.attempts)

    @property
    def final(self) -> Attempt | None:
        """The attempt that speaks for the request: the last, or else the last with an answer."""
        if not self.attempts:
            return None
        last = self.attempts[-1]
        if last in self.reasons and last.held_body is None and not self.stopped:
            answered = (a for a in reversed(self.attempts) if a.held_body is not None)
            return next((a for a in answered if self.reasons[a] != "usage_rejected"), last)
        return last

    async def _attempt(self, lease: Lease, on_first_bytes: Callable[[Attempt], None]) -> Attempt:
        inbound, replica = self._inbound, lease.replica
        inject = replica.wants_usage_injected and not self._usage_rejected
        body = with_usage(inbound.call, inbound.body) if inject else None
        number = len(self.attempts)
        timeouts = self.pool.timeouts
        attempt = Attempt(
            inbound, self._client, lease, timeouts, number, body is not None, on_first_bytes
        )
        request = upstream_request(
            inbound,
            replica,
            body or inbound.body,
            request_id=attempt.request_id,
            span_id=attempt.span_id,
            api_key=self._services.secrets.api_keys.get(self.pool.name),
        )
        request.fresh_connection = "stale_connection" in self.reasons.values()
        self.attempts.append(attempt)
        done = attempt.start(self._services.upstreams.transport(replica), request)
        del body, request  # a stream can last an hour
        await done
        return attempt

    def _after(self, attempt: Attempt) -> Lease | None:
        now = monotonic()
        self._learn(attempt, now)
        reason = None if attempt.forwarding or self.stopped else _why_failed(attempt)
        if reason is None:
            return None
        self.reasons[attempt] = reason
        inbound = self._inbound
        repeatable = inbound.route is Route.INFERENCE or inbound.method in ("GET", "HEAD")
        if attempt.sent_at is not None and not repeatable:
            return None
        if reason in ("usage_rejected", "stale_connection"):  # our doing, not the replica's
            self._usage_rejected |= reason == "usage_rejected"
            return Lease(attempt.replica, now)
        if reason == "first_token_timeout" and attempt.replica.last_token_at > attempt.started_at:
            return None  # it is busy, not broken, and so may the next one be
        return self._elsewhere(free=attempt.sent_at is None, now=now)

    def _elsewhere(self, free: bool, now: float) -> Lease | None:
        if not (self.pool.retries if free else self._retries_left):
            return None
        replica = self.pool.choose(now, [attempt.replica for attempt in self.attempts])
        if replica is None or (replica.avoid_until > now and not free):
            return None
        if not free:
            if not self.pool.budget.spend(now):
                return None
            self._retries_left -= 1
        return Lease(replica, now)

    def _learn(self, attempt: Attempt, now: float) -> None:
        answer, replica = attempt.answer, attempt.replica
        if answer is None:
            return
        if answer.status in RETRIED_STATUSES and (wait_s := retry_after_s(answer.headers)):
            replica.avoid_until = now + min(wait_s, _LONGEST_AVOIDANCE_S)
        if answer.status == 200 and attempt.injected:
            replica.takes_usage_option = True
        elif answer.status == 200 and self._usage_rejected:
            before = self.attempts[-2]
            if before.replica is replica and self.reasons[before] == "usage_rejected":
                replica.takes_usage_option = False


def _why_failed(attempt: Attempt) -> str | None:
    """None unless another attempt could do better."""
    answer = attempt.answer
    if answer is not None and attempt.held_body is not None:
        if answer.status not in REJECTING_STATUSES:
            return f"status_{answer.status}"
        doubtful = not attempt.replica.takes_usage_option
        return "usage_rejected" if doubtful or blames_injection(bytes(attempt.held_body)) else None
    failure = attempt.failure
    if failure == "response_timeout":
        return None
    return "reset" if failure == "ended_early" else failure
