"""The requests that share one cause, for putting it into words."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tailgate.diagnosis.arrays import Floats, Rows, mostly, typical
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.words import counted, duration


@dataclass(frozen=True)
class Account:
    summary: str
    evidence: list[str | None]  # sentences; None where a signal is missing
    fix: str
    where: dict[str, str] = field(default_factory=dict)  # those who cause it, if not who suffer
    culprits: tuple[str, int] | None = None  # as in Finding; it ends the evidence


@dataclass
class Case:
    scene: Scene
    rows: Rows
    where: Where
    inferred: bool = False

    @cached_property
    def delayed(self) -> Rows:
        """Their positions in `Delays.rows`."""
        return np.flatnonzero(self.scene.requests.chosen(self.rows)[self.scene.delays.rows])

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
        """A record doesn't tell vLLM from SGLang."""
        if mostly(self.scene.requests.on_llama_cpp[self.rows]):
            return "--parallel (and --ctx-size with it)"
        return "--max-num-seqs (SGLang: --max-running-requests)"

    def median(self, values: str | Floats) -> float:
        """NaN if unknown."""
        return typical(self._values(values)[self.rows])

    def usual(self, values: str | Floats) -> float:
        """The median of the requests that were on time."""
        on_time = self.scene.on_time
        return typical(self._values(values)[on_time[~np.isin(on_time, self.rows)]])

    def part(self, *symptoms: Symptom) -> float:
        """The median excess in these stages, of those that have most of theirs there."""
        delays = self.scene.delays
        lost = delays.parts[self.delayed][:, symptoms].sum(axis=1)
        theirs = delays.shows(*symptoms)[self.delayed]
        return typical(lost[theirs] if theirs.any() else lost, 0.5, 0)

    def took(self) -> str:
        total, expected = self.scene.requests.total, self.scene.delays.expected_total
        median = "" if len(self.rows) == 1 else "a median of "
        return (
            f"{self.many} took {median}{duration(self.median(total))} where "
            f"{duration(self.median(expected))} was expected for the tokens."
        )

    def compared(self, what: str, values: str | Floats, form: str = "") -> str | None:
        """A sentence with their median beside the usual one. Without a format, durations."""
        theirs, usual = self.median(values), self.usual(values)
        if np.isnan(theirs):
            return None
        theirs_text, usual_text = (
            format(n, form) if form else duration(n) for n in (theirs, usual)
        )
        return f"{what} {theirs_text}" + (
            "."
            if np.isnan(usual) or usual_text in (theirs_text, "0.0 ms")
            else f", against {usual_text}."
        )

    def capacity_fix(self) -> str:
        gpu = self.median("gpu_usage")
        if gpu <= 0.3:
            return (
                f"The GPU was only {gpu:.0%} busy, so more GPUs won't help: raise "
                f"{self.slots_flag}, and check the pod's CPU limit and its node."
            )
        busy = f"The GPU was {gpu:.0%} busy. " if gpu >= 0.8 else ""
        return (
            f"{busy}Add replicas for the peak, or serve a smaller or quantised model. Send work "
            "that can wait with x-tailgate-class: batch and set routing.max_concurrency."
        )

    def _values(self, values: str | Floats) -> Floats:
        return self.scene.requests.number(values) if isinstance(values, str) else values
