"""What routing spares users: the same calls through vllm-router, one gateway and two.

All are on their default settings, and take turns before the same three replicas. The measure is
what an ordinary request's user feels: its whole time, divided by its tokens.
"""

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from random import Random

from benchmarks.processes import HOST, BrokenRun, Processes, report_on
from benchmarks.results import percentile, print_table, progress, target
from benchmarks.routes import ROUTER, Stack
from benchmarks.vllm.engines import start_servers
from benchmarks.vllm.traffic import App, Call, app_calls, arrivals, chat_body
from tailgate.net.client import Client

SCENARIOS = ("healthy", "throttled", "documents")
_REPLICAS = 3
_DURATION_S, _FAULT_S = 120, (20, 100)
_DOCUMENT_TOKENS = 20_000
_MOST_OF_ROUTER = {"healthy": 1.05, "throttled": 0.75, "documents": 0.75}
# Documents that hold nobody up are named as the long prompts that they are.
_CAUSES = {"throttled": {"slow_replica"}, "documents": {"prefill_interference", "long_prompt"}}
_SETTLE_S = 3


@dataclass
class Scenario:
    """Chat throughout, and for a while a replica that is throttled, or long documents."""

    name: str
    seed: int
    calls: list = field(init=False)
    slowdown: float = 1.0

    def __post_init__(self):
        random = Random(self.seed)
        system, message, answer = (random.randint(*r) for r in ((200, 900), (40, 200), (60, 140)))
        chat = App("chat", 1, system, message, answer, follow_ups=0.7, templates=6)
        self.calls = [*app_calls(random, [chat], arrivals(random, 6, 0, _DURATION_S))]
        if self.name == "throttled":
            self.slowdown = round(random.uniform(1.5, 1.8), 2)
        if self.name == "documents":
            self.calls += [
                Call(at_s, "documents", (("user", at_s, _DOCUMENT_TOKENS),), 0, 60, stream=True)
                for at_s in arrivals(random, 1 / 7, *_FAULT_S)
            ]


@dataclass(frozen=True)
class Timed:
    call: Call
    first_s: float
    total_s: float


async def run(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    targets = []
    with Processes() as processes:
        servers = await start_servers(processes, "stock", _REPLICAS)
        for seed in options.seeds:
            for name in options.scenarios:
                targets += await _compare(Scenario(name, seed), servers, options)
    return targets


async def _compare(scenario, servers, options):
    case, rows, targets = f"{scenario.name}, seed {scenario.seed}", [], []
    for gateways in (0, *options.gateways):
        route = f"gateways {gateways}" if gateways else ROUTER
        progress(f"{case}, {route}")
        folder = options.folder.resolve() / f"{scenario.name}-{scenario.seed}-{gateways}"
        folder.mkdir()
        timed = await _play(scenario, servers, gateways, folder)
        chat = [one for one in timed if one.call.app == "chat"]
        token_ms = [1e3 * one.total_s / one.call.answer_tokens for one in chat]
        documents_s = [one.first_s for one in timed if one.call.app == "documents"]
        rows.append(
            [
                route,
                *(percentile(token_ms, percent) for percent in (50, 95, 99)),
                1e3 * percentile([one.first_s for one in chat], 95),
                max(documents_s, default="-"),
                _findings(folder) if gateways else "-",
            ]
        )
        if gateways:
            ratio, most = rows[-1][2] / rows[0][2], _MOST_OF_ROUTER[scenario.name]
            found, right = rows[-1][-1], _CAUSES.get(scenario.name, set())
            named = bool(found) == bool(right) and {*found.split()} <= right
            targets += [
                target(f"{case}, {route}: P95 over {ROUTER}'s", ratio, ratio <= most),
                target(f"{case}, {route}: the report's findings", found or "none", named),
            ]
    print(f"\n{case}" + f", {scenario.slowdown} times slower" * (scenario.slowdown > 1))
    head = ("ms a token: P50", "P95", "P99", "P95 TTFT (ms)", "slowest document (s)", "findings")
    print_table(("", *head), rows)
    return targets


async def _play(scenario, servers, gateways, folder):
    """With no gateways, the calls go through vllm-router."""
    urls = [f"http://{server.name}" for server in servers]
    with Stack(folder) as stack:
        flags = ("--no-access-log", *(f"--upstream={url}" for url in urls))
        started = [await stack.serve(*flags) for _ in range(gateways)]
        fronts = [f"http://{HOST}:{port}" for _, port, _ in started]
        fronts = fronts or [(await stack.route(ROUTER, urls, policy="cache_aware")).url]
        clients, random, salt = [*map(Client, fronts)], Random(scenario.seed), uuid.uuid4().hex
        start = time.monotonic() + _SETTLE_S
        *timed, _ = await asyncio.gather(
            *(_send(random.choice(clients), call, salt, start) for call in scenario.calls),
            _throttle(servers[0], scenario.slowdown, start),
        )
        for program, *_ in started:
            await program.stop()
    return timed


async def _throttle(server, slowdown, start):
    for at_s, factor in zip(_FAULT_S, (slowdown, 1), strict=True):
        await asyncio.sleep(start + at_s - time.monotonic())
        server.set_pace(0, slowdown=factor)


async def _send(client, call, salt, start):
    due = start + call.at_s
    await asyncio.sleep(due - time.monotonic())
    headers = {"content-type": "application/json", "x-tailgate-app": call.app}
    first_s, last = None, b""
    async with client.stream("POST", "/v1/chat/completions", chat_body(call, salt), headers) as got:
        async for piece in got:
            first_s = first_s or time.monotonic() - due
            last = last[-20:] + piece
    if b"[DONE]" not in last:
        raise BrokenRun(f"a call ended with status {got.status} and {last[-200:]!r}")
    return Timed(call, first_s, time.monotonic() - due)


def _findings(folder):
    """All that blame the system or the documents."""
    return " ".join(
        finding["cause"]
        for finding in report_on(folder / "tailgate.db")["findings"]
        if finding["kind"] == "system" or finding["where"].get("app") == "documents"
    )
