"""One run on real parts: two gateways serve two pools, and an app changes its prompt's prefix.

The rules are the committed ones, with every duration divided by `SPEED`.
"""

import asyncio
import itertools
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import yaml

from monitoring.alerts.cache import USUAL
from tests.monitoring.dashboards import BOARDS, filled, panels
from tests.monitoring.scenarios import GROUPS
from tests.real.prometheus import alertmanager, prometheus_scraping
from tests.support.events import chat_body
from tests.support.harness import Harness

SPEED = 180
TOKENS = 4
STOCK = {"per_request_metrics": False, "prompt_tokens_details": False, "request_id_headers": False}
APPS = {"support-bot": "m", "search": "m", "mailer": "s"}  # and their models
EVERYTHING = {"pool": ".*", "model": ".*", "replica": ".*", "template": ".*"}
CHOICES = {
    "all": EVERYTHING,
    "one": {"pool": "flagged", "model": "m", "replica": "slow", "template": "support-bot"},
    "stock": EVERYTHING | {"pool": "stock", "model": "s"},
}
_UNIT_S = {"m": 60, "h": 3600, "d": 86400}


def scaled(text):
    def shorter(duration):
        return f"{int(duration[1]) * _UNIT_S[duration[2]] * 1000 // SPEED}ms"

    return re.sub(r"(?:^|(?<=\[)|(?<=offset ))(\d+)([mhd])\b", shorter, text)


def scaled_rules():
    def shorter(entry):
        return entry | {
            key: scaled(entry[key]) for key in entry.keys() & {"expr", "for", "interval"}
        }

    groups = [shorter(group) | {"rules": list(map(shorter, group["rules"]))} for group in GROUPS]
    return yaml.safe_dump({"groups": groups})


@dataclass
class Incident:
    records: list = field(default_factory=list)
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
    """Each app sends ten requests a second, to the gateways in turn."""

    def __init__(self, gateways):
        self.gateways, self.stamped, self.going = gateways, set(), True

    async def _call(self, app, number):
        stamp = f"It is {number:08} o'clock. " if app in self.stamped else ""
        system = stamp + " ".join(f"Rule {line} of {app}: be brief." for line in range(60))
        messages = [{"role": "system", "content": system}, {"role": "user", "content": str(number)}]
        body = chat_body(model=APPS[app], messages=messages, max_tokens=TOKENS, ignore_eos=True)
        await self.gateways[number % 2].send(body, headers={"x-tailgate-template": app})

    async def run(self):
        async with asyncio.TaskGroup() as calls:
            for number in itertools.takewhile(lambda _: self.going, range(3000)):
                for app in APPS:
                    calls.create_task(self._call(app, number))
                await asyncio.sleep(0.1)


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


async def _until(check):
    """Seldom, since asking Prometheus takes time from the traffic."""
    async with asyncio.timeout(80):
        while not await check():
            await asyncio.sleep(0.5)


async def _play(incident, gateways, limited, api, manager):
    async def alerts():
        everything = (await manager.get("/api/v2/alerts")).json()
        return [alert for alert in everything if "Cache" in alert["labels"]["alertname"]]

    async def have_baselines():
        return len(await api("query", USUAL)) == 5  # two pools and three templates

    async def all_arrived():
        incident.alerts = await alerts()
        names = Counter(alert["labels"]["alertname"] for alert in incident.alerts)
        return names["TailgateTemplateCacheDrop"] == names["TailgatePoolCacheDrop"] == 2

    traffic = Traffic(gateways)
    sending = asyncio.create_task(traffic.run())
    try:
        await _until(lambda: api("query", "sum(tailgate_requests_total) > 100"))
        faults = {replica: replica.inject("reject:status=429") for replica in limited}
        await _until(lambda: api("query", "count(sum by (pool) (tailgate_retries_total) > 0) == 2"))
        for replica, fault in faults.items():
            replica.lift(fault)
        await _until(have_baselines)
        incident.alerts_before = await alerts()
        traffic.stamped = {"support-bot", "mailer"}
        await _until(all_arrived)
    finally:
        traffic.going = False
        await sending
    incident.records = [record for gateway in gateways for record in gateway.records]


async def _scraped_anew(api):
    now = time.time()
    await _until(lambda: api("query", f"count(timestamp(tailgate_queued_requests) > {now}) == 4"))


async def _ask_as_grafana(incident, api, start, end):
    incident.seconds = int(end - start)
    period = {"start": start, "end": end}
    windows = {"__range": f"{incident.seconds}s", "__rate_interval": "5s", "baseline": "12s"}
    for (choice, chosen), (board, panel) in itertools.product(CHOICES.items(), panels()):
        for target in panel["targets"]:
            key = (choice, board, panel["title"], panel["type"], target["legendFormat"])
            expr = filled(scaled(target["expr"]), chosen | windows)
            if target["instant"]:
                incident.drawn[key] = await api("query", expr, time=end)
                continue
            incident.drawn[key] = await api("query_range", expr, step=3, **period)
            if choice == "all":
                whole = filled(
                    target["expr"], chosen | windows | {"__rate_interval": windows["__range"]}
                )
                incident.whole[key[1:]] = await api("query", whole, time=end)
                if target["exemplar"]:
                    incident.exemplars[key[1:]] = await api("query_exemplars", expr, **period)
    for variable in BOARDS["cache"]["templating"]["list"]:
        if asked := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            match = {"match[]": filled(asked[1], CHOICES["one"])}
            incident.options[variable["name"]] = await api(f"label/{asked[2]}/values", **match)


async def run(folder):
    incident = Incident()
    (folder / "rules.yml").write_text(scaled_rules())
    async with Harness(folder) as harness, alertmanager(folder) as manager:
        gateways, limited = await _fleet(harness)
        address = manager.base_url.netloc.decode()
        async with prometheus_scraping(
            gateways,
            folder,
            "--rules.alert.resend-delay=1s",
            every="1s",
            rule_files=["rules.yml"],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [address]}]}]},
        ) as api:
            start = time.time() - 1
            await _play(incident, gateways, limited, api, manager)
            await _scraped_anew(api)
            end = time.time()
            rules = [rule for group in (await api("rules"))["groups"] for rule in group["rules"]]
            incident.rule_errors = [rule for rule in rules if rule["health"] != "ok"]
            incident.metric_names = set(await api("label/__name__/values"))
            await _ask_as_grafana(incident, api, start, end)
    return incident
