"""Every Prometheus metric of the gateway, and how a Record adds to each.

Only the event loop's thread may use this module.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import product
from typing import get_args

from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder

from tailgate.record import (
    GAP_BOUNDS_S,
    RATE_LIMITS,
    RETRIED,
    AttemptSpan,
    FleetEvent,
    MissReason,
    Outcome,
    Record,
)
from tailgate.telemetry.series import (
    OPENMETRICS_END,
    OTHER,
    Family,
    Format,
    Histogram,
    Labels,
    LabelValues,
    in_turns,
)

_BY_MODEL = ("pool", "model")
_BY_CLASS = ("pool", "class")

_BY_TEMPLATE = ("pool", "template", "model")
_MOST_EXPECTED = 500  # label sets that are shown at 0 before they count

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
_LAG_BOUNDS_S = tuple(bound for bound in _OVERHEAD_BOUNDS_S if bound >= 0.001)
_COPY = ("pool", "replica", "model")
_NONE = "none"
_MOST_FORMATS = 8
_ALERTING_EVENTS = ("restarted", "ejected", "failing", "discovery_failed", "warmup_failed")

Reading = Iterable[tuple[Labels, float]]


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
            _LAG_BOUNDS_S,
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
            (pool, replica, model)
            for pool, replica, model, outcome in self._requests.series
            if outcome == "ok" and replica != _NONE and model != OTHER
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
            if len(self._formats) >= _MOST_FORMATS:  # A scraper's own version is part of the type.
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


def _rate_limited(record: Record) -> list[AttemptSpan]:
    """The attempts that were told to slow down, by their status or inside a 200's stream."""
    attempts = record.transient.attempts if record.transient else ()
    inside = {failed.replica for failed in record.failed_attempts or () if failed.status}
    if record.error_status in RATE_LIMITS and attempts:
        inside.add(attempts[-1].replica)
    return [
        attempt
        for attempt in attempts
        if attempt.status in RATE_LIMITS or (attempt.status == 200 and attempt.replica in inside)
    ]


class AccountMetrics:
    """Counters of money, and of requests against their SLO."""

    def __init__(self) -> None:
        self.families = [
            Family("counter", f"tailgate_{name}_total", doc, labels)
            for name, doc, labels in (
                ("cost", "Cost, in the currency of the prices.", _BY_MODEL),
                ("cache_saving", "What cached tokens cost less than input.", _BY_MODEL),
                ("cache_write_premium", "What written tokens cost more than input.", _BY_MODEL),
                ("slo_requests", "Requests that count towards their class's SLO.", _BY_CLASS),
                ("slo_missed", "Those that failed, or were too slow.", _BY_CLASS),
            )
        ]
        self._cost, self._saving, self._premium, self._eligible, self._missed = self.families

    def expect_slos(self, pools: Iterable[str], classes: Iterable[str]) -> None:
        self._eligible.expected = set(product(pools, classes))
        self._missed.expected = set(self._eligible.expected)

    def observe(self, record: Record, pool: str, model: str) -> None:
        extra = record.transient
        self._cost.add((pool, model), record.cost)
        if extra is None:
            return
        if record.cost is not None:  # a counter can't fall, whatever the prices
            self._saving.add((pool, model), max(extra.cache_read_saving, 0.0))
            self._premium.add((pool, model), max(extra.cache_write_premium, 0.0))
        if extra.slo_met is not None:
            key = (pool, record.request_class or "interactive")
            self._eligible.add(key)
            self._missed.add(key, 0 if extra.slo_met else 1)


def _template_counter(name: str, doc: str, *more_labels: str) -> Family:
    return Family("counter", f"tailgate_template_{name}_total", doc, (*_BY_TEMPLATE, *more_labels))


class TemplateMetrics:
    """Counters by template: whose prompts hit the cache, why others miss, and what they cost."""

    def __init__(self) -> None:
        self._requests = _template_counter("requests", "Requests that a replica served.")
        self._tokens = {
            f"{kind}_tokens": _template_counter(
                f"{kind}_tokens", f"{title} tokens of requests whose cached count is known."
            )
            for kind, title in (
                ("input", "Input"),
                ("cached", "Cached"),
                ("cache_write", "Written"),
            )
        }
        self._prompt_bytes = _template_counter(
            "prompt_bytes", "Bytes of prompt that were fingerprinted."
        )
        self._warm_bytes = _template_counter(
            "warm_bytes", "Those that their replica was sent before, and has room to hold."
        )
        self._misses = _template_counter(
            "cache_misses", "Requests with less than half of their input cached.", "reason"
        )
        self._cost = _template_counter("cost", "Cost, in the currency of the prices.")
        self._have_hit: set[Labels] = set()
        self.families = [
            *(self._requests, *self._tokens.values(), self._prompt_bytes, self._warm_bytes),
            *(self._misses, self._cost),
        ]

    def expect_misses(self) -> None:
        """Show misses at 0 for templates that may have hit, so that an alert sees the first."""
        self._have_hit &= self._requests.series.keys()
        keys = sorted(self._have_hit)[:_MOST_EXPECTED]
        self._misses.expected = {(*key, why) for key in keys for why in get_args(MissReason)}

    def observe(self, record: Record, key: Labels) -> None:
        self._requests.add(key)
        self._cost.add(key, record.cost)
        if record.prefix and record.transient and record.transient.warm_bytes is not None:
            whole_prompt, _ = record.prefix[-1]
            self._prompt_bytes.add(key, whole_prompt)
            self._warm_bytes.add(key, record.transient.warm_bytes)
        if record.cache in ("hit", "miss"):
            for field, tokens in self._tokens.items():
                tokens.add(key, getattr(record, field))
        if record.cache == "miss" or record.miss_reason:
            self._misses.add((*key, record.miss_reason or "unknown"))
        elif record.input_tokens:
            self._have_hit.add(key)
