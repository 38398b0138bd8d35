"""A request's attempts: waiting for a slot, where each attempt goes, and whether another follows.

A failed attempt is made again only if the client has nothing yet and repeating it does no harm.
Its `Reason` says where, and at what cost. When the pool has nothing more to offer, its fallback is
tried once.
"""

import asyncio
import contextlib
import logging
from functools import cache, partial
from time import monotonic

from tailgate.fleet.fleet import is_ours
from tailgate.fleet.pool import NoReplica, Pool, QueueFull
from tailgate.fleet.replica import Lease, Result, RoutingRequest
from tailgate.gateway.attempt import Attempt, OnFirstBytes, note_cache_request
from tailgate.gateway.client import Client
from tailgate.gateway.destination import Destination, ambiguous_pool, demand_on
from tailgate.gateway.phases import Phase, Timeline
from tailgate.gateway.request import TRY_AGAIN, ClientRequest, Refusal, Route
from tailgate.gateway.upstreams import Services, upstream_request
from tailgate.record import Reason, Retry
from tailgate.wire.openai import CHAT, RESPONSES
from tailgate.wire.request import fitted_to, may_have_effects, with_usage

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 10
_WARM_SHARE = 0.5  # of a prompt that a replica must have cached to count as warm for it
# The upstream itself says that it did nothing. A 502 or 503 may come from a proxy that delivered.
_TURNED_AWAY = (Reason.USAGE_REJECTED, Reason.STATUS_429, Reason.STATUS_529)


class Dispatch:
    def __init__(
        self, services: Services, request: ClientRequest, client: Client, destination: Destination
    ) -> None:
        self._services = services
        self._request = request
        self._client = client
        self._aim_at(destination)
        self.was_warm_before_fallback = False
        self._admission = Admission(request.timeline)
        self.attempts: list[Attempt] = []
        self.reasons: dict[Attempt, Reason] = {}  # of those that gave the client no byte
        self._pool_tried = destination.pool
        self._may_leave = False  # whether the fallback may send the prompt outside
        self._retries_made = 0
        self._usage_rejected = False

    async def run(self, on_first_bytes: OnFirstBytes) -> None:
        """Raises Refusal if no attempt was made whose answer can stand for the request."""
        self.pool.budget.count_request(monotonic())
        try:
            while True:
                failed = await self._try(self.pool, self.demand, on_first_bytes)
                if not failed:
                    return
                if not (self._may_retry(self.attempts[-1]) or self._search_next_pool()):
                    break
        except Refusal as refusal:
            # A retry that gets no slot leaves the client with the failed attempt's own error.
            if not self.attempts:
                if refusal.reason is Reason.NO_REPLICA:
                    await self._fall_back(on_first_bytes)
                if self.final is None and not self._stopped:
                    raise
                return
        if (final := self.final) is None or not final.is_not_here:
            await self._fall_back(on_first_bytes)
        elif self._destination.may_be_outside:
            raise ambiguous_pool()

    def interrupt(self) -> None:
        """The request has been stopped, so this ends the wait or the attempt under way."""
        self._admission.interrupt()
        if self.attempts:
            self.attempts[-1].stop(self._stopped)

    @property
    def _stopped(self) -> Reason | None:
        return self._request.timeline.stopped_by

    @property
    def final(self) -> Attempt | None:
        """The attempt whose result the client gets: the last, or else the last with an answer.

        A failed fallback is passed over, because its error is about a model that the caller
        didn't ask for.
        """
        attempts = self.attempts
        if not attempts or attempts[-1] not in self.reasons or self._stopped:
            return attempts[-1] if attempts else None
        own = [attempt for attempt in attempts if not attempt.is_fallback]
        # A replica that failed may be the one that has what the others lack.
        own = [a for a in own if self.reasons[a].retry not in (Retry.SEARCH, Retry.RESEND)] or own
        answered = [
            attempt
            for attempt in own
            if attempt.phase is Phase.HOLDING and self.reasons[attempt] is not Reason.USAGE_REJECTED
        ]
        return (answered or own)[-1] if own else None

    def remember_response(self, attempt: Attempt) -> None:
        """Notes which replica stores a Response, so that later requests for it go there."""
        reader = attempt.response.reader if attempt.response else None
        stored = self._request.call.dialect is RESPONSES and attempt.lease.demand is self.demand
        if stored and reader and reader.response_id:
            self._services.fleet.remember_response(reader.response_id, attempt.replica)

    def answer_began(self, attempt: Attempt) -> None:
        """Must be called before the request's body is dropped."""
        note_cache_request(self._pool_tried, attempt.lease, self._request.call)

    def _aim_at(self, destination: Destination) -> None:
        self._destination = destination
        self.pool = destination.pool
        self.demand = demand = demand_on(self.pool, self._request)
        demand.only, demand.likely = destination.only, destination.likely
        demand.stored = destination.is_stored

    def _search_next_pool(self) -> bool:
        """Moves on to the next pool that may keep what the request names, if there is one."""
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
            deadline = self._request.timeline.came_at + pool.timeouts.response
            lease = await self._admission.acquire(pool, demand, deadline)
            if pool is not self.pool and not (self._may_leave or lease.replica.server.is_ours):
                return False  # an outside replica joined while the request waited
            while not self._stopped:
                attempt = await self._attempt(pool, lease, on_first_bytes)
                attempt.result = result = attempt.result_for_pool()
                self._learn(attempt)
                if self._stopped or (reason := attempt.why_failed()) is None:
                    return False
                self.reasons[attempt] = reason
                if not self._is_repeatable(attempt):
                    return False
                if reason is Reason.USAGE_REJECTED:
                    self._usage_rejected = True
                elif reason.retry is not Retry.RESEND or not pool.retries:
                    break
        except Refusal:
            if not self._stopped:
                raise
        finally:
            if self._admission.lease is not None:
                pool.release(self._admission.lease, result, monotonic())
        if self._stopped:
            return False
        demand.tried.add(lease.replica)
        if reason is not Reason.FIRST_TOKEN_TIMEOUT:
            return True
        # If no replica starts requests and this one still gives tokens, the pool is only full.
        is_silent = lease.replica.health.last_token_at <= attempt.started_at
        return is_silent or pool.has_one_starting_requests(demand, monotonic())

    async def _attempt(self, pool: Pool, lease: Lease, on_first_bytes: OnFirstBytes) -> Attempt:
        """Returns once it has ended. If it went well, the client has had the stream by then."""
        request, server = self._request, lease.replica.server
        request.call.options.thinking_summarised |= server.is_provider
        inject = server.wants_usage_injected and not self._usage_rejected
        body = with_usage(request.call, request.body) if inject else None
        attempt = Attempt(
            request,
            self._client,
            lease,
            pool.deadlines,
            len(self.attempts),
            body is not None,
            on_first_bytes,
            is_fallback=pool is not self.pool,
        )
        outgoing = upstream_request(
            request,
            lease.replica,
            body or request.body,
            request_id=attempt.request_id,
            span_id=attempt.span_id,
            api_key=self._services.upstreams.key_for(server),
            client_keys=self._services.secrets.client_keys,
            with_credentials=pool is self.pool and self._destination.is_meant,
        )
        outgoing.fresh_connection = Reason.STALE_CONNECTION in self.reasons.values()
        transport = self._services.upstreams.transport(server)
        self.attempts.append(attempt)
        lease.cut = partial(attempt.stop, Reason.REPLICA_FROZEN)
        done = attempt.start(transport, outgoing)
        del body, outgoing  # a stream can last an hour
        await done
        return attempt

    def _is_repeatable(self, failed: Attempt) -> bool:
        """Whether sending the request again can't make anything happen twice."""
        request = self._request
        if failed.sent_at is None or failed.is_not_here or request.method in ("GET", "HEAD"):
            return True
        if request.route is not Route.INFERENCE:
            return False
        return self.reasons[failed] in _TURNED_AWAY or not may_have_effects(request.call)

    def _may_retry(self, failed: Attempt) -> bool:
        """Whether another replica gets a turn. An attempt that sent nothing uses up no retry."""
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
        if pool is None or self._stopped or self.demand.prompt is None:
            return
        if not (fallback.allow_external or is_ours(pool)):
            _warn_once_of_unused_fallback(self.pool.name, pool.name)
            return
        self._may_leave, self._usage_rejected = fallback.allow_external, False
        with contextlib.suppress(Refusal):
            demand = await self._redirect_to(pool, fallback.model)
            if not self._stopped:
                await self._try(pool, demand, on_first_bytes)

    async def _redirect_to(self, pool: Pool, model: str | None) -> RoutingRequest:
        call = self._request.call
        if model:
            if call.fields is not None and call.dialect in (CHAT, RESPONSES):
                call.fields = fitted_to(model, call.fields)
            self._request.rename_model(model)
        if self._request.is_large:
            await self._request.read_large_body(self._services.large_bodies)
        now, prompt = monotonic(), self.demand.prompt
        warm = max(self.pool.tracker.warm(prompt, now).values(), default=0) if prompt else 0
        self.was_warm_before_fallback = prompt is not None and warm >= _WARM_SHARE * prompt.size > 0
        pool.budget.count_request(now)
        return demand_on(pool, self._request)

    def _learn(self, attempt: Attempt) -> None:
        """Notes which Response the server stores, and whether it accepts `include_usage`."""
        self.remember_response(attempt)
        server = attempt.replica.server
        if attempt.response is None or attempt.response.status != 200:
            return
        if attempt.injected:
            server.takes_usage_option = True
        elif self._usage_rejected:
            before = self.attempts[-2]
            if before.replica is attempt.replica and self.reasons[before] is Reason.USAGE_REJECTED:
                server.takes_usage_option = False


class Admission:
    """Waits for a slot. A lease is kept here from when it is granted, so no ending can lose it."""

    def __init__(self, timeline: Timeline) -> None:
        self.lease: Lease | None = None
        self._timeline = timeline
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
            longest_s = min(pool.settings.routing.queue_timeout, deadline - began)
            self._timeline.enter(Phase.QUEUED, began)
            try:
                await asyncio.wait([self._woken], timeout=longest_s)
            finally:
                pool.queue.remove(waiter)
                self._timeline.enter(Phase.ROUTING, monotonic())
            if self.lease is None and not self._woken.done():
                why = f"no slot came free within {longest_s:.3g} s (routing.queue_timeout)"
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
    return Refusal(Reason.NO_REPLICA, why, TRY_AGAIN)


def _overloaded(pool: Pool, reason: Reason, why: str) -> Refusal:
    routing = pool.settings.routing
    details = {
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "mode": routing.mode,
    }
    limits = f"mode {routing.mode} allows {pool.effective_limit} per replica"
    return Refusal(reason, f"{why}; {limits}", TRY_AGAIN, details)


@cache
def _warn_once_of_unused_fallback(pool: str, fallback: str) -> None:
    log.warning(
        "pool %s did not fall back to %s, which has not shown itself to be an engine of ours; "
        "set that pool's `engine`, or fallback.allow_external if prompts may leave",
        pool,
        fallback,
    )
