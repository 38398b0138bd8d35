"""One request of a pool's warm-up. It takes a slot and ends in a Record, like a client's."""

import asyncio
from datetime import UTC, datetime
from time import monotonic

from tailgate.config.request_file import FiledRequest
from tailgate.fleet.lease import Demand, Lease, Result
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Unreachable
from tailgate.fleet.replica import Replica
from tailgate.gateway.accounting import account_for
from tailgate.gateway.admission import Admission
from tailgate.gateway.recording import add_replica, add_usage
from tailgate.gateway.refusal import Refusal
from tailgate.gateway.results import note_cache_request, served
from tailgate.gateway.services import Services
from tailgate.gateway.stages import ms
from tailgate.record import Record, Transient
from tailgate.wire.call import Call, recognise
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.warming import warming_body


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
    demand = Demand(call.asked.model, prompt, stream=False, only=replica)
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
