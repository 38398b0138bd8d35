"""What a cause declares, and the requests that share one, for putting it into words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.ledger import Ledger
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.statistics import Floats, Rows, median, mostly
from tailgate.diagnosis.words import counted, duration

CALLERS = ("app", "template", "user")
TRAITS = ("structured_output", "has_tools", "images")
_SLOTS_FLAGS = {
    "llamacpp": "--parallel (and --ctx-size with it)",
    "sglang": "--max-running-requests",
}


class Felt(Enum):
    """What a cause's time is set against, besides the request's healthy total."""

    IN_TOTAL = auto()  # nothing else
    AS_A_WAIT = auto()  # what people put up with before a first token
    AS_A_SILENCE = auto()  # a long silence, wherever it falls


@dataclass(frozen=True)
class Account:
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
    describe: Callable[["Case"], Account]
    locate_by: tuple[str, ...] = ("replica",)
    felt: Felt = Felt.AS_A_WAIT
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
        keys = CALLERS if np.count_nonzero(blame) >= 3 else CALLERS[:-1]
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

    def mostly(self, flags: np.typing.NDArray[np.bool_]) -> bool:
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
