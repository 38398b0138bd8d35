"""One request's life: admit, receive, dispatch, answer, and the one step that ends them all.

The data port: a plain ASGI callable.
"""

import asyncio
import logging
import traceback
from collections.abc import Iterator
from time import monotonic

from starlette.types import Receive, Scope, Send

from tailgate.gateway.attempt import Attempt, Client
from tailgate.gateway.destination import (
    check_head,
    check_pin,
    choose_destination,
    merged_model_list,
)
from tailgate.gateway.dispatch import Dispatch
from tailgate.gateway.overload import Overload
from tailgate.gateway.recording import (
    INTERNAL_ERROR,
    OK,
    STOPS,
    Ending,
    build_record,
    early_stages,
    ending_of,
    ms,
    server_timing,
)
from tailgate.gateway.request import ClientLeft, ClientRequest, Refusal, Upload
from tailgate.gateway.services import Services
from tailgate.net.transport import Headers
from tailgate.record import Reason
from tailgate.wire.dialect import Problem
from tailgate.wire.json_values import Json

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, services: Services, scope: Scope, receive: Receive, client: Client) -> None:
        self._services = services
        self._receive = receive
        came_at = client.connection.request_came_at
        self.inbound = ClientRequest(scope, came_at, services.identities, services.pseudonyms)
        self._client = client
        self._upload = Upload(services.body_memory, services.settings.limits)
        self._task = asyncio.current_task()
        self._dispatch: Dispatch | None = None
        self._stopped: Reason | None = None

    @property
    def attempt(self) -> Attempt | None:
        """The one under way."""
        attempts = self._dispatch.attempts if self._dispatch else None
        return attempts[-1] if attempts and attempts[-1].ended_at is None else None

    async def run(self, overloaded: bool) -> None:
        connection = self._client.connection
        connection.listener = self
        connection.client_timeout_s = self._services.settings.timeouts.client
        if connection.blocked:
            self._client.block(monotonic())
        ending = INTERNAL_ERROR
        try:
            ending = await self._serve(overloaded)
        except Refusal as refusal:
            ending = Ending("rejected", refusal.reason)
            self._refuse(refusal)
        except ClientLeft:
            ending = STOPS[Reason.CLIENT_LEFT]
        except asyncio.CancelledError:
            ending = STOPS[self._stopped or Reason.SHUTDOWN]
            if self._stopped is None:
                raise
        except Exception as error:
            # Not the message, which might quote a prompt.
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("request failed with %s\n%s", type(error).__name__, where)
        finally:
            self._finish(ending)

    def stop(self, reason: Reason) -> None:
        if self._stopped is not None:
            return
        self._stopped = reason
        if self._dispatch is not None:
            self._dispatch.stop(reason)
        elif self._task is not None:
            self._task.cancel()

    def on_client_lost(self, reason: Reason) -> None:
        self.stop(reason)

    def on_client_blocked(self) -> None:
        self._client.block(monotonic())
        if attempt := self.attempt:
            attempt.pause()

    def on_client_unblocked(self) -> None:
        self._client.unblock(monotonic())
        if attempt := self.attempt:
            attempt.resume()

    async def _serve(self, overloaded: bool) -> Ending:
        services, inbound = self._services, self.inbound
        check_head(inbound, services)
        # A body that is here already gives even a refused request's record its model.
        if not overloaded or self._client.connection.has_whole_request:
            await self._read_body(decode=not overloaded)
        if overloaded:
            why = "this gateway has more requests than its CPU can relay; try again"
            raise Refusal(Reason.OVERLOADED, why, [(b"retry-after", b"1")])
        if inbound.is_large:
            await inbound.read_large_body(services.large_bodies)
        if (models := merged_model_list(inbound, services.fleet)) is not None:
            self._client.answer(200, models, self._our_headers(None))
            return OK
        destination = choose_destination(inbound, services.fleet)
        check_pin(inbound, destination.only)
        self._client.connection.client_timeout_s = destination.pool.timeouts.client
        self._dispatch = dispatch = Dispatch(services, inbound, self._client, destination)
        await dispatch.run(self._start_response)
        final = dispatch.final
        if dispatch.stopped and not (final and final.forwarding):
            return STOPS[dispatch.stopped]
        assert final is not None
        ending = ending_of(final)
        if ending.status is None and ending.outcome != "cancelled":
            self._pass_on_the_rest(final)
        return ending

    async def _read_body(self, decode: bool) -> None:
        inbound, connection = self.inbound, self._client.connection
        if connection.has_whole_request:
            body, last_bytes_at = await self._upload.read_arrived(self._receive), inbound.at
        else:
            declared = inbound.headers.get(b"content-length")
            body = await self._upload.read(
                self._receive, declared, self._services.settings.timeouts
            )
            last_bytes_at = connection.arrivals.last_bytes_at()
        if decode:
            body = await self._upload.decode(body, inbound)
        inbound.take_body(body, last_bytes_at)

    def _start_response(self, attempt: Attempt, first: bytes) -> None:
        assert attempt.answer is not None and self._dispatch is not None
        self._dispatch.remember_response(attempt)
        headers = attempt.answer.forwarded_headers(
            attempt.replica.server.origin
        ) + self._our_headers(attempt)
        self._client.start(attempt.answer.status, headers, first)
        self._dispatch.answer_began(attempt)
        self.inbound.drop_body()  # there can be no retry now
        self._upload.release()

    def _pass_on_the_rest(self, attempt: Attempt) -> None:
        answer, client = attempt.answer, self._client
        assert answer is not None
        if not attempt.forwarding:
            self._start_response(attempt, bytes(attempt.held_body or b""))
        if attempt.failure is None:
            client.end(answer.unfinished_bytes())
        elif answer.is_complete and not answer.is_mid_event:
            client.end()

    def _refuse(self, refusal: Refusal) -> None:
        headers = refusal.headers
        if self.inbound.uploaded_at is None:
            self._client.connection.discard_rest_of_request()
            if b"expect" in self.inbound.headers or b"upgrade" in self.inbound.headers:
                headers = [*headers, (b"connection", b"close")]
        problem = self._problem(
            refusal.status, refusal.reason.value, refusal.message, refusal.details
        )
        body = self.inbound.call.error_body(problem)
        self._client.answer(refusal.status, body, headers + self._our_headers(None))

    def _tell_client(self, ending: Ending, final: Attempt | None) -> None:
        assert ending.status is not None and ending.reason is not None
        problem = self._problem(ending.status, ending.reason, ending.message)
        if self._client.status is None:
            body = self.inbound.call.error_body(problem)
            self._client.answer(ending.status, body, self._our_headers(final))
        elif final is not None and final.answer is not None:
            self._client.write(final.answer.error_event(problem))

    def _problem(self, status: int, code: str, why: str, details: Json | None = None) -> Problem:
        request_id = self.inbound.identity.request_id
        return Problem(status, code, f"tailgate: {why} (request {request_id})", request_id, details)

    def _our_headers(self, attempt: Attempt | None) -> Headers:
        headers = [(b"x-request-id", self.inbound.identity.request_id.encode())]
        stages = early_stages(self.inbound, self._dispatch, attempt)
        if "wait" in stages:
            headers.append((b"x-tailgate-wait-ms", b"%d" % round(stages["wait"])))
        if attempt is not None:
            headers.append((b"x-tailgate-replica", attempt.replica.name.encode()))
            if attempt.sent_at is not None:
                stages["upstream"] = ms((attempt.ended_at or monotonic()) - attempt.sent_at)
            if attempt.answer and (
                theirs := attempt.answer.upstream_request_id(attempt.request_id)
            ):
                headers.append((b"x-tailgate-upstream-request-id", theirs.strip().encode()))
        if stages:
            headers.append((b"server-timing", server_timing(stages)))
        return headers

    def _finish(self, ending: Ending) -> None:
        """Every request passes here once, however it ended. Nothing in it waits."""
        client, dispatch = self._client, self._dispatch
        self._task = None
        if client.connection.listener is self:
            client.connection.listener = None
        self._upload.release()
        if attempt := self.attempt:
            attempt.stop(ending.reason)
        try:
            if ending.status is not None:
                self._tell_client(ending, dispatch.final if dispatch else None)
        finally:
            client.abort()
            self._services.emit(
                build_record(self._services, self.inbound, client, dispatch, ending)
            )


class Relay:
    def __init__(self, services: Services, admin_port: int) -> None:
        self.services = services
        # By this header `tailgate load` knows a gateway, and where to ask for the local token.
        self._health_headers = [(b"x-tailgate-admin-port", b"%d" % admin_port)]
        self.draining = False
        self._open: set[Exchange] = set()
        self._overload = Overload()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Taken out, or the connection and its last request would keep each other alive.
        client = Client(send, scope["state"].pop("connection"))
        if scope["path"] == "/health" and scope["method"] in ("GET", "HEAD"):
            status, state = (503, b"draining") if self.draining else (200, b"ok")
            client.answer(status, b'{"status":"%b"}' % state, self._health_headers)
            return
        exchange = Exchange(self.services, scope, receive, client)
        overloaded = self._overload.refuses(exchange.inbound.waited_s, monotonic(), len(self._open))
        self._open.add(exchange)
        try:
            await exchange.run(overloaded)
        finally:
            self._open.discard(exchange)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def attempts_under_way(self) -> Iterator[Attempt]:
        return filter(None, (exchange.attempt for exchange in self._open))

    async def until_idle(self) -> None:
        while self._open:
            await asyncio.sleep(0.02)

    def stop_all(self) -> None:
        for exchange in list(self._open):
            exchange.stop(Reason.SHUTDOWN)
