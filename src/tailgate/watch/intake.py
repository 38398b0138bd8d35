"""Records with nothing in the request path, made of vLLM's spans.

`otlp` receives the spans, `engines` adds what their engines' /metrics said, and `Writer` stores
the records. Only then are they acknowledged to their sender.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from typing import Self

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tailgate.config import ConfigError, Settings
from tailgate.config.units import Address
from tailgate.errors import StoreError
from tailgate.fleet.monitor import Tasks
from tailgate.importing.spans import pair_up
from tailgate.record import FleetEvent, Record
from tailgate.store.query import Retention
from tailgate.store.records import RecordStore
from tailgate.watch.engines import Engines
from tailgate.watch.otlp import MOST_SPANS, Batch, Fault, Receiver, Refusal

log = logging.getLogger("tailgate")

SOURCE = "span"  # of the records that are made here
MOST_WAITING = MOST_SPANS  # records that wait for the store. The largest export has to fit.

_NAME = "watch"  # in fleet events, and among those who ask the store for a retention
_TIDY_EVERY_S = 1.0
_COMPLAIN_EVERY_S = 60.0
_MOST_EVENTS = 10_000  # that wait for the store
# A gateway's record usually precedes the span by seconds, but it may wait in a spool.
_LOOK_AGAIN_AFTER_S = (5.0, 120.0)
_RESULTS = ("stored", "resent", "gateway", "other", "malformed")
_trace_of = attrgetter("trace_id")


class Intake:
    """Takes OTLP on its addresses and scrapes the engines of its settings, while it is entered."""

    def __init__(
        self,
        store: RecordStore,
        http: Address | None = None,
        grpc: Address | None = None,
        token: bytes | None = None,
        settings: Settings | None = None,
    ) -> None:
        for flag, address in (("--otlp-http", http), ("--otlp-grpc", grpc)):
            if address and not address.is_loopback and not token:
                raise ConfigError(
                    f"{flag}: anyone who reaches {address} could add records; pass "
                    "--otlp-token-env NAME"
                )
        self.http, self.grpc = http, grpc  # with their real ports, once entered
        self._settings = settings or Settings()
        self._spans: Counter[str] = Counter()
        self._writer = Writer(store, self._settings, self._spans)
        self._engines = Engines(self._writer.add_event)
        self._receiver = Receiver(self._take, token)
        self._open = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._writer.running())
            await stack.enter_async_context(self._engines.watching(self._settings))
            if self.http:
                self.http = await stack.enter_async_context(self._receiver.serving_http(self.http))
                log.info("otlp: takes spans over HTTP at http://%s/v1/traces", self.http)
            if self.grpc:
                self.grpc = await stack.enter_async_context(self._receiver.serving_grpc(self.grpc))
                log.info("otlp: takes spans over gRPC at http://%s", self.grpc)
            self._open = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._open.aclose()

    def collect(self) -> Iterator[Metric]:
        spans = CounterMetricFamily("tailgate_otlp_spans", "Spans received.", labels=["result"])
        for result in _RESULTS:
            spans.add_metric([result], self._spans[result])
        refused = CounterMetricFamily("tailgate_otlp_refused", "Exports.", labels=["reason"])
        for fault in Fault:
            refused.add_metric([fault.label], self._receiver.refusals[fault])
        yield from (spans, refused)
        yield CounterMetricFamily(
            "tailgate_otlp_unscraped_spans",
            "Requests' spans that match no scraped engine.",
            self._engines.unscraped,
        )
        yield GaugeMetricFamily(
            "tailgate_otlp_engines_missing_spans",
            "Engines that finish far more requests than they send spans.",
            self._engines.sending_few,
        )

    async def _take(self, batches: Sequence[Batch], sender: str) -> None:
        for batch in batches:
            self._engines.describe(batch.records, batch.resource, sender)
        await self._writer.store([record for batch in batches for record in batch.records])
        for batch in batches:
            self._spans.update(other=batch.other, malformed=batch.malformed)


class Writer:
    """Stores the records of all waiting exports at once, and does a gateway's chores in the store.

    A request that a gateway recorded is known better than its span can tell. The span then only
    adds the engine's own times to that record, whichever of the two reaches the store first.
    """

    def __init__(self, store: RecordStore, settings: Settings, spans: Counter[str]) -> None:
        self._events: deque[FleetEvent] = deque(maxlen=_MOST_EVENTS)
        self._store = store
        self._spans = spans
        kept = settings.records
        setting_s = kept.retention if "retention" in kept.model_fields_set else None
        self._retention = Retention(_NAME, setting_s, follows_others=True)
        self._waiting: dict[asyncio.Future[bool], list[Record]] = {}
        self._has_work = asyncio.Event()
        # For each delay: when to look for gateways' records again, and in which traces.
        self._looks = {after_s: deque[tuple[float, set[str]]]() for after_s in _LOOK_AGAIN_AFTER_S}
        self._is_ready = False  # The last write succeeded.
        self._quiet_until = 0.0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = Tasks()
        tasks.start("writing", self._keep_writing)
        tasks.start("tidying", self._keep_tidying)
        try:
            yield
        finally:
            await tasks.stop()

    def add_event(self, kind: str, pool: str | None, replica: str | None, why: str | None) -> None:
        log.info("%s", " ".join(filter(None, (f"{kind}:", pool, replica, why))))
        where = {"pool": pool, "replica": replica, "reason": why}
        at = datetime.now(UTC)
        self._events.append(
            FleetEvent(event_id=uuid.uuid4().hex, at=at, gateway=_NAME, kind=kind, **where)
        )

    async def store(self, records: list[Record]) -> None:
        """Returns once they are stored."""
        if not records:
            return
        if len(records) + sum(map(len, self._waiting.values())) > MOST_WAITING:
            raise Refusal(Fault.BUSY, "too many spans wait for the store")
        is_stored: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[is_stored] = records
        self._has_work.set()
        try:
            if not await is_stored:
                raise Refusal(Fault.STORE, "the store takes no records just now")
        finally:
            self._waiting.pop(is_stored, None)

    async def _keep_writing(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            taken, self._waiting = self._waiting, {}
            records = [record for its_records in taken.values() for record in its_records]
            try:
                own, new = await asyncio.to_thread(self._write, records)
            except StoreError as error:
                self._complain(error)
                self._is_ready = False
            else:
                self._note_written(len(records), own, new)
            for future in taken:
                if not future.done():
                    future.set_result(self._is_ready)

    def _write(self, spans: list[Record]) -> tuple[list[Record], int]:
        """Returns those that no gateway has recorded, and how many of them were new."""
        if not self._is_ready:
            self._store.add([])  # which makes the store, so that it can be searched
            self._is_ready = True
        for span in spans:
            span.source, span.attempts = SOURCE, 1
        doubles = self._merge(spans, self._of_gateways({*map(_trace_of, spans)}))
        own = [span for span in spans if span.record_id not in doubles]
        return own, self._store.add(own)

    def _note_written(self, received: int, own: Sequence[Record], new: int) -> None:
        self._spans.update(stored=new, resent=len(own) - new, gateway=received - len(own))
        traces = {*map(_trace_of, own)}
        for after_s, looks in self._looks.items():
            looks.append((time.monotonic() + after_s, traces))

    def _of_gateways(self, traces: set[str]) -> list[Record]:
        found = self._store.by_traces([*traces], other_than=SOURCE)
        return [record for record in found if record.gateway]

    def _merge(self, spans: Sequence[Record], recorded: Sequence[Record]) -> set[str]:
        """Adds the spans' times to the gateways' records. Returns the IDs of all spans of those."""
        ids: dict[str | None, list[str]] = defaultdict(list)
        for record in recorded:
            ids[record.trace_id] += filter(None, (record.request_id, record.upstream_request_id))
        # vLLM's ID of a request contains the one that it was sent. A trace's other calls may have
        # gone past the gateway.
        doubles = defaultdict(list)
        for span in spans:
            if any(one in (span.upstream_request_id or "") for one in ids[span.trace_id]):
                doubles[span.trace_id].append(span)
        times = [
            (record.record_id, span.queue_ms, span.prefill_ms)
            for trace_id, records in groupby(sorted(recorded, key=_trace_of), _trace_of)
            for span, record in pair_up(doubles[trace_id], [*records])
        ]
        if times:
            self._store.fill_engine_times(times)
        return {span.record_id for found in doubles.values() for span in found}

    def _remove_doubles(self, traces: set[str]) -> None:
        if recorded := self._of_gateways(traces):
            found = self._store.by_traces([*map(_trace_of, recorded)])
            spans = [record for record in found if record.source == SOURCE]
            self._store.remove([*self._merge(spans, recorded)])

    async def _keep_tidying(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            for chore in (self._write_events, self._look_for_doubles, self._apply_retention):
                try:
                    await chore()
                except StoreError as error:
                    self._complain(error)

    async def _write_events(self) -> None:
        if events := [*self._events]:
            await asyncio.to_thread(self._store.add, events)
            written = set(events)  # Others have come meanwhile, and may have pushed some out.
            while self._events and self._events[0] in written:
                self._events.popleft()

    async def _look_for_doubles(self) -> None:
        for looks in self._looks.values():
            if due := [traces for at, traces in looks if at <= time.monotonic()]:
                await asyncio.to_thread(self._remove_doubles, set().union(*due))
                for _ in due:
                    looks.popleft()

    async def _apply_retention(self) -> None:
        """There may be no gateway to do it. But a store without our records is left alone."""
        if self._spans["stored"] and self._retention.is_due:
            await asyncio.to_thread(self._store.expire, self._retention)

    def _complain(self, error: StoreError) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_EVERY_S
            log.warning("otlp: %s", error)
