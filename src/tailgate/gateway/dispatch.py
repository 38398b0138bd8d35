"""A request's attempts: where each goes, and whether another follows."""

from functools import partial
from time import monotonic

from tailgate.fleet.lease import Demand, Lease, Result
from tailgate.fleet.pool import Pool
from tailgate.gateway.admission import Admission
from tailgate.gateway.attempt import Attempt, OnFirstBytes
from tailgate.gateway.client import Client
from tailgate.gateway.destination import Destination, demand_on
from tailgate.gateway.inbound import Inbound
from tailgate.gateway.outbound import upstream_request
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.results import note_cache_request, result_of, why_failed
from tailgate.gateway.routes import Route
from tailgate.gateway.services import Services
from tailgate.wire.responses import RESPONSES
from tailgate.wire.usage_injection import with_usage

_MOST_ATTEMPTS = 10
# The first replica's work is gone, not doubled.
_OUTSIDE_BUDGET = ("reset", "stale_connection", "error_event", "replica_frozen")


class Dispatch:
    def __init__(
        self, services: Services, inbound: Inbound, client: Client, destination: Destination
    ) -> None:
        self._services = services
        self._inbound = inbound
        self._client = client
        self._is_meant_pool = destination.is_meant
        self.pool = pool = destination.pool
        self.demand = demand_on(pool, inbound)
        self.demand.only = destination.only
        self.was_warm_before_fallback = False
        self.admission = Admission()
        self.attempts: list[Attempt] = []
        self.reasons: dict[Attempt, str] = {}  # of those that failed before the client got a byte
        self.stopped: str | None = None
        self._pool_tried = pool
        self._retries_made = 0
        self._usage_rejected = False

    async def run(self, on_first_bytes: OnFirstBytes) -> None:
        """Raises Refusal if no attempt could be made."""
        self.pool.budget.count_request(monotonic())
        try:
            while await self._try(self.pool, self.demand, on_first_bytes):
                if not self._may_retry(self.attempts[-1]):
                    break
            else:
                return
        except Refusal as refusal:
            if not (self.attempts or (refusal.code == "no_replica" and self._fallback())):
                raise
        if fallback := self._fallback():
            try:
                demand = await self._redirect_to(fallback)
                if not self.stopped:
                    await self._try(fallback, demand, on_first_bytes)
            except Refusal:
                if not self.attempts:
                    raise

    def stop(self, reason: str) -> None:
        """End the wait or the attempt under way, and make no other."""
        self.stopped = self.stopped or reason
        self.admission.interrupt()
        if self.attempts:
            self.attempts[-1].stop(reason)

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

    def remember_response(self, attempt: Attempt) -> None:
        reader = attempt.answer.reader if attempt.answer else None
        stored = self._inbound.call.dialect is RESPONSES and attempt.lease.demand is self.demand
        if stored and reader and reader.response_id:
            self._services.fleet.remember_response(reader.response_id, attempt.replica)

    def answer_began(self, attempt: Attempt) -> None:
        """While the request's body is still held."""
        note_cache_request(self._pool_tried, attempt.lease, self._inbound.call)

    async def _try(self, pool: Pool, demand: Demand, on_first_bytes: OnFirstBytes) -> bool:
        """One replica's turn. True if it failed in a way that another replica might not."""
        result, reason = Result(), None
        self._pool_tried = pool
        try:
            deadline = self._inbound.at + pool.timeouts.response
            lease = await self.admission.acquire(pool, demand, deadline)
            while not self.stopped:
                attempt = await self._attempt(pool, lease, on_first_bytes)
                dialect = self._inbound.call.dialect
                attempt.result = result = result_of(attempt, dialect.name if dialect else None)
                self._learn(attempt)
                if self.stopped or (reason := why_failed(attempt)) is None:
                    return False
                self.reasons[attempt] = reason
                if attempt.sent_at is not None and not self._is_repeatable():
                    return False
                # These two are our own doing, so the same replica gets the request again.
                if reason == "usage_rejected":
                    self._usage_rejected = True
                elif reason != "stale_connection" or not pool.retries:
                    break
        except Refusal:
            if not self.stopped:
                raise
        finally:
            if self.admission.lease is not None:
                pool.release(self.admission.lease, result, monotonic())
        if self.stopped:
            return False
        demand.tried.add(lease.replica)
        # One that gives others tokens is busy, not broken, and so may the next one be.
        busy = lease.replica.health.last_token_at > attempt.started_at
        return not (reason == "first_token_timeout" and busy)

    async def _attempt(self, pool: Pool, lease: Lease, on_first_bytes: OnFirstBytes) -> Attempt:
        inbound, server = self._inbound, lease.replica.server
        inbound.call.asked.thinking_summarised |= server.is_provider
        inject = server.wants_usage_injected and not self._usage_rejected
        body = with_usage(inbound.call, inbound.body) if inject else None
        number = len(self.attempts)
        attempt = Attempt(
            inbound, self._client, lease, pool.deadlines, number, body is not None, on_first_bytes
        )
        request = upstream_request(
            inbound,
            lease.replica,
            body or inbound.body,
            request_id=attempt.request_id,
            span_id=attempt.span_id,
            api_key=self._services.upstreams.key_for(server),
            with_credentials=pool is self.pool and self._is_meant_pool,
        )
        request.fresh_connection = "stale_connection" in self.reasons.values()
        self.attempts.append(attempt)
        lease.cut = partial(attempt.stop, "replica_frozen")
        done = attempt.start(self._services.upstreams.transport(server), request)
        del body, request  # a stream can last an hour
        await done
        return attempt

    def _is_repeatable(self) -> bool:
        return self._inbound.route is Route.INFERENCE or self._inbound.method in ("GET", "HEAD")

    def _may_retry(self, failed: Attempt) -> bool:
        pool, now = self.pool, monotonic()
        never_sent = failed.sent_at is None
        allowed = pool.retries if never_sent else pool.retries - self._retries_made
        if allowed <= 0 or len(self.attempts) >= _MOST_ATTEMPTS:
            return False
        if not pool.can_retry(self.demand, now, even_if_asked_to_wait=never_sent):
            return False
        if never_sent:
            return True
        self._retries_made += 1
        return self.reasons[failed] in _OUTSIDE_BUDGET or pool.budget.spend(now)

    def _fallback(self) -> Pool | None:
        settings = self.pool.settings
        if settings.fallback is None or settings.observe or self.demand.only is not None:
            return None
        if self.stopped or self.demand.prompt is None:
            return None
        return self._services.fleet.pool_named(settings.fallback.pool)

    async def _redirect_to(self, pool: Pool) -> Demand:
        fallback = self.pool.settings.fallback
        assert fallback is not None
        if fallback.model:
            self._inbound.rename_model(fallback.model)
        if self._inbound.is_large:
            await self._inbound.read_large_body(self._services.large_bodies)
        now, prompt = monotonic(), self.demand.prompt
        warm = max(self.pool.tracker.warm(prompt, now).values(), default=0) if prompt else 0
        self.was_warm_before_fallback = prompt is not None and 2 * warm >= prompt.size > 0
        pool.budget.count_request(now)
        return demand_on(pool, self._inbound)

    def _learn(self, attempt: Attempt) -> None:
        self.remember_response(attempt)
        server = attempt.replica.server
        if attempt.answer is None or attempt.answer.status != 200:
            return
        if attempt.injected:
            server.takes_usage_option = True
        elif self._usage_rejected:
            before = self.attempts[-2]
            if before.replica is attempt.replica and self.reasons[before] == "usage_rejected":
                server.takes_usage_option = False
