"""What tailgate costs, beside other proxies and a direct connection.

Each load gets fresh processes and a warm-up. The routes take turns, and a figure is the median of
the runs. A load yields (measure, route, value) for one run.

Over TLS, the replicas serve it and each proxy verifies them. vllm-router can't serve TLS itself, so
clients use plain HTTP, but for those of a second tailgate that stands beside the others.
"""

import asyncio
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks.processes import BrokenRun, fetch
from benchmarks.results import figure, print_table, progress, target
from benchmarks.routes import DIRECT, LITELLM, PEERS, ROUTER, SERVING_TLS, TAILGATE, Stack
from benchmarks.streams import ANTHROPIC, CHAT, RESPONSES, TOOLS

PLAIN, TLS = "plain", "tls"
STREAMS, STREAM_TOKENS = 100, 200
SHORT_CLIENTS, SHORT_EACH = 10, 200
QUIET_REQUESTS = 60
OPEN_STREAMS, OPEN_TOKENS = 2000, 8
# One core doesn't carry LiteLLM through the whole of a load.
LITELLM_STREAMS, LITELLM_SHORT_EACH = 10, 10
LABELS = {
    "cpu_us_per_token": f"CPU per token at {STREAMS} streams (µs)",
    "cpu_us_per_tools_token": "CPU per token of a tool call (µs)",
    "cpu_us_per_responses_token": "CPU per token of the Responses API (µs)",
    "cpu_us_per_anthropic_token": "CPU per token of Anthropic's API (µs)",
    "cpu_us_per_request": "CPU per one-token request (µs)",
    "added_ttft_ms": "Added TTFT when quiet (ms)",
    "resident_mb": f"Resident at {OPEN_STREAMS:,} open streams (MB)",
}
_TOKEN_MEASURES = [key for key in LABELS if key.endswith("_token")]
LABELS |= {f"{key}_{TLS}": label.replace(" (", ", over TLS (") for key, label in LABELS.items()}
MOST_TIMES_ROUTER = {
    **dict.fromkeys(_TOKEN_MEASURES, 1.3),
    **{f"{key}_{TLS}": 1.5 for key in _TOKEN_MEASURES},
    "cpu_us_per_token": 1.0,
    "cpu_us_per_request": 3,
    f"cpu_us_per_request_{TLS}": 3,
}
LEAST_TIMES_CHEAPER_THAN_LITELLM = 10
UNDER = {"added_ttft_ms": 2, "resident_mb": 200}
_WARM_UP_CLIENTS = 50
_RUN_WITHIN_S = 240
_CONNECT_EVERY_S = 0.001  # all at once would overflow a proxy's queue of new connections
_SCRAPE_EVERY_S = 1
_AS_PROMETHEUS = {
    "accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "accept-encoding": "gzip",
}


async def drive(route, clients, requests_each, tokens, kind=CHAT):
    """The checked replies, and the proxy's CPU time in microseconds."""

    async def one_after_another(number):
        await asyncio.sleep(number * _CONNECT_EVERY_S)
        return [await route.stream(tokens, kind=kind) for _ in range(requests_each)]

    def spent_s():
        return route.proxy.cpu_s() if route.proxy else 0

    before_s = spent_s()
    batches = await asyncio.gather(*map(one_after_another, range(clients)))
    replies = [reply for batch in batches for reply in batch]
    try:
        await route.settle()
        return replies, (spent_s() - before_s) * 1e6
    finally:  # a bad reply says more than the record that it left
        for reply in replies:
            reply.verify()


def _proxied(routes):
    return [route for route in routes if route.proxy]


async def busy_streams(routes, kind=CHAT):
    measure = "cpu_us_per_token" if kind == CHAT else f"cpu_us_per_{kind}_token"
    for route in _proxied(routes):
        streams = LITELLM_STREAMS if route.name == LITELLM else STREAMS
        _, cpu_us = await drive(route, streams, 1, STREAM_TOKENS, kind)
        yield measure, route, cpu_us / (streams * STREAM_TOKENS)


async def short_requests(routes):
    for route in _proxied(routes):
        each = LITELLM_SHORT_EACH if route.name == LITELLM else SHORT_EACH
        replies, cpu_us = await drive(route, SHORT_CLIENTS, each, tokens=1)
        yield "cpu_us_per_request", route, cpu_us / len(replies)


async def quiet_requests(routes):
    """One request at a time, taking turns, so that all routes meet the same noise."""
    ttft_ms = defaultdict(list)
    for route in routes * QUIET_REQUESTS:
        await asyncio.sleep(0.01)  # until the last request's work is done
        (reply := await route.stream(tokens=2)).verify()
        ttft_ms[route.name].append(reply.ttft_ms)
    for route in _proxied(routes):
        await route.settle()
        yield "added_ttft_ms", route, median(ttft_ms[route.name]) - median(ttft_ms[DIRECT])


async def open_streams(routes):
    for route in (route for route in _proxied(routes) if route.name != LITELLM):
        load, peak_mb = asyncio.create_task(drive(route, OPEN_STREAMS, 1, OPEN_TOKENS)), 0
        while not load.done():
            await asyncio.wait([load], timeout=0.1)
            peak_mb = max(peak_mb, route.proxy.resident_mb())
        replies, _ = load.result()
        if max(r.read_at[0] for r in replies) > min(r.ended_at for r in replies):
            raise BrokenRun(f"{route.name} never had all {OPEN_STREAMS} streams open at once")
        yield "resident_mb", route, peak_mb


# Each load, and the milliseconds that its replicas take for a token.
LOADS = {
    "streams": (busy_streams, 25),
    **{kind: (partial(busy_streams, kind=kind), 25) for kind in (TOOLS, RESPONSES, ANTHROPIC)},
    "short": (short_requests, 5),
    "quiet": (quiet_requests, 5),
    "memory": (open_streams, 1000),
}


def add_arguments(parser):
    parser.add_argument("--runs", type=int, default=7, help="of each load (default: 7)")
    parser.add_argument("--only", choices=LOADS, nargs="+", default=LOADS)
    parser.add_argument("--over", choices=(PLAIN, TLS), nargs="+", default=(PLAIN, TLS))
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=PEERS)


async def run(options):
    names = [DIRECT, *options.peers, TAILGATE]
    values = defaultdict(lambda: defaultdict(list))
    for over in sorted(options.over):
        if over == TLS:
            names.append(SERVING_TLS)
        for load in options.only:
            async for key, route, value in _measure(load, over, names, options.runs):
                values[key if over == PLAIN else f"{key}_{TLS}"][route.name].append(value)
    rows = [[LABELS[key], *(_spread(by[name]) for name in names[1:])] for key, by in values.items()]
    print_table(["Median (range)", *names[1:]], rows)
    return list(judge(values).values())


async def _measure(load, over, names, runs):
    scenario, token_ms = LOADS[load]
    with Stack() as stack:
        urls = await stack.replay(token_ms, token_ms, tls=over == TLS)
        routes = [await stack.route(name, urls) for name in names]
        scraping = asyncio.create_task(_keep_scraping(routes))
        stack.callback(scraping.cancel)
        for route in routes:
            await asyncio.wait_for(drive(route, _WARM_UP_CLIENTS, 1, tokens=1), _RUN_WITHIN_S)
        for number in range(runs):
            progress(f"{load}, {over}: run {number + 1} of {runs}")
            async with asyncio.timeout(_RUN_WITHIN_S):
                measured = [each async for each in scenario(routes)]
            if scraping.done():
                raise scraping.exception()
            for each in measured:
                yield each
            routes = routes[1:] + routes[:1]  # so that none always goes first


async def _keep_scraping(routes):
    while True:
        await asyncio.sleep(_SCRAPE_EVERY_S)
        for route in routes:
            if route.metrics_port:
                await fetch(route.metrics_port, "/metrics", headers=_AS_PROMETHEUS)


def _spread(runs):
    return f"{figure(median(runs))} ({figure(min(runs))} to {figure(max(runs))})" if runs else ""


def judge(values):
    """The targets whose routes were measured. `values` has every run's, by measure and route."""
    targets = {}
    for key, by_route in values.items():
        medians = {name: median(runs) for name, runs in by_route.items() if runs}
        ours, label = medians[TAILGATE], LABELS[key]
        if limit := UNDER.get(key):
            targets[key] = target(f"{label}, under {limit}", ours, ours < limit)
        if (most := MOST_TIMES_ROUTER.get(key)) and ROUTER in medians:
            ratio = ours / medians[ROUTER]
            targets[key] = target(f"{label}, at most {most}x {ROUTER}'s", ratio, ratio <= most)
        if most and LITELLM in medians:
            ratio, least = medians[LITELLM] / ours, LEAST_TIMES_CHEAPER_THAN_LITELLM
            goal = f"{label}, at least {least}x below LiteLLM's"
            targets[f"{key}_{LITELLM}"] = target(goal, ratio, ratio >= least)
    return targets
