"""One run on real parts, which all tests of the alerts' way and of the dashboards share.

Two gateways serve two pools, and an app changes its prompt's prefix. Meanwhile `tailgate watch`
reads a store in which a replica is slow. The rules are the committed ones. Those that take hours
have every duration divided by `SPEED`.
"""

import asyncio
import itertools
import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import yaml

from monitoring.cache_alerts import BUSY, REQUESTS, USUAL
from tailgate.store.records import RecordStore
from tests.deploy.containers import Container, image_env
from tests.monitoring.dashboards import BOARDS, filled, panels
from tests.monitoring.scenarios import GROUPS
from tests.monitoring.slow_replica import healthy_then_a_slow_replica
from tests.real.prometheus import alertmanager, prometheus_scraping
from tests.support.events import chat_body
from tests.support.harness import Harness
from tests.support.waiting import free_port

SPEED = 60
SCALED_BUSY = 5  # requests in a window. A crowded machine can't send the real number in time.
MOST_IN_FLIGHT = 9  # More would pile up on a crowded machine, until scrapes time out.
TOKENS = 4
STOCK = {"per_request_metrics": False, "prompt_tokens_details": False, "request_id_headers": False}
APPS = {"support-bot": "m", "search": "m", "mailer": "s"}  # and their models
EVERYTHING = {"pool": ".*", "model": ".*", "replica": ".*", "template": ".*"}
CHOICES = {
    "all": EVERYTHING,
    "one": {"pool": "flagged", "model": "m", "replica": "slow", "template": "support-bot"},
    "stock": EVERYTHING | {"pool": "stock", "model": "s"},
}
PUBLIC_URL = "https://tailgate.example.com"
_UNIT_S = {"m": 60, "h": 3600, "d": 86400}


def scaled(text):
    def shorter(duration):
        return f"{int(duration[1]) * _UNIT_S[duration[2]] * 1000 // SPEED}ms"

    text = text.replace(f"{REQUESTS} >= {BUSY}", f"{REQUESTS} >= {SCALED_BUSY}")
    return re.sub(r"(?:^|(?<=\[)|(?<=offset ))(\d+)([mhd])\b", shorter, text)


def scaled_rules():
    def shorter(entry):
        return entry | {
            key: scaled(entry[key]) for key in entry.keys() & {"expr", "for", "interval"}
        }

    incidents, *others = GROUPS
    groups = [shorter(group) | {"rules": list(map(shorter, group["rules"]))} for group in others]
    return yaml.safe_dump({"groups": [incidents | {"interval": "1s"}, *groups]})


@dataclass
class Run:
    records: list = field(default_factory=list)
    incidents: list = field(default_factory=list)
    notified: list = field(default_factory=list)
    marked: dict = field(default_factory=dict)  # by choice and dashboard
    alerts_before: list = field(default_factory=list)
    alerts: list = field(default_factory=list)
    rule_errors: list = field(default_factory=list)
    metric_names: set = field(default_factory=set)
    seconds: int = 0
    # By choice, dashboard, panel title, panel type and legend.
    drawn: dict = field(default_factory=dict)
    whole: dict = field(default_factory=dict)  # with the whole run as the rate interval
    exemplars: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


class Traffic:
    """Each app sends five requests a second, to the gateways in turn."""

    def __init__(self, gateways):
        self.gateways, self.stamped, self.going = gateways, set(), True
        self._room = asyncio.Semaphore(MOST_IN_FLIGHT)

    async def _call(self, app, number):
        stamp = f"It is {number:08} o'clock. " if app in self.stamped else ""
        system = stamp + " ".join(f"Rule {line} of {app}: be brief." for line in range(60))
        messages = [{"role": "system", "content": system}, {"role": "user", "content": str(number)}]
        body = chat_body(model=APPS[app], messages=messages, max_tokens=TOKENS, ignore_eos=True)
        await self.gateways[number % 2].send(body, headers={"x-tailgate-template": app})
        self._room.release()

    async def run(self):
        async with asyncio.TaskGroup() as calls:
            for number in itertools.takewhile(lambda _: self.going, range(3000)):
                for app in APPS:
                    await self._room.acquire()
                    calls.create_task(self._call(app, number))
                await asyncio.sleep(0.6)


async def _fleet(harness):
    (quick,), (slow,) = await harness.simulated(1), await harness.simulated(1, tpot_ms=80)
    stock = await harness.simulated(2, model="s", **STOCK)
    exporter = await harness.upstream()
    exporter.pages["/metrics"] = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="node-7"} 85\n'
    pools = [
        {
            "name": pool,
            "models": [model],
            "routing": {"policy": "round_robin"},
            "dcgm": {"urls": [f"{exporter.url}/metrics"]},
            "replicas": [
                {"url": replica.url, "name": name, "labels": {"node": "node-7"}}
                for name, replica in replicas.items()
            ],
        }
        for pool, model, replicas in (
            ("flagged", "m", {"quick": quick, "slow": slow}),
            ("stock", "s", {"stock-0": stock[0], "stock-1": stock[1]}),
        )
    ]
    prices = {"*": {"input": 100, "cached": 10, "output": 400}}
    slos = {"interactive": {"tpot": "60ms", "target": 0.9}}
    gateways = []
    for name in ("first", "second"):
        (harness.folder / name).mkdir()
        own = await harness.enter_async_context(Harness(harness.folder / name))
        gateways.append(await own.gateway(pools=pools, prices=prices, slos=slos))
    return gateways, (slow, stock[0])


async def _add_once_counted(store, records, api):
    """Prometheus must have seen the counter of lost time at 0, or it would miss the rise."""
    await _until(lambda: api("query", "tailgate_lost_seconds_total"))
    await asyncio.to_thread(store.add, records)


async def _watch(harness, store):
    address = f"127.0.0.1:{free_port()}"
    command = ["tailgate", "watch", "--records", store, "--listen", "127.0.0.1:0"]
    command += ["--public-url", PUBLIC_URL, "--metrics-listen", address]
    # Its OTLP port only adds the metrics that two alerts read.
    command += ["--otlp-http", "127.0.0.1:0"]
    await Container(harness, command, image_env(), harness.folder / "watch.log").logged("watching")
    return SimpleNamespace(admin_url=f"http://{address}")


async def _until(check):
    """Seldom, since asking Prometheus takes time from the traffic."""
    async with asyncio.timeout(200):
        while not await check():
            await asyncio.sleep(1.5)


async def _play(run, gateways, limited, api, receiver):
    def alerts(part):
        sent = (alert for call in receiver.calls for alert in json.loads(call.body)["alerts"])
        return [alert for alert in sent if part in alert["labels"]["alertname"]]

    async def have_baselines():
        return len(await api("query", USUAL)) == 5  # two pools and three templates

    async def all_arrived():
        run.alerts, run.notified = alerts("Cache"), alerts("Incident")
        names = Counter(alert["labels"]["alertname"] for alert in run.alerts)
        drops = names["TailgateTemplateCacheDrop"], names["TailgatePoolCacheDrop"]
        return drops == (2, 2) and run.notified

    traffic = Traffic(gateways)
    sending = asyncio.create_task(traffic.run())
    try:
        await _until(lambda: api("query", "sum(tailgate_requests_total) > 50"))
        faults = {replica: replica.inject("reject:status=429") for replica in limited}
        await _until(lambda: api("query", "count(sum by (pool) (tailgate_retries_total) > 0) == 2"))
        for replica, fault in faults.items():
            replica.lift(fault)
        await _until(have_baselines)
        run.alerts_before = alerts("Cache")
        traffic.stamped = {"support-bot", "mailer"}
        await _until(all_arrived)
    finally:
        traffic.going = False
        await sending
    run.records = [record for gateway in gateways for record in gateway.records]


async def _scraped_anew(api):
    now = time.time()
    await _until(lambda: api("query", f"count(timestamp(tailgate_queued_requests) > {now}) == 4"))


async def _ask_as_grafana(run, api, start, end):
    run.seconds = int(end - start)
    period = {"start": start, "end": end}
    windows = {"__range": f"{run.seconds}s", "__rate_interval": "15s", "baseline": "36s"}
    for (choice, chosen), (board, panel) in itertools.product(CHOICES.items(), panels()):
        for target in panel["targets"]:
            key = (choice, board, panel["title"], panel["type"], target["legendFormat"])
            expr = filled(scaled(target["expr"]), chosen | windows)
            if target["instant"]:
                run.drawn[key] = await api("query", expr, time=end)
                continue
            run.drawn[key] = await api("query_range", expr, step=3, **period)
            if choice == "all":
                whole = filled(
                    target["expr"], chosen | windows | {"__rate_interval": windows["__range"]}
                )
                run.whole[key[1:]] = await api("query", whole, time=end)
                if target["exemplar"]:
                    run.exemplars[key[1:]] = await api("query_exemplars", expr, **period)
    for (choice, chosen), name in itertools.product(CHOICES.items(), BOARDS):
        (annotation,) = BOARDS[name]["annotations"]["list"]
        expr = filled(annotation["expr"], chosen | {"__interval": "3s"})
        run.marked[choice, name] = await api("query_range", expr, step=3, **period)
    for variable in BOARDS["cache"]["templating"]["list"]:
        if asked := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            match = {"match[]": filled(asked[1], CHOICES["one"])}
            run.options[variable["name"]] = await api(f"label/{asked[2]}/values", **match)


async def play(folder):
    run = Run()
    (folder / "rules.yml").write_text(scaled_rules())
    store = RecordStore(str(folder / "watched.db"))
    healthy, faulty = healthy_then_a_slow_replica()
    store.add(healthy)
    async with Harness(folder) as harness:
        watch = await _watch(harness, folder / "watched.db")
        receiver = await harness.upstream()
        manager = await harness.enter_async_context(alertmanager(folder, f"{receiver.url}/alerts"))
        gateways, limited = await _fleet(harness)
        address = manager.base_url.netloc.decode()
        async with prometheus_scraping(
            [*gateways, watch],
            folder,
            "--rules.alert.resend-delay=1s",
            every="3s",
            rule_files=["rules.yml"],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [address]}]}]},
        ) as api:
            start = time.time() - 1
            await asyncio.gather(
                _add_once_counted(store, faulty, api), _play(run, gateways, limited, api, receiver)
            )
            await _scraped_anew(api)
            end = time.time()
            rules = [rule for group in (await api("rules"))["groups"] for rule in group["rules"]]
            run.rule_errors = [rule for rule in rules if rule["health"] != "ok"]
            run.metric_names = set(await api("label/__name__/values"))
            await _ask_as_grafana(run, api, start, end)
    run.incidents = store.incidents()
    return run
