"""Recorded requests as calls again: their lengths and what their prompts share, but no text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
import polars as pl

from tailgate import sim
from tailgate.diagnosis.baseline import Baseline
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Rows,
    known,
    median,
    mostly,
    split_by,
)
from tailgate.load.traces import MOST_TOKENS
from tailgate.load.workloads import BYTES_PER_TOKEN, Shape, restore_sharing
from tailgate.plan.virtual_fleet import KEY, Call
from tailgate.prefix import PrefixTracker, Prompt
from tailgate.record import FleetEvent

_PREFIX = msgspec.json.Decoder(list[tuple[int, str]])
_MODES = ("throughput", "latency", "hybrid")  # A gateway that only observes has none of them.
_BLOCKS_IN_A_PROMPT = 24  # Larger blocks than the engine's own make a replay quicker.
_SMALLEST_BLOCK = 16
_COMMON_OPENING = 0.01  # of the requests
_LIFETIMES = 30  # of a typical request, which a stretch must span to show a steady load
_LEAD_IN = 0.15  # of a stretch, in which its engines fill up


@dataclass(frozen=True)
class Stretch:
    """Requests that are replayed together. Those that don't count are only their load."""

    rows: Rows
    counts: Flags

    def among(self, kept: Flags) -> "Stretch":
        return Stretch(self.rows[kept[self.rows]], self.counts[kept[self.rows]])


class Traffic:
    """All that some replicas were asked to do, in order of time."""

    def __init__(
        self, frame: pl.DataFrame, events: Sequence[FleetEvent], had_replicas: int | None
    ) -> None:
        self.names_replicas = frame["replica"].null_count() < frame.height / 2
        if not self.names_replicas:
            in_turn = pl.int_range(pl.len()) % (had_replicas or 1)
            frame = frame.with_columns(replica=in_turn.cast(pl.String))
        self.features = features = Features(frame, events)
        self.baseline = Baseline(features)
        self.replica_counts = _at_once(features, "replica")
        self.replicas = had_replicas or round(median(self.replica_counts))
        self.gateways = round(median(_at_once(features, "gateway")))
        self.was_routed = mostly(features.flags(pl.col("mode").is_in(_MODES)))
        self.has_prefixes = features.has("prefix")

        ok, sized = features.ok, features.input > 0
        self.input = _whole(np.where(sized, features.input, median(features.input[ok & sized], 1)))
        # A request that failed wanted a whole answer, but one that was cancelled took no more.
        wanted = np.where(features.failed, np.nan, features.output)
        self.output = _whole(known(wanted, median(features.output[ok], 1)))
        self.block_size = max(_SMALLEST_BLOCK, round(self.input.mean() / _BLOCKS_IN_A_PROMPT))
        self.streams = features.flags(pl.col("stream").fill_null(pl.col("ttft_ms").is_not_null()))
        self.is_batch = features.flags(pl.col("request_class") == "batch")
        self.outside_ms = sum(map(features.ms, ("upload_ms", "gateway_ms", "connect_ms")))

    @cached_property
    def calls(self) -> list[Call]:
        frame, tracker = self.features.frame, PrefixTracker(KEY)
        added_up_to: dict[int, int] = {}
        calls = []
        for shape, session, template, streams, is_batch in zip(
            self._shapes,
            frame["session"],
            frame["template"],
            self.streams.tolist(),
            self.is_batch.tolist(),
            strict=True,
        ):
            passages = shape.passages
            added_up_to.update(passages[-1:])
            prompt = None
            if self.has_prefixes:
                turns = [end for number, end in passages if added_up_to.get(number) == end]
                prompt = _as_read(shape, turns, template, tracker)
            tokenized = _as_tokenized(passages, self.block_size)
            calls.append(Call(prompt, tokenized, shape.output_tokens, session, streams, is_batch))
        return calls

    @cached_property
    def openings(self) -> list[sim.Prompt]:
        """What a fleet that has run for a while holds in its caches. The most common is last."""
        found = Counter[sim.Prompt]()
        for shape, call in zip(self._shapes, self.calls, strict=True):
            shared = shape.system_tokens if self.has_prefixes else shape.shared_tokens
            if blocks := call.tokenized.blocks[: round(shared / self.block_size)]:
                found[sim.Prompt(len(blocks) * self.block_size, blocks, self.block_size)] += 1
        fewest = max(2, _COMMON_OPENING * len(self.calls))
        return [prompt for prompt, count in reversed(found.most_common()) if count >= fewest]

    @cached_property
    def _shapes(self) -> list[Shape]:
        shapes = [
            Shape(input_tokens=tokens, output_tokens=output)
            for tokens, output in zip(self.input.tolist(), self.output.tolist(), strict=True)
        ]
        if self.has_prefixes:
            frame = self.features.frame
            restore_sharing(shapes, map(_fingerprints, frame["prefix"]), frame["cached_tokens"])
        else:
            # Nothing says who shared with whom, so each finds as much cached as it did.
            everyones = Shape(input_tokens=MOST_TOKENS, output_tokens=1)
            for shape, cached in zip(shapes, known(self.baseline.cache.cached), strict=True):
                shape.begin_like(everyones, round(cached))
        return shapes

    def whole(self, counts: Flags) -> Stretch:
        return Stretch(np.arange(self.features.count), counts)

    def busiest(self, counts: Flags, requests: int) -> Stretch:
        """About so many in a row, where the most work came in the least time."""
        features, baseline = self.features, self.baseline
        rate = features.count / max(1, features.began[-1])
        requests = max(requests, round(_LIFETIMES * median(features.total) * rate))
        if requests * (1 + _LEAD_IN) >= features.count:
            return self.whole(counts)
        work = np.cumsum(known(baseline.start_ms + baseline.decode_ms))
        took = (features.began[requests:] - features.began[:-requests]).clip(1)
        own = np.cumsum(counts)
        has_enough = 2 * (own[requests:] - own[:-requests]) >= requests * counts.mean()
        first = int(np.argmax(has_enough * (work[requests:] - work[:-requests]) / took))
        rows = np.arange(max(0, first - round(_LEAD_IN * requests)), first + requests)
        return Stretch(rows, counts[rows] & (rows >= first))


def _fingerprints(stored: str | None) -> list[tuple[int, str]] | None:
    try:
        return _PREFIX.decode(stored) if stored else None
    except msgspec.DecodeError:  # Someone's own SQL wrote it.
        return None


def _whole(tokens: Floats) -> Rows:
    return np.asarray(tokens.round().clip(1, MOST_TOKENS).astype(np.intp))


def _at_once(features: Features, column: str) -> Floats:
    """How many there were as each request came. A pod and the one that replaces it count once."""
    number, names = features.groups(column)
    lives = split_by(number, np.flatnonzero(number < len(names) - 1))
    # Each served somewhat before its first request and after its last.
    margins = np.array([3 * np.diff(features.began[rows]).max(initial=0) + 1 for rows in lives])
    first = np.array([features.began[rows[0]] for rows in lives]) - margins
    last = np.array([features.began[rows[-1]] for rows in lives]) + margins
    alive = Coverage(np.zeros(len(lives), np.intp), first, last)
    return alive.at(features.fleet, features.began).clip(1)


def _as_read(
    shape: Shape, turns: list[int], template: str | None, tracker: PrefixTracker
) -> Prompt:
    """A message ends wherever an earlier request did, as in a conversation."""
    text, head = shape.text("plan").encode(), shape.system_tokens * BYTES_PER_TOKEN
    ends = [end * BYTES_PER_TOKEN for end in turns if end > shape.system_tokens]
    messages = ("messages", [text[start:end] for start, end in pairwise([head, *ends])])
    parts = [("system", [text[:head]]), messages] if head else [messages]
    return tracker.read("plan", parts, template or "none")


def _as_tokenized(passages: list[tuple[int, int]], size: int) -> sim.Prompt:
    """A block belongs to the passage that holds its middle, so that on average none is lost."""
    tokens = passages[-1][1]
    blocks: list[int] = []
    for number, end in passages:
        last = min(round(end / size), tokens // size)
        blocks += range((number << 32) + len(blocks), (number << 32) + last)
    return sim.Prompt(tokens, tuple(blocks), size)
