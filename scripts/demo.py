"""One streamed request through the gateway to a simulated engine, and what was measured."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

TAILGATE = (sys.executable, "-m", "tailgate")
HISTOGRAM = "gen_ai_server_time_to_first_token_seconds"
# The user's own settings must not send the demo's traffic, records or spans elsewhere.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("TAILGATE_", "OTEL_")) and not name.lower().endswith("_proxy")
}


def step(title):
    print(f"\n== {title}", flush=True)


def wait_for(check, what):
    deadline = time.monotonic() + 60
    while not (result := check()):
        if time.monotonic() > deadline:
            sys.exit(f"demo: gave up waiting for {what}")
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def running(folder, command, announcement):
    """Run a tailgate command, and yield the addresses that it announces."""
    print(f"$ tailgate {command}", flush=True)
    arguments = command.split()
    log = folder / f"{arguments[0]}.log"
    with log.open("w") as out:
        process = subprocess.Popen(
            [*TAILGATE, *arguments], cwd=folder, env=ENVIRONMENT, stdout=out, stderr=out
        )

    def announced():
        if process.poll() is not None:
            sys.exit(f"demo: tailgate {arguments[0]} stopped:\n{log.read_text()}")
        return re.search(announcement, log.read_text())

    try:
        yield wait_for(announced, f"tailgate {arguments[0]}").groups()
    finally:
        process.kill()  # its store is about to be deleted, so there is nothing to flush
        process.wait()


def stream_answer(http, url):
    request = {
        "model": "sim",
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "stream": True,
        "min_tokens": 24,
        "max_tokens": 24,
    }
    with http.stream("POST", f"{url}/v1/chat/completions", json=request) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                delta = json.loads(line.removeprefix("data: "))["choices"][0]["delta"]
                print(delta.get("content", ""), end="", flush=True)
    print()
    return response.headers["x-request-id"]


def show_histogram(metrics):
    lines = [line for line in metrics.splitlines() if line.startswith(HISTOGRAM)]
    buckets = [line for line in lines if "_bucket{" in line]
    first = next(index for index, line in enumerate(buckets) if float(line.split()[-1]))
    around = buckets[max(0, first - 1) : first + 2]
    totals = [line for line in lines if line not in buckets]
    print("...", *around, "...", *totals, sep="\n")


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tailgate-demo-")))
        http = stack.enter_context(httpx2.Client(timeout=60, trust_env=False))

        step("Start a simulated vLLM replica, and the gateway in front of it")
        simulate = "simulate --port 0 --ttft-ms 65 --tpot-ms 60"
        (engine,) = stack.enter_context(running(folder, simulate, r"serves sim at (\S+)\n"))
        serve = f"serve --upstream {engine} --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0"
        listening = r"listening on (\S+), admin on (\S+)\n"
        gateway, admin = stack.enter_context(running(folder, serve, listening))

        step(
            "Stream an answer through it (the simulator's words are filler; its pace is the point)"
        )
        print(f"POST {gateway}/v1/chat/completions")
        request_id = stream_answer(http, gateway)

        step("Ask where that request's time went")
        wait_for(lambda: http.get(f"{admin}/requests/{request_id}").is_success, "the record")
        print(f"$ tailgate explain {request_id}", flush=True)
        subprocess.run([*TAILGATE, "explain", request_id], cwd=folder, env=ENVIRONMENT, check=True)

        step("Find it in the replica's histogram of time to first token")
        print(f"GET {admin}/metrics")
        show_histogram(http.get(f"{admin}/metrics").text)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
