"""The faults. Each lasts until it is seen to bite, and returns how many requests it hit."""

import asyncio
import itertools
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import comes_true
from benchmarks.soak.stage import FAILING, count_in_file

# The faults of one lane follow each other, and the lanes run side by side.
LANES = (
    ("replica_crash", "replica_reset", "replica_stopped", "engine_frozen"),
    ("collector_down", "collector_hangs"),
    ("postgres_crash", "postgres_hangs", "disk_full"),
    ("replica_comes_and_goes", "bad_settings", "sighup"),
)
OVERFLOW = "disk_full_until_records_drop"
_TRIES = 3
_OUTAGE_S = 1.5


@dataclass
class Fault:
    name: str
    began: float  # Unix time
    ended: float = 0.0
    replica: str | None = None
    hit: int = 0

    def explains(self, seen):
        met = seen.began <= self.ended and seen.ended >= self.began
        return met and self.replica is not None and seen.replica == self.replica


class Faults:
    def __init__(self, stage, gateway, records, traffic):
        self._stage, self._gateway, self._records, self._traffic = stage, gateway, records, traffic
        self._chances = [random.Random(f"{stage.seed}/{lane}") for lane in LANES]
        self._guests = itertools.count()
        self.done = []

    async def keep_coming(self, is_enough, overflow):
        """Every fault at least once, in seeded order, and then more until `is_enough()`."""

        async def run(lane, chance):
            if overflow and "disk_full" in lane:
                await self._inflict(OVERFLOW)
            for turn in itertools.count():
                for name in chance.sample(lane, len(lane)):
                    if turn and is_enough():
                        return
                    await asyncio.sleep(chance.uniform(0, 4 if turn else 0.3))
                    await self._inflict(name)

        await asyncio.gather(*map(run, LANES, self._chances))

    async def _inflict(self, name):
        for _ in range(_TRIES):
            fault = Fault(name, time.time())
            fault.hit = await getattr(self, f"_{name}")(fault)
            fault.ended = time.time()
            self.done.append(fault)
            if fault.hit:
                return

    def _ended_since(self, moment):
        latest = reversed(self._traffic.seen)
        return list(itertools.takewhile(lambda seen: seen.ended >= moment, latest))

    async def _replica_fault(self, fault, begin, undo=None):
        def victim():
            return self._traffic.replica_in_mid_stream(FAILING)

        def harmed():
            ended = self._ended_since(fault.began)
            here = (seen for seen in ended if seen.replica == name and seen.kind.sees == "whole")
            return sum(seen.saw != "whole" for seen in here)

        async def serves_again():
            return (await self._gateway.states())[name] == "healthy"

        if not (name := await comes_true(victim)):
            return 0
        replica, fault.replica, fault.began = self._stage.replicas[name], name, time.time()
        replica.process.send_signal(begin)
        await comes_true(harmed, 6)
        if begin == signal.SIGKILL:
            replica.kill()
            replica.launch()
            await self._stage.wait_for(name)
        elif undo:
            replica.process.send_signal(undo)
        await asyncio.sleep(0.5)  # for a verdict on it that was under way
        return harmed() if await comes_true(serves_again) else 0

    async def _replica_crash(self, fault):
        return await self._replica_fault(fault, signal.SIGKILL)

    async def _replica_reset(self, fault):
        return await self._replica_fault(fault, signal.SIGUSR2)

    async def _replica_stopped(self, fault):
        return await self._replica_fault(fault, signal.SIGSTOP, signal.SIGCONT)

    async def _engine_frozen(self, fault):
        return await self._replica_fault(fault, signal.SIGUSR1, signal.SIGUSR1)

    async def _rise(self, metric, act, **labels):
        """By how much the metric has grown, once it does after `act()`."""
        before = await self._gateway.metric(metric, **labels)
        act()

        async def growth():
            await asyncio.sleep(0.4)
            return await self._gateway.metric(metric, **labels) - before

        return await comes_true(growth) or 0

    async def _collector_down(self, _):
        collector = self._stage.collector
        lost = await self._rise("tailgate_dropped_total", collector.stop, kind="spans")
        await collector.start()
        return lost

    async def _collector_hangs(self, _):
        collector = self._stage.collector
        lost = await self._rise("tailgate_dropped_total", collector.hang, kind="spans")
        collector.hangs = False
        return lost

    async def _backlog(self):
        return await self._gateway.metric("tailgate_spool_backlog_records")

    async def _held_back(self):
        """The growth of the spool's backlog while PostgreSQL is away."""
        before = await self._backlog()
        await asyncio.sleep(_OUTAGE_S)
        return max(0, await self._backlog() - before)

    async def _postgres_crash(self, _):
        await asyncio.to_thread(self._stage.postgres.stop)
        held = await self._held_back()
        await asyncio.to_thread(self._stage.postgres.start)
        return held

    async def _postgres_hangs(self, _):
        with self._stage.postgres.frozen():
            return await self._held_back()

    async def _with_full_disk(self, until):
        await asyncio.to_thread(self._stage.disk.fill)
        try:
            return await until()
        finally:
            await asyncio.to_thread(self._stage.disk.free)

    async def _disk_full(self, _):
        spool = Path(self._records["spool"])

        async def unwritten():
            before, since = count_in_file(spool), time.time()
            await asyncio.sleep(1)
            stuck = count_in_file(spool) == before and "disk is full" in self._gateway.log
            return stuck and len(self._ended_since(since))

        return await self._with_full_disk(lambda: comes_true(unwritten)) or 0

    async def _disk_full_until_records_drop(self, _):
        async def dropped():
            await asyncio.sleep(2)
            return await self._gateway.metric("tailgate_dropped_total", kind="records")

        async def overflow():
            before = await dropped()

            async def many():
                return (count := await dropped() - before) > 2000 and count

            return await comes_true(many, 600)

        return await self._with_full_disk(overflow) or 0

    async def _reload(self, act, kind="settings_reloaded"):
        """The requests that ended while the gateway took, or refused, new settings."""
        since = time.time()
        taken = await self._rise("tailgate_fleet_events_total", act, kind=kind)
        return taken and len(self._ended_since(since))

    def _write_settings(self, guest=None):
        self._gateway.configure(self._stage.settings(self._records, guest))

    async def _replica_comes_and_goes(self, fault):
        guest = f"guest-{next(self._guests)}"

        def served():
            return sum(seen.replica == guest for seen in self._ended_since(fault.began))

        async def has_left():
            return guest not in await self._gateway.states()

        await self._reload(lambda: self._write_settings(guest))
        await comes_true(served)
        await self._reload(self._write_settings)
        return served() if await comes_true(has_left) else 0

    async def _bad_settings(self, _):
        def spoil():
            self._gateway.configure({"pools": "none", "time_outs": 1})

        hit = await self._reload(spoil, "settings_rejected")
        return hit if await self._reload(self._write_settings) else 0

    async def _sighup(self, _):
        return await self._reload(lambda: self._gateway.program.process.send_signal(signal.SIGHUP))
