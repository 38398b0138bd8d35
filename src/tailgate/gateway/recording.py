"""A finished request as its Record, from which the metrics, spans, log and store all follow.

Its stages are the times between its phases, so they add up to its whole time.
"""

from datetime import UTC, datetime

import msgspec

from tailgate.config import Settings
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import ENGINES, Lease
from tailgate.gateway.attempt import Attempt
from tailgate.gateway.client import Client
from tailgate.gateway.dispatch import Dispatch
from tailgate.gateway.phases import Ending, Phase
from tailgate.gateway.request import ClientRequest
from tailgate.gateway.timing import StreamTimer
from tailgate.gateway.upstreams import Services
from tailgate.record import (
    RATE_LIMITS,
    AttemptSpan,
    FailedAttempt,
    Reason,
    Record,
    Transient,
    cache_result,
)
from tailgate.wire.dialect import Reader
from tailgate.wire.request import Call

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def build_record(
    services: Services,
    request: ClientRequest,
    client: Client,
    dispatch: Dispatch | None,
    ending: Ending,
) -> Record:
    came_at, now = request.timeline.came_at, request.timeline.entered[Phase.FINISHED]
    identity, dialect, options = request.identity, request.call.dialect, request.call.options
    final = dispatch.final if dispatch else None
    stages = early_stages(request, dispatch, final)
    transient = Transient(
        method=request.method if request.method in _METHODS else "_OTHER",
        span_id=identity.span_id,
        parent_span_id=identity.parent_span_id,
        tracestate=identity.tracestate,
        sampled=identity.sampled,
    )
    record = Record(
        record_id=identity.record_id,
        request_id=identity.request_id,
        trace_id=identity.trace_id,
        started_at=request.started_at,
        gateway=services.name,
        source=request.source,
        model=options.model,
        operation=dialect.operation if dialect else "other",
        dialect=dialect.name if dialect else None,
        stream=options.stream,
        app=request.app,
        user=services.pseudonyms.of(request.label(b"x-tailgate-user") or options.user),
        session=request.session,
        run=request.label(b"x-tailgate-run"),
        request_class=request.request_class,
        template=request.label(b"x-tailgate-template"),
        thinking=options.thinking,
        max_tokens=options.max_tokens,
        choices=options.choices,
        has_tools=options.has_tools,
        structured_output=options.structured_output,
        images=options.images,
        prompt_bytes=request.body_bytes,
        status=client.status,
        attempts=0,
        failed_attempts=[],
        client_retry=request.client_retry,
        outcome=ending.outcome,
        error_reason=str(ending.reason) if ending.reason else None,
        cache="unknown",
        upload_ms=stages.get("upload"),
        gateway_ms=stages.get("gateway"),
        wait_ms=stages.get("wait"),
        retry_ms=stages.get("retry"),
        connect_ms=stages.get("connect"),
        client_blocked_ms=ms(client.blocked_s(now)),
        loop_lag_ms=ms(services.loop_lag.worst_since(came_at, now)),
        total_ms=ms(now - came_at),
        transient=transient,
    )
    if dispatch is not None:
        _add_demand(record, dispatch, final)
        _add_attempts(record, transient, dispatch, came_at)
    if dispatch is not None and final is not None:
        add_replica(record, transient, final.lease)
        _add_response(record, transient, final)
        if record.miss_reason == "first_seen" and dispatch.was_warm_before_fallback:
            record.miss_reason = "other_replica"
        if final.sent_at is not None and final.response and final.response.stream:
            add_token_times(record, transient, final.timer, came_at, final.sent_at)
    account_for(record, services.settings)
    return record


def early_stages(
    request: ClientRequest, dispatch: Dispatch | None, final: Attempt | None
) -> dict[str, float]:
    """Milliseconds for each stage that was reached, up to sending the final attempt."""
    timeline, uploaded_at = request.timeline, request.timeline.entered.get(Phase.ROUTING)
    if uploaded_at is None:
        return {"gateway": ms(request.waited_s)}
    stages = {"upload": ms(uploaded_at - timeline.came_at), "gateway": ms(request.waited_s)}
    if dispatch is None:
        return stages
    stages["wait"] = ms(timeline.queued_s)
    if final is None:
        return stages
    retry_s = retry_before_s = 0.0
    for attempt in dispatch.attempts:
        if attempt is final:
            retry_before_s = retry_s
        else:
            retry_s += attempt.length_s
    started_at, sent_at = final.started_at, final.sent_at
    ours_s = started_at - uploaded_at - timeline.queued_s - retry_before_s
    stages["gateway"] = ms(max(0.0, ours_s))
    stages["retry"] = ms(retry_s)
    if sent_at is not None:
        stages["connect"] = ms(sent_at - started_at)
    return stages


def server_timing(stages: dict[str, float]) -> bytes:
    """`upload;dur=0.1, wait;dur=0.0`, by way of JSON: Python prints a fraction ten times slower."""
    listed = msgspec.json.encode(stages)[2:-1]
    return listed.replace(b'":', b";dur=").replace(b',"', b", ")


def _add_demand(record: Record, dispatch: Dispatch, final: Attempt | None) -> None:
    demand = final.lease.demand if final else dispatch.demand
    pool = final.replica.server.pool if final else dispatch.pool.settings
    record.pool, record.model, record.mode = pool.name, demand.model, pool.routing.mode
    record.limit = final.lease.limit if final else dispatch.pool.effective_limit
    if demand.prompt is not None:
        record.template, record.prefix = demand.prompt.template, demand.prompt.stored()


def _add_attempts(record: Record, transient: Transient, dispatch: Dispatch, start: float) -> None:
    record.attempts, reasons = len(dispatch.attempts), dispatch.reasons
    record.failed_attempts = [
        FailedAttempt(
            attempt.replica.name, reason.value, ms(attempt.length_s), _status(attempt, reason)
        )
        for attempt, reason in reasons.items()
    ]
    own_failure = record.outcome if record.outcome not in ("ok", "cancelled") else None
    transient.attempts = tuple(
        _span(attempt, start, reason.value if (reason := reasons.get(attempt)) else own_failure)
        for attempt in dispatch.attempts
    )


def _span(attempt: Attempt, start: float, failure: str | None) -> AttemptSpan:
    server, start_s = attempt.replica.server, attempt.started_at - start
    return AttemptSpan(
        span_id=attempt.span_id,
        pool=server.pool.name,
        replica=attempt.replica.name,
        host=server.origin.host,
        port=server.origin.port,
        provider=server.origin.provider or server.engine or "unknown",
        start_ms=ms(start_s),
        end_ms=ms(start_s + attempt.length_s),
        status=attempt.response.status if attempt.response else None,
        failure=failure,
    )


def _status(attempt: Attempt, reason: Reason) -> int | None:
    """A failed attempt's HTTP status, or None if its reason already tells it."""
    response = attempt.response
    if response is not None and reason is Reason.FALLBACK_REFUSED:
        return response.status
    if response is None or response.reader is None or response.status >= 400:
        return None
    return response.reader.error_status if response.reader.error_status in RATE_LIMITS else None


def add_replica(record: Record, transient: Transient, lease: Lease) -> None:
    server = lease.replica.server
    record.engine = server.engine if server.engine in ENGINES else None
    record.is_provider = server.is_provider or (False if server.is_ours else None)
    record.engine_hit_rate, record.engine_deferred_max = lease.engine_hit_rate, lease.deferred_max
    record.replica = lease.replica.name
    record.replica_labels = lease.replica.labels
    transient.model_listed = record.model in server.models
    record.inflight, record.gpu_usage = lease.inflight, lease.gpu_usage
    if lease.replica_age_s is not None:
        record.replica_age_s = round(lease.replica_age_s, 3)
    if (signals := lease.signals) is not None and lease.signals_age_s is not None:
        record.engine_running, record.engine_waiting = signals.running, signals.waiting
        record.kv_usage, record.signals_age_ms = signals.kv_usage, ms(lease.signals_age_s)
    record.kv_usage_max, record.engine_waiting_max = lease.kv_usage_max, lease.waiting_max
    record.replica_preemptions = lease.preemptions
    if (verdict := lease.verdict) is not None:
        record.miss_reason, transient.warm_bytes = verdict.miss_reason, verdict.warm_bytes
        record.changed_part, record.changed_offset = verdict.changed_part, verdict.changed_offset


def _add_response(record: Record, transient: Transient, final: Attempt) -> None:
    response = final.response
    if response is None:
        return
    record.headers_ms = ms(final.entered[Phase.AWAITING_BODY] - final.entered[Phase.AWAITING_HEAD])
    record.upstream_request_id = final.upstream_request_id
    if response.status >= 400:
        record.error_status = response.status
        return
    record.stream = response.is_stream
    if (reader := response.reader) is None:
        return
    transient.response_id, transient.response_model = reader.response_id, reader.model
    record.model = record.model or reader.model
    record.error_status = reader.error_status
    if reader.choices_seen > (record.choices or 1):  # a list of prompts, say
        record.choices = reader.choices_seen
    add_usage(record, reader, final.result.cached_tokens)


def add_usage(record: Record, reader: Reader, cached_tokens: int | None) -> None:
    record.finish_reason = reader.finish_reason
    record.input_tokens = reader.input_tokens
    record.cached_tokens = cached_tokens
    record.cache_write_tokens = reader.cache_write_tokens
    record.output_tokens = reader.output_tokens
    record.reasoning_tokens = reader.reasoning_tokens
    record.cache = cache_result(record.input_tokens, record.cached_tokens)
    record.queue_ms = reader.queue_ms
    record.prefill_ms = reader.prefill_ms


def add_token_times(
    record: Record, transient: Transient, timer: StreamTimer, start: float, sent_at: float
) -> None:
    """The record must have its token counts, `total_ms` and `client_blocked_ms` already."""
    record.chunks, record.reads = timer.chunks, timer.reads
    if timer.first_at is None:
        return
    record.stalls, record.held_ms = timer.stalls, ms(timer.held_s)
    record.ttft_ms = ms(timer.first_at - start)
    record.upstream_ttft_ms = ms(timer.first_at - sent_at)
    record.decode_ms = ms(timer.last_at - timer.first_at)
    if record.total_ms is not None:
        record.finish_ms = max(0.0, round(record.total_ms - record.ttft_ms - record.decode_ms, 3))
    if timer.first_answer_at is not None:
        record.first_answer_ms = ms(timer.first_answer_at - start)
    per_token_s = timer.time_per_token_s(record.output_tokens, record.reasoning_tokens)
    if per_token_s is not None and (record.choices or 1) == 1 and not record.client_blocked_ms:
        record.tpot_ms = ms(per_token_s)
    record.gaps = [(ms(at - start), ms(gap)) for gap, at in sorted(timer.longest, reverse=True)]
    record.max_gap_ms = record.gaps[0][1] if record.gaps else None
    if summary := timer.gap_summary():
        median_s, transient.gap_counts, sum_s = summary
        record.median_gap_ms = ms(median_s)
        transient.gap_sum_ms, transient.longest_gap_ms = (
            sum_s * 1000,
            timer.longest_interval_s * 1000,
        )


def account_for(record: Record, settings: Settings) -> None:
    """Adds what depends on the settings: the template's name, the SLO's result and the cost."""
    transient = record.transient
    assert transient is not None
    if record.template in settings.templates:
        record.template, transient.template_named = settings.template_name(record.template), True
    if record.dialect is None:
        return
    if slo := settings.slos.of(record.request_class):
        transient.slo_met = slo.met_by(record)
    if settings.prices and (price := settings.price_of(record.model)):
        cached, written = record.cached_tokens, record.cache_write_tokens
        output_tokens = 0 if record.operation == "embeddings" else record.output_tokens
        record.cost = price.cost(record.input_tokens, cached, written, output_tokens)
        if record.cost is not None:
            transient.cache_read_saving = price.saving(cached, 0) or 0.0
            transient.cache_write_premium = -(price.saving(0, written) or 0.0)


def warmup_record(services: Services, pool: Pool, call: Call, body_bytes: int) -> Record:
    assert call.dialect is not None
    identity, options = services.identities.assign({}), call.options
    return Record(
        record_id=identity.record_id,
        request_id=identity.request_id,
        started_at=datetime.now(UTC),
        gateway=services.name,
        source="warmup",
        pool=pool.name,
        mode=pool.settings.routing.mode,
        model=options.model,
        operation=call.dialect.operation,
        dialect=call.dialect.name,
        stream=False,
        thinking=options.thinking,
        max_tokens=options.max_tokens,
        has_tools=options.has_tools,
        prompt_bytes=body_bytes,
        attempts=0,
        failed_attempts=[],
        outcome="upstream_error",
        cache="unknown",
        transient=Transient(method="POST", span_id=identity.span_id, sampled=False),
    )


def ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000  # rounding to places is several times slower
