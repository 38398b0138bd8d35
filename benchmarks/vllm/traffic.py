"""What a trial's apps send: each call's time, its lengths, and what it shares with other calls."""

import json
import math
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from tailgate.load.traces import BLOCK_TOKENS
from tailgate.load.workloads import made_up_text

TRACES = ("azure_2023_conversation.csv", "mooncake_conversation.jsonl")
_LONGEST_ANSWER = 400
_MOST_TURNS = 7
_TURN_GAP_S = 3


@dataclass(frozen=True)
class Call:
    at_s: float
    app: str
    passages: tuple  # (role, name, tokens). Equal names are equal text.
    new_tokens: int  # what a perfect prefix cache would leave to compute
    answer_tokens: int
    stream: bool
    headers: dict = field(default_factory=dict)
    # The rest is set by faults.
    direct_to: int | None = None  # a replica, bypassing the gateway
    pinned_to: int | None = None


def chat_body(call, salt):
    """A new salt keeps an earlier run's text out of an engine's cache."""

    def text(passages):
        return made_up_text((f"{salt}/{name}", tokens) for _, name, tokens in passages)

    messages = [
        {"role": role, "content": text(passages)}
        for role, passages in groupby(call.passages, key=lambda passage: passage[0])
    ]
    body = {"model": "paced", "messages": messages, "max_tokens": call.answer_tokens}
    return json.dumps(body | {"stream": call.stream}).encode()


@dataclass(frozen=True)
class App:
    name: str
    weight: float
    system_tokens: int
    message_tokens: int  # the median, as for answers
    answer_tokens: int
    answer_sigma: float = 0.4
    follow_ups: float = 0  # the share of calls that continue a conversation
    streamed: float = 1
    templates: int = 1
    names_templates: bool = False


def draw_app(random, kind, name, prompt_scale):
    system, message, answer, follow_ups = {
        "chat": ((150, 900), (30, 150), (25, 50), 0.7),
        "retrieval": ((100, 600), (700, 2500), (18, 40), 0),
        "agent": ((2500, 7000), (100, 450), (14, 30), 0.85),
    }[kind]
    return App(
        name,
        weight=random.uniform(1, 3),
        system_tokens=round(random.randint(*system) * prompt_scale),
        message_tokens=round(random.randint(*message) * prompt_scale),
        answer_tokens=random.randint(*answer),
        answer_sigma=random.choice((0.3, 0.5, 0.5, 0.7, 1.1)),
        follow_ups=follow_ups,
        templates=1 if kind == "agent" else random.randint(1, 2),
        names_templates=random.random() < 0.5,
    )


def arrivals(random, rate, start_s, end_s):
    """A Poisson process, with its count fixed so that a fault has the size it was given."""
    return sorted(random.uniform(start_s, end_s) for _ in range(round(rate * (end_s - start_s))))


def app_calls(random, apps, times):
    def around(median, sigma):
        return max(2, round(median * math.exp(sigma * max(-2.5, min(2.5, random.gauss())))))

    conversations = {app.name: [] for app in apps}  # each one's latest call
    for at_s in times:
        (app,) = random.choices(apps, [app.weight for app in apps])
        name = f"{app.name}/{at_s}"
        ready = [call for call in conversations[app.name] if at_s - call.at_s > _TURN_GAP_S]
        if ready and random.random() < app.follow_ups:
            last = random.choice(ready)
            conversations[app.name].remove(last)
            earlier = (*last.passages, ("assistant", f"{name}/answer", last.answer_tokens))
        else:
            template = f"{app.name}-{random.randrange(app.templates) + 1}"
            earlier = (("system", template, app.system_tokens),)
        message_tokens = around(app.message_tokens, 0.35)
        call = Call(
            at_s,
            app.name,
            (*earlier, ("user", name, message_tokens)),
            new_tokens=message_tokens,
            answer_tokens=min(_LONGEST_ANSWER, around(app.answer_tokens, app.answer_sigma)),
            stream=random.random() < app.streamed,
            headers={"x-tailgate-template": earlier[0][1]} if app.names_templates else {},
        )
        if len(call.passages) < 2 * _MOST_TURNS:
            conversations[app.name].append(call)
        yield call


def trace_calls(random, trace, rate, start_s, end_s, streamed):
    """Consecutive requests of a public trace, stretched in time and shrunk to a trial's sizes."""
    count = round(rate * (end_s - start_s))
    first = random.randrange(len(trace) - count)
    rows = trace[first : first + count]
    # Mooncake rounds its times to about 3 s, so arrivals are spread out to the next time.
    ticks = sorted({row.at_s for row in rows})
    next_tick = dict(pairwise(ticks))
    times = [random.uniform(row.at_s, next_tick.get(row.at_s, row.at_s)) for row in rows]
    stretch = (end_s - start_s) / (ticks[-1] - ticks[0])
    prompt_scale, answer_scale = (0.06, 0.1) if rows[0].block_ids else (0.8, 0.2)
    seen = set()
    for at_s, row in sorted(zip(times, rows, strict=True), key=lambda pair: pair[0]):
        block_tokens = BLOCK_TOKENS if row.block_ids else row.input_tokens
        tokens = max(1, round(block_tokens * prompt_scale))
        names = [f"block/{block}" for block in row.block_ids or [at_s]]
        yield Call(
            start_s + (at_s - ticks[0]) * stretch,
            "public",
            tuple(("user", name, tokens) for name in names),
            new_tokens=tokens * len(set(names) - seen),
            answer_tokens=max(2, round(row.output_tokens * answer_scale)),
            stream=random.random() < streamed,
        )
        seen.update(names)
