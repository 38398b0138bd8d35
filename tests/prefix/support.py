import json
from random import Random

import msgspec

from tailgate.wire.prompt import prompt_parts

KEY = b"a test key"
_WORDS = ["".join(Random(n).choices("etaoinshrdlu", k=2 + n % 7)) for n in range(2000)]


def prose(size, seed):
    rng = Random(seed)
    words = rng.choices(_WORDS, k=size // 3 + 1)
    ends = rng.choices([" ", ", ", ". "], [12, 1, 1], k=len(words))
    return "".join(map(str.__add__, words, ends))[:size]


def tool(name, size=300):
    return {"type": "function", "function": {"name": name, "description": prose(size, name)}}


def parts_of(body, dialect="chat", **layout):
    encoded = body if isinstance(body, bytes) else json.dumps(body, **layout)
    return prompt_parts(dialect, msgspec.json.decode(encoded, type=dict[str, msgspec.Raw]))


def chat(system, *turns, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(turns):
        messages.append({"role": ("user", "assistant")[number % 2], "content": turn})
    return parts_of({"messages": messages, **fields})


def completion(text):
    return [("prompt", [text.encode()])]


def serve(tracker, parts, replica="a", now=0.0, cached=0.0, template=None, **evidence):
    """One whole request, of which the engine finds the share `cached`, in blocks of 16 tokens."""
    prompt = tracker.read("m", parts, template)
    tokens = prompt.size // 4
    visit = tracker.dispatched(prompt, replica, now)
    return tracker.finished(visit, tokens, int(tokens * cached) // 16 * 16, now, **evidence)


def warm(tracker, parts, now=0.0):
    return tracker.warm(tracker.read("m", parts), now)
