"""Traffic that is awkward to judge, on a fleet with nothing wrong."""

from benchmarks.trials.world import between


def some(rng, world, low=0.06, high=0.18):
    share = rng.uniform(low, high) * world.reach
    return [call for call in world.calls if rng.random() < share]


def _heavy_tail(rng, world):
    for call in world.calls:
        call.answer = min(4000, round(call.answer * 0.5 * rng.paretovariate(1.5)) + 1)


def _thinking(rng, world, hidden=False):
    world.reports_reasoning = rng.random() < 0.6
    size = between(rng, 1, 6)
    for call in some(rng, world, 0.05, 0.5):
        call.thinking, call.hides_reasoning = "on", hidden
        call.reasoning = min(3000, round(call.answer * size * rng.lognormvariate(0, 0.5)))


def _tool_calls(rng, world):
    for call in some(rng, world, 0.05, 0.4):
        call.tool_tokens = round(between(rng, 60, 600))
        call.answer = call.tool_tokens + rng.choice((0, 12))


def _long_prompts(rng, world):
    tokens = between(rng, 3000, 16000)
    for call in some(rng, world, 0.03, 0.15):
        piece = (rng.getrandbits(48), round(tokens * rng.uniform(0.5, 1.5)))
        call.pieces = (call.pieces[0], piece)


def _noisy_host(rng, world):
    world.noise_s = between(rng, 0.003, 0.04)
    step_s = world.config.tpot_ms / 1e3
    for call in world.calls:
        call.delay_s = 2 * step_s * rng.lognormvariate(0, 0.8)
        call.pause_s = min(1, 0.1 * call.answer * step_s * rng.expovariate(1))


QUIRKS = {
    "plain": lambda rng, world: None,
    "heavy tail": _heavy_tail,
    "mixed thinking": _thinking,
    "hidden thinking": lambda rng, world: _thinking(rng, world, hidden=True),
    "long tool calls": _tool_calls,
    "long prompts": _long_prompts,
    "noisy host": _noisy_host,
}
