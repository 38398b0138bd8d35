"""What the records say, as arrays: each request's stages, its use of the cache, and its load.

All are of one model. Unknown is NaN, and moments are milliseconds since the first request.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Rows,
    known,
    median,
    merged,
    mostly,
    moving_mean,
    quantile,
    ratio,
    split_by,
)
from tailgate.record import FleetEvent

ENDS_IN_TOOL_CALL = pl.col("finish_reason").str.contains("tool|function")
# Of a request's first failed attempt.
FAILED_ON = pl.col("failed_attempts").str.json_path_match("$[0].replica")
FAILED_WITH = pl.col("failed_attempts").str.json_path_match("$[0].reason")

_BEFORE_SENDING = ("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms")
_BYTES_PER_TOKEN = 4
_FEWEST_EVENTS = 4  # from which a stream shows its own rhythm
_FASTEST_TOKEN_MS = 0.1
_PILED_UP = 1.5  # events in a read
_BUNCHED = 4  # events in a read
_GAUGE_READINGS = 9  # that are averaged
_CLEARLY_MORE = 3  # requests, for one reading to count by itself
_COMPLETENESS_READINGS = 100
MOST_PREFIXES = 100_000  # records whose fingerprints are worth reading
_LOST = (
    *("prefix_changed", "evicted", "expired"),
    *("other_replica", "replica_restarted", "no_breakpoint"),
)
_FEWEST_HITS = 5
_NEIGHBOURS = 15  # requests, over which the engine's counters are trusted
_SHARINGS = 6
_ALIKE_IN_LENGTH = 1.5  # the largest ratio of two prompts
_SAME_LENGTH = 1.25  # the largest ratio of two hits that end at one prefix
_HOLDS_THE_PREFIX = 0.9  # of its length, since lengths in tokens may be estimates
_USUALLY_CACHED = 0.75  # of a prompt, where no hit shows the real share
_MOSTLY_UNKNOWN = 0.8  # of a column
_UNEVEN = 1.25  # times the usual tokens in an event
_GAUGE_ERROR = 0.1  # of the requests that it counts

# Quantiles.
_PLAIN_STREAMS = 0.3  # of tokens in an event: below the streams that hide some
_LARGE_PROMPTS = 0.95
_SHORTEST_PROMPTS = 0.02
_SHORT_HITS, _LONG_HITS = 0.2, 0.7
_GOOD_TIMES = 0.75  # of the cache


@dataclass(frozen=True)
class Gaps:
    """The silences that stand out in their own stream, one entry for each."""

    row: Rows
    start: Floats  # NaN where only the length is known
    length: Floats
    requests: int

    def summed(self, values: Floats) -> Floats:
        """For each request."""
        return np.bincount(self.row, values, self.requests).astype(float)


class Features:
    """The frame is in order of `started_at`, and every row has a `total_ms`."""

    def __init__(self, frame: pl.DataFrame, events: Sequence[FleetEvent] = ()) -> None:
        self.frame, self.events, self.count = frame, events, len(frame)
        self.epoch = cast(datetime, frame["started_at"][0])
        self._groups: dict[str, tuple[Rows, list[str | None]]] = {}
        self.replica, self.replica_names = self.groups("replica")
        self.replicas = max(1, len(self.replica_names) - 1)
        self.fleet: Rows = np.zeros(self.count, np.intp)  # all in one group

        micros = frame["started_at"].dt.epoch("us").to_numpy()
        self.began: Floats = (micros - micros[0]) / 1000
        self.total = self.number("total_ms")
        self.ended = self.began + self.total
        self.ttft = np.minimum(self.number("ttft_ms"), self.total)
        self.ok = self.flags(pl.col("outcome").fill_null("ok") == "ok")
        self.failed = ~self.ok & self.flags(pl.col("outcome") != "cancelled")

        before = np.minimum(sum(self.ms(name) for name in _BEFORE_SENDING), self.total)
        self.sent = self.began + before
        # The replica's part, in all and split at the first token if that was seen.
        self.engine_ms = np.maximum(0, self.total - before - self.ms("client_blocked_ms"))
        gave_nothing = ~self.ok & np.isnan(self.ttft) & self.flags(pl.col("stream"))
        start = np.clip(self.ttft - before, 0, self.engine_ms)
        self.input = known(self.number("input_tokens"), self._input_from_bytes())
        self.output = np.where(gave_nothing, 0, self._output())
        # Some logs give a call that wasn't streamed its total time as its first token's.
        at_once = self.total - self.ttft < _FASTEST_TOKEN_MS * (self.output - _FEWEST_EVENTS)
        start[(self._hides_output() | at_once) & ~self.bunched] = np.nan
        self.start_ms = np.where(gave_nothing, self.engine_ms, start)
        self.decode_ms = self.engine_ms - self.start_ms
        self.streamed: Flags = ~np.isnan(self.start_ms)
        self.answered: Flags = self.streamed & ~gave_nothing
        # The fit takes these apart at their first token.
        self.staged: Flags = self.answered & ~self.bunched & ~self.piled_up

    def number(self, column: str | pl.Expr) -> Floats:
        series = (
            self.frame[column] if isinstance(column, str) else self.frame.select(column).to_series()
        )
        values = series.cast(pl.Float64).to_numpy()
        return np.where(np.isfinite(values), np.maximum(values, 0), np.nan)

    def ms(self, name: str) -> Floats:
        """A stage that wasn't measured took no time."""
        return known(self.number(name))

    def flags(self, expression: pl.Expr) -> Flags:
        return self.frame.select(expression.fill_null(False)).to_series().to_numpy()

    def has(self, name: str) -> bool:
        """Whether a fair part of the requests have this field."""
        return name in self.frame and self.frame[name].null_count() < _MOSTLY_UNKNOWN * self.count

    def groups(self, name: str) -> tuple[Rows, list[str | None]]:
        """A number for each request, and the value that each stands for. The last is None.

        They are numbered as they first appear, so that no result depends on a name's spelling.
        """
        if name not in self._groups:
            column = self.frame[name].cast(pl.String)
            values = column.drop_nulls().unique(maintain_order=True)
            numbers = column.cast(pl.Enum(values)).to_physical().cast(pl.Int64)
            self._groups[name] = numbers.fill_null(len(values)).to_numpy(), [*values, None]
        return self._groups[name]

    def chosen(self, rows: Rows) -> Flags:
        flags = np.zeros(self.count, bool)
        flags[rows] = True
        return flags

    def moment(self, ms: float) -> datetime:
        return self.epoch + timedelta(milliseconds=float(ms))

    def times_of(self, kinds: Container[str], replica: int) -> list[float]:
        """When such events befell a replica."""
        return sorted(
            (event.at - self.epoch).total_seconds() * 1000
            for event in self.events
            if event.kind in kinds
            and event.replica
            and event.replica == self.replica_names[replica]
        )

    @cached_property
    def at_provider(self) -> Flags:
        return self.flags(pl.col("is_provider"))

    @cached_property
    def from_spans(self) -> bool:
        """Most of the records were made of the engines' spans, with no gateway in the path."""
        return mostly(self.flags(pl.col("source") == "span"))

    @cached_property
    def on_llama_cpp(self) -> Flags:
        return self.flags(pl.col("engine") == "llamacpp")

    @cached_property
    def tokens_per_event(self) -> float:
        events = pl.when(pl.col("chunks") >= _FEWEST_EVENTS).then("chunks")
        return max(1, quantile(self.number(pl.col("output_tokens") / events), _PLAIN_STREAMS, 1))

    @cached_property
    def unseen_tokens(self) -> Floats:
        """Output with no event of its own: hidden reasoning, or a tool call in one piece."""
        events = self.number("chunks") / known(self.number("choices"), 1).clip(1)
        return known(self.output - events, self.ms("reasoning_tokens")).clip(0)

    @cached_property
    def piled_up(self) -> Flags:
        """Its tokens were not read as they came, so its gaps aren't the engine's."""
        return self.flags(pl.col("chunks") >= _PILED_UP * pl.col("reads"))

    @cached_property
    def bunched(self) -> Flags:
        """Many tokens in one read, for no reason of the model's."""
        chunks, reads = pl.col("chunks"), pl.col("reads")
        no_reasoning = (pl.col("reasoning_tokens") == 0) | (pl.col("thinking") == "off")
        merged = (chunks <= 2) & (pl.col("output_tokens") >= 2 * _FEWEST_EVENTS) & no_reasoning
        merged &= ~pl.col("has_tools").fill_null(False)
        tool_call = ENDS_IN_TOOL_CALL | (pl.col("held_ms") > 0)
        many = (chunks > _FEWEST_EVENTS) & (chunks >= _BUNCHED * reads)
        return self.flags(many | merged) & ~self.flags(tool_call)

    def _hides_output(self) -> Flags:
        """Much of its answer was made out of sight, so its first token divides nothing."""
        per_event = self.output / (self.output - self.unseen_tokens).clip(1)
        uneven = (per_event > _UNEVEN * self.tokens_per_event) & (self.unseen_tokens > 2)
        reasoned = np.minimum(self.ms("reasoning_tokens"), self.unseen_tokens)
        return np.asarray(uneven | (reasoned > policy.MUCH_REASONING * self.output))

    @cached_property
    def gaps(self) -> Gaps:
        longest, reads = self.number("max_gap_ms"), known(self.number("reads"), self.output)
        mean = (self.total - self.ttft - known(longest)) / (reads - 2)
        own = np.where(self.piled_up, mean, known(self.number("median_gap_ms"), mean))
        usual = median(own[reads >= _FEWEST_EVENTS], median(own, 0))
        # A stream of a few reads has no rhythm of its own, and may hold many tokens in each.
        own = np.where(reads >= _FEWEST_EVENTS, own, 2 * usual * ratio(self.output, reads).clip(1))
        least = policy.LONG_GAP_STEPS * np.fmax(own, usual / 2)
        rows = np.flatnonzero(self.streamed & (longest >= least))
        listed = (
            self.frame["gaps"]
            .gather(rows)
            .str.json_decode(pl.List(pl.List(pl.Float64)))
            .to_frame()
            .with_columns(row=rows, longest=longest[rows])
            .explode("gaps", empty_as_null=True)
        )
        row = listed["row"].to_numpy().astype(np.intp)
        at, length = (listed["gaps"].list.get(n, null_on_oob=True).to_numpy() for n in (0, 1))
        length = known(length, listed["longest"].to_numpy())
        # No token ends the silence in which a stream is given up.
        cut = np.flatnonzero(~self.ok & self.answered & (self.number("finish_ms") >= least))
        row, last = np.concatenate((row, cut)), self.number("finish_ms")[cut]
        at, length = np.concatenate((at, self.total[cut] - last)), np.concatenate((length, last))
        long = length >= least[row]
        return Gaps(row[long], (self.began[row] + at)[long], length[long], self.count)

    @cached_property
    def short_of_memory(self) -> Flags:
        """By the engine's gauges, KV memory was full during its life."""
        usage = np.fmax(self.number("kv_usage_max"), self.number("kv_usage"))
        # It is also full when the prompt at the head of the queue doesn't fit in the rest.
        capacity = self.number(pl.col("replica_labels").str.extract(r'"kv_capacity": ?"(\d+)"'))
        largest = quantile(self.input[self.ms("engine_waiting_max") > 0], _LARGE_PROMPTS)
        needed = np.clip(known(largest / capacity), 1 - policy.FULL_KV, 1 / 2)
        return np.asarray(usage >= 1 - needed)

    @cached_property
    def open(self) -> Coverage:
        return Coverage(self.replica, self.sent, self.ended)

    @cached_property
    def _counted_and_recorded(self) -> tuple[Floats, Floats]:
        """The requests that the engine counted as each one came, and those with a record here."""
        by_engine = self.number("engine_running") + self.ms("engine_waiting")
        scraped = self.sent - np.where(np.isnan(by_engine), 0, self.ms("signals_age_ms"))
        recorded = self.open.at(self.replica, scraped)
        return known(by_engine, recorded), recorded

    @cached_property
    def unrecorded(self) -> Coverage:
        """The requests on each replica that have no record here, as its gauges tell."""
        there, recorded = self._counted_and_recorded
        level, until = np.zeros(self.count), self.ended.copy()
        by_time = np.argsort(self.sent, kind="stable")
        for rows in split_by(self.replica, by_time):
            each = (there - recorded)[rows]
            clear = each >= _CLEARLY_MORE + recorded[rows] / 2
            more = np.where(clear, each, moving_mean(each, _GAUGE_READINGS))
            # A gauge is a moment old, so it is often off by a request.
            level[rows] = np.where(more >= 1 + _GAUGE_ERROR * recorded[rows], more, 0)
            until[rows[:-1]] = self.sent[rows[1:]]
        return Coverage(self.replica, self.sent, until, level)

    def unrecorded_share(self, among: Flags) -> float:
        there, recorded = (each[among].sum() for each in self._counted_and_recorded)
        return float((there - recorded) / max(there, among.sum(), 1))

    @cached_property
    def incomplete(self) -> Flags:
        """So many of its neighbours have no record that a missing sign proves nothing."""
        by_gateway = self.ms("inflight"), self.open.at(self.replica, self.sent)
        found = np.zeros(self.count, bool)
        for counts, tolerance in (
            (by_gateway, policy.MISSING_RECORDS),
            (self._counted_and_recorded, 2 * policy.MISSING_RECORDS),
        ):
            there, recorded = (moving_mean(each, _COMPLETENESS_READINGS) for each in counts)
            found |= there - recorded > tolerance * np.maximum(there, 0.5)
        return found

    def _input_from_bytes(self) -> Floats:
        size = self.number("prompt_bytes")
        per_token = median(size / self.number("input_tokens").clip(1), _BYTES_PER_TOKEN)
        return known(size / max(per_token, 1))

    def _output(self) -> Floats:
        """Of one choice. Without usage, from the events that were counted."""
        output = known(self.number("output_tokens"), self.number("chunks") * self.tokens_per_event)
        output = output / known(self.number("choices"), 1).clip(1)
        return np.where(self.flags(pl.col("operation") == "embeddings"), 0, output)


@dataclass(frozen=True)
class CacheUse:
    """How much of each prompt was cached, and how much more should have been."""

    cached: Floats
    presumed: Flags  # the engine gave no count
    guessed: Flags  # and there were no fingerprints to go by either
    lost: Floats  # tokens that such a request usually finds cached, and this one didn't
    first_use: Flags  # of its template on its replica, which has to compute it once


def cache_use(features: Features) -> CacheUse:
    counted = cached = features.number("cached_tokens")
    if not features.has("cached_tokens") and "prefix" in features.frame:
        cached = known(cached, _share_sent_before(features) * features.input)
    if mostly(np.isnan(cached)) and features.has("engine_hit_rate") and features.has("prefill_ms"):
        cached, guessed = _shared_out(features), np.zeros(features.count, bool)
        lost = _lost_by_counters(features, cached)
    else:
        guessed = np.isnan(cached)
        if guessed.any():
            cached = known(cached, _repeated_by_template_or_session(features))
        cached = np.minimum(cached, features.input)
        # A guess at what was cached shows no loss, unless the gateway saw the miss.
        seen = ~guessed | features.flags(pl.col("miss_reason").is_in(_LOST))
        lost = _lost(features, cached) * seen
    return CacheUse(cached, np.isnan(counted), guessed, lost, _first_use(features))


def _shared_out(features: Features) -> Floats:
    """The engine's counters say how many tokens it computed, and the prefill times say whose."""
    hit_rate, prefill_ms = features.number("engine_hit_rate"), features.ms("prefill_ms")
    fresh = features.input * (1 - known(hit_rate, median(hit_rate)))
    for rows in split_by(features.replica, np.arange(features.count)):
        computed, share = moving_mean(fresh[rows], _NEIGHBOURS), prefill_ms[rows]
        # No prompt takes more than its own length, and what is left over goes to the others.
        for _ in range(_SHARINGS):
            share = share * ratio(computed, moving_mean(share, _NEIGHBOURS))
            share = np.minimum(share, features.input[rows])
        fresh[rows] = share
    return np.asarray(features.input - fresh)


def _lost_by_counters(features: Features, cached: Floats) -> Floats:
    """While the hit rate was down, by what prompts of that length nearly always find."""
    hit_rate = ratio(moving_mean(cached, _NEIGHBOURS), moving_mean(features.input, _NEIGHBOURS))
    fell = hit_rate < quantile(hit_rate, _GOOD_TIMES) / policy.FIT_ERROR
    by_prompt, by_time = (
        ratio(ratio(cached[fell].sum(), per[fell].sum()), cached[~fell].sum() / per[~fell].sum())
        for per in (features.input, np.diff(features.began, prepend=0))
    )
    # New prompts beside the usual ones lower it too, but the cache then gives as much as ever.
    fell &= by_time < np.sqrt(by_prompt)
    table = pl.DataFrame({"size": features.input, "have": cached, "fell": fell})
    alike = (pl.col("size").log1p() / np.log(_ALIKE_IN_LENGTH)).floor()
    should = pl.col("have").filter(~pl.col("fell")).quantile(_SHORT_HITS).over(alike)
    lost = pl.when("fell").then(should - pl.col("have")).clip(0).fill_null(0)
    return table.select(lost).to_series().to_numpy()


def _share_sent_before(features: Features) -> Floats:
    """By the longest prefix that the same replica was sent earlier."""
    entries = (
        features.frame.select("replica", "prefix")
        .with_row_index()
        .drop_nulls("prefix")
        .select("index", "replica", entry=pl.col("prefix").str.extract_all(r'\d+, ?"\w+"'))
        .explode("entry", empty_as_null=True)
        .with_columns(
            offset=pl.col("entry").str.extract(r"^(\d+)").cast(pl.Float64),
            new=pl.struct("replica", "entry").is_first_distinct(),
        )
    )
    seen = pl.col("offset").filter(~pl.col("new")).max().fill_null(0) / pl.col("offset").max()
    found, shares = entries.group_by("index").agg(seen=seen), np.full(features.count, np.nan)
    shares[found["index"].to_numpy()] = found["seen"].to_numpy()
    return shares


def _repeated_by_template_or_session(features: Features) -> Floats:
    """A template shares no more than its shortest prompt, and a turn repeats the one before."""
    template, size = pl.col("template"), pl.col("input_tokens")
    common = (template != "none") & (pl.len().over("template") >= 2 * _FEWEST_HITS)
    head = pl.when(common).then(size.quantile(_SHORTEST_PROMPTS).over("template"))
    before = pl.when(pl.col("session").is_not_null()).then(size.shift().over("session", "replica"))
    repeated = pl.max_horizontal(head, pl.when(before < size).then(before))
    missed = pl.col("miss_reason").is_in(_LOST).fill_null(False)
    return known(features.number(pl.when(~missed).then(repeated)))


def _lost(features: Features, cached: Floats) -> Floats:
    """By the hits of the same template, or of the same app where no template is known."""
    size, have, reason = pl.col("size"), pl.col("have"), pl.col("miss_reason")
    table = features.frame.select("miss_reason", kind=pl.coalesce("template", "app")).with_columns(
        size=features.input, have=cached
    )
    usual = (
        table.filter(2 * have >= size, size > 0)
        .group_by("kind")
        .agg(
            hits=pl.len(),
            low=have.quantile(_SHORT_HITS),
            high=have.quantile(_LONG_HITS),
            share=(have / size).median(),
        )
    )
    table = table.join(usual, "kind", "left", nulls_equal=True, maintain_order="left")
    low, cacheable = pl.col("low"), pl.col("hits") >= _FEWEST_HITS
    # New content is no loss, unless this template's hits all end at one fixed prefix.
    fixed = cacheable & (pl.col("high") <= _SAME_LENGTH * low) & (size >= _HOLDS_THE_PREFIX * low)
    should = (
        pl.when(reason == "too_short")
        .then(0)
        .when(fixed)
        .then(low)
        .when(reason.is_in(_LOST))
        .then(size * pl.col("share").fill_null(_USUALLY_CACHED))
        .when(cacheable & (reason.fill_null("") != "first_seen") & (pl.col("kind") != "none"))
        .then(pl.min_horizontal(low, size * pl.col("share")))
        .otherwise(0)
    )
    lost = pl.when(have < should / 2).then(should - have).otherwise(0).cast(pl.Float64)
    return table.select(lost).to_series().to_numpy()


def _first_use(features: Features) -> Flags:
    """Sent before any request of its template had been computed there."""
    table = features.frame.select("replica", "template").with_columns(
        sent=features.sent, computed=known(features.sent + features.start_ms, features.ended)
    )
    first = pl.col("sent") <= pl.col("computed").min().over("replica", "template")
    return table.select(first).to_series().to_numpy()


class ConcurrentLoad:
    """What else each replica had to do, worked out from the records' own times.

    It needs the cost of a start and of each prompt, which only a first fit can tell.
    """

    def __init__(self, features: Features, fixed_ms: float, prefill_ms: Floats) -> None:
        self._features = features
        replica, ended = features.replica, features.ended
        computed = features.ok | ~np.isnan(features.ttft)
        longest = known(features.start_ms, features.engine_ms)
        self.prefill_ms = np.minimum(prefill_ms, longest) * computed

        in_turn = self._first_tokens_in_turn() + fixed_ms
        first = features.sent + features.start_ms
        guessed = np.fmin(np.minimum(in_turn, ended), first)
        self.first_token: Floats = np.where(features.streamed & ~features.bunched, first, guessed)
        self.admitted = np.maximum(features.sent, self.first_token - fixed_ms - self.prefill_ms)
        self.prefill_end = self._one_prompt_at_a_time()
        self.context = features.input + known(features.output) / 2

        decoding = replica, self.first_token, ended
        # Rounded, or the fit would read a load into what subtraction leaves of a lone request.
        self.others = np.maximum(0, Coverage(*decoding).mean(*decoding) - 1).round(3)
        contexts = Coverage(*decoding, self.context).mean(*decoding)
        self.others_context = np.maximum(0, contexts - self.context).round(1)
        self.unrecorded = features.unrecorded.mean(*decoding)

    @cached_property
    def running(self) -> Coverage:
        return Coverage(self._features.replica, self.admitted, self._features.ended)

    @cached_property
    def held_tokens(self) -> Coverage:
        """In KV memory, as if no prefix were shared."""
        return Coverage(self._features.replica, self.admitted, self._features.ended, self.context)

    @cached_property
    def met_in_all(self) -> tuple[Floats, Floats]:
        return self.met(self.prefill_ms, self._features.replica)

    def prefills(self, work_ms: Floats, group: Rows) -> Coverage:
        """When that part of each prompt was computed."""
        ends = self.prefill_end[work_ms > 0]
        spans = group[work_ms > 0], ends - work_ms[work_ms > 0], ends
        # Ranks that step together compute theirs side by side, so the time counts once.
        return Coverage(*merged(*spans)) if group is self._features.fleet else Coverage(*spans)

    def met(self, work_ms: Floats, group: Rows) -> tuple[Floats, Floats]:
        """How much of others' work each request met, before its first token and after it."""
        features, work = self._features, self.prefills(work_ms, group)
        # Prompts that share a step get their first tokens together, in any order.
        split = np.minimum(self.first_token + 1, features.ended)
        before = work.during(group, features.sent, split) - work_ms
        return np.maximum(0, before), work.during(group, split, features.ended)

    def _first_tokens_in_turn(self) -> Floats:
        """For a first token that wasn't seen: an engine computes prompts in order of arrival."""
        features, done = self._features, np.zeros(self._features.count)
        ready = features.sent + features.ms("queue_ms")
        for rows in split_by(features.replica, np.argsort(ready, kind="stable")):
            work = np.cumsum(self.prefill_ms[rows])
            done[rows] = work + np.maximum.accumulate(ready[rows] - work + self.prefill_ms[rows])
        return np.where(features.has("replica"), done, ready + self.prefill_ms)

    def _one_prompt_at_a_time(self) -> Floats:
        """Prompts that share a step end together, but were computed one after the other."""
        features, ends = self._features, self.first_token.copy()
        latest_first = np.argsort(ends, kind="stable")[::-1]
        for rows in split_by(features.replica, latest_first) if features.has("replica") else ():
            later_work = np.cumsum(self.prefill_ms[rows]) - self.prefill_ms[rows]
            ends[rows] = np.minimum.accumulate(ends[rows] + later_work) - later_work
        return np.asarray(np.maximum(ends, features.sent + self.prefill_ms))
