"""Which engine a span is from, and what that engine's /metrics said while the request ran.

A span has a request's times and token counts, but names neither its replica nor its model, and it
comes some seconds after the request has ended. So the latest scrapes of every engine are kept.
"""

import asyncio
import bisect
import contextlib
import logging
import os
import re
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from cachetools import TTLCache

from tailgate.config import Settings, load_secrets
from tailgate.config.units import Address
from tailgate.fleet.fleet import Fleet, Report
from tailgate.fleet.monitor import Tasks
from tailgate.fleet.replica import FRESH_S, Replica
from tailgate.fleet.signals import Signals, hit_rate
from tailgate.gateway.upstreams import Upstreams
from tailgate.record import LONGEST_LABEL, Record

log = logging.getLogger("tailgate")

MOST_UNSCRAPED = 1000  # names of replicas that only their spans tell of
SCRAPES_KEPT_S = 600.0

_SAMPLE_EVERY_S = 0.25
_RESOLVE_EVERY_S = 30.0
# An engine's spans are compared with the requests that it counts as finished, once that many have.
_COMPARED_REQUESTS = 50
_COMPARE_AFTER_S = 60.0  # Spans come some seconds late, which must be little of the period.
_FEW_SPANS = 0.5  # of those requests
_NAMING_ATTRIBUTES = ("k8s.pod.name", "service.instance.id", "host.name")
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # as the SDK makes one up


class _Scrape(NamedTuple):
    at: float  # as `time.time` has it, which is the spans' clock
    signals: Signals
    born_at: float
    gpu_usage: float | None


@dataclass
class _Engine:
    """A replica, which is remembered after it has left, as its last spans are still to come."""

    replica: Replica
    seen_at: float = 0.0
    addresses: frozenset[str] = frozenset()
    scrapes: list[_Scrape] = field(default_factory=list)
    spans: int = 0  # since `counted_from`
    counted_from: _Scrape | None = None
    sends_few: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        origin = self.replica.server.origin
        return self.replica.name, str(Address(origin.host, origin.port)), origin.host

    def sample(self, now: float) -> None:
        replica, self.seen_at = self.replica, now
        if replica.signals and not (self.scrapes and self.scrapes[-1].signals is replica.signals):
            offset = now - time.monotonic()
            at, born_at = replica.signals_at + offset, replica.born_at + offset
            self.scrapes.append(_Scrape(at, replica.signals, born_at, replica.gpu_usage))
            del self.scrapes[: self._count_before(now - SCRAPES_KEPT_S)]
            self._check_spans(self.scrapes[-1])

    def _check_spans(self, latest: _Scrape) -> None:
        """An engine that samples its spans, or sends none, would otherwise only look quiet."""
        first = self.counted_from or latest
        finished = (latest.signals.queue_time_count or 0) - (first.signals.queue_time_count or 0)
        is_due = finished >= _COMPARED_REQUESTS and latest.at - first.at >= _COMPARE_AFTER_S
        if is_due:
            sent_few, self.sends_few = self.sends_few, self.spans < _FEW_SPANS * finished
            if self.sends_few and not sent_few:
                log.warning(
                    "otlp: %r finished %d requests, but %d spans came from it. It needs "
                    "--otlp-traces-endpoint and OTEL_TRACES_SAMPLER=always_on, and no collector "
                    "may sample its spans",
                    *(self.replica.name, finished, self.spans),
                )
        if is_due or first is latest or finished < 0:  # A restart resets the engine's count.
            self.counted_from, self.spans = latest, 0

    def describe(self, record: Record) -> None:
        """Gives the record what the gateway's own would have of this replica."""
        self.spans += 1
        server = self.replica.server
        record.pool, record.replica = server.pool.name, self.replica.name
        record.replica_labels = self.replica.labels
        # An engine lists its base model first, and a span doesn't name an adapter.
        models = (record.model, *islice(server.models, 1), *server.pool.named_models)
        record.model = next((model[:LONGEST_LABEL] for model in models if model), None)
        start = record.started_at.timestamp()
        first = self._count_before(start)
        scrapes = self.scrapes[first : self._count_before(start + (record.total_ms or 0) / 1000)]
        if first and start - (before := self.scrapes[first - 1]).at < FRESH_S:
            scrapes.insert(0, before)
            record.engine_running = before.signals.running
            record.engine_waiting = before.signals.waiting
            record.kv_usage, record.gpu_usage = before.signals.kv_usage, before.gpu_usage
            record.signals_age_ms = round((start - before.at) * 1000, 3)
            record.replica_age_s = round(start - before.born_at, 3)
            after_token = self._count_before(start + (record.ttft_ms or 0) / 1000)
            if after_token < len(self.scrapes):
                record.engine_hit_rate = hit_rate(before.signals, self.scrapes[after_token].signals)

        def seen(signal: str) -> list[Any]:
            values = (getattr(scrape.signals, signal) for scrape in scrapes)
            return [value for value in values if value is not None]

        record.kv_usage_max = max(seen("kv_usage"), default=None)
        record.engine_waiting_max = max(seen("waiting"), default=None)
        record.engine_deferred_max = max(seen("deferred"), default=None)
        if len(counts := seen("preemptions")) > 1 and counts[-1] >= counts[0]:
            record.replica_preemptions = counts[-1] - counts[0]

    def _count_before(self, moment: float) -> int:
        return bisect.bisect(self.scrapes, moment, key=attrgetter("at"))


class Engines:
    """The engines that the settings name, and which of them a span is from."""

    def __init__(self, report: Report) -> None:
        self.unscraped = 0  # spans
        self._report = report
        self._engines: dict[tuple[str, str], _Engine] = {}  # by pool and name
        self._strangers: TTLCache[str, None] = TTLCache(MOST_UNSCRAPED, SCRAPES_KEPT_S)

    @property
    def sending_few(self) -> int:
        """The engines that finish far more requests than they send spans."""
        return sum(e.sends_few and not e.replica.server.departed for e in self._engines.values())

    @contextlib.asynccontextmanager
    async def watching(self, settings: Settings) -> AsyncIterator[None]:
        # An observed pool is only ever asked for its health, its models and its metrics.
        observed = {"observe": True, "warmup": None}
        pools = [p.model_copy(update=observed) for p in settings.pools if p.engine != "provider"]
        settings = Settings.model_construct(pools=tuple(pools), timeouts=settings.timeouts)
        upstreams, tasks = Upstreams(os.environ), Tasks()
        upstreams.configure(settings, load_secrets(settings, os.environ))
        fleet = Fleet(upstreams.fetch, b"", self._report, on_gone=lambda _: None)
        async with AsyncExitStack() as stack:
            for close in (upstreams.aclose, fleet.stop, tasks.stop):
                stack.push_async_callback(close)
            await fleet.start(settings)
            self._sample(fleet, tasks)
            tasks.start("sampling", partial(self._keep_sampling, fleet, tasks))
            yield

    def describe(self, records: Sequence[Record], resource: dict[str, str], sender: str) -> None:
        if not records:
            return
        # A collector that is set to do so notes the pod from which it had the spans.
        address = (resource.get("k8s.pod.ip") or sender).removeprefix("::ffff:")
        names = [name for key in _NAMING_ATTRIBUTES if (name := resource.get(key))]
        if engine := self._find(names, address):
            for record in records:
                engine.describe(record)
            return
        self.unscraped += len(records)
        name = self._name_of_stranger(names, address, resource.get("vllm.process_id"))
        for record in records:
            record.replica = name

    def _find(self, names: Sequence[str], address: str) -> _Engine | None:
        """By the first name, or else the address, that fits just one engine."""
        engines = self._engines.values()
        matches = [[engine for engine in engines if name in engine.names] for name in names]
        for found in (*matches, [engine for engine in engines if address in engine.addresses]):
            # A new pod may have taken the address of one that has left.
            found = [engine for engine in found if not engine.replica.server.departed] or found
            if len(found) == 1:
                return found[0]
        return None

    def _name_of_stranger(self, names: Sequence[str], address: str, process: str | None) -> str:
        """One address may be a collector's, or that of a machine with several engines."""
        given = next((name for name in names if not _RANDOM_ID.fullmatch(name)), None)
        process = names[0].partition("-")[0] if names else process
        name = (given or "/".join(filter(None, (address, process))))[:LONGEST_LABEL]
        if name not in self._strangers:
            if len(self._strangers) >= MOST_UNSCRAPED:
                return "other"
            log.warning(
                "otlp: the spans of %r match no one engine of --config, so they lack their model "
                "and their engine's load. If it is listed there, give it OTEL_RESOURCE_ATTRIBUTES="
                "service.instance.id=NAME, with its name in that list",
                name,
            )
        self._strangers[name] = None
        return name

    async def _keep_sampling(self, fleet: Fleet, tasks: Tasks) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_EVERY_S)
            self._sample(fleet, tasks)

    def _sample(self, fleet: Fleet, tasks: Tasks) -> None:
        now = time.time()
        for replica in (replica for pool in fleet.pools for replica in pool.replicas):
            key = replica.server.pool.name, replica.name
            known = self._engines.get(key)
            if known is None or (known.replica is not replica and not replica.server.departed):
                scrapes = known.scrapes if known else []
                host = replica.server.origin.host
                known = self._engines[key] = _Engine(replica, now, frozenset([host]), scrapes)
                tasks.start("names", partial(_keep_resolving, known))
            known.sample(now)
        for key in [key for key, e in self._engines.items() if now - e.seen_at > SCRAPES_KEPT_S]:
            del self._engines[key]


async def _keep_resolving(engine: _Engine) -> None:
    server, loop = engine.replica.server, asyncio.get_running_loop()
    while not (server.departed or server.discovered):  # Discovery gives addresses.
        with contextlib.suppress(OSError, UnicodeError):
            found = await loop.getaddrinfo(server.origin.host, None, type=socket.SOCK_STREAM)
            engine.addresses = frozenset(str(address[0]) for *_, address in found)
        await asyncio.sleep(_RESOLVE_EVERY_S)
