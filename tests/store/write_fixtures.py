"""Runs a gateway, and dumps its spool, its PostgreSQL database and the records that it made.

After adding a migration, run `python -m tests.store.write_fixtures`. It never replaces a file.
"""

import json
import re
import sqlite3
import subprocess
import tempfile
from contextlib import chdir, closing
from pathlib import Path
from unittest.mock import patch

import msgspec
import uvloop

from tailgate.record import format_time
from tailgate.store import schema
from tailgate.store.schema import POSTGRES_MIGRATIONS
from tests.real.postgres import Postgres
from tests.support import events
from tests.support.harness import Harness

FOLDER = Path(__file__).parent / "released"
_RULES = "Du prüfst Kreditanträge. Answer from the file alone. " * 40
_HEADERS = {
    "x-tailgate-app": 'Zürich\'s "loans"'.encode(),
    "x-tailgate-user": "ann",
    "x-session-id": "monday",
    "x-tailgate-run": "0012",
    "x-tailgate-class": "batch",
    "x-stainless-retry-count": "1",
}


class Engine:
    """Reports all that a replica can, and fails as a request's ID says."""

    def __init__(self):
        self._scrapes = 0
        self._has_refused = False

    async def answer(self, call):
        name = call.headers["x-request-id"].partition("-")[0]
        if name == "limited" or (name == "retried" and not self._has_refused):
            self._has_refused = True
            await call.reply({}, 429, [("retry-after", 0)])
        elif name == "cut":
            await call.stream(events.token(), 0.01, events.token())
        elif not call.json()["stream"]:
            await call.reply(events.completion())
        else:
            await call.stream(*self._steps(1.3 if name == "everything" else 0.01))

    async def signals(self, call):
        self._scrapes += 1
        page = (
            "vllm:num_requests_running 3\nvllm:num_requests_waiting 3\n"
            'vllm:num_requests_waiting_by_reason{reason="deferred"} 1\n'
            f"vllm:prefix_cache_hits_total {16 * self._scrapes}\n"
            f"vllm:prefix_cache_queries_total {600 * self._scrapes}\n"
            f"vllm:kv_cache_usage_perc {1 / 3}\nvllm:num_preemptions_total {self._scrapes}\n"
            'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="node-1"} 87\n'
        )
        await call.reply(page.encode())

    def _steps(self, silence_s):
        counts = {
            "prompt_tokens": 600,
            "completion_tokens": 4,
            "prompt_tokens_details": {"cached_tokens": 16, "cache_write_tokens": 576},
            "completion_tokens_details": {"reasoning_tokens": 1},
        }
        times = {"queue_time_ms": 0.25, "time_to_first_token_ms": 1.5}
        usage = events.sse({"id": "chatcmpl-1", "choices": [], "usage": counts, "metrics": times})
        tokens = (events.token(), silence_s, events.token(), 0.01, events.token())
        thought = events.chunk(reasoning_content="hm")
        return (0.01, thought, 0.01, *tokens, events.chunk("stop"), usage, events.DONE)


async def _run_gateway(harness, url):
    engine = Engine()
    upstreams = [await harness.upstream(engine.answer, engine="vllm") for _ in range(2)]
    for upstream in upstreams:
        upstream.pages |= {"/metrics": engine.signals, "/version": {"version": "0.32.0"}}
    labels = {"node": "node-1", "zone": "zürich-a"}
    replicas = [{"url": u.url, "name": f"r{n}", "labels": labels} for n, u in enumerate(upstreams)]
    dcgm = {"urls": [upstreams[0].url]}
    gateway = await harness.gateway(
        *replicas,
        pool={"routing": {"max_concurrency": 8}, "dcgm": dcgm},
        records={"url": url, "spool": str(harness.folder / "spool.db")},
        timeouts={"stall": 1},
        prices={"*": {"input": 0.3, "cached": 0.07, "output": 1.1}},
    )
    await gateway.until_replicas("gpu_usage", {"r0": 0.87, "r1": 0.87})
    for day, name in enumerate(("first", "everything", "retried", "limited", "cut", "unstreamed")):
        system = {"role": "system", "content": f"{_RULES[:900]} Day {day}. {_RULES}"}
        messages = [system, {"role": "user", "content": "hello"}]
        switches = {"max_tokens": 2**40, "reasoning_effort": "low"}
        body = events.chat_body(name != "unstreamed", messages=messages, **switches)
        await gateway.send(body, headers=_HEADERS | {"x-request-id": name})
    await gateway.send(path="/sleep", headers={"x-request-id": "refused"})
    gateway.config.write_text("")
    gateway.wiring.reload()
    return gateway


def _sqlite_dump(path):
    with closing(sqlite3.connect(path)) as db:
        pragmas = ("journal_mode", "application_id", "user_version")
        lines = [f"PRAGMA {n} = {db.execute(f'PRAGMA {n}').fetchone()[0]};" for n in pragmas]
        return "\n".join([*lines, *db.iterdump(), ""])


def _postgres_dump(postgres, url):
    command = [postgres._programs / "pg_dump", "--inserts", "--no-owner", url]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.*|)\n", "", dump)


async def main():
    folder = FOLDER / f"sqlite_{len(schema.SQLITE_MIGRATIONS)}_postgres_{len(POSTGRES_MIGRATIONS)}"
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres:
        url = postgres.new_database()
        with chdir(scratch), patch("socket.gethostname", return_value="gateway-0"):
            async with Harness(Path()) as harness:
                gateway = await _run_gateway(harness, url)
        (folder / "sqlite.sql").write_text(_sqlite_dump(Path(scratch, "spool.db")))
        (folder / "postgres.sql").write_text(_postgres_dump(postgres, url))
    made = {
        "records": [record.to_json() for record in gateway.records],
        "events": [msgspec.structs.asdict(e) | {"at": format_time(e.at)} for e in gateway.events],
    }
    for name, items in made.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in items))


if __name__ == "__main__":
    uvloop.run(main())
