"""A made-up prompt: the start of an earlier one, then words of its own."""

from dataclasses import dataclass, field
from itertools import count, pairwise

from tailgate.load.prompts import BYTES_PER_TOKEN, made_up_text
from tailgate.load.target import Target
from tailgate.load.workloads.planned import Planned
from tailgate.wire.values import Json

# For a target that doesn't take ignore_eos.
_KEEP_WRITING = "\nTell a very long story with some of those words."
_MOST_BREAKPOINTS = 4
_passage_numbers = count()


@dataclass(slots=True)
class _Passage:
    """The words that one request added."""

    number: int = field(default_factory=lambda: next(_passage_numbers))
    reused_to: set[int] = field(default_factory=set)  # where later requests leave it


@dataclass(slots=True, kw_only=True, repr=False)
class Shape(Planned):
    system_tokens: int = 0  # so many of the first are the system prompt
    # Each with the position in the prompt at which it ends.
    _passages: list[tuple[_Passage, int]] = field(init=False)

    def __post_init__(self) -> None:
        self.input_tokens = max(1, self.input_tokens)
        self.output_tokens = max(1, self.output_tokens)
        self.system_tokens = min(self.system_tokens, self.input_tokens - 1)
        self._passages = [(_Passage(), self.input_tokens)]

    def begin_like(self, earlier: "Shape", tokens: int) -> "Shape":
        tokens = min(tokens, earlier.input_tokens, self.input_tokens)
        if tokens <= 0:
            return self
        # A change of role within the shared words would end the sharing there.
        if tokens < earlier.system_tokens:
            self.system_tokens = max(self.system_tokens, tokens)
        else:
            self.system_tokens = earlier.system_tokens
        self.system_tokens = min(self.system_tokens, self.input_tokens - 1)
        kept = [(passage, end) for passage, end in earlier._passages if end < tokens]
        last = earlier._passages[len(kept)][0]
        last.reused_to.add(tokens)
        self._passages = [*kept, (last, tokens), self._passages[-1]]
        self.shared_tokens = tokens
        return self

    def body(self, target: Target, salt: str) -> Json:
        starts = [0, *(end for _, end in self._passages)]
        text = made_up_text(
            (f"{salt}/{passage.number}", end - start)
            for (passage, end), start in zip(self._passages, starts, strict=False)
        )
        ending = "" if target.ignore_eos else _KEEP_WRITING
        prompt = self._anthropic if target.api == "anthropic" else self._openai
        return target.settings(self.output_tokens) | prompt(text, ending)

    def _openai(self, text: str, ending: str) -> Json:
        cut = self.system_tokens * BYTES_PER_TOKEN
        system = [{"role": "system", "content": text[:cut]}] if cut else []
        return {"messages": [*system, {"role": "user", "content": text[cut:] + ending}]}

    def _anthropic(self, text: str, ending: str) -> Json:
        """A block ends, and may have a breakpoint, wherever any request stops sharing."""
        reused = {at for passage, end in self._passages for at in passage.reused_to if at <= end}
        worth_caching = sorted((reused | {self.system_tokens}) - {0})
        marked = {*worth_caching[1 - _MOST_BREAKPOINTS :], self.system_tokens or min(reused or {0})}
        system: list[Json] = []
        content: list[Json] = []
        for start, end in pairwise(sorted({0, *worth_caching, self.input_tokens})):
            words = text[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN]
            block: Json = {"type": "text", "text": words}
            if end in marked:
                block["cache_control"] = {"type": "ephemeral"}
            (system if end <= self.system_tokens else content).append(block)
        if ending:
            content.append({"type": "text", "text": ending})
        messages = {"messages": [{"role": "user", "content": content}]}
        return {"system": system, **messages} if system else messages


@dataclass(frozen=True)
class Lengths:
    """A prefix, sent as the system prompt, then a question that is new each time."""

    prefix: int
    question: int
    output: int

    def request(self, after: Shape | None = None) -> Shape:
        """With the prefix of `after`, or else a new one."""
        shape = Shape(
            input_tokens=self.prefix + self.question,
            output_tokens=self.output,
            system_tokens=self.prefix,
        )
        return shape.begin_like(after, self.prefix) if after else shape
