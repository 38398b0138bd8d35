"""Records to Prometheus metrics. Used from the event loop's thread only."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import product
from typing import get_args

from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder

from tailgate.reason import RETRIED
from tailgate.record import GAP_BOUNDS_S, RATE_LIMITS, AttemptSpan, FleetEvent, Outcome, Record
from tailgate.telemetry.account_metrics import AccountMetrics
from tailgate.telemetry.label_values import OTHER, LabelValues
from tailgate.telemetry.page import OPENMETRICS_END, Format, in_turns
from tailgate.telemetry.series import Family, Histogram, Labels
from tailgate.telemetry.template_metrics import TemplateMetrics

_WAIT_BOUNDS_S = (
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20),
    *(40, 60, 120, 300, 600),
)
_DURATION_BOUNDS_S = (
    *(0.01, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 3.84, 5.12, 7.68, 10.24, 15.36, 20.48),
    *(30.72, 40.96, 81.92, 163.84, 327.68, 655.36, 1800, 3600),
)
_TOKEN_BOUNDS_S = (
    *(0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2),
    *(0.3, 0.5, 1, 2.5, 10, 60, 120),
)
_OVERHEAD_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 5, 120)
_COPY = ("pool", "replica", "model")
_NONE = "none"
_MOST_EXPECTED = 500
_MOST_FORMATS = 8
_ALERTING_EVENTS = ("restarted", "ejected", "failing", "discovery_failed", "warmup_failed")

Reading = Iterable[tuple[Labels, float]]


def _is_model_copy(key: Labels) -> bool:
    return key[1] != _NONE and key[2] != OTHER


def _rate_limited(record: Record) -> list[AttemptSpan]:
    """An attempt may have said so inside its stream, after a 200."""
    attempts = record.transient.attempts if record.transient else ()
    inside = {failed.replica for failed in record.failed_attempts or () if failed.status}
    if record.error_status in RATE_LIMITS and attempts:
        inside.add(attempts[-1].replica)
    return [
        attempt
        for attempt in attempts
        if attempt.status in RATE_LIMITS or (attempt.status == 200 and attempt.replica in inside)
    ]


class Metrics:
    def __init__(self, tracing: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._tracing = tracing
        self._clock = clock
        self._families: list[Family] = []
        self._readers: dict[Family, Callable[[], Reading]] = {}
        self._formats: dict[str, Format] = {}
        self.before_scrape: Callable[[], None] | None = None
        self._process = ProcessCollector(registry=None)
        self._models = LabelValues(lambda model: self.drop_series(model=model))
        self._templates = LabelValues(lambda template: self.drop_series(template=template))

        histogram, counter = self._histogram, self._counter
        self._ttft = histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "From the request's head to its first token.",
            (*_COPY, "cache"),
            _WAIT_BOUNDS_S,
        )
        self._tpot = histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "Mean time per token after the first, one value per successful stream.",
            _COPY,
            _TOKEN_BOUNDS_S,
        )
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds",
            "Total time of inference requests that reached a replica and were not its 4xx.",
            _COPY,
            _DURATION_BOUNDS_S,
        )
        self._gaps = histogram(
            "tailgate_chunk_gap_seconds", "Intervals between token events.", _COPY, GAP_BOUNDS_S
        )
        self._engine_queue = histogram(
            "tailgate_engine_queue_seconds",
            "Time in the engine's queue, where the engine reports it per request.",
            _COPY,
            _WAIT_BOUNDS_S,
        )
        self._overhead = histogram(
            "tailgate_gateway_overhead_seconds",
            "The gateway's own work before a request goes upstream.",
            ("pool",),
            _OVERHEAD_BOUNDS_S,
        )
        self._wait = histogram(
            "tailgate_admission_wait_seconds",
            "Time in the gateway's admission queue.",
            ("pool",),
            _WAIT_BOUNDS_S,
        )
        self._lag = histogram(
            "tailgate_event_loop_lag_seconds",
            "How late the gateway's event loop ran a timer.",
            (),
            _OVERHEAD_BOUNDS_S[3:],
        )
        self._requests = counter(
            "tailgate_requests_total", "Finished requests.", (*_COPY, "outcome")
        )
        self._retries = counter(
            "tailgate_retries_total",
            "Failed attempts that were followed by another, on the replica that failed.",
            (*_COPY, "reason"),
        )
        self._limited = counter(
            "tailgate_rate_limited_total", "Attempts answered 429 or 529, retried or not.", _COPY
        )
        self._stalls = counter("tailgate_stalls_total", "Silences above timeouts.stall.", _COPY)
        self._tokens = {
            f"{kind}_tokens": counter(
                f"tailgate_{kind}_tokens_total", f"{kind.title()} tokens, from usage.", _COPY
            )
            for kind in ("input", "cached", "output")
        }
        self._events = counter(
            "tailgate_fleet_events_total", "Changes in the fleet.", ("pool", "kind")
        )
        self._by_template, self._accounts = TemplateMetrics(), AccountMetrics()
        self._families += self._by_template.families + self._accounts.families

    def _histogram(self, name: str, doc: str, labels: Labels, bounds: Iterable[float]) -> Histogram:
        self._families.append(family := Histogram(name, doc, labels, tuple(bounds)))
        return family

    def _counter(self, name: str, doc: str, labels: Labels) -> Family:
        self._families.append(family := Family("counter", name, doc, labels))
        return family

    def read_at_scrape(
        self, name: str, doc: str, labels: Labels, read: Callable[[], Reading]
    ) -> None:
        """Add a metric whose values live elsewhere. It is a counter if it ends in `_total`."""
        family = Family("counter" if name.endswith("_total") else "gauge", name, doc, labels)
        self._families.append(family)
        self._readers[family] = read

    def expect(self, pools: Labels, slo_classes: Labels, listed: Iterable[Labels]) -> None:
        """Show at 0 what alerts need. `listed` has a pool, a replica and a model that it lists."""
        self._events.expected = {*product(pools, _ALERTING_EVENTS), (_NONE, "settings_rejected")}
        self._accounts.expect_slos((*pools, _NONE), slo_classes)
        self._by_template.expect_misses()
        label, now = self._models.label, self._clock()
        copies: list[Labels] = [
            (pool, name, label(model, True, now, True)) for pool, name, model in listed
        ]
        copies += [
            key[:3] for key in self._requests.series if key[3] == "ok" and _is_model_copy(key)
        ]
        # With every model label in use, most are likely to be made up.
        copies = [] if self._models.is_full else list(dict.fromkeys(copies))[:_MOST_EXPECTED]
        self._stalls.expected, self._limited.expected = set(copies), set(copies)
        self._retries.expected = {(*copy, why) for copy in copies for why in RETRIED}
        self._requests.expected = {(*copy, end) for copy in copies for end in get_args(Outcome)}
        self._requests.expected |= {(pool, _NONE, model, "rejected") for pool, _, model in copies}

    def observe_lag(self, ms: float) -> None:
        self._lag.observe((), ms)

    def observe(self, record: Record) -> None:
        extra = record.transient
        measured = record.dialect is not None and not 300 <= (record.status or 0) < 400
        vouched = extra is not None and extra.model_listed
        proven = measured and record.outcome == "ok"
        model = self._models.label(record.model, proven, self._clock(), vouched)
        pool = record.pool or _NONE
        copy = (pool, record.replica or _NONE, model)
        self._requests.add((*copy, record.outcome))
        self._accounts.observe(record, pool, model)
        for failed in extra.attempts[:-1] if extra else ():
            self._retries.add((failed.pool, failed.replica, model, failed.failure or "unknown"))
        for limited in _rate_limited(record):
            self._limited.add((limited.pool, limited.replica, model))
        if not measured or record.outcome == "client_error":
            return

        ids = {"record_id": record.record_id}
        if record.trace_id and (not self._tracing or (extra is not None and extra.sampled)):
            ids["trace_id"] = record.trace_id
        if record.pool is not None:
            self._overhead.observe((pool,), record.gateway_ms, ids)
            self._wait.observe((pool,), record.wait_ms, ids)
        if record.replica is None:
            return
        self._duration.observe(copy, record.total_ms, ids)
        self._ttft.observe((*copy, record.cache or "unknown"), record.ttft_ms, ids)
        self._engine_queue.observe(copy, record.queue_ms, ids)
        if record.outcome == "ok":
            self._tpot.observe(copy, record.tpot_ms, ids)
        if extra is not None and extra.gap_counts:
            self._gaps.observe_counts(copy, extra.gap_counts, extra.gap_sum_ms)
            self._gaps.point_to(copy, extra.longest_gap_ms, ids)
        self._stalls.add(copy, record.stalls)
        for field, tokens in self._tokens.items():
            tokens.add(copy, getattr(record, field))
        if record.template is not None and record.source == "gateway":
            named = extra is not None and extra.template_named
            template = self._templates.label(record.template, proven, self._clock(), named)
            self._by_template.observe(record, (pool, template, model))

    def observe_event(self, event: FleetEvent) -> None:
        self._events.add((event.pool or _NONE, event.kind))

    def drop_series(self, **wanted: str) -> None:
        for family in self._families:
            family.drop(wanted)

    def exposition(self, accept: str) -> tuple[str, AsyncIterator[bytes]]:
        """The content type that `accept` asks for, and the text in pieces."""
        encode, content_type = choose_encoder(accept)
        if content_type not in self._formats:
            if len(self._formats) >= _MOST_FORMATS:  # it repeats the version that was asked for
                self._formats.clear()
            self._formats[content_type] = Format(encode, "openmetrics" in content_type)
        return content_type, in_turns(self._render(self._formats[content_type]))

    def _render(self, text: Format) -> Iterator[bytes]:
        if self.before_scrape:
            self.before_scrape()
        for family in self._families:
            if read := self._readers.get(family):
                family.series = {}
                for key, value in read():
                    family.add(key, value)
            yield from text.of_family(family)
        for metric in self._process.collect():
            yield text.of_metric(metric)
        if text.is_openmetrics:
            yield OPENMETRICS_END
        for values in (self._models, self._templates):
            values.remove_idle(self._clock())
