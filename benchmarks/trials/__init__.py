"""Blind trials: a random fleet with a hidden fault, and the records that a gateway makes of it."""

from copy import copy
from dataclasses import dataclass, replace
from random import Random
from statistics import median

from benchmarks.trials.faults import FAULTS
from benchmarks.trials.gateway import VirtualGateway
from benchmarks.trials.healthy import QUIRKS
from benchmarks.trials.world import Shape, alone_s, draw_world
from tailgate.sim import Fault

WORKLOAD = ("long_output", "reasoning", "long_prompt")
CAUSES = tuple(FAULTS)
HARD = ("two_faults", "slightly_slow", "no_signals")
EXTREMES = ("rare", "everywhere")
# Pairs are drawn from causes that an ordinary fleet can have, and of which neither makes the other.
_PAIRED = ("slow_replica", "stall", "prefill_interference", "retry", "slow_client", "buffering")
_SIZINGS = 4
# The causes that can strike so few or so many. A rare fault must be severe to matter.
_RARE = ("retry", "slow_client", "stall", "unexplained")
_EVERYWHERE = ("fleet_slowdown", "slot_limit", "slow_client", "gateway_queue", "fleet_overload")


@dataclass(frozen=True)
class Extent:
    """The share of requests that a fault at least doubles, and how far it slows their median."""

    share: tuple[float, float] = (0.05, 0.2)
    factor: tuple[float, float] = (2, 10)
    size: float = 1.0  # at which to start looking


@dataclass
class Trial:
    truth: dict[str, dict]  # the place of each cause; empty for a healthy fleet
    note: str
    records: list
    events: list


def run_trial(kind, seed):
    """`kind` is a cause, one of HARD or EXTREMES, or "healthy"."""
    rng = Random(f"{kind}/{seed}")
    if kind == "healthy":
        stage = _healthy(list(QUIRKS)[seed % len(QUIRKS)])
    elif kind == "slightly_slow":
        stage = _slightly_slow
    elif kind == "two_faults":
        stage = _faulty(rng.sample(_PAIRED, 2))
    elif kind == "no_signals":
        system = [cause for cause in CAUSES if cause not in WORKLOAD]
        stage = _faulty([system[seed % len(system)]], signals=False)
    elif kind == "rare":
        extent = Extent((0.005, 0.02), (10, 30), size=4)
        stage = _faulty([_RARE[seed % len(_RARE)]], extent=extent, reach=0.1)
    elif kind == "everywhere":
        extent = Extent((0.5, 1), (2, 30), size=2)
        stage = _faulty([_EVERYWHERE[seed % len(_EVERYWHERE)]], extent=extent, reach=8)
    else:
        stage = _faulty([kind])
    while not (staged := stage(rng)):
        pass
    world, truth, note = staged
    # Long prompts that routing keeps apart hold nobody up, so they would be no fault to find.
    gateway = VirtualGateway(world, shielding="prefill_interference" not in truth).run()
    return Trial(truth, note, gateway.records(), gateway.events)


def _healthy(quirk):
    def stage(rng):
        world = draw_world(rng, Shape())
        QUIRKS[quirk](rng, world)
        world.signals = rng.random() < 0.8
        details = world.config.per_request_metrics or rng.random() < 0.5
        world.config = replace(world.config, prompt_tokens_details=details)
        return is_healthy(VirtualGateway(world, rough=True).run()) and (world, {}, quirk)

    return stage


def _slightly_slow(rng):
    world = draw_world(rng, Shape(replicas=(2, 8)))
    replica = rng.randrange(world.replicas)
    world.engine_faults.append(Fault("slow", replica, factor=1.3))
    gateway = VirtualGateway(world, rough=True).run()
    served = sum(passage.lease.replica.name == world.name(replica) for passage in gateway.passages)
    usable = served >= 0.05 * len(world.calls) and is_healthy(gateway)
    return usable and (world, {"slow_replica": {"replica": world.name(replica)}}, "")


def _faulty(causes, signals=True, extent=None, reach=1.0):
    def stage(rng):
        shape = FAULTS[causes[0]][1]
        world = draw_world(rng, replace(shape, replicas=(3, 8)) if causes[1:] else shape)
        world.reach = reach
        if not signals:
            world.signals = False
            world.config = replace(world.config, per_request_metrics=False)
        before = VirtualGateway(world, rough=True).run()
        if not is_healthy(before):
            return None
        truth = {}
        for cause in causes:
            if not (sized := _sized(cause, world, before, rng.getrandbits(32), extent or Extent())):
                return None
            world, before, truth[cause] = sized
        return world, truth, "+".join(causes)

    return stage


def _sized(cause, world, before, seed, extent):
    """The fault at a size that gives it this extent, if one is found."""
    size, too_small, too_large = extent.size, None, None
    for _ in range(_SIZINGS):
        changed = replace(world, calls=[copy(call) for call in world.calls])
        for name in ("routing", "labels", "engine_faults", "loop_blocks"):
            setattr(changed, name, copy(getattr(world, name)))
        place = FAULTS[cause][0](Random(seed), changed, size)
        after = VirtualGateway(changed, rough=True).run()
        ratios = _slowdowns(before, after, by_first_token=cause == "buffering")
        hit = [ratio for ratio in ratios.values() if ratio >= 2]
        share, (least, most) = len(hit) / len(ratios), extent.factor
        if share < extent.share[0] or median(hit) < least:
            too_small = size
        elif share > extent.share[1] or (median(hit) > most and cause not in _UNBOUNDED):
            too_large = size
        else:
            return _is_as_labelled(cause, after, ratios) and (changed, after, place)
        if too_small and too_large:
            size = (too_small * too_large) ** 0.5
        else:
            size *= 1.5 if too_small else 1 / 1.5
    return None


# A refused request has no duration to compare, and a held answer starts as late as it is long.
_UNBOUNDED = ("rate_limited", "buffering")


def _seconds(gateway, passage, by_first_token=False):
    call = passage.call
    if passage.request is None:
        return float("inf")
    truth = passage.request.truth
    if by_first_token:
        held = min(call.buffer, call.output_tokens) - 1
        return truth.first_token_at + held * truth.decode_s / call.output_tokens - passage.began
    end = gateway.delivered(passage)[1] if call.read_s else truth.finished_at + call.pause_s
    return gateway.loop.free_at(end) - passage.began


def _alone(gateway, passage):
    call = passage.call
    uncached = call.input_tokens - (passage.request.truth.cached_tokens if passage.request else 0)
    return alone_s(gateway.world.config, uncached, call.output_tokens)


def _load_factors(gateway):
    served = [passage for passage in gateway.passages if passage.request]
    return [_seconds(gateway, passage) / _alone(gateway, passage) for passage in served]


def is_healthy(gateway):
    """Under 2% of requests take twice what their work usually does. By the engines' own truth."""
    factors = _load_factors(gateway)
    usual = median(factors)
    return usual < 2 and sum(factor > 2 * usual for factor in factors) < 0.02 * len(factors)


def _slowdowns(before, after, by_first_token):
    """For each call, by its number. Those that the fault added are set against the usual."""
    usual, ratios = median(_load_factors(before)), {}
    for number, passage in enumerate(after.passages):
        if number < len(before.passages):
            was = _seconds(before, before.passages[number], by_first_token)
        else:
            was = usual * _alone(after, passage)
        if not passage.call.bypasses:
            ratios[number] = _seconds(after, passage, by_first_token) / was
    return ratios


def _is_as_labelled(cause, gateway, ratios):
    """Staging one cause can bring on another that the precedence of causes puts first."""
    hit = [gateway.passages[number] for number, ratio in ratios.items() if ratio >= 2]
    if cause in WORKLOAD:
        times = sorted(_seconds(gateway, passage) for passage in gateway.passages)
        tenth = len(times) // 10
        in_top_tenth = sum(_seconds(gateway, passage) >= times[-tenth] for passage in hit)
        return is_healthy(gateway) and in_top_tenth > 0.6 * tenth
    preempted = sum(bool(p.request and p.request.truth.preemptions) for p in hit) / len(hit)
    return preempted > 0.4 if cause == "preemption" else preempted < 0.05


def is_right(truth, findings):
    """The top findings name each cause in its place. A healthy fleet has no system finding."""
    if not truth:
        return all(found.kind != "system" for found in findings)
    top = {found.cause: found.where.to_json() for found in findings[: len(truth)]}
    return all(cause in top and _is_at(place, top[cause]) for cause, place in truth.items())


def _is_at(place, where):
    labels = place.get("labels", {})
    names = {key: value for key, value in place.items() if key != "labels"}
    return names.items() <= where.items() and labels.items() <= where.get("labels", {}).items()
