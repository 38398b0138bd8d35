"""Kinds of chat traffic, whose sharing of prefixes a replay of their records must reproduce."""

import json
from random import Random

from tailgate.load.sender import Limits, LoadRun
from tailgate.load.workloads import Arrival

SYLLABLES = ("ka", "lo", "mi", "ren", "tus", "vo", "na", "pe", "shi", "dor")


def text(random, median_bytes, spread=0.5):
    size = round(random.lognormvariate(0, spread) * median_bytes)
    words = ("".join(random.choices(SYLLABLES, k=3)) for _ in range(size // 7 + 1))
    return " ".join(words)[:size]


def say(role, content):
    return {"role": role, "content": content}


def shared_system_prompts(random, count):
    systems = [say("system", text(random, 6000)) for _ in range(12)]
    for system in random.choices(systems, [1 / rank for rank in range(1, 13)], k=count):
        yield [system, say("user", text(random, 800, spread=1))]


def growing_conversations(random, count):
    system = say("system", text(random, 1200))
    talks = [[system] for _ in range(max(3, count // 20))]
    for _ in range(count):
        talk = talks.pop(random.randrange(len(talks) // 2))  # one that has waited a while
        talk = [*talk, say("user", text(random, 700))]
        yield talk
        talks.append(
            [system] if random.random() < 0.1 else [*talk, say("assistant", text(random, 500))]
        )


def questions_on_documents(random, count):
    """The shared part ends in the middle of a message."""
    documents = [text(random, 7000) for _ in range(count // 8)]
    for document in random.choices(documents, k=count):
        yield [say("user", f"{document}\n{text(random, 600)}")]


def no_sharing(random, count):
    for _ in range(count):
        yield [say("user", text(random, 3000, spread=0.8))]


WORKLOADS = (shared_system_prompts, growing_conversations, questions_on_documents, no_sharing)


async def send_original(url, model, workload, count, per_s, seed):
    random, at_s, arrivals = Random(seed), 0.0, []
    for messages in workload(random, count):
        body = json.dumps({"model": model, "messages": messages, "stream": True}).encode()
        arrivals.append(Arrival(at_s, body, {"x-tailgate-source": "app"}))
        at_s += random.expovariate(per_s)
    limits = Limits(requests=count, duration_s=at_s + 60)
    await LoadRun(url, run="original", limits=limits).send(arrivals)
