"""What to send and when: Zipf traffic, the user's own prompts, recorded traffic or a trace.

A workload plans only each request's time, its lengths and the start that it shares with an earlier
one. The text is made up when the request is nearly due, since an hour of long prompts would take
hundreds of megabytes. Each run salts the text, so that it can't hit an earlier run's cache.
"""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, cycle, pairwise
from operator import attrgetter
from pathlib import Path
from random import Random
from statistics import median_low
from typing import Any, NamedTuple, Self

import msgspec

from tailgate.config import ConfigError
from tailgate.config.files import FiledRequest, read_filed_requests
from tailgate.load.results import percentiles
from tailgate.load.target import Api, Target
from tailgate.load.traces import (
    BLOCK_TOKENS,
    MOST_TOKENS,
    TraceError,
    TraceRequest,
    from_zero,
    requests_in,
)
from tailgate.record import Record
from tailgate.wire.json_values import Json, count, mappings

MOST_REQUESTS = 1_000_000
LONGEST_RUN_S = 86_400.0
BYTES_PER_TOKEN = 4
NEEDED_COLUMNS = (
    *("record_id", "started_at", "source", "model", "operation", "outcome", "session"),
    *("request_class", "prompt_bytes", "prefix", "chunks", "ttft_ms", "total_ms"),
    *("input_tokens", "cached_tokens", "output_tokens"),
)

# Words so common that, with a space before it, each is one token in the usual vocabularies.
_WORDS = (
    b"act add age ago air all and any are arm art ask bad bag bar bed big bit box boy bus but buy "
    b"can car cat cup cut day did dog dry due eat egg end eye far few fit fix fly for fun gap gas "
    b"get got had has hat her him his hot how ice its job joy key kid law lay led leg let lie lot "
    b"low man map may men met mix net new nor not now odd off oil old one our out own pay pen per "
    b"put ran raw red row run sad sat saw say sea see set she sit six sky son sum sun tax tea ten "
    b"the tip too top try two use was way who why win yet"
)
# For each of a word's three letters, a table from a random byte to that letter.
_LETTERS = [(_WORDS[letter::BYTES_PER_TOKEN] * 3)[:256] for letter in range(3)]
# A target that doesn't take `ignore_eos` is asked for a long answer in words.
_KEEP_WRITING = "\nTell a very long story with some of those words."
_MOST_BREAKPOINTS = 4  # Anthropic's limit
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")

_UNKNOWN_OUTPUT_TOKENS = 200
_BLOCK_ROUNDING = 0.9  # a cached count this close below the shared length is still a full hit
# Within a part of a prompt, fingerprints are 32 bytes apart at first, and then four to a doubling.
_FINGERPRINT_BYTES = 32
_STEPS_PER_DOUBLING = 4
_SORT_EVERY = 4096  # requests

_passage_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float  # from the start of the run
    body: bytes = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    repeats: bool = False  # at least half of the prompt was sent before, so it should hit


@dataclass(slots=True, kw_only=True, repr=False)
class Planned(ABC):
    """A request whose body is not yet written."""

    at_s: float = 0.0
    input_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # the start of the prompt that an earlier request had
    session: str | None = None
    is_batch: bool = False

    @abstractmethod
    def body(self, target: Target, salt: str) -> Json: ...


@dataclass(frozen=True)
class Workload:
    source: str  # in words
    requests: Sequence[Planned]  # in order of time
    warnings: list[str] = field(default_factory=list)
    original: Json | None = None  # what the recorded requests were like


@dataclass(frozen=True)
class Scale:
    """Factors on recorded traffic. `input` shrinks a prompt and its shared part alike."""

    speed: float = 1.0
    input: float = 1.0
    output: float = 1.0


@dataclass(frozen=True)
class Bounds:
    """How much of recorded traffic a run takes."""

    requests: int = MOST_REQUESTS
    duration_s: float = 300.0
    tokens: float = 10e6

    @classmethod
    def of(cls, requests: int | None, duration_s: float | None) -> Self:
        """The defaults hold only for a user who set no bound."""
        if requests is None and duration_s is None:
            return cls()
        return cls(requests or MOST_REQUESTS, duration_s or LONGEST_RUN_S, math.inf)

    def cut(self, workload: Workload, available: int) -> Workload:
        kept, tokens = 0, 0
        for request in workload.requests[: self.requests]:
            tokens += request.input_tokens + request.output_tokens
            if kept and (tokens > self.tokens or request.at_s > self.duration_s):
                break
            kept += 1
        source = workload.source
        if kept < available:
            flags = "--requests or --duration" if self.duration_s < math.inf else "--requests"
            source += f", the first {kept:,} of {available:,} ({flags} sets that)"
        return replace(workload, source=source, requests=workload.requests[:kept])


def random_times(count: int, per_s: float, random: Random) -> Iterator[float]:
    """Poisson arrivals, except that the first is at 0 s and the mean rate is exact."""
    yield 0.0
    yield from sorted(random.uniform(0, count / per_s) for _ in range(count - 1))


def made_up_text(passages: Iterable[tuple[str, int]]) -> str:
    """So many words from each seed, each word after a space. Fewer words begin like more."""
    # A shorter digest is a prefix of a longer one.
    picks = b"".join(hashlib.shake_128(seed.encode()).digest(words) for seed, words in passages)
    # It is filled a letter at a time, because joining 100,000 words would delay the next arrival.
    text = bytearray(b" ") * (len(picks) * BYTES_PER_TOKEN)
    for letter, table in enumerate(_LETTERS, 1):
        text[letter::BYTES_PER_TOKEN] = picks.translate(table)
    return text.decode()


@dataclass(slots=True)
class _Passage:
    """The words that one request added."""

    number: int = field(default_factory=lambda: next(_passage_numbers))
    reused_to: set[int] = field(default_factory=set)  # where later requests leave it


@dataclass(slots=True, kw_only=True, repr=False)
class Shape(Planned):
    """A made-up prompt: the start of an earlier one, then words of its own."""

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

    @property
    def passages(self) -> list[tuple[int, int]]:
        """Each one's number, and where it ends. Prompts are alike as far as these are."""
        return [(passage.number, end) for passage, end in self._passages]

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


def zipf_workload(
    *, requests: int, per_s: float, prefixes: int, exponent: float, lengths: Lengths, seed: int
) -> Workload:
    """Random arrivals over some prefixes, of which a few are popular."""
    random = Random(seed)
    weights = list(accumulate(rank**-exponent for rank in range(1, prefixes + 1)))
    ranks = random.choices(range(prefixes), cum_weights=weights, k=requests)
    first_with: dict[int, Shape] = {}
    shapes = []
    for rank, at_s in zip(ranks, random_times(requests, per_s, random), strict=True):
        shape = lengths.request(after=first_with.get(rank))
        shape.at_s = at_s
        first_with.setdefault(rank, shape)
        shapes.append(shape)
    return Workload(f"Zipf {exponent:g} over {prefixes:,} prefixes, {per_s:g} a second", shapes)


@dataclass(slots=True, kw_only=True, repr=False)
class OwnPrompt(Planned):
    """A user's request, sent as it is but for the model, streaming and a salt."""

    fields: Json

    def body(self, target: Target, salt: str) -> Json:
        settings = target.settings(self.output_tokens)
        settings.pop("ignore_eos", None)  # a real prompt gets an answer of its real length
        return _salted(self.fields, f"[{salt}] ", target.api) | settings


class PromptFile:
    """A file of the user's own requests. A line that can't be sent raises ConfigError."""

    def __init__(self, path: Path, api: Api | None, output_tokens: int) -> None:
        self._path = path
        self._output_tokens = output_tokens
        self.api = api  # None if the requests would suit either
        self.bodies = [self._chat_body(request) for request in read_filed_requests(path)]

    def workload(self, requests: int, per_s: float, seed: int) -> Workload:
        """In the file's order, and round again if it has too few."""
        seen: set[int] = set()
        prompts = []
        sized = [(body, _running_sizes(body)) for body in self.bodies[:requests]]
        times = random_times(requests, per_s, Random(seed))
        for at_s, (body, sizes) in zip(times, cycle(sized), strict=False):
            limits = (count(body.get(name)) for name in _LIMIT_FIELDS)
            prompt = OwnPrompt(
                at_s=at_s,
                input_tokens=max(sizes.values()),
                output_tokens=next(filter(None, limits), self._output_tokens),
                shared_tokens=max((sizes[key] for key in sizes.keys() & seen), default=0),
                fields={name: value for name, value in body.items() if name not in _LIMIT_FIELDS},
            )
            seen |= sizes.keys()
            prompts.append(prompt)
        repeated = f"The {len(self.bodies):,} prompts are sent more than once, and repeats hit."
        warnings = [repeated] if requests > len(self.bodies) else []
        return Workload(f"{self._path.name}, {per_s:g} a second", prompts, warnings)

    def _chat_body(self, request: FiledRequest) -> Json:
        body, where = dict(request.body), f"{self._path}, line {request.line}"
        if "messages" not in body:
            if not isinstance(body.get("prompt"), str):
                raise ConfigError(f"{where}: a load test needs `messages`, or a `prompt` as text")
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        for name in _LIMIT_FIELDS:
            if body.get(name) is not None and not count(body[name]):
                raise ConfigError(f"{where}: `{name}` must be a whole number above 0")
        try:
            msgspec.json.encode(body)
        except (ValueError, RecursionError):
            raise ConfigError(f"{where}: holds half a character, or nests too deeply") from None
        style: Api | None = "anthropic" if request.route.endswith("/messages") else None
        if any(message["role"] not in ("user", "assistant") for message in body["messages"]):
            style = "openai"
        if style and self.api and style != self.api:
            raise ConfigError(
                f"{where}: is in the {style} style, but the URL, --api or an earlier line is in "
                f"the {self.api} style"
            )
        self.api = self.api or style
        return body


def _running_sizes(body: Json) -> dict[int, int]:
    """Estimated tokens up to the end of each part, by a hash of all parts so far."""
    sizes, chain, size = {}, 0, 0
    for part in filter(None, (body.get("tools"), body.get("system"), *body["messages"])):
        encoded = msgspec.json.encode(part)
        chain, size = hash((chain, encoded)), size + len(encoded)
        sizes[chain] = size // BYTES_PER_TOKEN
    return sizes


def _salted(body: Json, salt: str, api: Api) -> Json:
    """At the start of the first text and of the tools, since either may be rendered first."""
    body = dict(body)
    if body.get("system"):
        body["system"] = _prefixed(body["system"], salt)
    else:
        first, *rest = body["messages"]
        body["messages"] = [{**first, "content": _prefixed(first.get("content"), salt)}, *rest]
    tools: Sequence[Json] = mappings(body.get("tools"))
    if tools and isinstance(function := tools[0].get("function"), dict):
        body["tools"] = [{**tools[0], "function": _described(function, salt)}, *tools[1:]]
    elif tools and api == "anthropic" and "input_schema" in tools[0]:
        body["tools"] = [_described(tools[0], salt), *tools[1:]]
    return body


def _prefixed(content: Any, salt: str) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": salt}, *content]
    return f"{salt}{content or ''}"


def _described(tool: Json, salt: str) -> Json:
    return {**tool, "description": f"{salt}{tool.get('description') or ''}"}


class _Place(NamedTuple):
    shape: Shape
    tokens: int


def can_be_replayed(record: Record) -> bool:
    """It asked a model for text, got that far, and has a known size."""
    refused = record.outcome in ("rejected", "client_error")
    sized = record.input_tokens or record.prefix or record.prompt_bytes
    return bool(sized) and not refused and record.operation != "embeddings"


def workload_from_records(records: Sequence[Record], scale: Scale, source: str) -> Workload:
    """Recorded traffic again, from its lengths, times and fingerprints.

    There must be some records, oldest first, and `can_be_replayed` must hold for each.
    """
    outputs = [r.output_tokens for r in records if r.output_tokens is not None]
    usual_output = median_low(outputs or [_UNKNOWN_OUTPUT_TOKENS])
    shapes = []
    for record in records:
        output = record.output_tokens
        if output is None:
            output = record.chunks or usual_output
        shape = Shape(
            at_s=(record.started_at - records[0].started_at).total_seconds() / scale.speed,
            input_tokens=round(min(_input_tokens(record), MOST_TOKENS) * scale.input),
            output_tokens=round(output * scale.output),
            session=record.session,
            is_batch=record.request_class == "batch",
        )
        shapes.append(shape)
    cached = (None if r.cached_tokens is None else r.cached_tokens * scale.input for r in records)
    restore_sharing(shapes, (record.prefix for record in records), cached)

    warnings = []
    if bare := sum(not record.prefix for record in records):
        warnings.append(f"{bare:,} records have no `prefix`, so their prompts share nothing.")
    if guessed := sum(r.input_tokens is None or r.output_tokens is None for r in records):
        warnings.append(f"{guessed:,} records lack a token count, so their lengths are estimates.")
    return Workload(source, shapes, warnings)


def _input_tokens(record: Record) -> float:
    size = record.prefix[-1][0] if record.prefix else record.prompt_bytes or 0
    return record.input_tokens or size / BYTES_PER_TOKEN


def restore_sharing(
    shapes: Iterable[Shape],
    prefixes: Iterable[list[tuple[int, str]] | None],
    cached: Iterable[float | None],
) -> None:
    """Makes the shapes share what their records' fingerprints and cached counts say they did."""
    latest: dict[str, _Place] = {}
    for shape, prefix, tokens in zip(shapes, prefixes, cached, strict=True):
        if prefix and prefix[-1][0] > 0:
            _begin_like_latest(shape, prefix, tokens, latest)


def _begin_like_latest(
    shape: Shape, prefix: list[tuple[int, str]], cached: float | None, latest: dict[str, _Place]
) -> None:
    """Makes the shape begin like the latest request that had its deepest known fingerprint."""
    tokens_per_byte = shape.input_tokens / prefix[-1][0]
    positions = [round(offset * tokens_per_byte) for offset, _ in prefix]
    head_bytes = _head_bytes(prefix)
    shape.system_tokens = min(round(head_bytes * tokens_per_byte), shape.input_tokens - 1)
    known = [depth for depth, (_, fingerprint) in enumerate(prefix) if fingerprint in latest]
    if known:
        offset, fingerprint = prefix[known[-1]]
        earlier, at_least = latest[fingerprint]
        at_most = max(at_least, positions[min(known[-1] + 1, len(prefix) - 1)])
        # They part somewhere between their last equal fingerprint and the next.
        if cached is not None and cached >= _BLOCK_ROUNDING * at_least:
            shared = min(max(at_least, round(cached)), at_most)
        elif not (_is_round(offset) or _is_round(offset - head_bytes)):  # where a part ends
            shared = at_least
        elif at_least <= earlier.input_tokens < at_most:  # the next turn, most likely
            shared = earlier.input_tokens
        else:
            shared = (at_least + at_most) // 2
        shape.begin_like(earlier, shared)
    for (_, fingerprint), position in zip(prefix, positions, strict=True):
        # Bytes per token differ between requests, so the first one's position holds for all.
        place = latest.get(fingerprint)
        latest[fingerprint] = _Place(shape, place.tokens if place else position)


def _head_bytes(prefix: list[tuple[int, str]]) -> int:
    """The system prompt ends at the first fingerprint that isn't at a round offset."""
    return next((max(offset, 0) for offset, _ in prefix[:-1] if not _is_round(offset)), 0)


def _is_round(offset: int) -> bool:
    """Whether a part that begins at 0 has a fingerprint here, wherever it ends."""
    if offset <= 0 or offset % _FINGERPRINT_BYTES:
        return False
    odd_factor = offset // (offset & -offset)
    return odd_factor < 2 * _STEPS_PER_DOUBLING


def figures_of(records: Sequence[Record]) -> Json:
    """The recorded figures that a replay is compared with."""
    ok = [record for record in records if record.outcome == "ok"]
    told = [r for r in ok if r.cached_tokens is not None and r.input_tokens]
    cached, total = sum(r.cached_tokens or 0 for r in told), sum(r.input_tokens or 0 for r in told)
    figures: Json = {"requests": len(records), "ok": len(ok)}
    figures["hit_rate"] = round(cached / total, 4) if total else None
    for name in ("ttft_ms", "total_ms"):
        figures[name] = percentiles(getattr(record, name) for record in ok)
    return figures


class Slice(NamedTuple):
    """In seconds from a trace's first request, up to but not including `until_s`."""

    since_s: float
    until_s: float = math.inf


def trace_workload(path: Path, scale: Scale, bounds: Bounds, part: Slice | None = None) -> Workload:
    """Holds little more of the file than the run will send."""
    earliest: list[TraceRequest] = []
    count, says_what_is_shared, sort_at = 0, False, _SORT_EVERY
    try:
        for request in _sliced(path, part) if part else requests_in(path):
            count += 1
            says_what_is_shared |= bool(request.block_ids)
            earliest.append(request)
            if len(earliest) >= sort_at:
                earliest = _within(earliest, scale, bounds)
                sort_at = 2 * len(earliest) + _SORT_EVERY
    except TraceError as error:
        raise ConfigError(str(error)) from None
    sent = from_zero(_within(earliest, scale, bounds))
    source = path.name
    if part:
        end = f" to {part.until_s:g} s" if part.until_s < math.inf else " on"
        source += f" from {part.since_s:g} s{end}"
    workload = Workload(source, shapes_from_trace(sent, scale))
    if not says_what_is_shared:
        workload.warnings.append(
            "The trace doesn't say what prompts share, so none share anything."
        )
    return bounds.cut(workload, count)


def _sliced(path: Path, part: Slice) -> Iterator[TraceRequest]:
    """It reads the file twice, because the first request may stand anywhere in it."""
    start_s, last_s, found = min(request.at_s for request in requests_in(path)), 0.0, False
    for request in requests_in(path):
        at_s = round(request.at_s - start_s, 6)
        last_s = max(last_s, at_s)
        if part.since_s <= at_s < part.until_s:
            found = True
            yield request
    if not found:
        raise TraceError(f"{path}: no request lies in that slice. The trace lasts {last_s:g} s.")


def _within(requests: list[TraceRequest], scale: Scale, bounds: Bounds) -> list[TraceRequest]:
    """The earliest requests. The first that is out of bounds is kept too, to mark the end."""
    requests.sort(key=attrgetter("at_s"))
    tokens = 0
    for taken, request in enumerate(requests, 1):
        tokens += round(request.input_tokens * scale.input)
        tokens += round(request.output_tokens * scale.output)
        is_late = round(request.at_s - requests[0].at_s, 6) / scale.speed > bounds.duration_s
        if is_late or tokens > bounds.tokens or taken >= bounds.requests:
            return requests[:taken]
    return requests


def shapes_from_trace(trace: Iterable[TraceRequest], scale: Scale) -> list[Shape]:
    first_with: dict[int, Shape] = {}  # by a hash of the block ids so far
    shapes = []
    for request in trace:
        shape = Shape(
            at_s=request.at_s / scale.speed,
            input_tokens=round(request.input_tokens * scale.input),
            output_tokens=round(request.output_tokens * scale.output),
        )
        chain, earlier, blocks = 0, None, 0
        for block_id in request.block_ids:
            chain = hash((chain, str(block_id)))
            if (first := first_with.setdefault(chain, shape)) is not shape:
                earlier, blocks = first, blocks + 1
        if earlier:
            shape.begin_like(earlier, round(blocks * BLOCK_TOKENS * scale.input))
        shapes.append(shape)
    return shapes
