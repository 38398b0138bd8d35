"""What a diagnosis says."""

from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

import polars as pl

from tailgate.record import format_time

Kind = Literal["workload", "system"]


# A log that was imported without timestamps is dated from 1970-01-01, a second apart.
FIRST_REAL = datetime(1971, 1, 1, tzinfo=UTC)
HAS_REAL_TIME = pl.col("started_at") >= FIRST_REAL


@dataclass(frozen=True, kw_only=True)
class Where:
    replica: str | None = None
    app: str | None = None
    user: str | None = None
    template: str | None = None
    labels: dict[str, str] | None = None
    trait: str | None = None  # a switch of the requests, such as structured_output
    since: datetime | None = None
    until: datetime | None = None
    model: str | None = None

    def to_json(self) -> dict[str, Any]:
        keys = {name: value for name, value in vars(self).items() if value is not None}
        for ours, public in (("since", "from"), ("until", "to")):
            if ours in keys:
                keys[public] = format_time(keys.pop(ours))
        return keys


@dataclass(frozen=True, kw_only=True)
class Gain:
    """A percentile of the total time as it is, and as it would be without one cause."""

    now_ms: float
    without_ms: float
    low_ms: float  # the 90% interval of `without_ms`
    high_ms: float


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    kind: Kind
    stage: str  # workload, gateway, queue, prefill, decode or unknown
    where: Where
    share: float  # of the slow requests, 0 to 1
    requests: int
    summary: str  # a clause without times of day: "replica a decodes 3.1 times slower than others"
    evidence: str
    fix: str
    estimated: bool = False  # a signal is missing, so part of the evidence is inferred
    # The sentence of `evidence` about the other requests that are to blame, and their number.
    culprits: tuple[str, int] | None = None
    # The rest is for system findings only.
    began: datetime | None = None
    ended: datetime | None = None  # None while it is `ongoing`
    ongoing: bool = False  # at the end of the records that were read
    lost_s: float | None = None  # summed over the requests that are shown
    gain: dict[str, Gain] | None = None  # under "p95" and "p99"

    def to_json(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if name != "culprits"}
        return public | {
            "where": self.where.to_json(),
            "share": round(self.share, 4),
            "began": self.began and format_time(self.began),
            "ended": self.ended and format_time(self.ended),
            "gain": {name: asdict(gain) for name, gain in (self.gain or {}).items()} or None,
        }


@dataclass(frozen=True)
class BlindSpot:
    missing: str  # "queue time per request"
    effect: str  # what the diagnosis cannot say, or only estimates
    turn_on: str


@dataclass(frozen=True, kw_only=True)
class HealthyLine:
    """One model's time at low load: fixed + per uncached input token + per output token."""

    model: str | None
    fixed_ms: float
    input_token_ms: float
    output_token_ms: float
    fitted_on: int  # requests


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    requests: int
    verdict: Literal["workload", "system", "insufficient_data"]
    headline: str  # the verdict in a plain sentence
    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    lines: list[HealthyLine] = field(default_factory=list)
    # The requests that are shown, in their order, with `expected_ms` and `expected_ttft_ms` (null
    # where unknown), `lost_ms`, `harm` (0 unless harmed), `slow`, `above_line` (twice its expected
    # time), `cause` (null unless slow) and `computed_tokens` (of the prompt, which no cache held).
    table: pl.DataFrame
    # For each finding, the shown requests that it harmed: `record_id`, `model`, `started_at`,
    # `total_ms`, and the `harm` and `lost_ms` that are this cause's.
    victims: list[pl.DataFrame] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Explanation:
    verdict: Literal["normal", "workload", "system", "insufficient_data"]
    headline: str
    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    expected_ms: float | None = None
    expected_ttft_ms: float | None = None
    expected_tpot_ms: float | None = None
    # The total time is `healthy_ms` and what each cause claims, the largest claim first.
    healthy_ms: float | None = None
    claims_ms: dict[str, float] = field(default_factory=dict)
    table: pl.DataFrame  # as in Diagnosis


NO_TIMESTAMPS = BlindSpot(
    missing="timestamps",
    effect="The times are made up, so nothing is said of when requests came or what ran together.",
    turn_on="Import the log with a time for each request.",
)


def is_made_up(moment: datetime) -> bool:
    return moment < FIRST_REAL


def timeless(finding: Finding) -> Finding:
    where = replace(finding.where, since=None, until=None)
    return replace(finding, where=where, began=None, ended=None, ongoing=False)
