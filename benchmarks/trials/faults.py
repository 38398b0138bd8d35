"""One way or more to stage each cause.

A function changes the world by `size`, which is tuned until the fault is as large as a trial needs,
and returns the place that a finding must name.
"""

from dataclasses import replace
from statistics import mean, median

from benchmarks.trials.healthy import some
from benchmarks.trials.world import Shape, alone_s, between
from tailgate.sim import Fault

FAULTS = {}
_SHARED_POLICIES = ("round_robin", "sticky", "prefix", "least_load")


def stages(cause, **shape):
    def register(function):
        FAULTS[cause] = (function, Shape(**shape))
        return function

    return register


def _typical_s(world):
    return median(alone_s(world.config, c.pieces[-1][1], c.answer) for c in world.calls)


def _at_once(world):
    """Requests on each replica, on average."""
    work = sum(alone_s(world.config, c.pieces[-1][1], c.output_tokens) for c in world.calls)
    return work / world.period_s / world.replicas


def _window(rng, world, share):
    length = min(share * world.reach**0.5, 0.6) * world.period_s
    start = rng.uniform(0.1 * world.period_s, 0.95 * world.period_s - length)
    return start, start + length


def _own_app(calls, name):
    for call in calls:
        call.app, call.stream = name, True
    return {"app": name}


def _more_calls(rng, world, count, window, **changes):
    added = []
    for like in rng.choices(world.calls, k=min(round(count), 1500)):
        pieces = (like.pieces[0], (rng.getrandbits(48), like.pieces[-1][1]))
        session = f"{pieces[1][0]:016x}"
        at = rng.uniform(*window)
        added.append(replace(like, at=at, pieces=pieces, session=session, **changes))
    world.calls += added
    return added


def _long_documents(rng, world, calls, prefill_s):
    tokens = min(60_000, prefill_s * 1e6 / world.config.prefill_ms)
    for call in calls:
        piece = (rng.getrandbits(48), round(tokens * rng.uniform(0.7, 1.3)))
        call.pieces = (call.pieces[0], piece)


@stages("long_output", spread=(0.1, 0.5))
def _long_output(rng, world, size):
    calls, factor = some(rng, world), between(rng, 3, 8) * size
    cap = round(factor * median(call.answer for call in calls)) if rng.random() < 0.5 else None
    for call in calls:
        call.answer, call.max_tokens = cap or round(call.answer * factor), cap
    return _own_app(calls, "writer")


@stages("reasoning", spread=(0.1, 0.5))
def _reasoning(rng, world, size):
    calls, factor, hidden = some(rng, world), between(rng, 2, 7) * size, rng.random() < 0.5
    world.reports_reasoning = rng.random() < 0.6
    for call in calls:
        call.thinking, call.hides_reasoning = rng.choice(("on", "high")), hidden
        call.reasoning = round(call.answer * factor * rng.lognormvariate(0, 0.2))
    return _own_app(calls, "analyst")


@stages("long_prompt", spread=(0.1, 0.5), answer=(15, 50), busy=(0.05, 0.25), replicas=(2, 8))
def _long_prompt(rng, world, size):
    calls = some(rng, world)
    world.routing["policy"] = "least_load"
    _long_documents(rng, world, calls, _typical_s(world) * between(rng, 2, 5) * size)
    return _own_app(calls, "archive")


@stages("gateway_queue", busy=(1.5, 5))
def _gateway_queue(rng, world, size):
    if 2 < _at_once(world) < 3.3 and rng.random() < 0.7:
        world.routing["mode"] = "latency"
    else:
        world.routing["max_concurrency"] = round(1.5 * _at_once(world)) + 1
    _more_calls(
        rng, world, 0.08 * size * world.reach**0.5 * len(world.calls), _window(rng, world, 0.06)
    )
    return {}


@stages("gateway_overload", answer=(15, 80))
def _gateway_overload(rng, world, size):
    at, end = _window(rng, world, rng.uniform(0.15, 0.4))
    block_s = _typical_s(world) * size
    while at < end:
        world.loop_blocks.append((at, at := at + block_s * rng.uniform(0.5, 1.5)))
        at += 0.0003
    return {}


@stages("retry", replicas=(2, 8), policies=_SHARED_POLICIES)
def _retry(rng, world, size):
    reason = rng.choice(("reset", "status_503", "status_502", "connect_timeout"))
    calls, seconds = some(rng, world), _typical_s(world) * between(rng, 1.5, 6) * size
    for call in calls:
        call.failure = (reason, seconds * rng.uniform(0.8, 1.2))
    return {}


@stages("rate_limited")
def _rate_limited(rng, world, size):
    start, end = _window(rng, world, 0.3) if rng.random() < 0.5 else (0, world.period_s)
    share = rng.uniform(0.06, 0.18) * world.period_s / (end - start)
    reason = rng.choice(("status_429", "status_529"))
    seconds = _typical_s(world) * between(rng, 1.5, 6) * size if world.replicas > 1 else 0.02
    for call in world.calls:
        if start <= call.at <= end and rng.random() < share:
            call.failure = (reason, seconds)
    return {}


@stages("slow_client")
def _slow_client(rng, world, size):
    calls, factor = some(rng, world), between(rng, 3, 9) * size
    for call in calls:
        call.read_s = world.config.tpot_ms / 1e3 * factor
    place = _own_app(calls, "mobile")
    return place if len(calls) < 0.7 * len(world.calls) else {}  # nearly everyone is no place


@stages("buffering", replicas=(1, 8), unstreamed=0, policies=("round_robin",))
def _buffering(rng, world, size):
    tokens = rng.choice((10_000, round(between(rng, 16, 40) * size)))
    if world.replicas < 5:
        calls = some(rng, world)
        place = _own_app(calls, "portal")
    else:
        replica = rng.randrange(world.replicas)
        for number, call in enumerate(world.calls):
            call.pin = number % world.replicas
        calls = [call for call in world.calls if call.pin == replica]
        place = {"replica": world.name(replica)}
    for call in calls:
        call.buffer = max(2, tokens)
    return place


@stages("replica_overload", replicas=(3, 8), busy=(1.5, 6), batching=(0.03, 0.15))
def _replica_overload(rng, world, size):
    replica, bypasses = rng.randrange(world.replicas), rng.random() < 0.3 and world.signals
    if rng.random() < 0.6:
        world.config = replace(world.config, slots=round(2.5 * _at_once(world)) + 4)
    if bypasses:
        world.routing["policy"] = "round_robin"
    window = _window(rng, world, 0.45 if bypasses else rng.uniform(0.05, 0.15))
    count = (0.4 if bypasses else 0.12) * size * len(world.calls)
    _more_calls(rng, world, count, window, pin=replica, bypasses=bypasses)
    return {"replica": world.name(replica)}


@stages("fleet_overload", replicas=(2, 6), busy=(2, 8), batching=(0.04, 0.15))
def _fleet_overload(rng, world, size):
    window = _window(rng, world, rng.uniform(0.03, 0.06))
    _more_calls(rng, world, 0.13 * size * world.reach**0.5 * len(world.calls), window)
    return {}


@stages("provider_slow", replicas=(1, 1), busy=(2, 15), batching=(0.0001, 0.001))
def _provider_slow(rng, world, size):
    world.provider, world.signals = True, False
    world.config = replace(world.config, per_request_metrics=False)
    start, end = _window(rng, world, rng.uniform(0.08, 0.2))
    factor = between(rng, 2.5, 7) * size
    if rng.random() < 0.5:
        world.engine_faults.append(Fault("slow", at=start, duration=end - start, factor=factor))
    else:
        seconds = _typical_s(world) * factor
        for call in world.calls:
            if start <= call.at <= end:
                call.delay_s += seconds * rng.uniform(0.5, 1.2)
    return {}


@stages("kv_pressure", replicas=(1, 4), busy=(2, 6), prefill=(0.2, 0.6), answer=(40, 150))
def _kv_pressure(rng, world, size):
    """Memory fits a few large requests; answers are short, so that few outgrow their room."""
    tokens = between(rng, 6000, 14000)
    normal = mean(call.input_tokens for call in world.calls) * (2 * _at_once(world) + 4)
    world.config = replace(world.config, kv_tokens=round(normal + 2.6 * tokens))
    length = round(2.5 * median(call.answer for call in world.calls))
    window = _window(rng, world, rng.uniform(0.05, 0.15))
    count = world.replicas * 7 * size
    for call in (calls := _more_calls(rng, world, count, window, answer=length)):
        call.pieces = (call.pieces[0], (call.pieces[1][0], round(tokens * rng.uniform(0.7, 1.3))))
    return _own_app(calls, "archive")


@stages("slot_limit", replicas=(1, 4), busy=(1.5, 8))
def _slot_limit(rng, world, size):
    slots = max(2, round(1.25 * _at_once(world) / size + 0.5))
    world.config = replace(world.config, slots=min(slots, 256))
    return {}


@stages("cache_miss", system=(5000, 20000), prompt=(30, 200), answer=(10, 40), busy=(0.2, 1.5))
def _cache_miss(rng, world, size):
    app = rng.choice(world.calls).app
    calls = [call for call in world.calls if call.app == app]
    share = min(1, 0.08 * size * len(world.calls) / len(calls))
    start, end = _window(rng, world, share)
    scattered = rng.random() < 0.4
    for number, call in enumerate(calls):
        if rng.random() < share if scattered else start <= call.at <= end:
            call.stamp = number + 1
    return {"template": f"{app}-v1"}


@stages("cold_start", replicas=(2, 5), policies=("round_robin", "sticky", "prefix"))
def _cold_start(rng, world, size):
    """A replica joins late, with an empty cache and kernels that are still to be compiled."""
    replica = rng.randrange(world.replicas)
    start, end = _window(rng, world, 0.1 * world.replicas * size)
    factor = between(rng, 2.5, 8)
    world.engine_faults += [
        Fault("crash", replica, at=1e-6, duration=start),
        Fault("slow", replica, at=start, duration=end - start, factor=factor),
    ]
    return {"replica": world.name(replica)}


@stages(
    "preemption", replicas=(1, 3), busy=(5, 14), system=(30, 80), prompt=(20, 60), answer=(200, 350)
)
def _preemption(rng, world, size):
    """Prompts are short and answers long, so requests are let in and then outgrow the memory."""
    each = mean(call.input_tokens + 0.7 * call.answer for call in world.calls)
    largest = max(call.input_tokens + call.answer for call in world.calls)
    tokens = max(largest + 128, round(1.5 * _at_once(world) * each / size**0.5))
    world.config = replace(world.config, kv_tokens=tokens)
    return {}


@stages("prefill_interference", busy=(3, 10), answer=(20, 80), policies=_SHARED_POLICIES)
def _prefill_interference(rng, world, size):
    window = _window(rng, world, 0.4) if rng.random() < 0.5 else (0, world.period_s)
    count = max(3, 0.015 * len(world.calls) * size)
    calls = _more_calls(rng, world, count, window)
    _long_documents(rng, world, calls, _typical_s(world) * between(rng, 1.5, 4))
    return _own_app(calls, "archive")


@stages("lockstep", replicas=(2, 8), busy=(1.5, 6), answer=(20, 80))
def _lockstep(rng, world, size):
    world.config = replace(world.config, ranks=world.replicas)
    calls = _more_calls(rng, world, max(2, 3 * size), (0, world.period_s))
    _long_documents(rng, world, calls, _typical_s(world) * between(rng, 1.3, 3))
    return _own_app(calls, "archive")


@stages("slow_replica", replicas=(2, 8), policies=_SHARED_POLICIES)
def _slow_replica(rng, world, size):
    factor, slow = between(rng, 2.2, 6), [rng.randrange(world.replicas)]
    place = {"replica": world.name(slow[0])}
    if world.replicas >= 6 and rng.random() < 0.4:
        slow, key = [0, 1], rng.choice(("node", "gpu"))
        for number in range(world.replicas):
            world.labels[number] = {key: f"{key}-{number // 2}", "zone": f"z{number % 2}"}
        place = {"labels": {key: f"{key}-0"}}
    share = 0.16 * size * world.replicas / len(slow)
    start, end = _window(rng, world, share) if share < 0.8 else (1e-6, 9 * world.period_s)
    for replica in slow:
        world.engine_faults.append(Fault("slow", replica, start, end - start, factor=factor))
    return place


@stages("fleet_slowdown", replicas=(2, 8))
def _fleet_slowdown(rng, world, size):
    start = world.period_s * max(0.1, 1 - rng.uniform(0.08, 0.15) * world.reach)
    factor = between(rng, 2.1, 3) * size**0.5
    world.engine_faults.append(Fault("slow", at=start, duration=9 * world.period_s, factor=factor))
    return {}


@stages("structured_output")
def _structured_output(rng, world, size):
    calls, seconds = some(rng, world), _typical_s(world) * between(rng, 1.5, 6) * size
    for call in calls:
        call.structured, call.delay_s = True, seconds * rng.uniform(0.7, 1.3)
    return {}


@stages("stall", policies=_SHARED_POLICIES)
def _stall(rng, world, size):
    seconds = _typical_s(world) * between(rng, 1.5, 5)
    if rng.random() < 0.3:
        for call in some(rng, world):
            call.pause_s += seconds * size * rng.uniform(0.7, 1.3)
        return {}
    replica = rng.randrange(world.replicas)
    times = max(
        1, round(0.12 * size * world.reach * world.period_s * world.replicas / (1.5 * seconds))
    )
    for number in range(min(times, 60)):
        at = world.period_s * (number + rng.uniform(0.2, 0.6)) / min(times, 60)
        world.engine_faults.append(Fault("freeze", replica, at, seconds))
    return {"replica": world.name(replica)}


@stages("unexplained", replicas=(2, 8))
def _unexplained(rng, world, size):
    """Time is lost between the gateway and the engine, where nothing measures it."""
    calls, seconds = some(rng, world), _typical_s(world) * between(rng, 1.5, 6) * size
    for call in calls:
        call.delay_s += seconds * rng.uniform(0.7, 1.3)
    return {}
