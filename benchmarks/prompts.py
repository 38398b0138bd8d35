"""Requests that differ as an application's do: a few system prompts, and a new question each."""

import json
from random import Random

from benchmarks.captured import MODEL

USUAL_BYTES = 2000
_SYSTEM_BYTES, _SYSTEM_PROMPTS = 1200, 8
_VOCABULARY = (
    "the of and to in for on with claim account customer payment policy branch statement interest "
    "summarise explain transfer balance dispute mortgage limit review file. today, 2,400 17 why? "
    'Zürich €90 "urgent"'
)


class Prompts:
    def __init__(self):
        self._random = random = Random(0)
        words = _VOCABULARY.split()
        lines = (" ".join(random.choices(words, k=random.randint(5, 40))) for _ in range(2000))
        self._text = "\n".join(lines)
        self._systems = [self._passage(_SYSTEM_BYTES) for _ in range(_SYSTEM_PROMPTS)]
        self._count = 0

    def next(self, tokens, prompt_bytes=USUAL_BYTES, turns=1):
        """A request's seed, which chooses its answer, and its body."""
        self._count += 1
        size = (prompt_bytes - _SYSTEM_BYTES + self._random.randint(-400, 400)) // turns
        messages = [{"role": "system", "content": self._random.choice(self._systems)}]
        for turn in range(turns):
            text = f"Case {self._count}: {self._passage(size)}"
            messages.append({"role": ("user", "assistant")[turn % 2], "content": text})
        request = {"model": MODEL, "messages": messages, "stream": True, "seed": self._count}
        request |= {"max_tokens": tokens, "ignore_eos": True}
        return self._count, json.dumps(request, ensure_ascii=False).encode()

    def _passage(self, size):
        pieces = []
        while size > 0:
            start = self._random.randrange(len(self._text))
            pieces.append(self._text[start : start + size])
            size -= len(pieces[-1])
        return "".join(pieces)
