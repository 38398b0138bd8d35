"""The soak proper: one gateway from start to exit, and all that was observed of it."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass

from benchmarks.soak import stores
from benchmarks.soak.answers import Seen
from benchmarks.soak.faults import Fault, Faults
from benchmarks.soak.plans import DECK_SIZE
from benchmarks.soak.processes import comes_true
from benchmarks.soak.resources import Held, held_at_rest
from benchmarks.soak.traffic import Traffic

# The largest of the gateway's bounded caches is full after 50,000 requests.
CACHES_FULL_AFTER = 60_000


@dataclass
class Observed:
    seen: list[Seen]
    faults: list[Fault]
    spool: list[stores.Row]
    postgres: list[stores.Row]
    spans: Counter
    access_log: Counter
    dropped: dict[str, int]
    before: Held  # before any fault
    warm: Held | None  # at half time, in a run long enough to fill the caches by then
    after: Held
    log: str
    exit_code: int | None


def is_owed_a_record(seen):
    return seen.kind.client != "leaves_in_head"


async def soak(stage, requests, rate, say):
    spool, url = stage.disk.folder / "spool.db", stage.postgres.new_database()
    records = {"url": url, "spool": str(spool)}
    gateway = stage.gateway("gateway", records, stage.collector.env)
    await gateway.start()
    traffic = Traffic(gateway.data_port, stage.seed, rate)
    faults = Faults(stage, gateway, records, traffic)
    is_long = requests >= 2 * CACHES_FULL_AFTER

    async def dropped():
        samples = await gateway.samples("tailgate_dropped_total")
        return {sample.labels["kind"]: int(sample.value) for sample in samples}

    async def is_all_delivered():
        owed, lost = sum(map(is_owed_a_record, traffic.seen)), await dropped()
        return (
            stores.count_in_file(spool) + lost["records"] >= owed
            and stage.collector.traces.total() + lost["spans"] >= owed
            and await gateway.metric("tailgate_spool_backlog_records") == 0
        )

    def say_progress():
        say(f"{traffic.sent:,} requests, {len(faults.done)} faults")

    async def rest(baseline):
        await comes_true(is_all_delivered)
        say_progress()
        return await held_at_rest(gateway, traffic.sent, baseline)

    async def stretch(until):
        coming = faults.keep_coming(lambda: traffic.sent >= until, overflow=is_long)
        async with asyncio.TaskGroup() as group:
            inflicting = group.create_task(coming)
            group.create_task(traffic.flow(inflicting.done))
            while (await asyncio.wait([inflicting], timeout=60))[1]:
                say_progress()
        return await rest(before)

    await traffic.flow(lambda: traffic.sent >= DECK_SIZE)
    before = await rest(None)
    warm = await stretch(requests // 2) if is_long else None
    after = await stretch(requests)
    lost, exit_code = await dropped(), await gateway.terminate()
    with gateway.output.open() as lines:
        access_log = Counter(json.loads(line)["request_id"] for line in lines)
    return Observed(
        seen=traffic.seen,
        faults=faults.done,
        spool=stores.rows_in_file(spool),
        postgres=stores.rows_in_postgres(url),
        spans=stage.collector.traces,
        access_log=access_log,
        dropped=lost,
        before=before,
        warm=warm,
        after=after,
        log=gateway.log,
        exit_code=exit_code,
    )
