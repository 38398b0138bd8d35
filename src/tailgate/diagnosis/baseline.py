"""Healthy time: what a request's work costs on this hardware, at the usual load.

One fit follows what an engine's step does. Before the first token it computes the fresh part of
the prompt, which attends to all before it. After that, each token takes a step whose length grows
with the batch and its context, and others' prompts come in between.
"""

from enum import IntEnum

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.caching import cache_use
from tailgate.diagnosis.concurrency import ConcurrentLoad
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.intervals import Coverage, Moments
from tailgate.diagnosis.slowdowns import Observations, Slowdown, find_slowdowns
from tailgate.diagnosis.statistics import Flags, Floats, Rows, known, median, quantile, ratio

_SHORTEST_MS = 0.01
# No model's attention costs as much as the rest of a token before so many tokens of context.
# Unbounded, that term would soak up any bend among short prompts, and blow up on long ones.
_ATTENTION_MATTERS_FROM = 8000
_MOST_WEIGHT = 50
_SHORT_LINE = 3  # requests


class Term(IntEnum):
    """The fit's columns."""

    STEPS = 0  # first, so that it takes the time where all answers are equally long
    START = 1
    FRESH_TOKENS = 2
    ATTENDING_TOKENS = 3  # fresh ones again, weighted by how much comes before them
    UNSEEN_TOKENS = 4
    OWN_CONTEXT = 5
    OTHERS = 6
    OTHERS_CONTEXT = 7
    OTHERS_PREFILL = 8
    UNRECORDED = 9


_OF_LOAD = np.arange(len(Term)) >= Term.OTHERS
# A longer request meets more prompts, so without a bound they would explain any length.
_MOST = np.where(np.arange(len(Term)) == Term.OTHERS_PREFILL, policy.FIT_ERROR, np.inf)


def _attending(fresh: Floats, cached: Floats) -> Floats:
    return fresh * (1 + (cached + fresh / 2) / _ATTENTION_MATTERS_FROM)


class Baseline:
    """The replica's part of each request. Without a fit, `fitted_on` is 0 and nothing is slow."""

    def __init__(self, features: Features) -> None:
        self._features, self.cache = features, cache_use(features)
        self.fresh = features.input - self.cache.cached
        self.steps = np.maximum(0, features.output - 1)
        usable = features.ok & ~np.isnan(features.output) & (features.ms("client_blocked_ms") == 0)
        self.fitted_on = int(usable.sum()) if usable.sum() >= policy.FEWEST_TO_FIT else 0
        self.costs: Floats = np.zeros(len(Term))
        self.slowdowns: list[Slowdown] = []
        self.load = ConcurrentLoad(features, 0, np.zeros(features.count))
        if self.fitted_on:
            self.costs = self._observe(usable).fit()
            self._weigh_prompts()
            self.costs, self.slowdowns = find_slowdowns(features, self._observe(usable))
            self._leave_waits_out(usable)
            self._weigh_prompts()
        self._expect(usable)

    def prefill_of(self, fresh: Floats, cached: Floats) -> Floats:
        attending = self.costs[Term.ATTENDING_TOKENS] * _attending(fresh, cached)
        return np.asarray(self.costs[Term.FRESH_TOKENS] * fresh + attending)

    def _weigh_prompts(self) -> None:
        prefill = self.prefill_of(self.fresh, self.cache.cached)
        self.load = ConcurrentLoad(self._features, self.costs[Term.START], prefill)

    def _observe(self, usable: Flags) -> Observations:
        """A stream is seen twice, at its start and in its decoding; another call once, whole."""
        features, gaps, load = self._features, self._features.gaps, self.load
        # A measured wait is never healthy, however many requests have it.
        queue = features.ms("queue_ms")
        staged = usable & features.staged
        # The engine may have had a template's prefix since before these records begin.
        cache = self.cache
        usable = usable & ~(cache.presumed & cache.first_use & (cache.lost > 0))
        if (usable & ~cache.guessed).sum() >= policy.FEWEST_REQUESTS:
            usable = usable & ~(cache.guessed & staged)
        starts = self._unhindered(staged & usable)
        decodes = np.flatnonzero(staged & (self.steps > 0))
        wholes = np.flatnonzero(usable & ~staged)
        calm = wholes[(features.ms("engine_waiting_max") == 0)[wholes] | (queue[wholes] > 0)]
        all_queued = len(calm) + len(decodes) < max(policy.FEWEST_TO_FIT, len(wholes) / 10)
        if all_queued:
            # By Little's law, the time is shared as the engine's requests are.
            waiting = features.ms("engine_waiting")
            in_queue = ratio(waiting, waiting + features.ms("engine_running"))
            queue = known(features.number("queue_ms"), in_queue * features.engine_ms)
        else:
            wholes = calm

        before, after = load.met_in_all
        in_gaps = load.prefills(load.prefill_ms, features.replica).during(
            features.replica[gaps.row], known(gaps.start), known(gaps.start + gaps.length)
        )
        # Long gaps are judged one by one. But if many hold a prompt and outlast it, that is pace.
        stretched = (in_gaps < gaps.length / 2) & (in_gaps > gaps.length / policy.LONG_GAP_STEPS)
        apart = ~(stretched & (gaps.summed(1.0 * stretched) >= 2)[gaps.row])
        paused = gaps.summed(gaps.length * apart)
        after = np.maximum(0, after - gaps.summed(in_gaps * apart))
        unqueued = np.maximum(0, before - queue)
        start = self._start_columns(starts)
        in_line = 1 + ratio(unqueued, load.prefill_ms) * features.has("replica")
        start[:, [Term.FRESH_TOKENS, Term.ATTENDING_TOKENS]] *= in_line[starts, None]
        whole = self._start_columns(wholes) + self._decode_columns(wholes, after + unqueued)
        whole[:, Term.UNSEEN_TOKENS] = 0
        times = (
            (features.start_ms - queue)[starts],
            (features.decode_ms - paused)[decodes],
            (features.engine_ms - queue - paused)[wholes],
        )
        rows, first = np.concatenate((starts, decodes, wholes)), load.first_token
        # Where enough is streamed, the streams alone tell the pace: they tell it from a wait.
        shows_pace = (False, True, len(wholes) > 3 * len(decodes) and not all_queued)
        # Long prompts are few, but only they show what a prompt's token costs.
        size = np.clip(ratio(self.fresh, self.fresh.mean()), 1, _MOST_WEIGHT)
        return Observations(
            row=rows,
            weights=np.concatenate((size[starts], np.ones(len(decodes)), size[wholes])),
            since=np.concatenate((features.sent[starts], first[decodes], features.sent[wholes])),
            until=np.concatenate((first[starts], features.ended[decodes], features.ended[wholes])),
            columns=np.vstack((start, self._decode_columns(decodes, after), whole)),
            ms=np.concatenate(times).clip(_SHORTEST_MS),
            is_start=np.arange(len(rows)) < len(starts),
            shows_pace=np.repeat(shows_pace, [len(each) for each in times]),
            of_load=_OF_LOAD,
            most=_MOST,
            batch=1 + median(load.others[usable], 0),
        )

    def _unhindered(self, staged: Flags) -> Rows:
        """Those that had nobody ahead of them, or as few as there are."""
        features = self._features
        rows = np.flatnonzero(staged & ~features.short_of_memory)
        rows = rows if len(rows) >= policy.FEWEST_TO_FIT else np.flatnonzero(staged)
        replica, sent, first = (
            features.replica[rows],
            features.sent[rows],
            self.load.first_token[rows],
        )
        served = Moments(replica, first).between(replica, sent, first - 1)
        ahead = np.minimum(served, Coverage(replica, sent, first).at(replica, sent + 1) - 1)
        fewest = ahead <= np.sort(ahead)[: policy.FEWEST_TO_FIT].max(initial=0)
        longest = self.fresh[rows] > 2 * quantile(self.fresh[rows[fewest]], 0.95, 0)
        return np.asarray(rows[fewest | (longest & (ahead <= _SHORT_LINE))])

    def _start_columns(self, rows: Rows) -> Floats:
        columns, fresh = np.zeros((len(rows), len(Term))), self.fresh[rows]
        columns[:, Term.START], columns[:, Term.FRESH_TOKENS] = 1, fresh
        columns[:, Term.ATTENDING_TOKENS] = _attending(fresh, self.cache.cached[rows])
        columns[:, Term.UNSEEN_TOKENS] = self._features.unseen_tokens[rows]
        return columns

    def _decode_columns(self, rows: Rows, others_prefill: Floats) -> Floats:
        columns, steps, load = np.zeros((len(rows), len(Term))), self.steps[rows], self.load
        columns[:, Term.STEPS] = steps
        columns[:, Term.OWN_CONTEXT] = steps * load.context[rows]
        columns[:, Term.OTHERS] = steps * load.others[rows]
        columns[:, Term.OTHERS_CONTEXT] = steps * load.others_context[rows]
        columns[:, Term.OTHERS_PREFILL] = others_prefill[rows]
        columns[:, Term.UNRECORDED] = steps * load.unrecorded[rows]
        return columns

    def _leave_waits_out(self, usable: Flags) -> None:
        """Where every request waits, the fit takes the wait for the cost of starting."""
        features = self._features
        starts_seen = (usable & features.staged).sum() >= policy.FEWEST_TO_FIT
        if starts_seen and features.has("input_tokens") and not features.at_provider.any():
            step = median(ratio(features.decode_ms, self.steps)[usable], self.costs[Term.STEPS])
            slowest = median(self.fresh[usable]) * step / policy.SLOWEST_PREFILL_TOKENS_PER_STEP
            self.costs[Term.START] = min(self.costs[Term.START], policy.LONGEST_START_MS + slowest)

    def _expect(self, usable: Flags) -> None:
        features, load, costs, cache = self._features, self.load, self.costs, self.cache
        self.prefill_ms = self.prefill_of(self.fresh, cache.cached)
        needed = self.prefill_of(self.fresh - cache.lost, cache.cached + cache.lost)
        needed = np.where(cache.first_use, self.prefill_ms, needed)
        self.lost_prefill_ms = self.prefill_ms - needed
        self.needed_prefill_ms = np.maximum(0, load.prefill_ms - self.lost_prefill_ms)

        steps = known(self.steps)
        batch = costs[Term.OTHERS] * load.others + costs[Term.OTHERS_CONTEXT] * load.others_context
        batch += costs[Term.UNRECORDED] * load.unrecorded
        felt = min(1, costs[Term.OTHERS_PREFILL])
        per_step = batch + ratio(felt * load.met_in_all[1], steps)
        users = usable & (steps > 0) & ~features.flags(pl.col("source") == "load")
        among = users if users.sum() >= policy.FEWEST_TO_FIT else usable
        usual = quantile(per_step[among], policy.USUAL_LOAD_QUANTILE, 0)
        self.step_ms: Floats = costs[Term.STEPS] + costs[Term.OWN_CONTEXT] * load.context + usual
        # What the batch and ordinary prompts added to its decoding, beyond the usual.
        shortest = policy.LONG_PROMPT_TIMES_MEDIAN * median(self.needed_prefill_ms)
        shortest_ms = np.maximum(shortest, policy.LONG_PROMPT_STEPS * self.step_ms)
        self.long_prompt: Flags = self.needed_prefill_ms > shortest_ms
        ordinary = self.needed_prefill_ms * ~self.long_prompt
        self.behind_ordinary_ms, met_ms = load.met(ordinary, features.replica)
        self.load_ms: Floats = np.maximum(0, steps * (batch - usual) + felt * met_ms)

        start = costs[Term.START] + needed
        start += features.staged * costs[Term.UNSEEN_TOKENS] * features.unseen_tokens
        decode = self.steps * self.step_ms
        # With its length unknown, a request is late only when even a long answer would have ended.
        longest = quantile(decode[usable], 0.99, 0)
        decode = known(decode, np.clip(features.engine_ms - start, 0, longest))
        # Tokens that were made out of sight may come before the first one that is seen.
        unseen_ms = features.unseen_tokens * self.step_ms * ~features.streamed
        early = np.clip(known(decode - (features.total - features.ttft)), 0, unseen_ms)
        self.start_ms: Floats = start + early
        self.decode_ms: Floats = decode - early
        if not self.fitted_on:
            self._expect_what_was_seen()

    def _expect_what_was_seen(self) -> None:
        """All but the waits and the stalls that were measured as such."""
        features = self._features
        start = known(features.start_ms, features.engine_ms)
        stalled = np.where(features.ms("stalls") > 0, features.ms("max_gap_ms"), 0)
        self.start_ms = np.maximum(0, start - features.ms("queue_ms"))
        self.decode_ms = np.maximum(0, known(features.decode_ms) - stalled)
