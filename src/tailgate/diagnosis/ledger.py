"""Each request's time, as its healthy part and what each cause claims of the rest."""

from enum import Enum, auto

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.baseline import Baseline
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.statistics import Flags, Floats, known, quantile, ratio

_OWN_STAGES = ("upload_ms", "gateway_ms", "connect_ms")  # that every request spends some time in
_BROKEN = pl.col("outcome").is_in(("upstream_error", "truncated", "shutdown", "rejected"))


class Stage(Enum):
    UPLOAD = auto()
    GATEWAY = auto()
    ADMISSION = auto()
    RETRY = auto()
    START = auto()  # up to the first token; all the replica's time if that wasn't seen
    DECODE = auto()
    CLIENT = auto()


class Ledger:
    """At any moment, total = healthy + the claims + what is unclaimed in each stage."""

    def __init__(self, features: Features, baseline: Baseline) -> None:
        self.features, self.baseline = features, baseline
        usual = {name: quantile(features.number(name), 0.3, 0) for name in _OWN_STAGES}
        above = {name: features.ms(name) - ms for name, ms in usual.items()}
        self.expected_ttft_ms: Floats = sum(usual.values()) + baseline.start_ms
        self.expected_ms: Floats = (self.expected_ttft_ms + baseline.decode_ms).clip(1e-3)

        # A request that broke gave nobody anything, so none of the replica's time was healthy.
        self.broken: Flags = features.flags(_BROKEN)
        start, decode = (ms * ~self.broken for ms in (baseline.start_ms, baseline.decode_ms))
        late = known(features.start_ms - start, features.engine_ms - start - decode)
        excess = {
            Stage.UPLOAD: above["upload_ms"],
            Stage.GATEWAY: above["gateway_ms"],
            Stage.ADMISSION: features.ms("wait_ms"),
            Stage.RETRY: features.ms("retry_ms"),
            Stage.START: late.clip(0) + above["connect_ms"].clip(0),
            Stage.DECODE: known(features.decode_ms - decode),
            Stage.CLIENT: features.ms("client_blocked_ms"),
        }
        # In an imported log the stages may add up to more than the total.
        claimable = sum(ms.clip(0) for ms in excess.values())
        scale = ratio(features.total, claimable).clip(0, 1)
        self._unclaimed: dict[Stage, Floats] = {
            stage: ms.clip(0) * scale for stage, ms in excess.items()
        }
        self.healthy_ms: Floats = features.total - claimable * scale
        self.claims: dict[str, Floats] = {}
        self.before_first_token: dict[str, Floats] = {}  # that part of the claims
        self.struck: dict[str, Floats] = {}  # harm that is no time: a failure, say
        self.inferred: set[str] = set()  # named without the signal that would prove it

    def unclaimed(self, stage: Stage) -> Floats:
        if stage is Stage.DECODE:
            return np.where(self.features.streamed, *self._unclaimed_in_replica)
        return self._unclaimed[stage]

    @property
    def _unclaimed_in_replica(self) -> tuple[Floats, Floats]:
        return self._unclaimed[Stage.DECODE], self._unclaimed[Stage.START]

    def claim(self, stage: Stage, **wanted_ms: Floats) -> None:
        """Causes that want more than the stage has left share it pro rata."""
        wanted_ms = {cause: known(ms).clip(0) for cause, ms in wanted_ms.items()}
        wanted = sum(wanted_ms.values(), np.zeros(self.features.count))
        granted = np.minimum(wanted, self.unclaimed(stage))
        if not granted.any():
            return
        whole = ~self.features.streamed & (stage is Stage.DECODE)
        self._unclaimed[Stage.START] = self._unclaimed[Stage.START] - granted * whole
        self._unclaimed[stage] = self._unclaimed[stage] - granted * ~whole
        early = self.features.streamed & (stage not in (Stage.DECODE, Stage.CLIENT))
        for cause, ms in wanted_ms.items():
            share = ms * ratio(granted, wanted)
            self._book(cause, share, share * early)

    def claim_rest(self, cause: str, which: Flags | bool, *stages: Stage) -> None:
        for stage in stages or Stage:
            self.claim(stage, **{cause: self.unclaimed(stage) * which})

    def transfer(self, source: str, **shares: Floats | Flags) -> None:
        """Hands these shares of a claim on. Together they are at most 1."""
        if source in self.claims:
            ms, early = self.claims[source], self.before_first_token[source]
            for cause, share in shares.items():
                self._book(cause, ms * share, early * share)
                self._book(source, -ms * share, -early * share)

    def close(self, source: str, heir: str) -> None:
        """Hands on all that is left of a claim."""
        if source in self.claims:
            self._book(heir, self.claims.pop(source), self.before_first_token.pop(source))

    def strike(self, cause: str, harm: Floats) -> None:
        if harm.any():
            self.struck[cause] = np.maximum(self.struck.get(cause, 0), harm)
            self._book(cause, 0 * harm, 0 * harm, even_if_nothing=True)

    def strike_first_tokens(self, cause: str, which: Flags) -> None:
        """For a delay that is measured as such: it harms if it triples the first token's time."""
        # It takes less where the answer is short, as the start is then most of the wait.
        usual = np.clip(self.expected_ms / 2, self.expected_ttft_ms, 1.5 * self.expected_ttft_ms)
        harm = self.before_first_token.get(cause, 0) / np.maximum(usual, 2 * policy.NOTICED_MS)
        self.strike(cause, np.minimum(harm, policy.MOST_HARM) * which)

    def claimed(self, *causes: str) -> Floats:
        claims = [self.claims[cause] for cause in causes if cause in self.claims]
        return np.asarray(sum(claims, np.zeros(self.features.count)))

    def _book(self, cause: str, ms: Floats, early: Floats, even_if_nothing: bool = False) -> None:
        if even_if_nothing or ms.any():
            self.claims[cause] = np.maximum(0, self.claims.get(cause, 0) + ms)
            before = self.before_first_token.get(cause, 0)
            self.before_first_token[cause] = np.maximum(0, before + early)
