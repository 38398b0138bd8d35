"""The gateway's peak memory with its default limits all in use. Exits 1 past the chart's 1 GiB.

Needs Linux, and a hard limit of 20,000 open files.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import sys
import tempfile
from pathlib import Path

import uvloop

from tailgate.config import Limits
from tailgate.net.limits import MOST_HELD_BYTES
from tests.support.bare import Bare, get
from tests.support.events import CHAT, chat_body, token
from tests.support.harness import Harness, write_settings
from tests.support.tls import Authority

CHART_MB = 2**30 / 1e6
HEADS, BODIES = MOST_HELD_BYTES // 250_000, 200


def post(padding):
    body = json.dumps(chat_body(messages=[{"role": "user", "content": "x" * padding}])).encode()
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)


async def replica(call):
    """A large request gets no answer, so its body stays held."""
    is_large, call.body = len(call.body) > 1_000_000, b""
    if not is_large:
        await call.stream(token(), end=False)
    await call.hang()


async def measure(folder, secure, streams, body_bytes, prompt_bytes):
    async with Harness(folder) as harness:
        authority = Authority(folder)
        tls = {"cert": authority.cert, "key": authority.key} if secure else None
        upstream = await harness.upstream(replica)
        config = write_settings(folder, [upstream], {"inject_usage": "on"}, tls=tls)
        gateway = await harness.process("--config", config)
        client_tls = authority.client() if secure else None

        async def connect(sent):
            client = await Bare.open(harness, gateway.url, sent, client_tls)
            with contextlib.suppress(ConnectionError):
                await client.writer.drain()
            return client

        def report(after):
            print(
                f"{after:44}{gateway.resident_mb:6.0f}{gateway.peak_resident_mb:6.0f}", flush=True
            )

        print(f"{'MB resident':44}{'now':>6}{'peak':>6}")
        report("idle")
        small, large = post(prompt_bytes), post(body_bytes - 1000)
        for _ in range(streams):
            assert await (await connect(small)).status() == 200
        report(f"{streams:,} open streams")
        for _ in range(HEADS):
            await connect(get("/", "a: " + "b" * 249_000)[:-4])
        report("and unfinished heads, to their total")
        for _ in range(Limits().buffered // body_bytes + 2):
            await connect(large)
        seen = None
        while seen != (seen := len(upstream.calls)):
            await asyncio.sleep(5)
        report(f"and {len(upstream.calls) - streams} bodies of {body_bytes >> 20} MiB, held")
        return gateway.peak_resident_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tls", action="store_true", help="on the data port")
    parser.add_argument("--streams", type=int, default=Limits().connections - HEADS - BODIES)
    parser.add_argument("--body-mib", type=int, default=Limits().body >> 20)
    parser.add_argument("--prompt-bytes", type=int, default=4000, help="of each stream")
    given = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        sizes = (given.streams, given.body_mib << 20, given.prompt_bytes)
        peak_mb = uvloop.run(measure(Path(folder), given.tls, *sizes))
    return 1 if peak_mb > CHART_MB else 0


if __name__ == "__main__":
    sys.exit(main())
