"""How a request ended: the outcome for its record, and what the client is told.

A request's time before its final attempt, in stages that add up.

What the settings make of a finished request: its template's name, its cost and its SLO.

A finished request as its Record.
"""

from dataclasses import dataclass
from time import monotonic

import msgspec

from tailgate.config import Settings
from tailgate.fleet.replica import ENGINES, Lease
from tailgate.gateway.attempt import Attempt, Client
from tailgate.gateway.dispatch import Dispatch
from tailgate.gateway.request import ClientRequest
from tailgate.gateway.services import Services
from tailgate.gateway.timing import StreamTimer
from tailgate.net.transport import FAILURES
from tailgate.record import (
    RATE_LIMITS,
    AttemptSpan,
    FailedAttempt,
    Outcome,
    Reason,
    Record,
    Transient,
    cache_result,
)
from tailgate.wire.dialect import Reader


@dataclass(frozen=True, slots=True)
class Ending:
    outcome: Outcome
    reason: Reason | None = None
    message: str = ""  # if we still owe the client an error of our own

    @property
    def status(self) -> int | None:
        return self.reason.status if self.reason and self.message else None


OK = Ending("ok")
INTERNAL_ERROR = Ending("rejected", Reason.INTERNAL_ERROR, "the gateway failed; see its log")


def _timeout(outcome: Outcome, what: str) -> Ending:
    setting = outcome.removesuffix("_timeout")
    return Ending(outcome, Reason[outcome.upper()], f"{what} within timeouts.{setting}")


STOPS = {
    ending.reason: ending
    for ending in (
        Ending("cancelled", Reason.CLIENT_LEFT),
        Ending("cancelled", Reason.CLIENT_NOT_READING),
        Ending("shutdown", Reason.SHUTDOWN, "the gateway is shutting down"),
        _timeout("first_token_timeout", "the upstream gave no token"),
        _timeout("idle_timeout", "the upstream gave no further token"),
        _timeout("response_timeout", "the upstream did not finish"),
    )
}


def ending_of(attempt: Attempt) -> Ending:
    """The first outcome that applies."""
    answer, failure = attempt.answer, attempt.failure
    if answer is not None:
        speaks = attempt.forwarding or attempt.held_body is not None or failure is None
        if answer.status >= 400 and speaks:
            callers_fault = answer.status < 500 and answer.status != 429
            return Ending("client_error" if callers_fault else "upstream_error")
        if answer.reported_error:
            return Ending("upstream_error", Reason.ERROR_EVENT)
        if answer.is_complete and speaks:
            return OK
    if failure is None:
        return OK
    if failure is Reason.REPLICA_FROZEN:
        return _frozen(attempt)
    if failure in STOPS:
        return STOPS[failure]
    if attempt.forwarding:
        return Ending("truncated", failure, "the upstream ended the response early")
    why = FAILURES.get(failure, FAILURES[Reason.RESET])
    return Ending("upstream_error", failure, f"no answer from the upstream: {why}")


def _frozen(attempt: Attempt) -> Ending:
    """The timeout that the request was heading for, reached early."""
    outcome: Outcome = "idle_timeout" if attempt.timer.chunks else "first_token_timeout"
    outcome = outcome if attempt.lease.demand.stream else "response_timeout"
    return Ending(outcome, Reason.REPLICA_FROZEN, f"replica {attempt.replica.name} is frozen")


def ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000  # rounding to places is several times slower


def early_stages(
    inbound: ClientRequest, dispatch: Dispatch | None, final: Attempt | None
) -> dict[str, float]:
    """Milliseconds for each stage that was reached."""
    if inbound.uploaded_at is None:
        return {"gateway": ms(inbound.waited_s)}
    stages = {"upload": ms(inbound.uploaded_at - inbound.at), "gateway": ms(inbound.waited_s)}
    if dispatch is None:
        return stages
    stages["wait"] = ms(dispatch.admission.wait_s)
    if final is None:
        return stages
    retry_s = retry_before_s = 0.0
    for attempt in dispatch.attempts:
        if attempt is final:
            retry_before_s = retry_s
        else:
            retry_s += attempt.length_s
    ours_s = final.started_at - inbound.uploaded_at - dispatch.admission.wait_s - retry_before_s
    stages["gateway"] = ms(max(0.0, ours_s))
    stages["retry"] = ms(retry_s)
    if final.sent_at is not None:
        stages["connect"] = ms(final.sent_at - final.started_at)
    return stages


def server_timing(stages: dict[str, float]) -> bytes:
    """`upload;dur=0.1, wait;dur=0.0`, by way of JSON: Python prints a fraction ten times slower."""
    listed = msgspec.json.encode(stages)[2:-1]
    return listed.replace(b'":', b";dur=").replace(b',"', b", ")


def account_for(record: Record, settings: Settings) -> None:
    extra = record.transient
    assert extra is not None
    if record.template in settings.templates:
        record.template, extra.template_named = settings.template_name(record.template), True
    if record.dialect is None:
        return
    if slo := settings.slos.of(record.request_class):
        extra.slo_met = slo.met_by(record)
    if settings.prices and (price := settings.price_of(record.model)):
        cached, written = record.cached_tokens, record.cache_write_tokens
        output_tokens = 0 if record.operation == "embeddings" else record.output_tokens
        record.cost = price.cost(record.input_tokens, cached, written, output_tokens)
        if record.cost is not None:
            extra.cache_read_saving = price.saving(cached, 0) or 0.0
            extra.cache_write_premium = -(price.saving(0, written) or 0.0)


_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def build_record(
    services: Services,
    inbound: ClientRequest,
    client: Client,
    dispatch: Dispatch | None,
    ending: Ending,
) -> Record:
    now = monotonic()
    identity, dialect, asked = inbound.identity, inbound.call.dialect, inbound.call.asked
    final = dispatch.final if dispatch else None
    stages = early_stages(inbound, dispatch, final)
    extra = Transient(
        method=inbound.method if inbound.method in _METHODS else "_OTHER",
        span_id=identity.span_id,
        parent_span_id=identity.parent_span_id,
        tracestate=identity.tracestate,
        sampled=identity.sampled,
    )
    record = Record(
        record_id=identity.record_id,
        request_id=identity.request_id,
        trace_id=identity.trace_id,
        started_at=inbound.started_at,
        gateway=services.name,
        source=inbound.source,
        model=asked.model,
        operation=dialect.operation if dialect else "other",
        dialect=dialect.name if dialect else None,
        stream=asked.stream,
        app=inbound.app,
        user=services.pseudonyms.of(inbound.label(b"x-tailgate-user") or asked.user),
        session=inbound.session,
        run=inbound.label(b"x-tailgate-run"),
        request_class=inbound.request_class,
        template=inbound.label(b"x-tailgate-template"),
        thinking=asked.thinking,
        max_tokens=asked.max_tokens,
        choices=asked.choices,
        has_tools=asked.has_tools,
        structured_output=asked.structured_output,
        images=asked.images,
        prompt_bytes=inbound.body_bytes,
        status=client.status,
        attempts=0,
        failed_attempts=[],
        client_retry=inbound.client_retry,
        outcome=ending.outcome,
        error_reason=str(ending.reason) if ending.reason else None,
        cache="unknown",
        upload_ms=stages.get("upload"),
        gateway_ms=stages.get("gateway"),
        wait_ms=stages.get("wait"),
        retry_ms=stages.get("retry"),
        connect_ms=stages.get("connect"),
        client_blocked_ms=ms(client.blocked_s(now)),
        loop_lag_ms=ms(services.loop_lag.worst_since(inbound.at, now)),
        total_ms=ms(now - inbound.at),
        transient=extra,
    )
    if dispatch is not None:
        _add_demand(record, dispatch, final)
        _add_attempts(record, extra, dispatch, inbound.at)
    if dispatch is not None and final is not None:
        add_replica(record, extra, final.lease)
        _add_answer(record, extra, final)
        if record.miss_reason == "first_seen" and dispatch.was_warm_before_fallback:
            record.miss_reason = "other_replica"
        if final.sent_at is not None and final.answer and final.answer.stream:
            add_token_times(record, extra, final.timer, inbound.at, final.sent_at)
    account_for(record, services.settings)
    return record


def _add_demand(record: Record, dispatch: Dispatch, final: Attempt | None) -> None:
    demand = final.lease.demand if final else dispatch.demand
    pool = final.replica.server.pool if final else dispatch.pool.settings
    record.pool, record.model, record.mode = pool.name, demand.model, pool.routing.mode
    record.limit = final.lease.limit if final else dispatch.pool.effective_limit
    if demand.prompt is not None:
        record.template, record.prefix = demand.prompt.template, demand.prompt.stored()


def _add_attempts(record: Record, extra: Transient, dispatch: Dispatch, start: float) -> None:
    record.attempts = len(dispatch.attempts)
    record.failed_attempts = [
        FailedAttempt(
            attempt.replica.name, reason.value, ms(attempt.length_s), _status(attempt, reason)
        )
        for attempt, reason in dispatch.reasons.items()
    ]
    own_failure = record.outcome if record.outcome not in ("ok", "cancelled") else None
    extra.attempts = tuple(
        AttemptSpan(
            span_id=attempt.span_id,
            pool=attempt.replica.server.pool.name,
            replica=attempt.replica.name,
            host=attempt.replica.server.origin.host,
            port=attempt.replica.server.origin.port,
            provider=attempt.replica.server.origin.provider
            or attempt.replica.server.engine
            or "unknown",
            start_ms=ms(attempt.started_at - start),
            end_ms=ms(attempt.started_at + attempt.length_s - start),
            status=attempt.answer.status if attempt.answer else None,
            failure=reason.value if (reason := dispatch.reasons.get(attempt)) else own_failure,
        )
        for attempt in dispatch.attempts
    )


def _status(attempt: Attempt, reason: Reason) -> int | None:
    """Where the reason alone doesn't tell it."""
    answer = attempt.answer
    if answer is not None and reason is Reason.FALLBACK_REFUSED:
        return answer.status
    if answer is None or answer.reader is None or answer.status >= 400:
        return None
    return answer.reader.error_status if answer.reader.error_status in RATE_LIMITS else None


def add_replica(record: Record, extra: Transient, lease: Lease) -> None:
    server = lease.replica.server
    record.engine = server.engine if server.engine in ENGINES else None
    record.is_provider = server.is_provider or (False if server.is_ours else None)
    record.engine_hit_rate, record.engine_deferred_max = lease.engine_hit_rate, lease.deferred_max
    record.replica = lease.replica.name
    record.replica_labels = lease.replica.labels
    extra.model_listed = record.model in server.models
    record.inflight, record.gpu_usage = lease.inflight, lease.gpu_usage
    if lease.replica_age_s is not None:
        record.replica_age_s = round(lease.replica_age_s, 3)
    if (signals := lease.signals) is not None and lease.signals_age_s is not None:
        record.engine_running, record.engine_waiting = signals.running, signals.waiting
        record.kv_usage, record.signals_age_ms = signals.kv_usage, ms(lease.signals_age_s)
    record.kv_usage_max, record.engine_waiting_max = lease.kv_usage_max, lease.waiting_max
    record.replica_preemptions = lease.preemptions
    if (verdict := lease.verdict) is not None:
        record.miss_reason, extra.warm_bytes = verdict.miss_reason, verdict.warm_bytes
        record.changed_part, record.changed_offset = verdict.changed_part, verdict.changed_offset


def _add_answer(record: Record, extra: Transient, final: Attempt) -> None:
    answer = final.answer
    if answer is None or final.head_at is None or final.sent_at is None:
        return
    record.headers_ms = ms(final.head_at - final.sent_at)
    record.upstream_request_id = answer.upstream_request_id(final.request_id)
    if answer.status >= 400:
        record.error_status = answer.status
        return
    record.stream = answer.is_stream
    if (reader := answer.reader) is None:
        return
    extra.response_id, extra.response_model = reader.response_id, reader.model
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
    record: Record, extra: Transient, timer: StreamTimer, start: float, sent_at: float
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
        median_s, extra.gap_counts, sum_s = summary
        record.median_gap_ms = ms(median_s)
        extra.gap_sum_ms, extra.longest_gap_ms = sum_s * 1000, timer.longest_interval_s * 1000
