"""What a report holds."""

from dataclasses import dataclass, field
from datetime import datetime, tzinfo

from tailgate.diagnosis.results import BlindSpot, Finding
from tailgate.diagnosis.sections.cache import Cache
from tailgate.diagnosis.sections.cost import Cost
from tailgate.diagnosis.sections.engines import EngineRow
from tailgate.diagnosis.sections.model import ModelSection
from tailgate.diagnosis.sections.scatter import Point
from tailgate.diagnosis.sections.slos import Attainment
from tailgate.diagnosis.sections.synthetic import Synthetic
from tailgate.diagnosis.sections.timeline import Timeline
from tailgate.diagnosis.sections.timeouts import SuggestedTimeouts

_NOT_IN_JSON = {"json": False}


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are the JSON's keys, in its order."""

    requests: int
    verdict: str
    shape: str = "smooth"
    findings: list[Finding] = field(default_factory=list)
    headline: str
    blind_spots: list[BlindSpot] = field(default_factory=list)

    store: str | None
    filters: dict[str, str]
    aggregate_only: bool
    since: datetime | None = None  # of the first request and the last
    until: datetime | None = None
    times_made_up: bool = False
    synthetic: Synthetic | None = None
    slow: int = 0
    slowed_by_system: int = 0
    failed: int = 0

    engines: list[EngineRow] = field(default_factory=list)
    models: list[ModelSection] = field(default_factory=list)
    timeline: Timeline | None = None
    slowest: list[Point] = field(default_factory=list)
    timeouts: SuggestedTimeouts | None = None
    cache: Cache | None = None
    cache_note: str | None = None  # why there is no cache section, or what it leaves out
    cost: Cost | None = None
    slos: list[Attainment] = field(default_factory=list)

    zone: tzinfo = field(metadata=_NOT_IN_JSON)
    # From each replaced name to the real one. No form of the report shows it.
    names: dict[str, str] = field(default_factory=dict, repr=False, metadata=_NOT_IN_JSON)

    @property
    def is_narrowed(self) -> bool:
        """Whether a filter hides some of a model's requests in the period."""
        return bool(self.filters.keys() - {"since", "until", "model"})

    @property
    def is_detailed(self) -> bool:
        """Whether any model has enough requests for more than percentiles."""
        return any(model.details for model in self.models)
