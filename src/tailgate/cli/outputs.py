"""Where each Record goes: metrics, the store, spans and the access log."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailgate.config import Settings
from tailgate.record import FleetEvent, Record
from tailgate.store.errors import StoreError
from tailgate.store.location import is_postgres
from tailgate.store.reader import find_by_id
from tailgate.store.retention import Retention
from tailgate.store.writer import StoreWriter
from tailgate.telemetry.access_log import write_access_log
from tailgate.telemetry.batcher import Batcher
from tailgate.telemetry.metrics import Metrics
from tailgate.telemetry.otlp import Tracing
from tailgate.telemetry.span_sender import SpanSender

if TYPE_CHECKING:
    from tailgate.store.postgres.forwarder import Forwarder

log = logging.getLogger("tailgate")

_BAD_NEWS = ("ejected", "failing", "discovery_failed", "settings_rejected", "warmup_failed")
_FLUSH_DEADLINE_S = 5.0
_STANDARD_OUTPUT = 1


class Outputs:
    def __init__(self, settings: Settings, store: Path, tracing: Tracing | None, name: str) -> None:
        self.metrics = Metrics(tracing is not None)
        asker = f"{name}:{settings.listen.port}"  # a machine may run several gateways
        self._retention = Retention(asker, None)
        self._forwarder = forwarder = _forwarder_for(settings, store, Retention(asker, None))
        self._writer = StoreWriter(store, waits_for_room=True)
        self.lookup = forwarder.lookup if forwarder else partial(find_by_id, store)
        self.configure(settings)
        self._records: Batcher[Record | FleetEvent] = Batcher(
            "records",
            self._writer.write,
            passing=(StoreError,),
            chore=self._tend_store,
            counted=Record,
        )
        self._spans: Batcher[Record] | None = None
        if tracing is not None:
            send = SpanSender(tracing, name).send
            self._spans = Batcher("spans", send, capacity=4096, interval_s=1.0)
        self._log = Batcher("access_log", partial(write_access_log, _STANDARD_OUTPUT))
        self.metrics.read_at_scrape(
            "tailgate_dropped_total",
            "Requests whose record, spans or log line were lost.",
            ("kind",),
            lambda: [((batcher.name,), self._dropped(batcher)) for batcher in self._batchers],
        )
        if forwarder:
            self.metrics.read_at_scrape(
                "tailgate_spool_backlog_records",
                "Records in the spool that PostgreSQL doesn't have yet.",
                (),
                lambda: [((), forwarder.backlog)],
            )
            forwarder.start()

    def configure(self, settings: Settings) -> None:
        records = settings.records
        setting_s = records.retention if "retention" in records.model_fields_set else None
        self._retention.setting_s = setting_s
        self._logs_requests = settings.access_log
        if self._forwarder:
            self._forwarder.retention.setting_s = setting_s

    def _dropped(self, batcher: Batcher[Any]) -> int:
        if batcher is self._records and self._forwarder:
            return batcher.dropped + self._forwarder.refused + self._writer.expired_unforwarded
        return batcher.dropped

    @property
    def _batchers(self) -> Sequence[Batcher[Any]]:
        return [batcher for batcher in (self._records, self._spans, self._log) if batcher]

    def emit(self, record: Record) -> None:
        self._records.put(record)
        if self._spans and record.transient and record.transient.sampled:
            self._spans.put(record)
        if self._logs_requests:
            self._log.put(record)
        self.metrics.observe(record)

    def emit_event(self, event: FleetEvent) -> None:
        self._records.put(event)
        self.metrics.observe_event(event)
        where = "".join(f"{name}: " for name in (event.pool, event.replica) if name)
        level = logging.WARNING if event.kind in _BAD_NEWS else logging.INFO
        why = f": {event.reason}" if event.reason else ""
        log.log(level, "%s%s%s", where, event.kind.replace("_", " "), why)

    def _tend_store(self) -> None:
        if self._forwarder:
            self._forwarder.count_backlog()
        if self._retention.is_due:
            self._writer.apply(self._retention)

    def flush_and_close(self) -> None:
        deadline = time.monotonic() + _FLUSH_DEADLINE_S
        for batcher in self._batchers:
            batcher.close()
        written = self._records.join(deadline)
        if self._forwarder:
            self._forwarder.close(deadline)
        for batcher in self._batchers:
            if batcher is not self._records:
                batcher.join(deadline)
        if written:
            self._writer.close()


def _forwarder_for(settings: Settings, spool: Path, retention: Retention) -> "Forwarder | None":
    if not is_postgres(settings.records.url):
        return None
    from tailgate.store.postgres.forwarder import Forwarder  # psycopg costs memory

    return Forwarder(settings.records.url, spool, retention)
