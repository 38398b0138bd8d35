"""Runs for `tailgate compare` to judge: from the simulator's virtual clock, or drawn as series."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np
import polars as pl

from tailgate import sim
from tailgate.frame import SCHEMA
from tailgate.report.compare import COMPARED_COLUMNS

REQUESTS = 2000
STEP_COSTS = ("ttft_ms", "tpot_ms", "batch_ms", "context_ms", "prefill_ms", "attention_ms")
START_S = 1_772_359_200


def as_frame(at_s, **columns):
    columns = {"started_at": ((START_S + at_s) * 1e6).astype(np.int64), "outcome": "ok"} | columns
    frame = pl.DataFrame(columns, nan_to_null=True)
    return frame.select(
        (pl.col(name) if name in columns else pl.lit(None)).cast(SCHEMA[name]).alias(name)
        for name in COMPARED_COLUMNS
    )


def slowed(frame, factor=1.25, above=0.0):
    """Times grow by `factor`, for the requests above that quantile of total time."""
    is_slow = pl.col("total_ms") >= pl.col("total_ms").quantile(above)
    return frame.with_columns(pl.col("total_ms") * pl.when(is_slow).then(factor).otherwise(1))


@dataclass(frozen=True)
class Series:
    """Log-normal lengths and noise, under a common drift that forgets over `memory` requests."""

    spread: float = 0.8  # of answer lengths
    drift: float = 0.0
    memory: int = 1
    tokens_known: bool = True
    failing: float = 0.0
    requests: int = REQUESTS

    def run(self, seed, start_s=0.0, drift_seed=None):
        rng, n = np.random.default_rng(seed), self.requests
        kept, common = np.exp(-1 / self.memory), np.random.default_rng(drift_seed or [seed, 1])
        level = common.normal(size=n)
        for i in range(1, n):
            level[i] = kept * level[i - 1] + np.sqrt(1 - kept**2) * level[i]
        load = np.exp(self.drift * level)
        inputs, outputs = (
            rng.lognormal(6.5, 0.8, n) // 1,
            rng.lognormal(5.3, self.spread, n) // 1 + 2,
        )
        ttft = (30 + 0.05 * inputs) * rng.lognormal(0, 0.3, n) * load**2
        tpot = 15 * rng.lognormal(0, 0.15, n) * load
        tokens = {"input_tokens": inputs, "output_tokens": outputs} if self.tokens_known else {}
        return as_frame(
            start_s + rng.exponential(0.1, n).cumsum(),
            outcome=np.where(rng.random(n) < self.failing * load**4, "upstream_error", "ok"),
            total_ms=ttft + tpot * (outputs - 1),
            ttft_ms=ttft,
            tpot_ms=tpot,
            **tokens,
        )


@dataclass(frozen=True)
class Engine:
    """Poisson arrivals at simulated engines, which start empty as in a load test."""

    rate: float
    slots: int = 256
    spread: float = 0.8
    requests: int = REQUESTS
    replicas: int = 1
    noise: float = 0.0  # sigma of a run's own speed; that of each request's times is twice as much

    def run(self, seed, start_s=0.0, luck=0, slowdown=1.0):
        """`seed` decides the traffic, and `luck` the noise and each request's replica."""
        rng, chance, clock = Random(seed), Random(f"{seed}/{luck}"), sim.VirtualClock()
        usual = sim.EngineConfig(slots=self.slots)
        factor = slowdown * chance.lognormvariate(0, self.noise)
        config = replace(usual, **{cost: factor * getattr(usual, cost) for cost in STEP_COSTS})
        engines = [sim.Engine(clock, config, f"{luck}/{n}") for n in range(self.replicas)]
        requests, at = [], 0.0
        for _ in range(self.requests):
            prompt = sim.Prompt(1 + int(rng.lognormvariate(6.5, 0.8)))
            requests.append(sim.Request(prompt, 2 + int(rng.lognormvariate(5.3, self.spread))))
            at += rng.expovariate(self.rate)
            clock.call_at(at, chance.choice(engines).submit, requests[-1])
        clock.run()
        rows = [
            (t.arrived_at, t.ttft_s, t.decode_s, r.prompt.tokens, r.output_tokens)
            for r in requests
            if (t := r.truth) and r.outcome == "ok"
        ]
        at_s, ttft, decode, inputs, outputs = np.array(rows).T
        scatter = np.random.default_rng([seed, luck]).lognormal(0, 2 * self.noise, (2, len(rows)))
        ttft, decode = scatter * (ttft, decode)
        return as_frame(
            start_s + at_s,
            total_ms=(ttft + decode) * 1000,
            ttft_ms=ttft * 1000,
            tpot_ms=decode * 1000 / (outputs - 1),
            input_tokens=inputs,
            output_tokens=outputs,
        )
