"""Recorded requests as calls again: their lengths and what their prompts share, but no text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise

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
from tailgate.load.workloads import BYTES_PER_TOKEN, Shape, made_up_text, restore_sharing
from tailgate.plan.virtual_fleet import KEY, Call
from tailgate.prefix import PrefixTracker, Prompt
from tailgate.record import FleetEvent

_PREFIX = msgspec.json.Decoder(list[tuple[int, str]])
_MODES = ("throughput", "latency", "hybrid")  # A gateway that only observes has none of them.
_BLOCKS_IN_A_PROMPT = 24  # Larger blocks than the engine's own make a replay quicker.
_SMALLEST_BLOCK = 16
_COMMON_OPENING = 0.01  # of the requests
_LIFETIMES = 15  # of a typical request, which a stretch must span to show a steady load
_LEAD_IN, _LEAD_OUT = 0.2, 0.1  # of a stretch, so that it neither begins nor ends in empty engines
_IN_A_STRETCH = 1000  # requests at least, in a sample
_FEWEST = 500  # requests at the busiest time
_THIN_FROM_MS, _MOST_THINNING = 300, 4
_PAUSE_MS, _PAUSE_GAPS = 60_000, 50  # A pause is longer than that, and than so many usual gaps.


@dataclass(frozen=True)
class Stretch:
    """Requests that are replayed together. Those that don't count are only their load."""

    rows: Rows
    counts: Flags
    calls: list[Call]
    weight: float = 1.0  # how many of the period's requests each one that counts stands for

    def among(self, kept: Flags) -> "Stretch":
        own = kept[self.rows]
        return Stretch(self.rows[own], self.counts[own], [*compress(self.calls, own)], self.weight)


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

        # A night between two busy days must not pass for light traffic.
        gaps = np.diff(features.began, prepend=features.began[0])
        self._usual_gap_ms = median(gaps[1:], 0)
        is_pause = gaps > max(_PAUSE_MS, _PAUSE_GAPS * self._usual_gap_ms)
        self.paused_ms = float(gaps[is_pause].sum())
        self.active_ms = np.cumsum(np.where(is_pause, self._usual_gap_ms, gaps))

        ok, sized = features.ok, features.input > 0
        self.input = _whole(np.where(sized, features.input, median(features.input[ok & sized], 1)))
        # A request that failed wanted a whole answer, but one that was cancelled took no more.
        wanted = np.where(features.failed, np.nan, features.output)
        self.output = _whole(known(wanted, median(features.output[ok], 1)))
        self.block_size = max(_SMALLEST_BLOCK, round(self.input.mean() / _BLOCKS_IN_A_PROMPT))
        self.streams = features.flags(pl.col("stream").fill_null(pl.col("ttft_ms").is_not_null()))
        self._is_batch = features.flags(pl.col("request_class") == "batch")
        # Reasoning that isn't streamed comes before the first token that a client sees.
        self.unseen_first = np.minimum(features.ms("reasoning_tokens"), features.unseen_tokens)
        self._calls: dict[int, Call] = {}
        self._reader = PrefixTracker(KEY)
        self.outside_ms = features.ms("upload_ms") + features.ms("gateway_ms")
        self.outside_ms += features.ms("connect_ms")

    def sample(self, counts: Flags, requests: int) -> Stretch:
        """All of them, or else about so many in stretches that lie evenly over the period."""
        requests = self._affordable(requests)
        size, everything = self._steady_size(_IN_A_STRETCH), self.features.count
        number = max(1, requests // size)
        if number * size * (1 + _LEAD_IN + _LEAD_OUT) >= everything:
            return self._stretch(counts, [0], everything)
        middles = (np.arange(number) + 0.5) * everything / number
        stretch = self._stretch(counts, (middles - size / 2).astype(int).tolist(), size)
        if not stretch.counts.any():
            return self.busiest(counts, requests)
        return replace(stretch, weight=counts.sum() / stretch.counts.sum())

    def busiest(self, counts: Flags, requests: int) -> Stretch:
        """About so many in a row, where the most work came in the least time."""
        features, baseline = self.features, self.baseline
        size = self._steady_size(max(_FEWEST, self._affordable(requests)))
        if size * (1 + _LEAD_IN + _LEAD_OUT) >= features.count:
            return self._stretch(counts, [0], features.count)
        work_ms = known(baseline.start_ms + baseline.decode_ms)
        so_far = np.array([np.cumsum(work_ms), np.cumsum(counts), features.began])
        work, own, took = so_far[:, size:] - so_far[:, :-size]
        first = np.argmax((2 * own >= own.max()) * (1 + work) / took.clip(1))
        return self._stretch(counts, [int(first) + 1], size)

    def _affordable(self, requests: int) -> int:
        """A simulated second takes time too, so of thin traffic fewer are replayed."""
        return round(requests / min(max(1, self._usual_gap_ms / _THIN_FROM_MS), _MOST_THINNING))

    def _steady_size(self, requests: int) -> int:
        features = self.features
        at_once = median(features.total) * features.count / max(1, self.active_ms[-1])
        return max(requests, round(_LIFETIMES * at_once))

    def _stretch(self, counts: Flags, firsts: list[int], size: int) -> Stretch:
        played, inside = np.zeros((2, self.features.count), bool)
        for first in firsts:
            inside[first : first + size] = True
            lead_in, lead_out = round(_LEAD_IN * size), round(_LEAD_OUT * size)
            played[max(0, first - lead_in) : first + size + lead_out] = True
        rows, sent, calls = np.flatnonzero(played), set[int](), []
        cached = known(self.baseline.cache.cached)
        for row in rows.tolist():
            call, (*shared, (own, _)) = self._call(row), self._shapes[row].passages
            # What a request that isn't played left in the cache is there as it really was.
            if ends := [end for number, end in shared if number not in sent]:
                blocks = round(min(ends[-1], cached[row]) / self.block_size)
                call = replace(call, inherited=call.tokenized.blocks[:blocks])
            if self.has_prefixes:
                sent.update((own, *(number for number, _ in shared)))
            calls.append(call)
        return Stretch(rows, (counts & inside)[rows], calls)

    def _call(self, row: int) -> Call:
        if row not in self._calls:
            shape, frame, prompt = self._shapes[row], self.features.frame, None
            if self.has_prefixes:
                prompt = self._as_read(shape, frame["template"][row])
            self._calls[row] = Call(
                prompt,
                _as_tokenized(shape.passages, self.block_size),
                shape.output_tokens,
                session=frame["session"][row],
                stream=bool(self.streams[row]),
                batch=bool(self._is_batch[row]),
            )
        return self._calls[row]

    @cached_property
    def openings(self) -> list[tuple[int, ...]]:
        """The blocks that a fleet holds once it has run for a while. The most common are last."""
        found = Counter(_opening(shape) for shape in self._shapes if shape.system_tokens)
        fewest = max(2, _COMMON_OPENING * len(self._shapes))
        common = (opening for opening, count in reversed(found.most_common()) if count >= fewest)
        return [_as_tokenized(opening, self.block_size).blocks for opening in common]

    def _as_read(self, shape: Shape, template: str | None) -> Prompt:
        """A message ends wherever an earlier request did, as in a conversation."""
        words, turns, start = [], [], 0
        for number, end in shape.passages:
            # Text decides where a prompt hashes to. Made from rows, it is the same in every plan.
            row = self._row_that_brought[number]
            words.append((str(row), end - start))
            turns += [end] if end == self.input[row] and end > shape.system_tokens else []
            start = end
        text = made_up_text(words).encode()
        cuts = [end * BYTES_PER_TOKEN for end in (0, shape.system_tokens, *turns)]
        system, *messages = (text[start:end] for start, end in pairwise(cuts))
        parts = [("system", [system]), ("messages", messages)]
        return self._reader.read("plan", parts if system else parts[1:], template or "none")

    @cached_property
    def _row_that_brought(self) -> dict[int, int]:
        return {shape.passages[-1][0]: row for row, shape in enumerate(self._shapes)}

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


def _opening(shape: Shape) -> tuple[tuple[int, int], ...]:
    """The passages of its system prompt."""
    passages = shape.passages
    whole = [passage for passage in passages if passage[1] < shape.system_tokens]
    return (*whole, (passages[len(whole)][0], shape.system_tokens))


def _as_tokenized(passages: Sequence[tuple[int, int]], size: int) -> sim.Prompt:
    """A block belongs to the passage that holds its middle, so that on average none is lost."""
    tokens = passages[-1][1]
    blocks: list[int] = []
    for number, end in passages:
        last = min(round(end / size), tokens // size)
        blocks += range((number << 32) + len(blocks), (number << 32) + last)
    return sim.Prompt(tokens, tuple(blocks), size)
