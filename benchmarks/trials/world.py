"""A fleet and its traffic, drawn at random. Faults then change what is drawn here."""

import math
from dataclasses import dataclass, field
from random import Random

from tailgate import sim

BLOCK = 64


def between(rng, low, high):
    """Even on a log scale."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


@dataclass
class Call:
    at: float
    app: str
    user: str
    pieces: tuple[tuple[int, int], ...]  # (identity, tokens); the first is the system prompt
    answer: int
    session: str | None = None
    stream: bool = True
    stamp: int | None = None  # a changing value at the start of the system prompt
    reasoning: int = 0
    thinking: str | None = None
    hides_reasoning: bool = False
    tool_tokens: int = 0  # the answer's end, which the engine holds back until it is whole
    structured: bool = False
    max_tokens: int | None = None
    pin: int | None = None
    bypasses: bool = False  # goes straight to the pinned replica
    read_s: float = 0.0  # how long its client takes for each token
    buffer: int = 1  # tokens that a hop collects
    delay_s: float = 0.0  # on the way to the engine
    pause_s: float = 0.0  # in mid-answer, for this request alone
    failure: tuple[str, float] | None = None  # of the first attempt: reason and seconds

    @property
    def input_tokens(self):
        return sum(tokens for _, tokens in self.pieces)

    @property
    def output_tokens(self):
        return self.answer + self.reasoning


@dataclass
class World:
    seed: int
    config: sim.EngineConfig
    replicas: int
    calls: list[Call]
    routing: dict
    signals: bool = True
    provider: bool = False
    reports_reasoning: bool = True
    reach: float = 1.0  # a factor on the share of requests that a fault strikes
    noise_s: float = 0.0  # the size of the host's hiccups
    labels: dict[int, dict[str, str]] = field(default_factory=dict)
    engine_faults: list[sim.Fault] = field(default_factory=list)
    configs: dict[int, sim.EngineConfig] = field(default_factory=dict)  # for single replicas
    loop_blocks: list[tuple[float, float]] = field(default_factory=list)  # from, until

    @property
    def period_s(self):
        return max(call.at for call in self.calls)

    def name(self, replica):
        return "api.provider.example:443" if self.provider else f"pod-{replica}"


def alone_s(config, uncached, output):
    """What the request takes on an idle engine."""
    prefill = uncached / 1e3 * (config.prefill_ms + config.attention_ms * uncached / 2e3)
    return (config.ttft_ms + prefill + config.tpot_ms * (output - 1)) / 1e3


@dataclass
class Shape:
    """The ranges to draw from. A cause narrows those that it needs to occur at all."""

    replicas: tuple[int, int] = (1, 8)
    busy: tuple[float, float] = (0.7, 8)  # requests at once on a replica
    system: tuple[int, int] = (100, 2500)
    prompt: tuple[int, int] = (40, 900)
    answer: tuple[int, int] = (30, 200)
    spread: tuple[float, float] = (0.2, 0.9)  # sigma of the answers' lengths
    prefill: tuple[float, float] = (1.5, 6)  # 1,000 prompt tokens, in decode steps
    batching: tuple[float, float] = (0.003, 0.04)  # each further request, in decode steps
    policies: tuple[str, ...] = ("prefix", "prefix", "least_load", "round_robin", "sticky")
    unstreamed: float = 0.3  # the chance that one app doesn't stream


def draw_world(rng: Random, shape: Shape, count=None):
    tpot = between(rng, 4, 80)
    prefill = tpot * between(rng, *shape.prefill)
    stock = rng.random() < 0.35
    config = sim.EngineConfig(
        tpot_ms=tpot,
        ttft_ms=tpot * rng.uniform(1, 5),
        batch_ms=tpot * between(rng, *shape.batching),
        context_ms=tpot * between(rng, 0.0005, 0.004),
        prefill_ms=prefill,
        attention_ms=prefill * rng.uniform(0, 0.02),
        jitter=rng.choice((0.02, 0.05, 0.1)),
        chunk_tokens=rng.choice((2048, 8192, 16384)),
        kv_tokens=rng.choice((400_000, 800_000)),
        block_size=BLOCK,
        per_request_metrics=not stock,
    )
    replicas = rng.randint(*shape.replicas)
    count = count or round(between(rng, 300, 1000))
    calls = _draw_calls(rng, shape, count)
    each_s = sum(alone_s(config, c.pieces[-1][1], c.answer) for c in calls) / count
    # A period must be many requests long, or nothing in it comes and goes.
    rate = min(between(rng, *shape.busy) * replicas, count / 20) / each_s
    at = 0.0
    for call in calls:
        call.at = at = at + rng.expovariate(rate)
    policy = rng.choice(shape.policies)
    return World(rng.getrandbits(32), config, replicas, calls, {"policy": policy})


def _draw_calls(rng, shape, count):
    names = rng.sample(("chat", "search", "kyc", "claims", "coder", "mail"), rng.randint(1, 4))
    answer, prompt = between(rng, *shape.answer), between(rng, *shape.prompt)
    apps = [
        {
            "name": name,
            "system": (rng.getrandbits(48), round(between(rng, *shape.system))),
            "prompt": prompt * between(rng, 0.6, 1.6),
            "answer": answer * between(rng, 0.75, 1.3),
            "turns": rng.choice((1, 1, 1, 5)),
            "stream": number != 1 or rng.random() > shape.unstreamed,
        }
        for number, name in enumerate(names)
    ]
    weights = [rng.uniform(1, 3) for _ in apps]
    spread, prompt_spread = rng.uniform(*shape.spread), rng.uniform(0.1, 0.7)
    calls, histories = [], {}
    for app in rng.choices(apps, weights, k=count):
        user = f"u{rng.randrange(40)}"
        history = histories.get((app["name"], user), ())
        if len(history) >= app["turns"]:
            history = ()
        tokens = 1 + round(app["prompt"] * rng.lognormvariate(0, prompt_spread))
        history = histories[app["name"], user] = (*history, (rng.getrandbits(48), tokens))
        length = min(3000, 2 + round(app["answer"] * rng.lognormvariate(0, spread)))
        session = f"{history[0][0]:016x}"
        pieces = (app["system"], *history)
        calls.append(Call(0, app["name"], user, pieces, length, session, app["stream"]))
    return calls
