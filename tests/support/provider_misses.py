"""The providers of `miss_reasons.py`: apps that mark their prompts well or badly, hot or seldom.

The truth is worked out from the simulated provider's own account of each request.
"""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from random import Random

import msgspec

from tailgate import sim
from tailgate.prefix import PrefixTracker
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import read_cache_request
from tests.support.chat_apps import HABITS, TOKEN, App

MARKINGS = ("none", "system", "last", "system_and_last", "top_level", "parallel_tools")
BLOCK_SIZE = 128
REASONS = {
    "other_machine": "other_replica",
    "disabled": "never_caches",
    **{name: name for name in ("expired", "too_short", "no_breakpoint")},
}


@dataclass(frozen=True)
class Setup:
    dialect: str
    min_tokens: int
    ttl: float
    conversations_a_minute: float
    caches: bool

    @classmethod
    def draw(cls, rng):
        anthropic = rng.random() < 0.5
        return cls(
            dialect="anthropic" if anthropic else "chat",
            min_tokens=rng.choice([512, 1024, 1024, 4096]) if anthropic else 1024,
            ttl=300 if anthropic else rng.choice([300, rng.uniform(300, 600), 1800]),
            conversations_a_minute=rng.choice([0.3, 3, 300]),
            caches=rng.random() < 0.95,
        )


def as_anthropic(request, marking, ttl):
    mark = {"cache_control": {"type": "ephemeral", "ttl": ttl}}
    system = [m["content"] for m in request["messages"] if m["role"] == "system"]
    body = {
        "tools": [tool["function"] for tool in request["tools"]],
        "system": [{"type": "text", "text": text} for text in system],
        "messages": [
            {"role": m["role"], "content": _blocks(m, 24 if marking == "parallel_tools" else 1)}
            for m in request["messages"][len(system) :]
        ],
    }
    if marking.startswith("system") and system:
        body["system"][-1] |= mark
    if marking in ("last", "system_and_last", "parallel_tools"):
        body["messages"][-1]["content"][-1] |= mark
    return body | mark if marking == "top_level" else body


def _blocks(message, most):
    """Some turns come as many blocks, as the results of parallel tool calls do."""
    text = message["content"]
    count = most if zlib.crc32(text.encode()) % 4 == 0 else 1
    return [{"type": "text", "text": text[n::count] or "."} for n in range(count)]


@lru_cache(maxsize=4096)
def as_tokens(text):
    """Four bytes for each token of a tokenizer that the tracker knows nothing of."""
    return b"".join(zlib.crc32(token).to_bytes(4) for token in TOKEN.findall(text.encode()))


def render(body, dialect):
    if dialect == "chat":
        turns = [f"<{m['role']}>{m['content']}</>" for m in body["messages"]]
        tokens = b"".join(map(as_tokens, [json.dumps(body["tools"]), *turns]))
        return sim.Prompt.from_text(tokens, BLOCK_SIZE)
    blocks = [sim.Block(as_tokens(json.dumps(tool))) for tool in body["tools"]]
    for block in body["system"] + [b for message in body["messages"] for b in message["content"]]:
        blocks.append(
            sim.Block(as_tokens(block["text"]), block.get("cache_control", {}).get("ttl"))
        )
    if "cache_control" in body:
        blocks[-1] = blocks[-1]._replace(ttl=body["cache_control"]["ttl"])
    return sim.MarkedPrompt.from_blocks(blocks)


class Trial:
    def __init__(self, seed, conversations):
        self.rng = rng = Random(seed)
        self.setup = setup = Setup.draw(rng)
        self.clock = sim.VirtualClock()
        self.tracker = PrefixTracker(b"benchmark")
        self.outcomes = Counter()
        self.sent, self.intended = set(), set()
        config = sim.ProviderConfig(
            min_cache_tokens=setup.min_tokens,
            cache_ttl_s=setup.ttl,
            spill_rpm=15,
            prefix_caching=setup.caches,
        )
        self.provider = sim.Provider(self.clock, config, seed)
        apps = [App(habit, rng, scale=3) for habit in (*HABITS, "steady", "steady", "steady")]
        for app in apps:
            app.marking, app.ttl = rng.choice(MARKINGS), rng.choice(["5m", "5m", "1h"])
        at = 0.0
        for number in range(conversations):
            at += rng.expovariate(setup.conversations_a_minute / 60)
            app = rng.choice(apps)
            user = f"{rng.choice(app.words)} {number}"
            self.clock.call_at(at, self.turn, app, user, [], rng.randint(1, app.turns))

    def turn(self, app, user, history, turns_left):
        dialect, tracker, clock = self.setup.dialect, self.tracker, self.clock
        history = [*history, app.say("user")]
        body, intended = bodies = app.call(history, user, clock.now)
        if dialect == "anthropic":
            body, intended = (as_anthropic(each, app.marking, app.ttl) for each in bodies)
        fields = msgspec.json.decode(json.dumps(body), type=dict[str, msgspec.Raw])
        prompt = tracker.read("sim", prompt_parts(dialect, fields))
        visit = tracker.dispatched(prompt, "provider", clock.now, at_provider=True)
        rendered = render(body, dialect)
        sent_before = remember(rendered, self.sent)
        meant = render(intended, dialect)
        # Less than half would be new, but for the app's habit.
        repeats = 2 * (meant.tokens - remember(meant, self.intended)) <= rendered.tokens
        otherwise = "prefix_changed" if repeats and body != intended else "first_seen"
        if rendered.tokens / 2 <= sent_before < self.setup.min_tokens:
            otherwise = "too_short"
        answer = app.say("assistant")

        def begin(_):
            tracker.provider_answers(visit, read_cache_request(dialect, fields), clock.now)

        def finish(request):
            truth = request.truth
            written = truth.cache_write_tokens if dialect == "anthropic" else None
            counts = (rendered.tokens, truth.cached_tokens)
            verdict = tracker.finished(visit, *counts, clock.now, cache_write_tokens=written)
            if verdict.cache == "miss":
                self.outcomes[true_reason(request) or otherwise, verdict.miss_reason] += 1
            if turns_left > 1:
                pause = self.rng.lognormvariate(4.5, 1.7)
                clock.call_later(pause, self.turn, app, user, [*history, answer], turns_left - 1)

        tokens = len(answer["content"]) // 4 + 1
        self.provider.submit(sim.Request(rendered, tokens, on_first_token=begin, on_finish=finish))


def remember(prompt, seen):
    """Returns how many of its tokens were a prefix of an earlier prompt."""
    if isinstance(prompt, sim.MarkedPrompt):
        ends = dict(zip(prompt.prefixes, prompt.ends, strict=True))
    else:
        ends = {block: (n + 1) * BLOCK_SIZE for n, block in enumerate(prompt.blocks)}
    tokens = max((end for key, end in ends.items() if key in seen), default=0)
    seen.update(ends)
    return tokens


def true_reason(request):
    """None if the provider's rules are not to blame."""
    truth, prompt = request.truth, request.prompt
    marked = isinstance(prompt, sim.MarkedPrompt)
    stored = truth.cached_tokens + truth.cache_write_tokens
    if truth.miss_reason == "disabled" or (marked and not stored):
        return REASONS[truth.miss_reason]
    if truth.miss_reason == "too_short" and not marked:
        return "too_short"
    if 2 * (truth.cached_tokens + truth.lost_tokens) >= prompt.tokens:
        if marked and 2 * stored < prompt.tokens:
            return "no_breakpoint"  # whatever else befell the marked part
        return REASONS[truth.miss_reason]
    return None


def run_provider_trial(seed, conversations):
    trial = Trial(seed, conversations)
    trial.clock.run()
    return trial.setup, trial.outcomes
