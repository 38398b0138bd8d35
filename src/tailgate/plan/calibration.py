"""Finds the simulated engine that explains the records.

The diagnosis's fit of healthy time gives a first guess at the costs. Then each request is replayed
on the replica that really served it, and the costs are moved until the times agree. A wait comes
about in that replay as it did in the engine, so it is never taken for a cost. What can only be one
way or the other, such as a limit on slots, is tried both ways.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from scipy.optimize import lsq_linear

from tailgate import sim
from tailgate.diagnosis.baseline import Term
from tailgate.diagnosis.statistics import Floats, Rows, known, median, quantile, ratio
from tailgate.plan.traffic import Stretch, Traffic

_REQUESTS = 500  # that are replayed for each guess
USUAL_SLOTS = 256
_NO_LIMIT = 10**12
_SMALL_GPUS_CHUNK = 2048  # vLLM's default below an H100
_VLLM_BLOCK = 16
_STEPS = 3
_PROBE = 0.12  # how far a cost is moved to see what it does, in units of its usual effect
_GROUPS = 8
_STIFFNESS = 0.04  # keeps a cost that the records say little about near its first guess
_LARGEST_ERROR = 0.7  # as a log ratio; one that is further off has another cause
_CLEARLY_BETTER = 0.95
_FULLEST = 0.995  # a quantile
_FULL_AT = (0.7, 0.8, 0.87, 0.94, 1.0, 1.06)  # of the most tokens that a replica seemed to hold
_FIRST_OVERLAP = 0.7
# By the models' sizes, attention doubles a token's cost after some 10,000 to 100,000 tokens.
_ATTENTION_DOUBLES_AT = 30  # thousands
_LARGEST_SHARES = (0.02, 0.05)  # of the requests, which decide the tail and so get groups too


Way = dict[str, Any]  # fields of an Engine


class Costs(NamedTuple):
    """Milliseconds as in `sim.EngineConfig`, but for the last."""

    intake: float
    tokenize: float
    step: float
    batch: float
    context: float
    prefill: float
    attention: float
    overlap: float  # the share of a plain step in which tokens are computed for free


def _each(value: float) -> Costs:
    return Costs._make([value] * len(Costs._fields))


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The limits have the names that `--set` knows them by. None is unknown."""

    costs: Costs
    max_num_seqs: int | None = None
    kv_cache_tokens: int | None = None
    max_num_batched_tokens: int = 8192
    enable_prefix_caching: bool = True
    starts_warm: bool = True
    sources: Mapping[str, str] = field(default_factory=dict)  # of the limits that aren't assumed

    def knowing(self, source: str, **limits: Any) -> Self:
        sources = {**self.sources, **dict.fromkeys(limits, source)}
        kept = {name: whence for name, whence in sources.items() if limits.get(name, 0) is not None}
        return replace(self, sources=kept, **limits)

    def simulated(self, traffic: Traffic) -> sim.EngineConfig:
        costs, block = self.costs, traffic.block_size
        slots = min(self.max_num_seqs or USUAL_SLOTS, self.max_num_batched_tokens)
        # Larger blocks waste more at the end of each request, which must not cost memory.
        held = (traffic.input + traffic.output / 2).mean()
        room = (self.kv_cache_tokens or _NO_LIMIT) * (held + block / 2) / (held + _VLLM_BLOCK / 2)
        return sim.EngineConfig(
            ttft_ms=costs.intake + costs.step,
            tpot_ms=costs.step,
            tokenize_ms=costs.tokenize,
            batch_ms=costs.batch,
            context_ms=costs.context,
            prefill_ms=costs.prefill,
            attention_ms=costs.attention,
            free_tokens=costs.overlap * costs.step / max(costs.prefill, 1e-6) * 1e3,
            slots=slots,
            chunk_tokens=self.max_num_batched_tokens,
            kv_tokens=max(block, round(room)),
            block_size=block,
            max_model_len=_NO_LIMIT,
            prefix_caching=self.enable_prefix_caching,
            prompt_tokens_details=traffic.features.has("cached_tokens"),
        )


def warm_up(engines: Iterable[sim.Engine], traffic: Traffic) -> None:
    for engine in engines:
        for blocks in traffic.openings:
            engine.preload(blocks)


def most_running(traffic: Traffic, share: float = _FULLEST) -> float:
    """On one replica. A request that waits doesn't count."""
    features, load = traffic.features, traffic.baseline.load
    return quantile(load.running.at(features.replica, load.first_token)[features.ok], share, 1)


def most_held(traffic: Traffic) -> float:
    """The tokens in one replica's KV memory, as if no prefix were shared."""
    features, load = traffic.features, traffic.baseline.load
    held = load.held_tokens.at(features.replica, load.first_token)[features.ok]
    return max(quantile(held, _FULLEST, 0), float((traffic.input + traffic.output).max()))


@np.errstate(all="ignore")
def calibrate(traffic: Traffic) -> Engine:
    fit = _Fit(traffic, traffic.busiest(traffic.features.ok, _REQUESTS))
    engine = _as_stated(traffic, Engine(costs=fit.first_guess))
    # A ceiling comes first, or its waits would pass for costs. The rest needs good costs to show.
    engine = fit.with_best_costs(fit.with_best_of(engine, fit.ceilings(engine)))
    for ways in (fit.ceilings(engine), *fit.habits()):
        engine = fit.with_best_of(engine, ways)
    engine, cache = fit.with_best_costs(engine), traffic.baseline.cache
    if known(cache.cached).any() and "enable_prefix_caching" not in engine.sources:
        # The costs were fitted to hits that nothing proves, so the rival needs costs of its own.
        rival = replace(engine, costs=fit.first_guess).knowing(
            "fitted", enable_prefix_caching=False
        )
        rival = fit.with_best_costs(fit.with_best_costs(rival))
        engine = rival if fit.misfit(rival) < _CLEARLY_BETTER * fit.misfit(engine) else engine
    return engine


def _as_stated(traffic: Traffic, engine: Engine) -> Engine:
    """With the limits that the engines told the gateway."""
    features = traffic.features
    label = pl.col("replica_labels").str.extract(r'"kv_capacity": ?"(\d{1,12})"')
    if capacity := round(median(features.number(label), 0)):
        engine = engine.knowing("records", kv_cache_tokens=capacity)
    if (features.ms("engine_hit_rate") + features.ms("cached_tokens")).any():
        engine = engine.knowing("records", enable_prefix_caching=True)
    detected = [
        int(event.reason)
        for event in features.events
        if event.kind == "slots_detected" and event.replica in features.replica_names
        if event.reason and event.reason.isdecimal()
    ]
    stated = features.number("limit")[features.on_llama_cpp]
    if slots := round(median(np.concatenate((detected, stated)), 0)):
        engine = engine.knowing("records", max_num_seqs=slots)
    return engine


class _Fit:
    def __init__(self, traffic: Traffic, stretch: Stretch) -> None:
        features, baseline = traffic.features, traffic.baseline
        stretch = stretch.among(features.flags(pl.col("replica").is_not_null()))
        self._traffic, self._rows, self._calls = traffic, stretch.rows, stretch.calls
        rows = stretch.rows
        counts = stretch.counts & (features.ms("client_blocked_ms") == 0)[rows]
        staged, steps = features.staged[rows], traffic.output[rows] - 1
        self._staged = staged
        self._seen = self._stages(features.start_ms[rows], features.engine_ms[rows])
        self._usable = np.concatenate((counts & staged, counts & ~(staged & (steps == 0))))

        load, fresh = baseline.load, known(baseline.fresh)[rows]
        self._step_ms = step_ms = max(0.1, median(baseline.step_ms[rows], 1))
        self.first_guess = self._guess()
        # Each cost's unit is as much as would add one typical step, or one typical prompt.
        prompt_ms, sizes = median(self._seen[: len(rows)], step_ms), max(1, fresh.mean())
        prompt_ms = min(prompt_ms, max(step_ms, 2 * baseline.prefill_ms[rows].mean()))
        contexts = max(1, (load.context + load.others_context)[rows].mean())
        self._units = np.array(
            Costs(
                intake=step_ms,
                tokenize=step_ms / traffic.input[rows].mean() * 1e3,
                step=step_ms,
                batch=step_ms / (1 + load.others[rows].mean()),
                context=step_ms / contexts * 1e3,
                prefill=max(prompt_ms / sizes * 1e3, self.first_guess.prefill),
                attention=prompt_ms / max(1, (fresh * traffic.input[rows]).mean()) * 1e6,
                overlap=2,
            )
        )
        # Among short prompts, attention would otherwise soak up any bend in their times.
        likely = max(self.first_guess.prefill, 1e-3) / _ATTENTION_DOUBLES_AT
        stiff = max(1, Costs(*self._units).attention / likely)
        self._stiffness = _STIFFNESS * np.array(_each(1)._replace(attention=stiff))
        met = ratio(load.met_in_all[1][rows], steps.astype(float))
        crowd = load.others[rows], load.others_context[rows], met
        self._groups = [
            *self._grouped(0, fresh, traffic.input[rows], load.others[rows], rows),
            *self._grouped(1, fresh, *crowd, rows),
        ]

    def _guess(self) -> Costs:
        baseline = self._traffic.baseline
        costs = baseline.costs
        short, long = baseline.prefill_of(np.array([1e3, 1e3]), np.array([0, 1e3]))
        step = costs[Term.STEPS] or self._step_ms
        prefill = short - (long - short) / 2
        return Costs(
            intake=max(0, costs[Term.START] - step),
            tokenize=0,
            step=step,
            batch=costs[Term.OTHERS],
            context=costs[Term.OTHERS_CONTEXT] * 1e3,
            prefill=prefill,
            attention=min(long - short, prefill / _ATTENTION_DOUBLES_AT),
            overlap=_FIRST_OVERLAP,
        )

    def _stages(self, start_ms: Floats, total_ms: Floats) -> Floats:
        """Each stream's start, and then each stream's decoding or another call's whole time."""
        return np.concatenate((start_ms, total_ms - np.where(self._staged, start_ms, 0)))

    def _grouped(self, stage: int, *keys: Floats | Rows) -> Iterator[Rows]:
        """One request's error is mostly luck, so the costs are fitted to the means of groups."""
        count = len(self._rows)
        usable = np.flatnonzero(self._usable[stage * count : (stage + 1) * count])
        for key in keys:
            ordered = usable[np.argsort(key[usable], kind="stable")] + stage * count
            tails = (ordered[-1 - int(share * len(ordered)) :] for share in _LARGEST_SHARES)
            groups = (*np.array_split(ordered, _GROUPS), *(tails if key is keys[0] else ()))
            yield from (group for group in groups if len(group))

    def _errors(self, engine: Engine) -> Floats:
        """The log of each replayed time over the recorded one."""
        traffic, features, clock = self._traffic, self._traffic.features, sim.VirtualClock()
        config = engine.simulated(traffic)
        engines = {
            number: sim.Engine(clock, config) for number in set(features.replica[self._rows])
        }
        if engine.starts_warm:
            warm_up(engines.values(), traffic)
        for slowdown in traffic.baseline.slowdowns:
            lasts = (slowdown.until - slowdown.since) / 1e3
            fault = sim.Fault(
                "slow", None, max(0, slowdown.since) / 1e3, lasts, factor=slowdown.factor
            )
            for number in engines.keys() & slowdown.replicas:
                engines[number].inject(fault)
        requests = []
        for row, call in zip(self._rows, self._calls, strict=True):
            at_s, its = features.sent[row] / 1e3, engines[features.replica[row]]
            requests.append(request := sim.Request(call.tokenized, call.output_tokens))
            if call.inherited:
                clock.call_at(at_s, its.preload, call.inherited)
            clock.call_at(at_s, its.submit, request)
        clock.run()
        truths = [request.truth for request in requests]
        took_s = np.array([(truth.ttft_s or np.inf, truth.total_s or np.inf) for truth in truths])
        replayed = known(self._stages(*(took_s.T * 1e3)), np.inf)
        # Where in a step a request arrives is luck, which must not dominate a short time.
        errors = np.log((replayed + self._step_ms) / (self._seen + self._step_ms))
        return np.where(self._usable, known(errors), 0)

    def misfit(self, engine: Engine) -> float:
        return float(np.log1p(np.abs(self._errors(engine)).clip(0, 10)).sum())

    def _group_errors(self, engine: Engine, costs: Floats) -> Floats:
        errors = self._errors(replace(engine, costs=Costs(*(costs * self._units).tolist())))
        tamed = _LARGEST_ERROR * np.tanh(errors / _LARGEST_ERROR)
        return np.array([tamed[group].mean() for group in self._groups])

    def with_best_of(self, engine: Engine, rivals: list[Way]) -> Engine:
        """As it is, unless one of these explains the times clearly better."""
        tried = [engine, *(engine.knowing("fitted", **way) for way in rivals)]
        misfits = np.array([self.misfit(each) for each in tried])
        misfits[0] *= _CLEARLY_BETTER
        return tried[misfits.argmin()]

    def ceilings(self, engine: Engine) -> list[Way]:
        """Where slots or memory may have run out. The records can show only the first that did."""
        traffic, ways = self._traffic, list[Way]()
        if engine.sources.get("max_num_seqs") != "records":
            by_gauge = quantile(traffic.features.number("engine_running"), 1, 0)
            counts = {round(most_running(traffic, share)) for share in (0.5, 0.75, 0.9, 1)}
            ways += [{"max_num_seqs": n} for n in sorted(counts | {round(by_gauge)}) if n]
        if engine.sources.get("kv_cache_tokens") != "records":
            held = most_held(traffic)
            ways += [{"kv_cache_tokens": round(share * held)} for share in _FULL_AT]
        neither: Way = {name: None for way in ways for name in way}
        return [neither | way for way in (*ways, {})]

    def habits(self) -> Iterator[list[Way]]:
        if self._traffic.openings:
            yield [{"starts_warm": False}]
        yield [{"max_num_batched_tokens": _SMALL_GPUS_CHUNK}]

    def with_best_costs(self, engine: Engine) -> Engine:
        """By Gauss-Newton steps, which share one set of slopes because each slope takes replays."""
        first, costs = (np.array(each) / self._units for each in (self.first_guess, engine.costs))
        least = np.array(_each(0)._replace(step=1e-2, prefill=1e-3, overlap=1e-3))
        most = np.array(_each(np.inf)._replace(overlap=1)) / self._units
        slopes = []
        for probe in np.eye(len(costs)) * _PROBE:
            below, above = (costs - probe).clip(least, most), (costs + probe).clip(least, most)
            change = self._group_errors(engine, above) - self._group_errors(engine, below)
            slopes.append(change / (above - below)[probe > 0])
        matrix = np.vstack((np.array(slopes).T, np.diag(self._stiffness)))

        def residuals(costs: Floats) -> Floats:
            return np.concatenate(
                (self._group_errors(engine, costs), self._stiffness * (costs - first))
            )

        costs, left, stride = costs.clip(least, most), residuals(costs), 1.0
        for _ in range(_STEPS):
            moved = costs + stride * lsq_linear(matrix, -left, (least - costs, most - costs)).x
            if (after := residuals(moved := moved.clip(least, most))) @ after < left @ left:
                costs, left = moved, after
            else:
                stride /= 2
        return replace(engine, costs=Costs(*(costs * self._units).tolist()))
