"""Who claims each request's excess, and how much harm that did.

Measured causes claim first. An inferred one gets only what is left, and no more than its sign
accounts for.
"""

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.baseline import Baseline
from tailgate.diagnosis.causes import failures, prefill, saturation, slowness, stalls, workload
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.ledger import Cause, Ledger, Symptom
from tailgate.diagnosis.statistics import Flags, Floats, known, median, quantile, ratio, scatter

CAUSES = {
    cause.name: cause
    for module in (workload, failures, saturation, prefill, slowness, stalls)
    for cause in module.CAUSES
}
_CLAIMS = (
    # What was measured as such.
    failures.claim_failures,
    failures.claim_measured,
    prefill.claim_misses,
    failures.claim_lag,
    failures.claim_buffering,
    saturation.claim_memory_waits,
    # Pauses, which a slowdown would otherwise smear over the whole answer. Prompts explain most.
    prefill.claim_prompts,
    stalls.claim_silences,
    stalls.claim_silent_waits,
    # The pace, and then the late starts that are left.
    slowness.claim_slowdowns,
    saturation.claim_batches,
    workload.claim_grammars,
    saturation.claim_queues,
    workload.claim_the_rest,
    # All time is claimed now. These hand effects on to their roots, and leave only public causes.
    slowness.claim_cold_starts,
    saturation.leave_surges_to_load,
    saturation.trace_roots,
    saturation.name_limits,
)
SIGNLESS = ("unexplained", "provider_slow")
_WIDEST_SCATTER = 0.7  # sigma; beyond that, the scatter is itself the fault
_OUTSIDE_THE_TOTAL = 1 / 3  # the weight of harm that the total time doesn't show
_TOP_TENTH = 0.9
_STANDS_OUT = 1.5  # times the median total
_MORE_WORK = 1.2  # times the median healthy time
_VISIBLY_LATE = 0.2  # of the median total
_MOSTLY_ITS_PROMPT = 0.6  # of the time to its first token


class Attribution:
    """A request is `harmed` if its causes together doubled its time. `harm` is by cause."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self.ledger = ledger = Ledger(features, Baseline(features))
        for claim in _CLAIMS:
            claim(ledger)
        # Where healthy requests scatter widely, twice the line is not yet unusual.
        self._total_scatter = self._beyond_scatter(features.total, ledger.expected_ms)
        self._start_scatter = self._beyond_scatter(features.ttft, ledger.expected_ttft_ms)
        harm = {name: self._harm_of(CAUSES[name]) for name in ledger.claims}
        self._blame_timeouts(harm)
        self.total_harm: Floats = sum(harm.values(), np.zeros(features.count))
        # A slowdown is proven on all its requests together, so it needn't double any.
        slowed = ledger.claimed(*slowness.SLOWDOWNS) * self._in_slowdown()
        self.harmed: Flags = (self.total_harm >= 1) | (
            slowed >= (policy.SLOWDOWN - 1) * ledger.expected_ms / 2
        )
        self.total_harm *= self.harmed
        self.harm = harm
        self.main_cause = self._main_causes()

    def weight(self, name: str) -> Floats:
        """For ranking. Harm that the total time hardly shows, such as a late start, counts less."""
        harm, ledger = self.harm[name], self.ledger
        in_total = np.minimum(harm, ledger.claims[name] / ledger.expected_ms)
        weight = np.where(
            self.features.failed, harm, np.maximum(in_total, harm * _OUTSIDE_THE_TOTAL)
        )
        return np.asarray(weight * np.where(self.main_cause[name], 1, 0.5))

    def _in_slowdown(self) -> Flags:
        features, inside = self.features, np.zeros(self.features.count, bool)
        for slowdown in self.ledger.slowdowns:
            inside |= slowdown.struck(features)
        return inside

    def _beyond_scatter(self, seen_ms: Floats, expected_ms: Floats) -> float:
        """The excess, over the expected time, that chance doesn't reach. At least 1."""
        ratios = (seen_ms / expected_ms)[self.features.ok]
        sigma, usual = min(scatter(ratios), _WIDEST_SCATTER), median(ratios, 1)
        return max(
            1, float(min(usual, policy.SLOWDOWN) * np.exp(policy.SCATTER_SIGMAS * sigma) - 1)
        )

    def _harm_of(self, cause: Cause) -> Floats:
        ledger = self.ledger
        lost, early = ledger.claims[cause.name], ledger.before_first_token[cause.name]
        total, first_token = ledger.expected_ms, ledger.expected_ttft_ms
        if cause.name in SIGNLESS:
            total, first_token = total * self._total_scatter, first_token * self._start_scatter
        tolerated = np.minimum(policy.LONG_SILENCE_MS, total)
        harm = ratio(lost, total)
        if cause.symptom is Symptom.WAIT:
            harm = np.maximum(harm, early / (first_token + tolerated))
        elif cause.symptom is Symptom.SILENCE:
            harm = np.maximum(
                harm, (lost >= policy.SHORTEST_STALL_MS) * lost / policy.LONG_SILENCE_MS
            )
        harm = np.minimum(harm, policy.MOST_HARM) * (lost >= policy.NOTICED_MS)
        return np.maximum(harm, ledger.penalties.get(cause.name, 0))

    def _blame_timeouts(self, harm: dict[str, Floats]) -> None:
        """A request that ran out of time failed by whatever took that time."""
        timed_out = self.features.failed & ~self.ledger.broken
        lost = self.features.total - self.ledger.healthy_ms
        for name, claim in self.ledger.claims.items():
            harm[name] = np.maximum(
                harm[name], policy.FAILURE_HARM * timed_out * ratio(claim, lost)
            )

    def _main_causes(self) -> dict[str, Flags]:
        """Of the slow requests: the harmed ones, and those that their size puts in the tail."""
        # Between equal harms, as at their cap, the longer claim wins.
        ranks = {name: harm + 1e-9 * self.ledger.claims[name] for name, harm in self.harm.items()}
        worst = np.max([np.zeros(self.features.count), *ranks.values()], axis=0)
        causes, unnamed = {}, self.harmed
        for name, rank in ranks.items():
            causes[name] = unnamed & (rank == worst)
            unnamed = unnamed & ~causes[name]
        if self.ledger.baseline.fitted_on:
            large = self._large() & ~self.harmed
            causes |= {n: large & which for n, which in workload.largest_part(self.ledger).items()}
        return causes

    def _large(self) -> Flags:
        """The top tenth, as far as it stands out by its work: where all are alike, none is slow."""
        features, ledger = self.features, self.ledger
        total, ttft = features.total, features.ttft
        ok = features.ok  # a failure does no work, and would make every answer look long
        long = total >= max(quantile(total[ok], _TOP_TENTH), _STANDS_OUT * median(total[ok]))
        long &= ledger.expected_ms >= _MORE_WORK * median(ledger.expected_ms[ok])
        late = ttft >= max(quantile(ttft, _TOP_TENTH), 2 * median(ttft))
        visible_ms = min(_VISIBLY_LATE * median(total[ok]), policy.LONG_SILENCE_MS)
        late &= ttft - median(ttft) >= visible_ms
        return np.asarray(
            long | (late & (ledger.expected_ttft_ms >= _MOSTLY_ITS_PROMPT * known(ttft)))
        )
