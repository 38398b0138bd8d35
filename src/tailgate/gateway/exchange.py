"""One request from its head to its record. `Exchange._serve` is the way that it takes.

However that ends, `Exchange._finish` runs once: it frees what the request holds, tells the client
what it is still owed, and emits the record. A pool's warm-up requests take a shorter way, below.
"""

import asyncio
import logging
import traceback
from time import monotonic

from starlette.types import Scope

from tailgate.config.files import FiledRequest
from tailgate.fleet.monitor import Reply, Unreachable
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Replica, Result, RoutingRequest
from tailgate.gateway.attempt import Attempt, is_callers_fault, note_cache_request, served
from tailgate.gateway.client import Client
from tailgate.gateway.destination import check_head, choose_destination, merged_model_list
from tailgate.gateway.dispatch import Admission, Dispatch
from tailgate.gateway.phases import INTERNAL_ERROR, OK, STOPS, Ending, Phase, Timeline
from tailgate.gateway.recording import (
    account_for,
    add_replica,
    add_usage,
    build_record,
    early_stages,
    ms,
    server_timing,
    warmup_record,
)
from tailgate.gateway.request import TRY_AGAIN, ClientLeft, ClientRequest, Refusal, Upload
from tailgate.gateway.upstreams import Services
from tailgate.net.transport import Headers
from tailgate.record import Reason, Record
from tailgate.wire.dialect import Problem
from tailgate.wire.json_values import Json
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import Call, recognise, warming_body

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, services: Services, scope: Scope, client: Client) -> None:
        self._services = services
        self.client = client
        self.timeline = Timeline(client.came_at)
        self.request = ClientRequest(scope, self.timeline, services.identities, services.pseudonyms)
        self._upload = Upload(services.body_memory, services.settings.limits)
        self._task = asyncio.current_task()
        self._dispatch: Dispatch | None = None

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that is under way, if any."""
        attempts = self._dispatch.attempts if self._dispatch else None
        return attempts[-1] if attempts and attempts[-1].ended_at is None else None

    async def run(self, overloaded: bool) -> None:
        self.client.listen(self)
        self.client.set_timeout(self._services.settings.timeouts.client)
        ending = INTERNAL_ERROR
        try:
            ending = await self._serve(overloaded)
        except Refusal as refusal:
            ending = Ending("rejected", refusal.reason)
            self._refuse(refusal)
        except ClientLeft:
            ending = STOPS[Reason.CLIENT_LEFT]
        except asyncio.CancelledError:
            ending = STOPS[self.timeline.stopped_by or Reason.SHUTDOWN]
            # Only a cancellation by `stop` ends here. Any other is the server's or the host's.
            is_ours = self.timeline.stopped_by is not None and self._dispatch is None
            if not (is_ours and self._task and self._task.uncancel() == 0):
                raise
        except Exception as error:
            # The message is left out, because it might quote a prompt.
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("request failed with %s\n%s", type(error).__name__, where)
        finally:
            self._finish(ending)

    async def _serve(self, overloaded: bool) -> Ending:
        services, request = self._services, self.request
        check_head(request, services)
        # A body that is here already gives even a refused request's record its model.
        if not overloaded or self.client.has_whole_request:
            await self._receive_body(decode=not overloaded)
        if overloaded:
            why = "this gateway has more requests than its CPU can relay; try again"
            raise Refusal(Reason.OVERLOADED, why, TRY_AGAIN)
        if request.is_large:
            await request.read_large_body(services.large_bodies)
        if (models := merged_model_list(request, services.fleet)) is not None:
            self.client.answer(200, models, self._our_headers(None))
            return OK
        destination = choose_destination(request, services.fleet)
        self.client.set_timeout(destination.pool.timeouts.client)
        self._dispatch = Dispatch(services, request, self.client, destination)
        await self._dispatch.run(self._start_response)
        final, stopped_by = self._dispatch.final, self.timeline.stopped_by
        if stopped_by and self.timeline.phase is not Phase.FINISHING:
            return STOPS[stopped_by]
        assert final is not None
        ending = final.ending()
        if ending.status is None and ending.outcome != "cancelled":
            self._pass_on_the_rest(final)
        return ending

    async def _receive_body(self, decode: bool) -> None:
        request, client = self.request, self.client
        came_whole, declared = client.has_whole_request, request.headers.get(b"content-length")
        body = await self._upload.read(client, declared, self._services.settings.timeouts)
        last_bytes_at = client.came_at if came_whole else client.last_bytes_at()
        if decode:
            body = await self._upload.decode(body, request)
        request.take_body(body, last_bytes_at)

    def _start_response(self, attempt: Attempt, first: bytes) -> None:
        assert attempt.response is not None and self._dispatch is not None
        self._dispatch.remember_response(attempt)
        headers = attempt.response.forwarded_headers(attempt.replica.server.origin)
        headers += self._our_headers(attempt)
        self.client.start(attempt.response.status, headers, first, attempt.came_at_once)
        self._dispatch.answer_began(attempt)
        self.request.drop_body()  # there can be no retry now
        self._upload.release()

    def _pass_on_the_rest(self, attempt: Attempt) -> None:
        """Sends an error that was held back, and ends the response unless it broke off."""
        response = attempt.response
        assert response is not None
        if attempt.phase is not Phase.FORWARDING:
            self._start_response(attempt, attempt.held_body)
        if attempt.failure is None:
            self.client.end(response.unfinished_bytes())
        elif response.is_complete and not response.is_mid_event:
            self.client.end()

    def _finish(self, ending: Ending) -> None:
        """Nothing in here waits, so nothing can cancel it."""
        self._task = None
        self._upload.release()
        if attempt := self.attempt:
            attempt.stop(ending.reason)
        try:
            if ending.status is not None:
                self._tell_client(ending)
        finally:
            self.client.close()
            self.timeline.enter(Phase.FINISHED, monotonic())
            # A router in front of us may scrape the engine twenty times a second.
            if not (ending.outcome == "ok" and self.request.is_scrape):
                self._services.emit(
                    build_record(self._services, self.request, self.client, self._dispatch, ending)
                )

    # What can happen to a request from outside.

    def stop(self, reason: Reason) -> None:
        if self.timeline.stopped_by is not None:
            return
        self.timeline.stopped_by = reason
        if self._dispatch is not None:
            self._dispatch.interrupt()
        elif self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()

    on_client_lost = stop

    def on_client_blocked(self) -> None:
        self.client.block(monotonic())
        if attempt := self.attempt:
            attempt.pause()

    def on_client_unblocked(self) -> None:
        self.client.unblock(monotonic())
        if attempt := self.attempt:
            attempt.resume()

    # What the gateway says itself.

    def _refuse(self, refusal: Refusal) -> None:
        headers, given = refusal.headers, self.request.headers
        if self.timeline.phase is Phase.RECEIVING and (b"expect" in given or b"upgrade" in given):
            headers = [*headers, (b"connection", b"close")]  # what follows may be no request
        problem = self._problem(refusal.status, refusal.reason, refusal.message, refusal.details)
        body = self.request.call.error_body(problem)
        self.client.answer(refusal.status, body, headers + self._our_headers(None))

    def _tell_client(self, ending: Ending) -> None:
        assert ending.status is not None and ending.reason is not None
        final = self._dispatch.final if self._dispatch else None
        problem = self._problem(ending.status, ending.reason, ending.message)
        if self.client.status is None:
            body = self.request.call.error_body(problem)
            self.client.answer(ending.status, body, self._our_headers(final))
        elif final is not None and final.response is not None:
            self.client.write(final.response.error_event(problem))

    def _problem(self, status: int, code: Reason, why: str, details: Json | None = None) -> Problem:
        request_id = self.request.identity.request_id
        message = f"tailgate: {why} (request {request_id})"
        return Problem(status, code.value, message, request_id, details)

    def _our_headers(self, attempt: Attempt | None) -> Headers:
        headers = [(b"x-request-id", self.request.identity.request_id.encode())]
        stages = early_stages(self.request, self._dispatch, attempt)
        if "wait" in stages:
            headers.append((b"x-tailgate-wait-ms", b"%d" % round(stages["wait"])))
        if attempt is not None:
            headers.append((b"x-tailgate-replica", attempt.replica.name.encode()))
            if (sent_at := attempt.sent_at) is not None:
                stages["upstream"] = ms((attempt.ended_at or monotonic()) - sent_at)
            if theirs := attempt.upstream_request_id:
                headers.append((b"x-tailgate-upstream-request-id", theirs.strip().encode()))
        return [*headers, (b"server-timing", server_timing(stages))]


async def send_warmup(
    services: Services, pool: Pool, replica: Replica, request: FiledRequest
) -> str | None:
    """It takes a slot and ends in a Record, like a client's. Returns why it failed, if it did."""
    timeline, server = Timeline(monotonic()), replica.server
    timeline.enter(Phase.ROUTING, timeline.came_at)
    model = next(iter(server.models or pool.settings.named_models), None)
    body = warming_body(request.route, request.body, model)
    call = recognise("POST", request.route)
    call.read_body(body)
    assert call.dialect is not None
    parts = prompt_parts(call.dialect.name, call.fields or {})
    prompt = pool.tracker.read(call.options.model or "", parts)
    demand = RoutingRequest(call.options.model, prompt, stream=False, only=replica)
    record = warmup_record(services, pool, call, len(body))
    record.template, record.prefix = prompt.template, prompt.stored()
    timeout_s = min(pool.timeouts.first_token, pool.timeouts.response)
    admission, result = Admission(timeline), Result()
    try:
        lease = await admission.acquire(pool, demand, timeline.came_at + timeout_s)
        reply = await services.upstreams.fetch(server, request.route, timeout_s, body, replica.rank)
        note_cache_request(pool, lease, call)
        result = _read_warmup_reply(record, call, replica, reply)
        return None if record.outcome == "ok" else f"status {record.error_status}"
    except Refusal as refusal:
        record.outcome, record.error_reason = "rejected", refusal.reason.value
        return refusal.message
    except Unreachable as error:
        record.outcome = "response_timeout" if error.timed_out else "upstream_error"
        return str(error)
    except asyncio.CancelledError:
        record.outcome = "cancelled"
        raise
    finally:
        record.wait_ms, record.total_ms = ms(timeline.queued_s), ms(monotonic() - timeline.came_at)
        if admission.lease is not None and record.transient is not None:
            pool.release(admission.lease, result, monotonic())
            record.attempts, record.limit = 1, admission.lease.limit
            add_replica(record, record.transient, admission.lease)
        account_for(record, services.settings)
        services.emit(record)


def _read_warmup_reply(record: Record, call: Call, replica: Replica, reply: Reply) -> Result:
    assert call.dialect is not None
    record.status, reader = reply.status, call.dialect.reader(call.options)
    reader.read_body(reply.body)
    if reply.status != 200 or reader.failed:
        record.error_status = reply.status if reply.status != 200 else reader.error_status or 500
        if is_callers_fault(reply.status):
            record.outcome = "client_error"
        return Result("declined")
    record.outcome = "ok"
    replica.health.last_token_at = monotonic()
    counts = (reader.input_tokens, reader.cached_tokens)
    cached = replica.server.cached_count(call.dialect.name, *counts)
    add_usage(record, reader, cached)
    return served(reader, cached)
