"""How each cause is staged, so that about one request in ten is slow.

The traffic is three everyday apps, and bursts from others. A scenario changes only the fleet, the
settings and the traffic. It is plain data, and the same for the same seed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

_RATE = 20  # everyday requests a second
_APPS = {"support": 1200, "search": 800, "drafts": 500}  # tokens of each one's system prompt
_USERS = ("alice", "bob", "carol", "dave", "erin", "frank", "grace", "heidi")
_QUICK_PREFILL = {"prefill_ms": 3, "attention_ms": 0, "context_ms": 0.005}


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request of the demo."""

    at_s: float
    app: str
    user: str = "scheduler"
    system_tokens: int = 0
    prompt_tokens: int = 100
    output_tokens: int = 60
    reasoning_tokens: int = 0
    stamped: bool = False  # the system prompt begins with the time, which voids its cache


def _everyday(seconds: float, random: Random) -> list[Call]:
    calls, at_s = [], 0.0
    while (at_s := at_s + random.expovariate(_RATE)) < seconds:
        calls.append(_one_at(at_s, random))
    return calls


def _one_at(at_s: float, random: Random) -> Call:
    app = random.choice(list(_APPS))
    return Call(
        at_s=at_s,
        app=app,
        user=random.choice(_USERS),
        system_tokens=_APPS[app],
        prompt_tokens=round(120 * random.lognormvariate(0, 0.5)),
        output_tokens=round(60 * random.lognormvariate(0, 0.35)),
    )


def _bursts(like: Call, size: int, times: list[float]) -> list[Call]:
    return [replace(like, at_s=at_s) for at_s in times for _ in range(size)]


def _rushes(size: int, lasting_s: float, times: list[float], random: Random) -> list[Call]:
    """More of the everyday requests."""
    starts = (at_s + random.uniform(0, lasting_s) for at_s in times for _ in range(size))
    return [_one_at(at_s, random) for at_s in starts]


@dataclass(kw_only=True)
class Scenario:
    """A healthy fleet, until a cause changes it."""

    seconds: float
    random: Random
    calls: list[Call]
    story: str = "There was no fault"
    replicas: int = 4
    victim: int | None = None  # the replica that a right diagnosis names
    engine: dict[str, Any] = field(default_factory=dict)  # for EngineConfig
    pool: dict[str, Any] = field(default_factory=dict)  # the gateway's settings
    routing: dict[str, Any] = field(default_factory=lambda: {"policy": "least_load"})
    faults: list[str] = field(default_factory=list)  # on the victim, else on every replica
    bypassing: list[Call] = field(default_factory=list)  # sent straight to the victim
    lost_share: float = 0  # of the requests, which a hop before each replica loses
    restart_at_s: float | None = None  # of the victim, whose faults count from then
    gateway_pauses: list[tuple[float, float]] = field(default_factory=list)  # when, how long

    def choose_victim(self) -> str:
        self.victim = self.random.randrange(self.replicas)
        return replica_name(self.victim)

    def every(self, seconds: float) -> list[float]:
        """Moments about so far apart. There is at least one, and none at either end of the run."""
        count = max(1, round(self.seconds / seconds))
        return [(number + 0.5) * self.seconds / count for number in range(count)]

    def change_share(self, share: float, change: Callable[[Call], Call]) -> None:
        self.calls = [change(call) if self.random.random() < share else call for call in self.calls]


def replica_name(index: int) -> str:
    return f"vllm-{index}"


def scenario_for(cause: str, seconds: float, seed: int) -> Scenario:
    random = Random(seed)
    scenario = Scenario(seconds=seconds, random=random, calls=_everyday(seconds, random))
    CAUSES[cause](scenario)
    return scenario


def _slow_replica(s: Scenario) -> None:
    s.story = f"Replica {s.choose_victim()} ran 3.5 times slower, as on a throttled GPU"
    s.faults = ["slow:factor=3.5"]


def _stall(s: Scenario) -> None:
    s.story = f"Replica {s.choose_victim()} stood still for 2.5 s every few seconds"
    s.routing = {"policy": "round_robin"}
    s.faults = [f"freeze:at={at_s:.2f},for=2.5" for at_s in s.every(8)]


def _cache_miss(s: Scenario) -> None:
    s.story = "App policy sometimes began its long system prompt with the time, voiding the cache"
    s.replicas, s.engine = 8, {"chunk_tokens": 256}
    s.change_share(0.4, lambda call: replace(call, app="policy", system_tokens=10_000))
    s.change_share(0.22, lambda call: replace(call, stamped=call.app == "policy"))


def _cold_start(s: Scenario) -> None:
    s.story = (
        f"Replica {s.choose_victim()} was restarted, and came back slow and with an empty cache"
    )
    s.routing, s.restart_at_s = {"policy": "round_robin"}, 0.25 * s.seconds
    s.faults = [f"slow:factor=2,for={share * s.seconds:.2f}" for share in (0.25, 0.4)]


def _kv_pressure(s: Scenario) -> None:
    s.story = "App archive sent batches of long documents that filled KV memory"
    s.engine, s.routing = _QUICK_PREFILL | {"kv_tokens": 64_000}, {"policy": "round_robin"}
    document = Call(at_s=0, app="archive", prompt_tokens=11_800, output_tokens=170)
    s.calls += _bursts(document, 6 * s.replicas, s.every(20))


def _preemption(s: Scenario) -> None:
    s.story = "App archive's answers outgrew KV memory, so running requests were preempted"
    s.engine, s.routing = _QUICK_PREFILL | {"kv_tokens": 7000}, {"policy": "round_robin"}
    s.calls = [replace(call, system_tokens=0) for call in s.calls]
    summary = Call(at_s=0, app="archive", prompt_tokens=300, output_tokens=240)
    s.calls += _bursts(summary, 16 * s.replicas, s.every(40))


def _prefill_interference(s: Scenario) -> None:
    s.story = "App archive sent 24,000-token prompts, whose prefill held up the streams beside them"
    s.calls += _bursts(Call(at_s=0, app="archive", prompt_tokens=24_000), 1, s.every(2))


def _lockstep(s: Scenario) -> None:
    s.story = "Four ranks stepped together, so a long prompt on one held up all of them"
    s.replicas, s.engine = 1, {"ranks": 4, "prefill_ms": 10, "attention_ms": 3}
    s.calls += _bursts(Call(at_s=0, app="archive", prompt_tokens=22_000), 1, s.every(12))


def _replica_overload(s: Scenario) -> None:
    s.story = f"A batch job called {s.choose_victim()} directly, bypassing the gateway"
    s.engine, s.routing = {"slots": 12}, {"policy": "round_robin"}
    s.bypassing = _bursts(Call(at_s=0, app="job", output_tokens=110), 24, s.every(8))


def _fleet_overload(s: Scenario) -> None:
    s.story = "A peak of traffic slowed every replica down"
    s.engine = {"tpot_ms": 9, "batch_ms": 0.9}
    s.calls += _rushes(max(80, round(2.5 * s.seconds)), 1, s.every(s.seconds), s.random)


def _slot_limit(s: Scenario) -> None:
    s.story = "The engines ran at most 8 requests each, so bursts queued with memory to spare"
    s.engine = {"slots": 8}
    s.calls += _rushes(60, 0.3, s.every(20), s.random)


def _gateway_queue(s: Scenario) -> None:
    s.story = "In latency mode, bursts waited in the gateway while the engines had room"
    s.replicas, s.routing = 8, s.routing | {"mode": "latency"}
    s.calls += _rushes(60, 0.3, s.every(20), s.random)


def _gateway_overload(s: Scenario) -> None:
    s.story = "The gateway's process was stopped now and then, as under a tight CPU limit"
    s.gateway_pauses = [(at_s, 1.2) for at_s in s.every(8)]


def _rate_limited(s: Scenario) -> None:
    s.story = "The upstream answered a tenth of the requests with 429"
    s.pool, s.faults = {"retries": 0}, ["reject:status=429,share=0.1"]


def _retry(s: Scenario) -> None:
    s.story = "A proxy before the replicas lost a tenth of the requests, which were sent again"
    s.lost_share = 0.1


def _buffering(s: Scenario) -> None:
    s.story = f"A proxy before {s.choose_victim()} collected some answers and sent them whole"
    s.faults = ["buffer:share=0.4"]


def _provider_slow(s: Scenario) -> None:
    s.story = "A provider was 3 times slower for a while, with no change in our traffic"
    s.replicas, s.pool, s.routing = 1, {"engine": "provider"}, {}
    s.engine = _QUICK_PREFILL | {"batch_ms": 0, "context_ms": 0, "per_request_metrics": False}
    s.faults = [f"slow:factor=3,at={0.5 * s.seconds:.2f},for={max(3, 0.12 * s.seconds):.2f}"]


def _long_output(s: Scenario) -> None:
    s.story = "Nothing was broken, but app reports asked for answers 5 times as long"
    s.change_share(0.1, lambda a: replace(a, app="reports", output_tokens=5 * a.output_tokens))


def _reasoning(s: Scenario) -> None:
    s.story = "Nothing was broken, but app analyst had thinking on"
    s.change_share(0.1, lambda a: replace(a, app="analyst", reasoning_tokens=4 * a.output_tokens))


def _none(_: Scenario) -> None:
    pass


CAUSES: dict[str, Callable[[Scenario], None]] = {
    stage.__name__.removeprefix("_"): stage
    for stage in (
        *(_slow_replica, _stall, _cache_miss, _cold_start, _kv_pressure, _preemption),
        *(_prefill_interference, _lockstep, _replica_overload, _fleet_overload, _slot_limit),
        *(_gateway_queue, _gateway_overload, _rate_limited, _retry, _buffering, _provider_slow),
        *(_long_output, _reasoning, _none),
    )
}
