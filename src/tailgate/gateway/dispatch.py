"""Waiting for a slot.

A request's attempts: where each goes, and whether another follows.
"""

import asyncio
import contextlib
import logging
from functools import cache, partial
from time import monotonic

from tailgate.fleet.fleet import is_ours
from tailgate.fleet.pool import NoReplica, Pool, QueueFull
from tailgate.fleet.replica import Lease, Result, RoutingRequest
from tailgate.gateway.attempt import Attempt, Client, OnFirstBytes, note_cache_request, result_of
from tailgate.gateway.destination import Destination, ambiguous_pool, demand_on
from tailgate.gateway.request import ClientRequest, Refusal, Route
from tailgate.gateway.services import Services
from tailgate.gateway.upstreams import upstream_request
from tailgate.record import Reason, Retry
from tailgate.wire.openai import CHAT, RESPONSES
from tailgate.wire.request import fitted_to, may_have_effects, with_usage

_TRY_AGAIN = [(b"retry-after", b"1")]


class Admission:
    """A lease is kept here from the moment it is granted, so no way of ending can lose it."""

    def __init__(self) -> None:
        self.lease: Lease | None = None
        self.wait_s = 0.0
        self._woken: asyncio.Future[None] | None = None

    async def acquire(self, pool: Pool, demand: RoutingRequest, deadline: float) -> Lease:
        self.lease = None
        began = monotonic()
        try:
            waiter = pool.request(demand, began, self._wake)
        except NoReplica:
            raise _no_replica(pool, demand) from None
        except QueueFull:
            size = pool.settings.routing.queue_size
            why = f"every replica is at its limit and {size} requests wait (routing.queue_size)"
            raise _overloaded(pool, Reason.QUEUE_FULL, why) from None
        if waiter is not None:
            self._woken = asyncio.get_running_loop().create_future()
            client_timeout_s = min(pool.settings.routing.queue_timeout, deadline - began)
            try:
                await asyncio.wait([self._woken], timeout=client_timeout_s)
            finally:
                pool.queue.remove(waiter)
                self.wait_s += monotonic() - began
            if self.lease is None and not self._woken.done():
                why = f"no slot came free within {client_timeout_s:.3g} s (routing.queue_timeout)"
                raise _overloaded(pool, Reason.QUEUE_TIMEOUT, why)
        if self.lease is None:
            raise _no_replica(pool, demand)
        return self.lease

    def interrupt(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _wake(self, lease: Lease | None) -> None:
        self.lease = lease
        self.interrupt()


def _no_replica(pool: Pool, demand: RoutingRequest) -> Refusal:
    why = f"pool {pool.name} has no replica that takes requests; see /status on the admin port"
    if demand.only is not None:
        why = f"replica {demand.only.name} is terminating"
    return Refusal(Reason.NO_REPLICA, why, _TRY_AGAIN)


def _overloaded(pool: Pool, reason: Reason, why: str) -> Refusal:
    routing = pool.settings.routing
    details = {
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "mode": routing.mode,
    }
    limits = f"mode {routing.mode} allows {pool.effective_limit} per replica"
    return Refusal(reason, f"{why}; {limits}", _TRY_AGAIN, details)


log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 10
# The upstream itself says that it did nothing. A 502 or 503 may come from a proxy that delivered.
_TURNED_AWAY = (Reason.USAGE_REJECTED, Reason.STATUS_429, Reason.STATUS_529)


class Dispatch:
    def __init__(
        self, services: Services, inbound: ClientRequest, client: Client, destination: Destination
    ) -> None:
        self._services = services
        self._inbound = inbound
        self._client = client
        self._aim_at(destination)
        self.was_warm_before_fallback = False
        self.admission = Admission()
        self.attempts: list[Attempt] = []
        self.reasons: dict[Attempt, Reason] = {}  # of those that gave the client no byte
        self.stopped: Reason | None = None
        self._pool_tried = destination.pool
        self._may_leave = False  # a fallback's own permission
        self._retries_made = 0
        self._usage_rejected = False

    async def run(self, on_first_bytes: OnFirstBytes) -> None:
        """Raises Refusal if no attempt was made whose answer can stand for the request."""
        self.pool.budget.count_request(monotonic())
        try:
            while await self._try(self.pool, self.demand, on_first_bytes):
                if not (self._may_retry(self.attempts[-1]) or self._search_next_pool()):
                    break
            else:
                return
        except Refusal as refusal:
            if not self.attempts:
                if refusal.reason is Reason.NO_REPLICA:
                    await self._fall_back(on_first_bytes)
                if self.final is None and not self.stopped:
                    raise
                return
        if (final := self.final) is None or not final.is_not_here:
            await self._fall_back(on_first_bytes)
        elif self._destination.may_be_outside:
            raise ambiguous_pool()

    def stop(self, reason: Reason) -> None:
        """End the wait or the attempt under way, and make no other."""
        self.stopped = self.stopped or reason
        self.admission.interrupt()
        if self.attempts:
            self.attempts[-1].stop(reason)

    @property
    def final(self) -> Attempt | None:
        """The attempt that speaks for the request: the last, or else the last with an answer.

        A fallback that failed doesn't speak. The caller asked for another model, so that error is
        no news of their request.
        """
        attempts = self.attempts
        if not attempts or attempts[-1] not in self.reasons or self.stopped:
            return attempts[-1] if attempts else None
        own = [attempt for attempt in attempts if not attempt.is_fallback]
        # A replica that failed may be the one that has what the others lack.
        own = [a for a in own if self.reasons[a].retry not in (Retry.SEARCH, Retry.RESEND)] or own
        answered = [
            attempt
            for attempt in own
            if attempt.held_body is not None and self.reasons[attempt] is not Reason.USAGE_REJECTED
        ]
        return (answered or own)[-1] if own else None

    def remember_response(self, attempt: Attempt) -> None:
        reader = attempt.answer.reader if attempt.answer else None
        stored = self._inbound.call.dialect is RESPONSES and attempt.lease.demand is self.demand
        if stored and reader and reader.response_id:
            self._services.fleet.remember_response(reader.response_id, attempt.replica)

    def answer_began(self, attempt: Attempt) -> None:
        """While the request's body is still held."""
        note_cache_request(self._pool_tried, attempt.lease, self._inbound.call)

    def _aim_at(self, destination: Destination) -> None:
        self._destination = destination
        self.pool = destination.pool
        self.demand = demand = demand_on(self.pool, self._inbound)
        demand.only, demand.likely = destination.only, destination.likely
        demand.stored = destination.is_stored

    def _search_next_pool(self) -> bool:
        following = self._destination.otherwise
        if following is None or self.reasons[self.attempts[-1]] is not Reason.NOT_HERE:
            return False
        self._aim_at(following)
        return True

    async def _try(self, pool: Pool, demand: RoutingRequest, on_first_bytes: OnFirstBytes) -> bool:
        """One replica's turn. True if it failed in a way that another replica might not."""
        result, reason = Result(), None
        self._pool_tried = pool
        try:
            deadline = self._inbound.at + pool.timeouts.response
            lease = await self.admission.acquire(pool, demand, deadline)
            if pool is not self.pool and not (self._may_leave or lease.replica.server.is_ours):
                return False  # it joined while the request waited
            while not self.stopped:
                attempt = await self._attempt(pool, lease, on_first_bytes)
                dialect = self._inbound.call.dialect
                attempt.result = result = result_of(attempt, dialect.name if dialect else None)
                self._learn(attempt)
                if self.stopped or (reason := attempt.why_failed()) is None:
                    return False
                self.reasons[attempt] = reason
                if not self._is_repeatable(attempt):
                    return False
                if reason is Reason.USAGE_REJECTED:
                    self._usage_rejected = True
                elif reason.retry is not Retry.RESEND or not pool.retries:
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
        if reason is not Reason.FIRST_TOKEN_TIMEOUT:
            return True
        # If no replica starts requests and this one still gives tokens, the pool is only full.
        is_silent = lease.replica.health.last_token_at <= attempt.started_at
        return is_silent or pool.has_one_starting_requests(demand, monotonic())

    async def _attempt(self, pool: Pool, lease: Lease, on_first_bytes: OnFirstBytes) -> Attempt:
        inbound, server = self._inbound, lease.replica.server
        inbound.call.asked.thinking_summarised |= server.is_provider
        inject = server.wants_usage_injected and not self._usage_rejected
        body = with_usage(inbound.call, inbound.body) if inject else None
        attempt = Attempt(
            inbound,
            self._client,
            lease,
            pool.deadlines,
            len(self.attempts),
            body is not None,
            on_first_bytes,
            is_fallback=pool is not self.pool,
        )
        request = upstream_request(
            inbound,
            lease.replica,
            body or inbound.body,
            request_id=attempt.request_id,
            span_id=attempt.span_id,
            api_key=self._services.upstreams.key_for(server),
            client_keys=self._services.secrets.client_keys,
            with_credentials=pool is self.pool and self._destination.is_meant,
        )
        request.fresh_connection = Reason.STALE_CONNECTION in self.reasons.values()
        self.attempts.append(attempt)
        lease.cut = partial(attempt.stop, Reason.REPLICA_FROZEN)
        done = attempt.start(self._services.upstreams.transport(server), request)
        del body, request  # a stream can last an hour
        await done
        return attempt

    def _is_repeatable(self, failed: Attempt) -> bool:
        inbound = self._inbound
        if failed.sent_at is None or failed.is_not_here or inbound.method in ("GET", "HEAD"):
            return True
        if inbound.route is not Route.INFERENCE:
            return False
        return self.reasons[failed] in _TURNED_AWAY or not may_have_effects(inbound.call)

    def _may_retry(self, failed: Attempt) -> bool:
        pool, now = self.pool, monotonic()
        reason = self.reasons[failed]
        if reason.retry is Retry.SEARCH:
            return pool.can_retry(self.demand, now, even_if_asked_to_wait=True)
        never_sent = failed.sent_at is None
        allowed = pool.retries if never_sent else pool.retries - self._retries_made
        if allowed <= 0 or sum(not a.is_not_here for a in self.attempts) >= _MOST_ATTEMPTS:
            return False
        if not pool.can_retry(self.demand, now, even_if_asked_to_wait=never_sent):
            return False
        if never_sent:
            return True
        self._retries_made += 1
        if reason is Reason.FIRST_TOKEN_TIMEOUT and pool.has_one_starting_requests(
            self.demand, now
        ):
            return True  # It only moves from one replica's queue to a shorter one.
        return reason.retry is not Retry.BUDGETED or pool.budget.spend(now)

    async def _fall_back(self, on_first_bytes: OnFirstBytes) -> None:
        settings, fallback = self.pool.settings, self.pool.settings.fallback
        if fallback is None or settings.observe or self.demand.only or self.demand.stored:
            return
        pool = self._services.fleet.pool_named(fallback.pool)
        if pool is None or self.stopped or self.demand.prompt is None:
            return
        if not (fallback.allow_external or is_ours(pool)):
            _warn_once_of_unused_fallback(self.pool.name, pool.name)
            return
        self._may_leave, self._usage_rejected = fallback.allow_external, False
        with contextlib.suppress(Refusal):
            demand = await self._redirect_to(pool, fallback.model)
            if not self.stopped:
                await self._try(pool, demand, on_first_bytes)

    async def _redirect_to(self, pool: Pool, model: str | None) -> RoutingRequest:
        call = self._inbound.call
        if model:
            if call.fields is not None and call.dialect in (CHAT, RESPONSES):
                call.fields = fitted_to(model, call.fields)
            self._inbound.rename_model(model)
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
            if before.replica is attempt.replica and self.reasons[before] is Reason.USAGE_REJECTED:
                server.takes_usage_option = False


@cache
def _warn_once_of_unused_fallback(pool: str, fallback: str) -> None:
    log.warning(
        "pool %s did not fall back to %s, which has not shown itself to be an engine of ours; "
        "set that pool's `engine`, or fallback.allow_external if prompts may leave",
        *(pool, fallback),
    )
