"""Holds the report's top finding on each recorded trial against the truth."""

import json
import shutil
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median

from benchmarks.processes import report_on
from benchmarks.results import print_table, target
from benchmarks.vllm.recording import SOURCES, TRUTH
from benchmarks.vllm.trials import OUTSIDE_THE_ENGINE

LEAST_RIGHT = {"gateway": 0.9, "spans": 0.8}
ONSET_WITHIN_S = 10
_LEAST_GAIN = 0.1  # of the P95. Two runs of the same traffic differ by a few percent.


@dataclass
class Score:
    folder: Path
    truth: dict
    finding: dict | None  # the top one, if it blames the system

    @property
    def is_right(self):
        if not self.finding:
            return not self.truth["causes"]
        where = self.finding["where"] or {}
        in_place = all(where.get(key) == name for key, name in self.truth["place"].items())
        return self.finding["cause"] in self.truth["causes"] and in_place

    @property
    def called(self):
        if not self.finding:
            return "nothing"
        is_misplaced = not self.is_right and self.finding["cause"] in self.truth["causes"]
        return self.finding["cause"] + " in the wrong place" * is_misplaced

    @property
    def onset_error_s(self):
        if not self.finding.get("began"):
            return float("inf")
        began, onset = map(datetime.fromisoformat, (self.finding["began"], self.truth["onset"]))
        return abs((began - onset).total_seconds())

    @property
    def gain_error(self):
        """Of the predicted gain in P95, as a share of the twin's. None if that shows no gain."""
        twin = _counted_truth(self.folder / "twin")
        if not twin:
            return None
        now_ms = self.truth["clients"]["p95_ms"]
        true_ms = now_ms - twin["clients"]["p95_ms"]
        if true_ms < _LEAST_GAIN * now_ms:
            return None
        p95 = ((self.finding or {}).get("gain") or {}).get("p95")
        predicted_ms = p95["now_ms"] - p95["without_ms"] if p95 else 0
        return abs(predicted_ms - true_ms) / true_ms


def score(folder, source="gateway"):
    """None if the trial doesn't count. The report reads a copy, since it may migrate the store."""
    if not (truth := _counted_truth(folder)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        findings = report_on(shutil.copy(folder / SOURCES[source], scratch))["findings"]
    top = findings[0] if findings and findings[0]["kind"] == "system" else None
    return Score(folder, truth | {"place": place_known_to(source, truth["place"])}, top)


def place_known_to(source, place):
    """vLLM's spans name neither the app nor the data-parallel rank."""
    if source == "gateway":
        return place
    return {"replica": place["replica"].partition("/")[0]} if "replica" in place else {}


def _counted_truth(folder):
    truth = json.loads((folder / TRUTH).read_text()) if (folder / TRUTH).exists() else None
    return truth if truth and truth["counts"] else None


def print_scores(scores, source):
    """Prints the confusion table, and returns the targets."""
    by_kind = defaultdict(list)
    for one in scores:
        by_kind[one.truth["staged"]].append(one)
    if source == "spans":
        apart = [one for kind in OUTSIDE_THE_ENGINE for one in by_kind.pop(kind, ())]
        scores = [one for one in scores if one not in apart]
        blamed = sum(bool(one.finding) for one in apart)
        print(f"Left out: {len(apart)} faults outside the engines. {blamed} got a finding.\n")
    rows = []
    for kind, group in sorted(by_kind.items()):
        wrong = [one for one in group if not one.is_right]
        instead = ", ".join(f"{name} {n}" for name, n in Counter(w.called for w in wrong).items())
        seeds = " ".join(str(one.truth["seed"]) for one in wrong)
        rows.append((kind, f"{len(group) - len(wrong)} of {len(group)}", instead, seeds))
    print_table(("staged", "right", "called instead", "seeds"), rows)
    targets = _targets(scores, LEAST_RIGHT[source])
    return [judged | {"goal": f"{source}: {judged['goal']}"} for judged in targets]


def _targets(scores, least_right):
    healthy = [one for one in scores if not one.truth["causes"]]
    faults = [one for one in scores if one.truth["causes"]]
    right = [one for one in faults if one.is_right]
    if faults:
        met = len(right) >= least_right * len(faults)
        yield target(
            f"cause and place right in {least_right:.0%}", f"{len(right)} of {len(faults)}", met
        )
    if errors_s := [one.onset_error_s for one in right]:
        timely = sum(error_s <= ONSET_WITHIN_S for error_s in errors_s)
        value = f"{timely} of {len(right)}, median error {median(errors_s):.1f} s"
        goal = f"onset within {ONSET_WITHIN_S} s in 90% of those"
        yield target(goal, value, timely >= 0.9 * len(right))
    if healthy:
        alarms = sum(not one.is_right for one in healthy)
        yield target("no system finding in healthy runs", f"{alarms} of {len(healthy)}", not alarms)
    if errors := [one.gain_error for one in faults if one.gain_error is not None]:
        value = f"{median(errors):.0%} over {len(errors)} twins"
        yield target("median error of the gain in P95 within 25%", value, median(errors) <= 0.25)
