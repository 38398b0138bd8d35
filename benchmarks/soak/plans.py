"""What each request is, from the seed and its number alone. Client and replica both work it out."""

import random
from dataclasses import dataclass
from functools import cache, cached_property

from benchmarks.soak import dialects

MODEL, NARROW_MODEL, UNREACHABLE_MODEL = "main", "narrow", "unreachable"
_SYSTEMS = [f"You work in {team}. Answer from the file. " * 8 for team in ("loans", "cards", "tax")]
# The gateway remembers 100,000 IDs of Responses, which would take the whole run to fill.
_ANSWER_IDS = 4000


@dataclass(frozen=True)
class Kind:
    name: str
    per_deck: int
    sees: str  # what its client sees, unless a replica is made to fail: see `answers.Seen`
    replica: str = "answers"
    client: str = "reads"
    stream: bool = True
    model: str | None = MODEL
    status: int = 200
    tokens: int | None = None
    pace_s: float = 0.003
    padding: int = 0  # of each token


def _leaves(phase, replica, **more):
    return Kind(f"leaves_{phase}", 3, "left", replica, f"leaves_{phase}", **more)


_LARGE = {"tokens": 64, "padding": 12_000}  # more than the sockets on the way hold
KINDS = (
    Kind("stream", 300, "whole"),
    Kind("unstreamed", 130, "whole", stream=False),
    Kind("long_stream", 8, "whole", tokens=30, pace_s=0.03),
    Kind("large_upload", 1, "whole", client="uploads_much"),
    Kind("reads_slowly", 1, "whole", client="reads_slowly", **_LARGE),
    Kind("stops_reading", 1, "broken", client="stops_reading", **_LARGE),
    Kind("stops_uploading", 1, "gateway_error", client="stops_uploading"),
    _leaves("in_head", "answers"),
    _leaves("in_upload", "answers"),
    _leaves("connecting", "answers", model=UNREACHABLE_MODEL),
    _leaves("before_head", "hangs_before_head"),
    _leaves("unstreamed", "hangs_before_head", stream=False),
    _leaves("before_token", "hangs_before_token"),
    _leaves("mid_stream", "hangs_mid_stream"),
    _leaves("after_finish", "hangs_after_finish"),
    Kind("reset_mid_stream", 4, "broken", "resets"),
    Kind("reset_mid_body", 2, "broken", "resets", stream=False),
    Kind("ends_early", 4, "broken", "ends_early"),
    Kind("error_event", 3, "replica_error", "sends_error_event"),
    Kind("never_answers", 1, "gateway_error", "hangs_before_head"),
    Kind("falls_silent", 1, "broken", "hangs_mid_stream"),
    *(Kind(f"status_{n}", 2, "replica_error", "refuses", status=n) for n in (400, 429, 500, 503)),
    Kind("unknown_model", 3, "gateway_error", model=None),
)
# These come together, so that the first holds the pool's one slot while the others queue.
_QUEUEING = (
    Kind("holds_slot", 1, "whole", model=NARROW_MODEL, tokens=10, pace_s=0.02),
    *(_leaves("queued", "hangs_before_head", model=NARROW_MODEL),) * 2,
    Kind("queues", 1, "whole", model=NARROW_MODEL),
)
BY_NAME = {kind.name: kind for kind in (*KINDS, *_QUEUEING)}
DECK_SIZE = sum(kind.per_deck for kind in KINDS) + len(_QUEUEING)


@cache
def _deck(seed):
    kinds = [kind for kind in KINDS for _ in range(kind.per_deck)]
    random.Random(seed).shuffle(kinds)
    return [*kinds, *_QUEUEING]


class Plan:
    def __init__(self, seed, number):
        self.number = number
        self.kind = kind = _deck(seed)[number % DECK_SIZE]
        chance = random.Random(f"{seed}/{number}")
        self.marker = f"{number + 1:012x}{chance.getrandbits(80):020x}"  # also its trace ID
        self.dialect = chance.choice(dialects.STREAMED if kind.stream else dialects.ALL)
        self.model = kind.model or f"unknown-{number}"
        self.asks_usage = chance.random() < 0.3
        self.resets = chance.random() < 0.5  # if its client leaves
        self.closes = chance.random() < 0.05  # its connection, afterwards
        self.cut = chance.random()  # where writes split an event
        self._system = chance.choice(_SYSTEMS)
        self._tokens = kind.tokens or chance.randint(2, 9)

    @staticmethod
    def number_in(marker):
        return int(marker[:12], 16) - 1

    @property
    def path(self):
        return dialects.path(self.dialect, self.model, self.kind.stream)

    @cached_property
    def body(self):
        kind = self.kind
        # One prompt for the small pools, whose prefix indexes would take the whole run to fill.
        question = f"What of claim {self.marker}, señor?" if kind.model == MODEL else "Hello"
        question *= 4000 if kind.client == "uploads_much" else 1
        fields = dialects.request(self.dialect, self.model, kind.stream, self._system, question)
        if self.asks_usage and kind.stream and self.dialect in ("chat", "completions"):
            fields["stream_options"] = {"include_usage": True}
        return dialects.encode(fields | {"soak": self.marker})

    def parts(self, with_usage):
        """What the replica sends, event by event, before it ends, hangs or resets."""
        kind, answer_id = self.kind, f"answer-{self.number % _ANSWER_IDS}"
        if kind.replica == "refuses":
            return [dialects.encode(dialects.error(kind.status, self.marker))]
        words = [f" {self.marker}·{n}{'.' * kind.padding}" for n in range(self._tokens)]
        if not kind.stream:
            return [dialects.unstreamed(self.dialect, answer_id, words)]
        opening, tokens, finish, closing = dialects.streamed(
            self.dialect, answer_id, words, with_usage
        )
        match kind.replica:
            case "hangs_before_head":
                return []
            case "hangs_before_token":
                return [opening]
            case "hangs_mid_stream" | "ends_early" | "resets":
                return [opening, *tokens]
            case "sends_error_event":
                return [opening, *tokens, dialects.error_event(self.dialect, self.marker)]
        return [opening, *tokens, finish, closing]

    @cached_property
    def expected(self):
        """The same as the client should get it: without usage that it didn't ask for."""
        return self.parts(self.asks_usage)
