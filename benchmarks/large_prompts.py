"""The longest that one large prompt keeps the gateway's loop from its streams, by shape and size.

The gateway runs in this process. The client and the replica run in another. Times are the loop
thread's CPU time, so a busy machine changes them little. Exits 1 if a 4 MB prompt takes a turn of
10 ms or more.
"""

import argparse
import asyncio
import gc
import http.client
import json
import multiprocessing
import socket
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from tailgate.config import Sources
from tailgate.runtime.wiring import Wiring

TARGET_MS, TARGET_MB = 10, 4
PROSE = 'He said, "the loan is due", and left.\nShe did not {yet} agree. '
TOOL = {"type": "function", "function": {"name": "f", "description": PROSE * 4, "parameters": {}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 60_000}}
ANSWER = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}"


def repeated(item, size):
    one = json.dumps(item)
    return "[" + ",".join([one] * (size // (len(one) + 1))) + "]"


def said(content):
    return f'"messages":[{{"role":"user","content":{content}}}]'


def text(unit, size, escaped=True):
    one = json.dumps(unit, ensure_ascii=escaped)[1:-1]
    return f'"{one * (size // len(one.encode()))}"'


def turns(content, size):
    return '"messages":' + repeated({"role": "user", "content": content}, size)


def keys(size):
    return ",".join(f'"{number:07x}":0' for number in range(size // 12))


SHAPES = {
    "one message": lambda size: said(text(PROSE, size)),
    "messages of 1 kB": lambda size: turns(PROSE * 16, size),
    "messages of 900 kB": lambda size: turns(PROSE * 13_500, size),
    "tiny messages": lambda size: turns("hi", size),
    "tools": lambda size: said('"hi"') + ',"tools":' + repeated(TOOL, size),
    "base64 images": lambda size: turns([IMAGE], size),
    "non-ASCII": lambda size: said(text("贷款到期了。", size, escaped=False)),
    "non-ASCII, escaped": lambda size: turns("贷款到期了。" * 25_000, size),
    "deep nesting": lambda size: said("[" * (size // 2) + "]" * (size // 2)),
    "tiny blocks": lambda size: turns([[{}] * 250] * 250, size),
    "tiny keys": keys,
    "tiny keys in a message": lambda size: said("{" + keys(size) + "}"),
}


def send(url, shape, size):
    body = f'{{"model":"m","stream":true,{SHAPES[shape](size - 100)}}}'.encode()
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", "/v1/chat/completions", body)
    return connection.getresponse().status


def start_replica():
    """It reads a request, and answers `{}`."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        while True:
            with listener.accept()[0] as client, client.makefile("rb") as request:
                request.readline()
                left = int(http.client.parse_headers(request).get("content-length", 0))
                while left and (piece := request.read(min(left, 1 << 20))):
                    left -= len(piece)
                client.sendall(ANSWER)

    threading.Thread(target=serve, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def longest_and_total_ms(sent):
    """A task that is always ready runs once in each turn of the loop."""
    turns_s, before = [0.0], time.thread_time()
    while not sent.done():
        await asyncio.sleep(0)
        now = time.thread_time()
        if now - before > 50e-6:  # else the turn was only this task's
            turns_s.append(now - before)
        before = now
    assert sent.result() == 200
    return max(turns_s) * 1e3, sum(turns_s) * 1e3


async def measure(others, folder, sizes_mb, runs):
    pool = {"replicas": [others.submit(start_replica).result()], "inject_usage": "on"}
    settings = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0", "access_log": False}
    settings |= {"records": {"url": str(folder / "t.db")}, "pools": [pool]}
    (folder / "t.yaml").write_text(json.dumps(settings))
    wiring = Wiring(Sources(folder / "t.yaml", environ={}))
    await wiring.gateway.start()
    gc.freeze()
    missed = []
    print(f"{'ms: longest turn, all turns':28}" + "".join(f"{mb:>13g} MB" for mb in sizes_mb))
    for shape in SHAPES:
        line = f"{shape:28}"
        for mb in sizes_mb:
            work = (send, wiring.gateway.data.url, shape, int(mb * 1e6))
            timed = [await longest_and_total_ms(others.submit(*work)) for _ in range(runs)]
            longest, total = map(statistics.median, zip(*timed, strict=True))
            line += f"{longest:9.1f}{total:7.0f}"
            missed += [shape] * (mb == TARGET_MB and longest >= TARGET_MS)
        print(line, flush=True)
    await wiring.gateway.drain()
    wiring.outputs.flush_and_close()
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, nargs="+", default=[0.12, TARGET_MB, 16, 64])
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    others = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with others, tempfile.TemporaryDirectory() as folder:
        missed = uvloop.run(measure(others, Path(folder), given.mb, given.runs))
    for shape in missed:
        print(f"MISSED {shape}: a turn of {TARGET_MS} ms or more at {TARGET_MB} MB")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
