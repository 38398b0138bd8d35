"""Watching one server: its /health, what it is, and its signals."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from time import monotonic

from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch, Unreachable, identify, read_details, read_models
from tailgate.fleet.ranks import RankWatch
from tailgate.fleet.replica import counters_reset
from tailgate.fleet.server import ENGINES, Server
from tailgate.fleet.signals import Scrape, parse_signals
from tailgate.fleet.tasks import pause

HEALTH_EVERY_S = 1.0
SCRAPE_EVERY_S = 1.0
_LLAMACPP_SCRAPE_EVERY_S = 2.5  # any faster and it stops noticing clients that have left
_IDENTIFY_EVERY_S = 30.0
_IDENTIFY_OPAQUE_EVERY_S = 300.0
_ENGINES_WITH_ADAPTERS = ("vllm", "sglang")  # which come and go, so their lists are read each time
_ANSWER_WITHIN_S = 3.0
_SCRAPE_WITHIN_S = 10.0  # llama.cpp answers only between batches
_MISSES_TO_GO_DOWN = 2
_SGLANG_HEALTH_WITHIN_S = 25.0  # it waits up to 20 s for a token


class Monitor:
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
        server = self._server
        if server.is_opaque or (monotonic() < self._health_at and not server.down):
            return None
        if server.engine == "sglang":
            status = await self._sglang_health(timeout_s)
        else:
            status = (await self._fetch(server, "/health", timeout_s)).status
        self._has_had_health |= status != 404
        if not self._has_had_health:  # no use filling its log with 404s
            self._health_at = monotonic() + _IDENTIFY_EVERY_S
        return f"status_{status}" if status >= 500 and status != 501 else None

    async def _sglang_health(self, timeout_s: float) -> int:
        """Its /health generates a token, and so waits behind a long prompt. Its /ready doesn't."""
        server = self._server
        if self._has_ready_route:
            status = (await self._fetch(server, "/ready", timeout_s)).status
            self._has_ready_route = status in (200, 503)
            # Only a /health that passes takes back the 503 that one that failed has left there.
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
        """Before it is let back in, or traffic would reach it ahead of its warm-up."""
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
        is_new = started and started_before and abs(started - started_before) > 0.001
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
