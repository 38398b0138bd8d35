"""Watching one server by asking it small questions: is it up, what is it, and how busy?

The questions go through a `Fetch`, so this module opens no connection itself. `Monitor` asks them
on a schedule. `RankWatch` finds out whether a data-parallel server is one replica or several, and
`GpuWatch` adds what DCGM exporters say.
"""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from time import monotonic
from typing import Any, Protocol

import msgspec

from tailgate.config import Dcgm, PoolSettings
from tailgate.fleet.pool import Membership, Pool
from tailgate.fleet.replica import ENGINES, Endpoint, Replica, Server
from tailgate.fleet.signals import GpuUsage, Scrape, counters_reset, parse_gpu_usage, parse_signals

log = logging.getLogger(__name__)

# Background tasks
_RESTART_AFTER_S = 5.0
_CANCEL_AGAIN_AFTER_S = 0.1  # a library may swallow one cancellation
_JITTER = 0.1

# Questions to a server
RANK_HEADER = b"x-data-parallel-rank"
_NO_SUCH_RANK = "65535"
_MOST_MODELS = 10_000
_MOST_SLOTS = 2**31 - 1
_LONGEST_VERSION = 64
_CANNOT_PROBE = (400, 401, 403, 404, 405, 422, 501)  # these say nothing of an engine's health

# Ranks
_LOOK_EVERY_S = 1.0
_LOOKS_WITH_RANKS = 4  # times as often
_RANK_ANSWER_WITHIN_S = 30.0
_ASK_AGAIN_AFTER_S = 30.0
_PINS_RESPONSES_FROM_VERSION = (0, 33)
_VERSION = re.compile(r"(\d+)\.(\d+)")
# A stray call to /v1/responses changes nothing. It takes this many, and this share of all calls.
_MANY_RESPONSES, _MANY_RESPONSES_SHARE = 10, 0.1

# Health and signals
HEALTH_EVERY_S = 1.0
SCRAPE_EVERY_S = 1.0
_LLAMACPP_SCRAPE_EVERY_S = 2.5  # any faster and it stops noticing clients that have left
_IDENTIFY_EVERY_S = 30.0
_IDENTIFY_OPAQUE_EVERY_S = 300.0
_ENGINES_WITH_ADAPTERS = ("vllm", "sglang")  # which come and go, so their lists are read each time
_ANSWER_WITHIN_S = 3.0
_SCRAPE_WITHIN_S = 10.0  # llama.cpp answers only between batches
_MISSES_TO_GO_DOWN = 2
_SAME_START_WITHIN_S = 0.001
_SGLANG_HEALTH_WITHIN_S = 25.0  # it waits up to 20 s for a token

_EXPORTER_ANSWER_WITHIN_S = 5.0


class Tasks:
    """Background tasks, grouped by what they work for. One that raises starts again."""

    def __init__(self) -> None:
        self._owners: dict[asyncio.Task[None], Hashable] = {}

    def start(self, owner: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        task = asyncio.create_task(_until_done(work))
        self._owners[task] = owner
        task.add_done_callback(self._owners.pop)

    def cancel(self, owner: Hashable) -> None:
        for task, its_owner in self._owners.items():
            if its_owner == owner:
                task.cancel()

    async def stop(self) -> None:
        while tasks := list(self._owners):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_AFTER_S)


async def pause(seconds: float) -> None:
    """Sleep a little longer at random, so that a large fleet's probes don't come in step."""
    await asyncio.sleep(seconds * random.uniform(1, 1 + _JITTER))


async def _until_done(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except Exception:
            log.exception("background work failed, and starts again")
            await asyncio.sleep(_RESTART_AFTER_S)


class Unreachable(Exception):
    """No answer. The message says why, and quotes nothing that the server sent."""

    def __init__(self, why: str, refused: bool = False, timed_out: bool = False) -> None:
        super().__init__(why)
        self.refused = refused  # nothing listens there
        self.timed_out = timed_out


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def has_metrics_of(self, engine: str) -> bool:
        return f"\n{engine}:".encode() in b"\n" + self.body

    def json(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}


class Fetch(Protocol):
    def __call__(
        self,
        server: Server,
        path: str,
        timeout_s: float,
        body: bytes | None = None,
        rank: str | None = None,
    ) -> Awaitable[Reply]:
        """GET, or POST of a JSON body, with the pool's key."""


class Probe(Enum):
    """What became of a request for one token."""

    TOKEN = "token"
    FAILED = "failed"
    SILENT = "silent"
    REFUSED = "refused"  # as by a pod that is finishing its requests; a dead one resets them
    IMPOSSIBLE = "impossible"  # it wants a key that only clients have, or generates no text


async def read_models(server: Server, fetch: Fetch, timeout_s: float) -> Reply:
    served, server.unlisted_model = server.unlisted_model, None
    reply = await fetch(server, "/v1/models", timeout_s)
    listed = reply.json().get("data") if reply.status == 200 else None
    if isinstance(listed, list):
        entries = (entry for entry in listed[:_MOST_MODELS] if isinstance(entry, dict))
        server.models = {entry["id"]: entry for entry in entries if type(entry.get("id")) is str}
        if served is not None and served not in server.models:
            server.ignores_model_names = True
    return reply


async def identify(server: Server, fetch: Fetch, timeout_s: float) -> Reply:
    """Learn the server's models, and its engine unless that is set."""
    reply = await read_models(server, fetch, timeout_s)
    if server.engine is None:
        owners = [entry.get("owned_by") for entry in server.models.values()]
        server.engine = next((engine for engine in ENGINES if engine in owners), None)
    if server.engine is None and reply.status < 500:
        page = await fetch(server, "/metrics", timeout_s)  # needs no key
        server.engine = next(filter(page.has_metrics_of, ENGINES), None)
    return reply


async def read_details(server: Server, fetch: Fetch, timeout_s: float) -> None:
    """The engine's version, and its slots where it states them."""
    if server.engine == "llamacpp":
        props = (await fetch(server, "/props", timeout_s)).json()
        version, slots = props.get("build_info"), props.get("total_slots")
        server.stated_slots = slots if type(slots) is int and 0 < slots <= _MOST_SLOTS else None
    elif server.engine == "vllm":
        version = (await fetch(server, "/version", timeout_s)).json().get("version")
    else:
        return
    server.version = version[:_LONGEST_VERSION] if isinstance(version, str) else None


async def one_token(server: Server, rank: str | None, fetch: Fetch, timeout_s: float) -> Probe:
    model = next(iter(server.models), server.last_model)
    for path, prompt in (
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi"}),  # for a model with no chat template
    ):
        body = msgspec.json.encode({"model": model, "max_tokens": 1, **prompt})
        try:
            reply = await fetch(server, path, timeout_s, body, rank)
        except Unreachable as error:
            if error.refused:
                return Probe.REFUSED
            return Probe.SILENT if error.timed_out else Probe.FAILED
        if reply.status == 200 and b'"choices"' in reply.body:
            return Probe.TOKEN
        if reply.status not in _CANNOT_PROBE:
            return Probe.FAILED
    return Probe.IMPOSSIBLE


async def pinning_works(
    server: Server, ranks: Sequence[str], fetch: Fetch, timeout_s: float
) -> bool | None:
    """Whether the server honours the rank header, or None if it can't be told yet.

    One that does serves a rank that it has, and refuses one that it lacks.
    """
    # On a server's second node, the header counts ranks from 0 but the metrics don't, so we
    # try the highest.
    highest = max(ranks, key=lambda rank: (len(rank), rank))
    real = await one_token(server, highest, fetch, timeout_s)
    if real is not Probe.TOKEN:
        return False if real is Probe.IMPOSSIBLE else None
    body = msgspec.json.encode(
        {"model": next(iter(server.models), None), "prompt": "Hi", "max_tokens": 1}
    )
    reply = await fetch(server, "/v1/completions", timeout_s, body, _NO_SUCH_RANK)
    return reply.status == 400 and b"rank" in reply.body


class RankWatch:
    """Splits a data-parallel vLLM into one replica for each rank, if requests can be pinned."""

    def __init__(self, server: Server, members: Membership, fetch: Fetch) -> None:
        self._server = server
        self._members = members
        self._fetch = fetch
        self._seen: tuple[str, ...] = ()
        self._tested: tuple[str, ...] = ()
        self._unpinned_version: str | None = None

    def see(self, ranks: Iterable[str]) -> None:
        """Note the ranks that a scrape names."""
        version = self._server.version
        if self._serves_unpinned_calls():
            self._unpinned_version = version
        # An observed server keeps choosing its own ranks.
        whole = self._server.pool.observe or (version and version == self._unpinned_version)
        self._seen = () if whole else tuple(sorted(ranks))

    async def run(self) -> None:
        while True:
            await pause(_LOOK_EVERY_S / _LOOKS_WITH_RANKS if self._seen[1:] else _LOOK_EVERY_S)
            if (ranks := self._seen) != self._tested and not self._server.down:
                with contextlib.suppress(Unreachable):
                    await self._test(ranks)

    def _serves_unpinned_calls(self) -> bool:
        """vLLM before 0.33 ignores the header on /v1/responses, so a record's rank would lie."""
        answers = self._server.answers
        if answers["responses"] < max(_MANY_RESPONSES, answers.total() * _MANY_RESPONSES_SHARE):
            return False
        version = _VERSION.match(self._server.version or "")
        return bool(version and (int(version[1]), int(version[2])) < _PINS_RESPONSES_FROM_VERSION)

    async def _test(self, ranks: tuple[str, ...]) -> None:
        works: bool | None = False
        if len(ranks) > 1:
            works = await pinning_works(self._server, ranks, self._fetch, _RANK_ANSWER_WITHIN_S)
        if works is None:
            await pause(_ASK_AGAIN_AFTER_S)
        elif not self._server.departed:
            self._tested = ranks
            self._members.set_ranks(self._server, ranks if works else (None,), monotonic())


class Monitor:
    """Polls one server's health and signals, and notices when it restarts."""

    def __init__(
        self,
        server: Server,
        pool: Pool,
        ranks: RankWatch,
        fetch: Fetch,
        on_identified: Callable[[], None],
    ) -> None:
        self._server = server
        self._pool = pool
        self._ranks = ranks
        self._fetch = fetch
        self._on_identified = on_identified
        self.first_look = asyncio.Event()
        self._identify_at = 0.0
        self._scrape_at = 0.0
        self._misses = 0
        self._health_at = 0.0
        self._has_had_health = self._has_had_signals = False
        self._was_up = False
        self._was_refused = False
        self._start_time: float | None = None
        self._has_ready_route = True

    async def watch_health(self) -> None:
        while True:
            await self._look()
            self.first_look.set()
            await pause(HEALTH_EVERY_S)

    async def watch_signals(self) -> None:
        await self.first_look.wait()
        while True:
            server = self._server
            if server.engine in ENGINES and not server.down and monotonic() >= self._scrape_at:
                with contextlib.suppress(Unreachable):
                    await self._scrape()
            await pause(_LLAMACPP_SCRAPE_EVERY_S if server.engine == "llamacpp" else SCRAPE_EVERY_S)

    async def _look(self) -> None:
        server = self._server
        timeout_s = self._pool.timeouts.connect + _ANSWER_WITHIN_S
        try:
            down = await self._health(timeout_s)
        except Unreachable as error:
            self._misses += 1
            self._was_refused |= error.refused
            certain = error.refused or self._misses >= _MISSES_TO_GO_DOWN or server.down
            down = server.why_unreachable if certain else None
        else:
            self._misses = 0
            if down is None:
                await self._on_answer(timeout_s)
                await self._look_for_restart()
        if down is None or server.down != "starting" or not server.discovered:
            self._pool.set_down(server, down, monotonic())

    async def _health(self, timeout_s: float) -> str | None:
        """Why the server is down, or None."""
        server = self._server
        if server.is_opaque or (monotonic() < self._health_at and not server.down):
            return None
        if server.engine == "sglang":
            status = await self._sglang_health(timeout_s)
        else:
            status = (await self._fetch(server, "/health", timeout_s)).status
        self._has_had_health |= status != 404
        if not self._has_had_health:  # Asking every second would fill its log with 404s.
            self._health_at = monotonic() + _IDENTIFY_EVERY_S
        return f"status_{status}" if status >= 500 and status != 501 else None

    async def _sglang_health(self, timeout_s: float) -> int:
        """Its /health generates a token, and so waits behind a long prompt. Its /ready doesn't."""
        server = self._server
        if self._has_ready_route:
            status = (await self._fetch(server, "/ready", timeout_s)).status
            self._has_ready_route = status in (200, 503)
            # After a failed /health, /ready says 503 until another /health has passed.
            if status == 200 or (status == 503 and not server.down):
                return status
        return (await self._fetch(server, "/health", _SGLANG_HEALTH_WITHIN_S)).status

    async def _on_answer(self, timeout_s: float) -> None:
        server = self._server
        if self._was_refused and self._was_up and self._start_time is None:
            self._restarted()
        elif self._was_refused and not self._was_up:
            for replica in self._pool.replicas_of(server):
                replica.born_at = monotonic()
        self._was_refused, self._was_up = False, True
        known = (server.engine, server.version, server.stated_slots, set(server.models))
        with contextlib.suppress(Unreachable):
            if server.down or monotonic() >= self._identify_at:
                await self._identify(timeout_s)
            elif server.lists_promptly:
                await read_models(server, self._fetch, timeout_s)
        if known == (server.engine, server.version, server.stated_slots, set(server.models)):
            return
        for replica in self._pool.replicas_of(server):
            replica.relabel()
        self._on_identified()
        self._pool.refresh(monotonic())

    async def _identify(self, timeout_s: float) -> None:
        server = self._server
        reply = await identify(server, self._fetch, timeout_s)
        await read_details(server, self._fetch, timeout_s)
        server.lists_promptly = reply.status == 200 and server.engine in _ENGINES_WITH_ADAPTERS
        if reply.status < 500:
            every_s = _IDENTIFY_OPAQUE_EVERY_S if server.is_opaque else _IDENTIFY_EVERY_S
            self._identify_at = monotonic() + every_s

    async def _look_for_restart(self) -> None:
        """Look before a server is let back in, or traffic would reach it ahead of its warm-up."""
        server = self._server
        if server.down and server.pool.warmup and server.engine in ENGINES:
            with contextlib.suppress(Unreachable):
                await self._scrape()

    async def _scrape(self) -> None:
        reply = await self._fetch(self._server, "/metrics", _SCRAPE_WITHIN_S)
        scrape = parse_signals(reply.body if reply.status == 200 else b"")
        if scrape.ranks:
            self._has_had_signals = True
            self._take(scrape, monotonic())
        elif not self._has_had_signals:
            self._scrape_at = monotonic() + _IDENTIFY_EVERY_S

    def _take(self, scrape: Scrape, now: float) -> None:
        self._ranks.see(scrape.ranks)
        readings = [
            (replica, scrape.ranks.get(replica.rank) if replica.rank else scrape.total())
            for replica in self._pool.replicas_of(self._server)
        ]
        started, started_before = scrape.process_start_time, self._start_time
        self._start_time = started
        is_new = started and started_before and abs(started - started_before) > _SAME_START_WITHIN_S
        if is_new or any(s and counters_reset(replica.signals, s) for replica, s in readings):
            self._restarted()
        for replica, signals in readings:
            if started:
                replica.born_at = min(now, now - (time.time() - started))
            if signals:
                self._pool.take_signals(replica, signals, now)

    def _restarted(self) -> None:
        self._server.forget_habits()
        self._identify_at = self._scrape_at = 0.0
        for replica in self._pool.replicas_of(self._server):
            replica.restart(monotonic())
            self._pool.tracker.restarted(replica.name)
            self._pool.notify("restarted", replica.name)
        self._pool.refresh(monotonic())


class GpuWatch:
    """Reads GPU use from DCGM exporters, and matches it to a pool's replicas."""

    def __init__(self, pool: Pool, settings: Dcgm, fetch: Fetch) -> None:
        self._pool = pool
        self._settings = settings
        self._fetch = fetch
        # Exporters are no part of the pool, and must not be sent its key.
        self._outside = PoolSettings.model_construct(name="")
        self._listed = [
            Server(self._outside, Endpoint(url, url.removesuffix("/metrics")))
            for url in settings.urls
        ]
        self._discovered: list[Server] = []

    def set_discovered(self, endpoints: Sequence[Endpoint]) -> None:
        self._discovered = [Server(self._outside, e, discovered=True) for e in endpoints]

    async def run(self) -> None:
        while True:
            nodes = {replica.labels.get("node") for replica in self._pool.replicas}
            nearby = (
                s for s in self._discovered if s.endpoint.labels.get("node") in {*nodes, None}
            )
            pages = await asyncio.gather(*map(self._read, (*self._listed, *nearby)))
            for replica in self._pool.replicas:
                found = (self._usage_of(replica, *page) for page in pages if page)
                replica.gpu_usage = next((usage for usage in found if usage is not None), None)
            await asyncio.sleep(self._settings.interval)

    async def _read(self, exporter: Server) -> tuple[Server, GpuUsage] | None:
        with contextlib.suppress(Unreachable):
            reply = await self._fetch(exporter, "/metrics", _EXPORTER_ANSWER_WITHIN_S)
            return exporter, parse_gpu_usage(reply.body)
        return None

    def _usage_of(self, replica: Replica, exporter: Server, usage: GpuUsage) -> float | None:
        server, discovery = replica.server, self._pool.settings.discovery
        namespace = discovery.kubernetes.namespace if discovery and discovery.kubernetes else None
        for (its_namespace, pod), share in usage.pods.items():
            if pod == server.name and namespace in (None, its_namespace):
                return share
        if usage.pods and server.discovered:  # the node's mean would be that of other pods' GPUs
            return None
        for host in (replica.labels.get("node"), server.origin.host):
            if host in usage.hosts:
                return usage.hosts[host]
        if exporter.origin.host == server.origin.host and len(usage.hosts) == 1 and not usage.pods:
            return next(iter(usage.hosts.values()))
        return None
