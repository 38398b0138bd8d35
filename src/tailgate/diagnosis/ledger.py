"""Each request's time, as its healthy part and what each cause claims of the rest.

A `Cause` declares how it is weighed, placed and worded. It gets a `Case`, the requests that share
it, and gives back a `Wording`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.baseline import Baseline
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.statistics import (
    Coverage,
    Flags,
    Floats,
    Rows,
    known,
    median,
    mostly,
    quantile,
    ratio,
)
from tailgate.text import counted, duration

_OWN_STAGES = ("upload_ms", "gateway_ms", "connect_ms")  # that every request spends some time in
_BROKEN = pl.col("outcome").is_in(("upstream_error", "truncated", "shutdown", "rejected"))
CALLERS = ("app", "template", "user")
TRAITS = ("structured_output", "has_tools", "images")
_SLOTS_FLAGS = {
    "llamacpp": "--parallel (and --ctx-size with it)",
    "sglang": "--max-running-requests",
}
_USUAL_QUANTILE = 0.3  # of those stages
_MOST_TTFT_ALLOWANCE = 1.5
_FEWEST_TO_NAME_A_USER = 3  # requests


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
        usual = {name: quantile(features.number(name), _USUAL_QUANTILE, 0) for name in _OWN_STAGES}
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
        self.penalties: dict[str, Floats] = {}  # harm that is not lost time, such as a failure
        self.slowdowns = baseline.slowdowns  # less those that turn out to be stalls
        self.inferred: set[str] = set()  # named without the signal that would prove it

    @cached_property
    def offered_work(self) -> Coverage:
        """The requests that would be open on each replica if none were slow.

        Unlike the real number, slowness doesn't raise it.
        """
        features = self.features
        return Coverage(features.replica, features.began, features.began + self.expected_ms)

    @cached_property
    def offered_to_fleet(self) -> Coverage:
        features = self.features
        return Coverage(features.fleet, features.began, features.began + self.expected_ms)

    def unclaimed(self, stage: Stage) -> Floats:
        left = self._unclaimed
        if stage is Stage.DECODE:
            return np.where(self.features.streamed, left[Stage.DECODE], left[Stage.START])
        return left[stage]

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

    def penalize(self, cause: str, harm: Floats) -> None:
        if harm.any():
            self.penalties[cause] = np.maximum(self.penalties.get(cause, 0), harm)
            self._book(cause, 0 * harm, 0 * harm, even_if_nothing=True)

    def penalize_late_starts(self, cause: str, which: Flags) -> None:
        """A measured delay harms once it makes the first token 2.5 times as late.

        Twice is enough where the answer is short, as the start is then most of the wait.
        """
        ttft = self.expected_ttft_ms
        usual = np.clip(self.expected_ms / 2, ttft, _MOST_TTFT_ALLOWANCE * ttft)
        harm = self.before_first_token.get(cause, 0) / np.maximum(usual, 2 * policy.NOTICED_MS)
        self.penalize(cause, np.minimum(harm, policy.MOST_HARM) * which)

    def claimed(self, *causes: str) -> Floats:
        claims = [self.claims[cause] for cause in causes if cause in self.claims]
        return np.asarray(sum(claims, np.zeros(self.features.count)))

    def _book(self, cause: str, ms: Floats, early: Floats, even_if_nothing: bool = False) -> None:
        if even_if_nothing or ms.any():
            self.claims[cause] = np.maximum(0, self.claims.get(cause, 0) + ms)
            before = self.before_first_token.get(cause, 0)
            self.before_first_token[cause] = np.maximum(0, before + early)


class Symptom(Enum):
    """How users notice a cause, and so what its time is weighed against."""

    TOTAL = auto()  # the request's healthy total
    WAIT = auto()  # also what people put up with before a first token
    SILENCE = auto()  # also a long silence, wherever it falls


@dataclass(frozen=True)
class Wording:
    summary: str
    evidence: list[str | None]  # sentences; None where the records don't show it
    fix: str
    where: dict[str, str] = field(default_factory=dict)  # those who cause it, if not who suffer
    culprits: tuple[str, int] | None = None  # as in Finding; it ends the evidence
    since: float | None = None  # when those who cause it began


@dataclass(frozen=True)
class Cause:
    name: str
    stage: str  # as in Finding
    describe: Callable[["Case"], Wording]
    locate_by: tuple[str, ...] = ("replica",)
    symptom: Symptom = Symptom.WAIT
    everyday: bool = False  # a healthy engine has some of it, now and then


@dataclass
class Case:
    ledger: Ledger
    cause: Cause
    rows: Rows
    unharmed: Rows  # a sample of the model's other requests
    where: Where

    def __post_init__(self) -> None:
        self.features, self.baseline = self.ledger.features, self.ledger.baseline
        self.inferred = self.cause.name in self.ledger.inferred
        self.lost_ms = self.ledger.claimed(self.cause.name)

    @property
    def many(self) -> str:
        return counted(len(self.rows), "request")

    @property
    def replica(self) -> str | None:
        if self.where.replica:
            return f"replica {self.where.replica}"
        labels = ", ".join(f"{name}={value}" for name, value in (self.where.labels or {}).items())
        return f"the replicas with {labels}" if labels else None

    @property
    def on_replica(self) -> str:
        return f" on {self.replica}" if self.replica else ""

    @property
    def of_app(self) -> str:
        return f" of app {self.where.app}" if self.where.app else ""

    @property
    def slots_flag(self) -> str:
        return _SLOTS_FLAGS.get(self.commonest("engine")[0] or "", "--max-num-seqs")

    def commonest(self, name: str, weights: Floats | None = None) -> tuple[str | None, float]:
        """A field's value and its share: of these requests, or of weights on all requests."""
        codes, names = self.features.groups(name)
        weights = self.features.chosen(self.rows).astype(float) if weights is None else weights
        sums = np.bincount(codes, weights, len(names))[:-1]
        if not sums.any():
            return None, 0.0
        return names[int(sums.argmax())], float(sums.max() / weights.sum())

    def callers_with(self, blame: Floats, share: float = policy.MOST_OF_IT) -> dict[str, str]:
        """The app, template and user that bear so much of the blame."""
        keys = CALLERS if np.count_nonzero(blame) >= _FEWEST_TO_NAME_A_USER else CALLERS[:-1]
        found = {key: self.commonest(key, blame) for key in keys}
        return {
            k: name
            for k, (name, part) in found.items()
            if name and name != "none" and part >= share
        }

    def median(self, values: str | Floats) -> float:
        """NaN if unknown."""
        return median(self._values(values)[self.rows])

    def usual(self, values: str | Floats) -> float:
        return median(self._values(values)[self.unharmed])

    def mostly(self, flags: Flags) -> bool:
        return mostly(flags[self.rows])

    def a_median_of(self, ms: Floats) -> str:
        return "a median of " * (len(self.rows) > 1) + duration(self.median(ms))

    def took(self) -> str | None:
        if not self.baseline.fitted_on:
            return f"{self.many} lost {self.a_median_of(self.lost_ms)}."
        return (
            f"{self.many} took {self.a_median_of(self.features.total)} where "
            f"{duration(self.median(self.ledger.expected_ms))} was expected for the tokens."
        )

    def compared(self, what: str, values: str | Floats, form: str = "") -> str | None:
        """A sentence with their median beside the usual one. Without a format, durations."""
        theirs, usual = self.median(values), self.usual(values)
        if np.isnan(theirs):
            return None
        ours, others = (format(n, form) if form else duration(n) for n in (theirs, usual))
        alone = np.isnan(usual) or others in (ours, "0.0 ms")
        return f"{what} {ours}." if alone else f"{what} {ours}, against {others}."

    def if_doubled(self, what: str, values: str | Floats) -> str | None:
        """As `compared`, for a figure that is evidence only where it stands out."""
        return None if self.median(values) < 2 * self.usual(values) else self.compared(what, values)

    def stages(self) -> list[str | None]:
        return [
            self.took(),
            self.compared("The first token came after", self.features.ttft),
            self.compared("The engine's queue took", "queue_ms"),
            self.compared("A token took", "tpot_ms"),
        ]

    def _values(self, values: str | Floats) -> Floats:
        return self.features.number(values) if isinstance(values, str) else values
