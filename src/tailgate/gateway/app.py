"""One request of a pool's warm-up. It takes a slot and ends in a Record, like a client's.

The gateway from its first probe to its last stream.
"""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import Any

from tailgate.config.files import FiledRequest
from tailgate.fleet.monitor import Unreachable
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Lease, Replica, Result, RoutingRequest
from tailgate.gateway.admin import Exposition, Lookup, admin_app
from tailgate.gateway.attempt import note_cache_request, served
from tailgate.gateway.dispatch import Admission
from tailgate.gateway.exchange import Relay
from tailgate.gateway.recording import account_for, add_replica, add_usage, ms
from tailgate.gateway.request import Refusal
from tailgate.gateway.services import Services
from tailgate.net.limits import ConnectionLimiter
from tailgate.net.server import AdminConnection, ClientConnection, Port, bind, server_tls
from tailgate.record import Record, Transient
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import Call, recognise, warming_body


async def send_warmup(
    services: Services, pool: Pool, replica: Replica, request: FiledRequest
) -> str | None:
    """None, or why it failed."""
    began, server = monotonic(), replica.server
    model = next(iter(server.models or pool.settings.named_models), None)
    body = warming_body(request.route, request.body, model)
    call = recognise("POST", request.route)
    call.read_body(body)
    assert call.dialect is not None
    parts = prompt_parts(call.dialect.name, call.fields or {})
    prompt = pool.tracker.read(call.asked.model or "", parts)
    demand = RoutingRequest(call.asked.model, prompt, stream=False, only=replica)
    record = _new_record(services, pool, call, len(body))
    record.template, record.prefix = prompt.template, prompt.stored()
    timeout_s = min(pool.timeouts.first_token, pool.timeouts.response)
    admission, result = Admission(), Result()
    try:
        lease = await admission.acquire(pool, demand, began + timeout_s)
        reply = await services.upstreams.fetch(server, request.route, timeout_s, body, replica.rank)
        note_cache_request(pool, lease, call)
        result = _read_reply(record, call, replica, reply.status, reply.body)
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
        record.wait_ms, record.total_ms = ms(admission.wait_s), ms(monotonic() - began)
        if admission.lease is not None:
            _release(pool, admission.lease, result, record)
        account_for(record, services.settings)
        services.emit(record)


def _new_record(services: Services, pool: Pool, call: Call, body_bytes: int) -> Record:
    assert call.dialect is not None
    identity, asked = services.identities.assign({}), call.asked
    return Record(
        record_id=identity.record_id,
        request_id=identity.request_id,
        started_at=datetime.now(UTC),
        gateway=services.name,
        source="warmup",
        pool=pool.name,
        mode=pool.settings.routing.mode,
        model=asked.model,
        operation=call.dialect.operation,
        dialect=call.dialect.name,
        stream=False,
        thinking=asked.thinking,
        max_tokens=asked.max_tokens,
        has_tools=asked.has_tools,
        prompt_bytes=body_bytes,
        attempts=0,
        failed_attempts=[],
        outcome="upstream_error",
        cache="unknown",
        transient=Transient(method="POST", span_id=identity.span_id, sampled=False),
    )


def _read_reply(record: Record, call: Call, replica: Replica, status: int, body: bytes) -> Result:
    assert call.dialect is not None
    record.status, reader = status, call.dialect.reader(call.asked)
    reader.read_body(body)
    if status != 200 or reader.failed:
        record.error_status = status if status != 200 else reader.error_status or 500
        if 400 <= status < 500 and status != 429:
            record.outcome = "client_error"
        return Result("declined")
    record.outcome = "ok"
    replica.health.last_token_at = monotonic()
    cached = replica.server.cached_count(
        call.dialect.name, reader.input_tokens, reader.cached_tokens
    )
    add_usage(record, reader, cached)
    return served(reader, cached)


def _release(pool: Pool, lease: Lease, result: Result, record: Record) -> None:
    assert record.transient is not None
    pool.release(lease, result, monotonic())
    record.attempts, record.limit = 1, lease.limit
    add_replica(record, record.transient, lease)


log = logging.getLogger(__name__)
ADMIN_CONNECTIONS = 128
_LAST_BYTES_S = 1.0


class Gateway:
    def __init__(self, services: Services, exposition: Exposition, lookup: Lookup) -> None:
        settings = services.settings
        self.services = services
        services.fleet.send_warmup = partial(send_warmup, services)
        tls = server_tls(settings)
        clients = ConnectionLimiter(lambda: services.settings.limits.connections)
        if clients.limit < settings.limits.connections:
            why = "limits.connections is %d, but the limit on open files (ulimit -n) allows only %d"
            log.warning(why, settings.limits.connections, clients.limit)
        data, admin = bind(settings.listen, "listen"), bind(settings.admin_listen, "admin_listen")
        self.relay = Relay(services, admin_port=admin.getsockname()[1])
        self._admin_app = admin_app(self.relay, exposition, lookup)
        self.data = Port(data, ClientConnection, clients, self._patience_s, tls)
        operators = ConnectionLimiter(lambda: ADMIN_CONNECTIONS)
        operators.most_without_a_place = min(operators.most_without_a_place, ADMIN_CONNECTIONS)
        self.admin = Port(admin, AdminConnection, operators, self._patience_s)
        self._hurry = asyncio.Event()

    def _patience_s(self) -> float:
        return self.services.settings.timeouts.client

    async def start(self) -> None:
        await self.services.fleet.start(self.services.settings)
        self.services.loop_lag.start()
        await self.data.open(self.relay)
        await self.admin.open(self._admin_app)

    def hurry(self) -> None:
        """Cut `drain` short."""
        self._hurry.set()

    async def drain(self) -> None:
        shutdown = self.services.settings.shutdown
        self.relay.draining = True
        self.data.retire_connections(shutdown.delay)
        await self._wait(asyncio.sleep(shutdown.delay), None)
        self.data.stop_accepting()
        await self._wait(self._until_served(), shutdown.drain)
        if self.relay.open_requests:
            log.warning("ending %d open requests", self.relay.open_requests)
            self.relay.stop_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_served(), _LAST_BYTES_S)
        self.admin.stop_accepting()
        for port in (self.data, self.admin):
            port.abort_connections()
        await self.relay.until_idle()
        self.services.loop_lag.stop()
        await self.services.fleet.stop()
        await self.services.upstreams.aclose()

    async def _until_served(self) -> None:
        await self.data.until_closed()
        await self.relay.until_idle()

    async def _wait(self, work: Coroutine[Any, Any, None], timeout_s: float | None) -> None:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
