"""How often `miss_reason` agrees with what simulated engines know, over randomly drawn fleets.

The tracker sees request bodies and usage, as in the gateway. The engines see the same prompts
through a chat template and a tokenizer that the tracker knows nothing of.
"""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from random import Random

import msgspec

from tailgate import sim
from tailgate.prefix import PrefixTracker
from tailgate.wire.prompt import prompt_parts
from tests.support.chat_apps import HABITS, TOKEN, App

LOSSES = {"evicted": "evicted", "expired": "expired", "restarted": "replica_restarted"}


@dataclass(frozen=True)
class Setup:
    replicas: int
    block_size: int
    kv_tokens: int
    ttl: float | None
    capacity_told: bool
    random_routing: bool
    restarts: bool
    one_never_caches: bool
    tools_first: bool

    @classmethod
    def draw(cls, rng):
        return cls(
            replicas=rng.choice([1, 2, 4, 8]),
            block_size=rng.choice([16, 64, 128]),
            kv_tokens=rng.choice([20_000, 50_000, 1_000_000]),
            ttl=rng.choice([None, None, rng.uniform(20, 90)]),
            capacity_told=rng.random() < 0.5,
            random_routing=rng.random() < 0.5,
            restarts=rng.random() < 0.5,
            one_never_caches=rng.random() < 0.15,
            tools_first=rng.random() < 0.5,
        )


def tokenize(request, setup):
    block_size = setup.block_size
    turns = [f"<{m['role']}>{m['content']}</>" for m in request["messages"]]
    if request["tools"]:
        turns.insert(0 if setup.tools_first else 1, json.dumps(request["tools"]))
    tokens = TOKEN.findall("".join(turns).encode())
    blocks, link = [], 0
    for end in range(block_size, len(tokens) + 1, block_size):
        link = hash((link, zlib.crc32(b"".join(tokens[end - block_size : end]))))
        blocks.append(link)
    return sim.Prompt(len(tokens), tuple(blocks), block_size)


class Trial:
    def __init__(self, seed, conversations, counts):
        self.counts = counts
        self.rng = rng = Random(seed)
        self.setup = setup = Setup.draw(rng)
        self.clock = sim.VirtualClock()
        self.tracker = PrefixTracker(b"benchmark")
        self.outcomes = Counter()
        self.intended_blocks = set()
        self.engines = {f"r{n}": self.start_engine(n) for n in range(setup.replicas)}
        apps = [App(habit, rng) for habit in (*HABITS, "steady", "steady")]
        at = 0.0
        for number in range(conversations):
            at += rng.expovariate(0.25 * setup.replicas**0.5)
            app = rng.choice(apps)
            user = f"{rng.choice(app.words)} {number}"
            self.clock.call_at(at, self.turn, app, user, [], rng.randint(1, app.turns))
        for name in self.engines if setup.restarts else ():
            self.clock.call_at(rng.uniform(0, at), self.restart, name)

    def start_engine(self, number):
        setup = self.setup
        config = sim.EngineConfig(
            block_size=setup.block_size,
            kv_tokens=setup.kv_tokens,
            cache_ttl_s=setup.ttl,
            prefix_caching=not (setup.one_never_caches and number == 0),
        )
        engine = sim.Engine(self.clock, config, number)
        engine.inject(sim.Fault(kind="reject", share=0.03))
        if setup.capacity_told:
            self.tracker.set_capacity(f"r{number}", setup.kv_tokens)
        return engine

    def restart(self, name):
        self.engines[name].crash()
        self.engines[name].start()
        self.clock.call_later(1, self.tracker.restarted, name)  # seen at the next scrape

    def turn(self, app, user, history, turns_left):
        history = [*history, app.say("user")]
        request, intended = app.call(history, user, self.clock.now)
        fields = msgspec.json.decode(json.dumps(request), type=dict[str, msgspec.Raw])
        prompt = self.tracker.read("sim", prompt_parts("chat", fields))
        rendered = tokenize(request, self.setup)
        repeats = self.repeats_itself(tokenize(intended, self.setup), rendered)
        repeats = repeats and request != intended
        answer = app.say("assistant")

        def next_turn():
            if turns_left > 1:
                pause = self.rng.lognormvariate(3, 1)
                self.clock.call_later(
                    pause, self.turn, app, user, [*history, answer], turns_left - 1
                )

        self.attempt(prompt, rendered, repeats, len(answer["content"]) // 4 + 1, next_turn)

    def repeats_itself(self, intended, rendered):
        """Whether less than half of what is sent would be new, but for the app's habit."""
        seen = sum(block in self.intended_blocks for block in intended.blocks)
        self.intended_blocks.update(intended.blocks)
        return 2 * (intended.tokens - seen * intended.block_size) <= rendered.tokens

    def attempt(self, prompt, rendered, repeats, output_tokens, next_turn):
        names = self.rng.sample(list(self.engines), len(self.engines))
        warm = self.tracker.warm(prompt, self.clock.now)
        follow = not self.setup.random_routing and self.rng.random() < 0.9
        name = max(names, key=lambda n: warm.get(n, 0)) if follow else names[0]
        elsewhere = {
            fate(e, rendered, self.clock.now) for n, e in self.engines.items() if n != name
        }
        visit = self.tracker.dispatched(prompt, name, self.clock.now)

        def finish(request):
            if request.outcome != "ok":
                self.tracker.abandoned(visit)
                retry = (prompt, rendered, repeats, output_tokens, next_turn)
                self.clock.call_later(0.1, self.attempt, *retry)
                return
            verdict = self.tracker.finished(
                visit,
                rendered.tokens,
                request.truth.cached_tokens if self.counts else None,
                self.clock.now,
                output_tokens=output_tokens,
                kv_usage=self.engines[name].stats()[0].kv_usage,
            )
            if verdict.miss_reason:
                truth = true_reason(request, elsewhere, repeats, verdict.miss_reason)
                self.outcomes[truth, verdict.miss_reason] += 1
            next_turn()

        self.engines[name].submit(sim.Request(rendered, output_tokens, on_finish=finish))


def fate(engine, prompt, now):
    """What became, on this engine, of the block that decides between hit and miss."""
    half = -(-prompt.tokens // (2 * prompt.block_size))
    if half > len(prompt.blocks):
        return None
    cache, block = engine.ranks[0].cache, prompt.blocks[half - 1]
    if cache.holds(block, now):
        return "other_replica"
    return LOSSES.get(cache.explain_miss([block])[0])


def true_reason(request, elsewhere, repeats, named):
    truth = request.truth
    if 2 * truth.cached_tokens >= request.prompt.tokens:
        return "hit"
    if truth.miss_reason in ("too_short", "disabled"):
        return "too_short" if truth.miss_reason == "too_short" else "never_caches"
    if 2 * (truth.cached_tokens + truth.lost_tokens) >= request.prompt.tokens:
        return LOSSES[truth.miss_reason]
    if "other_replica" in elsewhere:
        return "other_replica"
    if losses := sorted(elsewhere - {None}):
        # Only other replicas had it, and each lost it in its own way: any of those is true.
        return named if named in losses else losses[0]
    return "prefix_changed" if repeats else "first_seen"


def run_trial(seed, conversations, counts=True):
    trial = Trial(seed, conversations, counts)
    trial.clock.run()
    return trial.setup, trial.outcomes


def agreement(outcomes):
    return sum(n for (truth, named), n in outcomes.items() if truth == named) / outcomes.total()
