"""A trial is a fleet, its traffic and perhaps a fault, all drawn from one seed."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from random import Random
from statistics import mean

from benchmarks.vllm.engines import BUILDS
from benchmarks.vllm.traffic import TRACES, App, app_calls, arrivals, draw_app, trace_calls
from tailgate.load.traces import read_trace

OUTSIDE_THE_ENGINE = ("retry", "buffering", "slow_client")  # so vLLM's spans can't show them
_APP_NAMES = ("support", "search", "cards", "loans", "branch", "fraud", "wiki", "payments")
_TWIN_SHARE = 0.35
_FASTEST_SURGE = 15  # calls a second; more would load the host


class NeedsTraces(Exception):
    pass


@dataclass
class Fault:
    causes: list  # the names that are true of it
    onset_s: float
    end_s: float
    size: dict
    replica: int | None = None
    app: str | None = None
    calls: list | None = None  # in place of the healthy traffic
    paces: list = field(default_factory=list)  # (at_s, replica, slowdown, frozen_s)
    hops: tuple = ()  # the replicas that are reached through a faulty proxy


class Trial:
    def __init__(self, seed, traces=None):
        self.seed = seed
        self.random = random = Random(seed)
        stage = STAGED[seed % len(STAGED)]
        self.staged = stage.__name__
        self._traces = traces
        self.has_twin = random.random() < _TWIN_SHARE and stage is not healthy
        self.duration_s = random.randint(52, 68)
        self._draw_fleet(stage)
        self._draw_traffic(stage)
        self._draw_pace(stage)
        self.fault = stage(self, random)

    @property
    def servers(self):
        return self.replicas // BUILDS[self.build].ranks

    def traffic(self, rate, start_s, end_s):
        if not self.trace:
            times = arrivals(self.random, rate, start_s, end_s)
            return list(app_calls(self.random, self.apps, times))
        if not self._traces:
            raise NeedsTraces(f"seed {self.seed} replays {self.trace}")
        trace = _trace(self._traces / self.trace)
        return list(trace_calls(self.random, trace, rate, start_s, end_s, self.streamed))

    def prefill_s(self, tokens):
        return self.pace["compute"] * tokens + self.pace["attention"] * tokens**2 / 2

    def alone_s(self, call):
        """The call's time to the first token and in all, on an idle replica."""
        first_s = max(self.pace["weights"], self.prefill_s(call.new_tokens))
        return first_s, first_s + self.pace["weights"] * (call.answer_tokens - 1)

    def window(self, shortest_s=8, longest_s=30):
        """When a fault begins and ends. Two in five last to the end of the trial."""
        length_s = self.random.uniform(shortest_s, longest_s)
        if self.random.random() < 0.4:
            return self.duration_s - length_s, self.duration_s
        onset_s = self.random.uniform(12, max(12, self.duration_s - length_s - 10))
        return onset_s, onset_s + length_s

    def plus_app(self, app, times):
        return self.calls + list(app_calls(self.random, [app], times))

    def _draw_fleet(self, stage):
        random = self.random
        (self.build,) = random.choices(list(BUILDS), (76, 8, 6, 10))
        if stage in (slot_limit, kv_pressure):
            self.build = "few_slots" if stage is slot_limit else "small_memory"
        elif stage in (cache_miss, prefill_interference, fleet_overload, replica_overload):
            self.build = "stock" if self.build == "small_memory" else self.build
        elif stage in (retry, buffering) and self.build == "ranks":
            self.build = "stock"
        build = BUILDS[self.build]
        fewest = 2 if stage in (slow_replica, replica_overload, buffering) else 1
        sizes = [size for size in (1, 1, 2, 2, 2, 3, 3, 4) if fewest <= size <= build.servers]
        self.replicas = build.ranks if build.ranks > 1 else random.choice(sizes)

    def _draw_traffic(self, stage):
        random = self.random
        self.rate = random.uniform(2.8, 3.4) + random.uniform(0.3, 1) * (self.replicas - 1)
        self.streamed = 1 if stage is buffering else random.choice((1, 1, 1, 0, 0.5, 0.75))
        kinds = random.choices(("chat", "retrieval", "agent"), k=random.randint(2, 4))
        kinds[0] = {cache_miss: "agent", fleet_overload: "retrieval"}.get(stage, kinds[0])
        small = self.build == "small_memory"
        self.apps = [
            replace(draw_app(random, kind, name, 0.25 if small else 1), streamed=self.streamed)
            for kind, name in zip(kinds, random.sample(_APP_NAMES, len(kinds)), strict=True)
        ]
        replays = random.random() < 0.2 and not small and stage not in (cache_miss, slow_client)
        self.trace = random.choice(TRACES) if replays else None
        self.calls = self.traffic(self.rate, 0, self.duration_s)

    def _draw_pace(self, stage):
        """The GPU is as fast as it takes to keep the healthy fleet at most `busy` with prompts."""
        random = self.random
        busy, slowest = random.uniform(0.08, 0.35), random.uniform(0.8e-4, 2.5e-4)
        if stage in (fleet_overload, replica_overload):  # or it would take thousands of calls
            busy, slowest = random.uniform(0.25, 0.35), 4e-4
        elif stage in (slot_limit, kv_pressure):  # so that compute is not what runs out
            busy, slowest = random.uniform(0.05, 0.12), 1.2e-4
        tokens_per_s = sum(call.new_tokens for call in self.calls) / self.duration_s / self.replicas
        compute = min(slowest, busy / tokens_per_s)
        self.busy = compute * tokens_per_s
        self.pace = {
            "weights": random.uniform(0.032, 0.05),
            "kv_read": random.uniform(6e-8, 14e-8),
            "compute": compute,
            "attention": compute * 4.7e-5,
            "jitter": random.uniform(0.02, 0.08),
        }


_trace = cache(read_trace)


def _log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def healthy(trial, random):
    return None


def slow_replica(trial, random):
    onset_s, end_s = (0, trial.duration_s) if random.random() < 0.25 else trial.window(12, 38)
    replica, slowdown = random.randrange(trial.replicas), _log_uniform(random, 1.3, 4)
    paces = _slowed(trial, [replica], slowdown, onset_s, end_s)
    return Fault(["slow_replica"], onset_s, end_s, {"slowdown": slowdown}, replica, paces=paces)


def fleet_slowdown(trial, random):
    onset_s, end_s = trial.window(7, 40)
    slowdown = _log_uniform(random, 1.4, 3)
    paces = _slowed(trial, range(trial.replicas), slowdown, onset_s, end_s)
    causes = ["fleet_slowdown", *["slow_replica"] * (trial.replicas == 1)]
    return Fault(causes, onset_s, end_s, {"slowdown": slowdown}, paces=paces)


def _slowed(trial, replicas, slowdown, onset_s, end_s):
    changes = [(onset_s, slowdown), *[(end_s, 1)] * (end_s < trial.duration_s)]
    return [(at_s, replica, factor, 0) for at_s, factor in changes for replica in replicas]


def stall(trial, random):
    replica, count = random.randrange(trial.replicas), random.choice((1, 1, 2, 3))
    frozen_s = random.uniform(2.5, 7) if count == 1 else random.uniform(1.5, 4)
    every_s = frozen_s + random.uniform(4, 8)
    onset_s = random.uniform(12, trial.duration_s - every_s * count)
    paces = [(onset_s + every_s * n, replica, 1, frozen_s) for n in range(count)]
    size = {"freezes": count, "frozen_s": frozen_s}
    return Fault(["stall"], onset_s, paces[-1][0] + frozen_s, size, replica, paces=paces)


def prefill_interference(trial, random):
    onset_s, end_s = trial.window(8, 35)
    tokens = min(26_000, max(7000, round(random.uniform(1, 3) / trial.pace["compute"])))
    every_s = trial.prefill_s(tokens) / random.uniform(0.15, 0.45) / trial.replicas
    count = max(2, round((end_s - onset_s) / every_s))
    times = [onset_s + (end_s - onset_s) * n / count for n in range(count)]
    app = App("documents", 1, 100, tokens, 25, streamed=trial.streamed)
    size = {"documents": count, "tokens": tokens}
    calls = trial.plus_app(app, times)
    return Fault(["prefill_interference"], onset_s, end_s, size, app=app.name, calls=calls)


def cache_miss(trial, random):
    onset_s, end_s = trial.window(12, 38)
    app = trial.apps[0]

    def stamped(call):
        if call.app != app.name or not onset_s <= call.at_s < end_s:
            return call
        return replace(call, passages=(("system", f"clock/{call.at_s}", 6), *call.passages))

    calls, size = [*map(stamped, trial.calls)], {"prefix_tokens": app.system_tokens}
    return Fault(["cache_miss"], onset_s, end_s, size, app=app.name, calls=calls)


def fleet_overload(trial, random):
    onset_s, end_s = trial.window(8, 20)
    busy = random.uniform(0.9, 1.5)
    calls = trial.calls + trial.traffic(trial.rate * (busy / trial.busy - 1), onset_s, end_s)
    causes = ["fleet_overload", *["replica_overload"] * (trial.replicas == 1)]
    return Fault(causes, onset_s, end_s, {"busy": busy}, calls=calls)


def replica_overload(trial, random):
    """Extra calls reach one replica, past the gateway or pinned through it."""
    onset_s, end_s = trial.window(12, 28)
    replica, busy = random.randrange(trial.replicas), random.uniform(0.7, 1.2)
    way = random.choice(("direct_to", "direct_to", "pinned_to"))
    rate = min(8, trial.rate / trial.replicas * busy / trial.busy)
    tokens = round(busy / rate / trial.pace["compute"])
    app = App("nightly", 1, 200, tokens, 30, streamed=trial.streamed)
    extra = app_calls(random, [app], arrivals(random, rate, onset_s, end_s))
    calls = trial.calls + [replace(call, **{way: replica}) for call in extra]
    size = {"busy": busy, "way": way}
    return Fault(["replica_overload"], onset_s, end_s, size, replica, calls=calls)


def slot_limit(trial, random):
    """More of the same calls, or an app with long answers, want more slots than there are."""
    onset_s, end_s = trial.window(14, 26)
    demand = random.uniform(1.2, 1.7)
    usual_s = mean(trial.alone_s(call)[1] for call in trial.calls)
    more_slots = demand * BUILDS[trial.build].slots * trial.replicas - trial.rate * usual_s
    if random.random() < 0.5 and more_slots / usual_s < _FASTEST_SURGE:
        calls = trial.calls + trial.traffic(more_slots / usual_s, onset_s, end_s)
        return Fault(
            ["slot_limit", "fleet_overload"], onset_s, end_s, {"demand": demand}, calls=calls
        )
    app = App("drafts", 1, 200, 80, random.randint(90, 140), 0.25, streamed=trial.streamed)
    rate = more_slots / (app.answer_tokens * trial.pace["weights"])
    calls = trial.plus_app(app, arrivals(random, rate, onset_s, end_s))
    return Fault(["slot_limit"], onset_s, end_s, {"demand": demand}, calls=calls)


def kv_pressure(trial, random):
    onset_s, end_s = trial.window(14, 28)
    demand = random.uniform(1.1, 1.7)
    tokens, answer = random.randint(1200, 2800), random.randint(130, 220)
    app = App("reports", 1, 100, tokens, answer, 0.25, streamed=trial.streamed)
    held_at_once = demand * BUILDS[trial.build].kv_tokens * trial.replicas / (tokens + answer)
    rate = held_at_once / (answer * trial.pace["weights"])
    calls = trial.plus_app(app, arrivals(random, rate, onset_s, end_s))
    return Fault(["kv_pressure"], onset_s, end_s, {"demand": demand}, app=app.name, calls=calls)


def retry(trial, random):
    """A proxy before one replica loses calls, or those before all replicas lose the same calls."""
    onset_s, end_s = (0, trial.duration_s) if random.random() < 0.3 else trial.window(20, 38)
    everywhere = trial.replicas == 1 or random.random() < 0.35
    replica = None if everywhere else random.randrange(trial.replicas)
    share = _log_uniform(random, 0.03, 0.15) if everywhere else random.uniform(0.15, 0.5)
    after_s = random.uniform(0, 0.5) if everywhere else random.uniform(1.5, 4)
    how = random.choice(("502", "reset"))
    calls, first_s = _struck(
        trial, share, onset_s, end_s, headers={"x-hop": f"{how} {after_s:.2f}"}
    )
    hops = tuple(range(trial.replicas)) if everywhere else (replica,)
    size = {"share": share, "how": how, "after_s": after_s}
    return Fault(["retry"], first_s, end_s, size, replica, calls=calls, hops=hops)


def buffering(trial, random):
    onset_s, end_s = (0, trial.duration_s) if random.random() < 0.5 else trial.window(15, 38)
    replica = random.randrange(trial.replicas)
    calls, first_s = _struck(trial, 1, onset_s, end_s, headers={"x-hop": "buffer 0"})
    return Fault(["buffering"], first_s, end_s, {}, replica, calls=calls, hops=(replica,))


def slow_client(trial, random):
    onset_s, end_s = trial.window(15, 38)
    app, upload_s = trial.apps[0].name, random.uniform(1.5, 5)
    order = {"x-hop": f"drip {upload_s:.2f}"}
    calls, first_s = _struck(trial, random.uniform(0.5, 1), onset_s, end_s, order, app)
    return Fault(["slow_client"], first_s, end_s, {"upload_s": upload_s}, app=app, calls=calls)


def _struck(trial, share, onset_s, end_s, headers, app=None):
    """The calls, with `headers` on a share of those in the window, and the first such time."""
    open_to_it = [
        call.at_s
        for call in trial.calls
        if onset_s <= call.at_s < end_s and app in (None, call.app)
    ]
    struck = set(trial.random.sample(open_to_it, math.ceil(share * len(open_to_it))))
    calls = [
        replace(call, headers=call.headers | headers) if call.at_s in struck else call
        for call in trial.calls
    ]
    return calls, min(struck, default=onset_s)


# Seeds take these in turn, so that any stretch of seeds has every kind.
STAGED = (
    *(healthy, slow_replica, fleet_slowdown, stall, slot_limit, cache_miss),
    *(healthy, fleet_overload, kv_pressure, prefill_interference, retry, slow_client),
    *(healthy, replica_overload, slow_replica, healthy, buffering, healthy),
)
