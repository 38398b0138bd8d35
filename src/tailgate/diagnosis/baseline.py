"""Healthy time: what a request's work costs on this hardware, at the usual load.

One fit follows what an engine's step does. Before the first token, it computes the fresh part of
the prompt, which attends to all before it. After that, each token takes a step whose length grows
with the batch and its context, and others' prompts come in between.

Slowdowns, in which the same work at the same load took longer, must be taken out of that fit.
Slowness fills a replica, and a full replica is slower, so neither shows which came first. A scan
therefore proposes the replicas and the time. The fit is made again with and without a factor for
them, and the slowdown stands only if load alone explains the times clearly worse.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.features import ConcurrentLoad, Features, cache_use
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Moments,
    Rows,
    best_run,
    fit,
    known,
    median,
    quantile,
    quantile_fit,
    ratio,
    sample,
    split_by,
)

_MOST_SLOWDOWNS = 8
_TOLD_WITHIN_MS = 15_000  # a gateway tells of a change of pace once it has lasted a while
_MOST_FITTED = 3000
_EXTREMES = 100  # far larger than the others, which stay in a sample to set the slopes
_SIZES = np.log((policy.SLOWDOWN, 1.6, 2.5, 5))  # that the scan looks for
_BLOCK = 10  # requests in a row on one replica
_NEAR_AN_EDGE = 30  # requests
_FACTORS_TRIED = 8
_WITHOUT_A_PAST = 1.5  # the least factor, where only a short end of the period was faster
_ALIKE = np.log(1.6)  # replicas whose factors differ by less share one slowdown
_EVERYWHERE = 0.85  # of the requests of that time
_EDGE = 8  # an eighth of a slowdown at each end
_PROPOSED_POWERS = 1, 1.5  # of the first estimate of a factor, which the edges make too low
_TESTED_POWERS = 0.25, 1.125  # load may explain most of it
_LEAST_ERROR = 0.01
_NEGLIGIBLE = 1e-3  # a weight

# Quantiles.
_FASTEST_BLOCKS = 0.05
_HEALTHY_REST = 0.4  # below the median, since the rest may hold other slowdowns
_LONG_PROMPTS = 0.95
_LARGEST = 0.99
_SHORTEST_MS = 0.01
# No model's attention costs as much as the rest of a token before so many tokens of context.
# Unbounded, that term would soak up any bend among short prompts, and blow up on long ones.
_ATTENTION_MATTERS_FROM = 8000
_MOST_WEIGHT = 50  # of a long prompt, against an average one
_SHORT_QUEUE = 3  # requests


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
        terms = np.arange(len(Term))
        return Observations(
            row=rows,
            weights=np.concatenate((size[starts], np.ones(len(decodes)), size[wholes])),
            since=np.concatenate((features.sent[starts], first[decodes], features.sent[wholes])),
            until=np.concatenate((first[starts], features.ended[decodes], features.ended[wholes])),
            columns=np.vstack((start, self._decode_columns(decodes, after), whole)),
            ms=np.concatenate(times).clip(_SHORTEST_MS),
            is_start=np.arange(len(rows)) < len(starts),
            shows_pace=np.repeat(shows_pace, [len(each) for each in times]),
            of_load=terms >= Term.OTHERS,
            # A longer request meets more prompts, so without a bound they would explain any length.
            most=np.where(terms == Term.OTHERS_PREFILL, policy.FIT_ERROR, np.inf),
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
        longest = self.fresh[rows] > 2 * quantile(self.fresh[rows[fewest]], _LONG_PROMPTS, 0)
        return np.asarray(rows[fewest | (longest & (ahead <= _SHORT_QUEUE))])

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
        prefill_cost = min(1, costs[Term.OTHERS_PREFILL])
        per_step = batch + ratio(prefill_cost * load.met_in_all[1], steps)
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
        self.load_ms: Floats = np.maximum(0, steps * (batch - usual) + prefill_cost * met_ms)

        start = costs[Term.START] + needed
        start += features.staged * costs[Term.UNSEEN_TOKENS] * features.unseen_tokens
        decode = self.steps * self.step_ms
        # With its length unknown, a request is late only when even a long answer would have ended.
        longest = quantile(decode[usable], _LARGEST, 0)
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


def _attending(fresh: Floats, cached: Floats) -> Floats:
    return fresh * (1 + (cached + fresh / 2) / _ATTENTION_MATTERS_FROM)


@dataclass(frozen=True, kw_only=True)
class Observations:
    """Stretches of time, each with the work that was done in it."""

    row: Rows
    since: Floats
    until: Floats
    columns: Floats
    ms: Floats
    weights: Floats
    is_start: Flags
    shows_pace: Flags
    of_load: Flags  # for each column
    most: Floats  # that each column can cost
    batch: float  # so many requests share their luck

    def sample(self, among: Flags, most: int) -> Rows:
        rows = np.flatnonzero(among)
        if len(rows) <= most:
            return rows
        chosen = sample(rows, most)
        beyond = (self.columns > 2 * np.quantile(self.columns[chosen], _LARGEST, axis=0)).any(
            axis=1
        )
        return np.union1d(chosen, sample(np.flatnonzero(beyond & among), _EXTREMES))

    def fit(self) -> Floats:
        chosen = self.sample(np.ones(len(self.ms), bool), _MOST_FITTED)
        return fit(self.columns[chosen], self.ms[chosen], self.weights[chosen], self.most)


@dataclass(frozen=True)
class Slowdown:
    replicas: Rows
    since: float
    until: float
    factor: float

    def stretch(self, replica: Rows, starts: Floats, ends: Floats) -> Floats:
        """How many times longer it made each of these intervals."""
        inside = np.minimum(ends, self.until) - np.maximum(starts, self.since)
        share = np.isin(replica, self.replicas) * inside.clip(0) / (ends - starts).clip(1e-9)
        return np.asarray(1 / (1 - share * (1 - 1 / self.factor)))

    def struck(self, features: Features) -> Flags:
        return self.stretch(features.replica, features.sent, features.ended) > 1

    def was_shunned(self, features: Features) -> bool:
        """Whether routing found the same replicas slow, and left them only a few requests."""
        return all(
            any(
                self.since < at < self.until + _TOLD_WITHIN_MS
                for at in features.times_of(["slowed"], n)
            )
            for n in self.replicas
        )


def find_slowdowns(features: Features, seen: Observations) -> tuple[Floats, list[Slowdown]]:
    """The costs of a healthy replica, and the slowdowns that were taken out to learn them."""
    found: list[Slowdown] = []
    while True:
        costs = seen.fit()
        scan = _Scan(features, seen, costs)
        tested = (scan.tested(proposal) for proposal in scan.proposals())
        evidence, best = max(tested, key=lambda each: each[0], default=(0, None))
        if evidence <= 0:
            tested = (scan.tested(each, scanned=False) for each in scan.shunned(features, found))
            evidence, best = max(tested, key=lambda each: each[0], default=(0, None))
        if best is None or evidence <= 0 or len(found) == _MOST_SLOWDOWNS:
            return costs, found
        found.append(best)
        stretch = best.stretch(features.replica[seen.row], seen.since, seen.until)
        # A slowdown may spare prompts or hit them harder, so those starts tell no healthy cost.
        weights = np.where(seen.is_start & (stretch > 1), _NEGLIGIBLE, seen.weights)
        seen = replace(seen, ms=seen.ms / stretch, weights=weights)


class _Scan:
    """Looks for the replicas and the stretch of time that lie furthest above the line."""

    def __init__(self, features: Features, seen: Observations, costs: Floats) -> None:
        self._seen, self._costs, self._replica_of = seen, costs, features.replica[seen.row]
        paced = np.flatnonzero(seen.shows_pace)
        self._paced = paced = paced[np.argsort((seen.since + seen.until)[paced], kind="stable")]
        self._replica = self._replica_of[paced]
        self._since, self._until = seen.since[paced], seen.until[paced]
        self._by_replica = split_by(self._replica, np.arange(len(paced)))

    def proposals(self) -> Iterator[Slowdown]:
        """One allows for the load. The other doesn't, in case the fit took the fault for load."""
        seen = self._seen
        if len(self._paced) < 2 * policy.FEWEST_SLOWED:
            return
        for costs in (self._costs, self._costs * ~seen.of_load):
            if proposal := self._most_distinct(self._excess(costs)):
                yield proposal

    def shunned(self, features: Features, found: list[Slowdown]) -> Iterator[Slowdown]:
        """The spells that routing told of. It may have left too few requests for a scan to see."""
        for replica in np.unique(self._replica) if features.events else ():
            ends = [*features.times_of(["caught_up"], replica), np.inf]
            for told in features.times_of(["slowed"], replica)[-_MOST_SLOWDOWNS:]:
                since, until = told - _TOLD_WITHIN_MS, min(end for end in ends if end > told)
                own = np.flatnonzero(self._replica == replica)
                run = own[(self._since[own] > since) & (self._until[own] < until)]
                is_known = any(
                    replica in s.replicas and s.since < until and s.until > since for s in found
                )
                if is_known or len(run) < policy.FEWEST_SHUNNED:
                    continue
                excess = self._excess(self._costs)
                excess -= median(excess)
                run = run[best_run(excess[run] - _SIZES[0] / 2)]
                if len(run) >= policy.FEWEST_SHUNNED:
                    edges = self._since[run].min(), self._until[run].max()
                    yield Slowdown(np.array([replica]), *edges, float(np.exp(median(excess[run]))))

    def _excess(self, costs: Floats) -> Floats:
        """The log of each time over its line."""
        line = (self._seen.columns[self._paced] @ costs).clip(1e-9)
        return np.asarray(np.log(self._seen.ms[self._paced] / line))

    def _most_distinct(self, excess: Floats) -> Slowdown | None:
        everyone = np.arange(len(excess))
        blocks = excess[np.concatenate(self._by_replica)][: len(excess) // _BLOCK * _BLOCK]
        fastest = quantile(np.median(blocks.reshape(-1, _BLOCK), axis=1), _FASTEST_BLOCKS)
        best: tuple[float, Rows, Floats] | None = None
        for healthy in (median(excess), fastest):
            tamed = np.clip(excess - healthy, -_SIZES[0], _SIZES[-1])
            total = tamed.sum()
            for size in _SIZES:
                scores = np.clip(excess - healthy - size / 2, -size, size)
                for scope in (everyone, *self._by_replica):
                    run = scope[best_run(scores[scope])]
                    inside, outside = len(run), len(excess) - len(run)
                    if min(inside, outside) < policy.FEWEST_SLOWED:
                        continue
                    own = tamed[run].sum()
                    step = min(own / inside - (total - own) / outside, 2 * size)
                    contrast = step * np.sqrt(inside * outside)
                    if best is None or contrast > best[0]:
                        best = contrast, run, scores
        return best and self._widened(excess, *best[1:])

    def _widened(self, excess: Floats, run: Rows, scores: Floats) -> Slowdown | None:
        """With all the replicas that were as slow at that time, and no other."""
        meanwhile, level = np.arange(run[0], run[-1] + 1), median(excess[run])
        slow = [
            rows
            for rows in split_by(self._replica, meanwhile)
            if scores[rows].mean() > 0 and abs(median(excess[rows]) - level) < _ALIKE
        ]
        everywhere = sum(map(len, slow)) >= _EVERYWHERE * len(meanwhile)
        # A replica that only saw its edges, as an old pod in a rollout does, is not among them.
        core = meanwhile[len(meanwhile) // _EDGE : -len(meanwhile) // _EDGE]
        replicas = np.unique(self._replica[core if everywhere else [rows[0] for rows in slow]])
        scope = np.flatnonzero(np.isin(self._replica, replicas))
        run = scope[best_run(scores[scope])]
        rest = np.delete(excess, run)
        if min(len(run), len(rest)) < policy.FEWEST_SLOWED:
            return None
        healthy = quantile(rest, _HEALTHY_REST)
        factor = float(np.exp(median(excess[run]) - healthy))
        if factor <= 1:
            return None
        middle = (self._since + self._until) / 2
        slowdown = Slowdown(replicas, middle[run[0]], middle[run[-1]], factor)
        for _ in range(2):
            slowdown = self._refined(slowdown, scope, excess - healthy)
        return slowdown

    def _refined(self, slowdown: Slowdown, scope: Rows, excess: Floats) -> Slowdown:
        """A request that straddles an edge is slowed in part, which tells where the edge lies."""
        middles = (self._since + self._until)[scope] / 2

        def least_wrong(slowdown: Slowdown, name: str, tried: Floats, rows: Rows) -> Slowdown:
            spans = self._replica[rows], self._since[rows], self._until[rows]
            # With a column of values in one field, each row of the result is one of the tries.
            stretches = replace(slowdown, **{name: tried[:, None]}).stretch(*spans)  # type: ignore[arg-type]
            errors = np.abs(excess[rows] - np.log(stretches)).sum(axis=1)
            return replace(slowdown, **{name: tried[errors.argmin()]})

        for edge in ("since", "until"):
            moment = getattr(slowdown, edge)
            at = int(np.searchsorted(middles, moment))
            rows = scope[max(0, at - _NEAR_AN_EDGE) : at + _NEAR_AN_EDGE]
            moments = np.concatenate(([moment], self._since[rows], self._until[rows]))
            slowdown = least_wrong(slowdown, edge, moments, rows)
        inside = (self._until[scope] > slowdown.since) & (self._since[scope] < slowdown.until)
        factors = slowdown.factor ** np.linspace(*_PROPOSED_POWERS, _FACTORS_TRIED)
        return least_wrong(slowdown, "factor", factors, sample(scope[inside], _MOST_FITTED))

    def tested(self, proposal: Slowdown, scanned: bool = True) -> tuple[float, Slowdown]:
        """With the factor that fits best, and how far the evidence for it passes the bar."""
        seen = self._seen
        struck = proposal.stretch(self._replica_of, seen.since, seen.until) > 1
        rows = np.concatenate([seen.sample(part, _MOST_FITTED // 2) for part in (struck, ~struck)])
        spans = self._replica_of[rows], seen.since[rows], seen.until[rows]
        columns, paced = seen.columns[rows], seen.shows_pace[rows]

        def error(slowdown: Slowdown) -> float:
            ms = seen.ms[rows] / slowdown.stretch(*spans)
            costs = quantile_fit(columns, ms, seen.weights[rows], seen.most, 0.5)
            line = (columns @ costs).clip(1e-9)
            return _LEAST_ERROR + float(np.abs(np.log(ms / line))[paced].clip(0, _SIZES[-1]).mean())

        powers = np.linspace(*_TESTED_POWERS, _FACTORS_TRIED)
        tried = [replace(proposal, factor=proposal.factor**power) for power in powers]
        errors = [error(each) for each in tried]
        best = tried[int(np.argmin(errors))]
        independent = paced.sum() / np.sqrt(seen.batch)
        evidence = independent * np.log(error(replace(proposal, factor=1)) / min(errors))
        # A load test's last requests run in an emptying engine, which is no healthy past.
        calm = self._since[~struck[self._paced]]
        unfounded = len(calm) < len(self._paced) / 4 and not np.any(calm < proposal.until)
        if best.factor < (_WITHOUT_A_PAST if unfounded else policy.SLOWDOWN):
            return 0, best
        by_chance = policy.SLOWDOWN_EVIDENCE + np.log(len(self._paced))
        return evidence - (by_chance if scanned else policy.SHUNNED_EVIDENCE), best
