"""Everything that is worked out about one model's requests before any cause is named."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Floats, Rows, evenly
from tailgate.diagnosis.caching import cache_use
from tailgate.diagnosis.crowding import Crowding
from tailgate.diagnosis.delays import Delays
from tailgate.diagnosis.expected import expect
from tailgate.diagnosis.paces import Paces
from tailgate.diagnosis.requests import Requests
from tailgate.diagnosis.timeline import Coverage
from tailgate.record import FleetEvent

_MOST_COMPARED = 20_000


class Scene:
    def __init__(self, frame: pl.DataFrame, events: Sequence[FleetEvent]) -> None:
        self.events = events
        self.requests = requests = Requests(frame)
        self.cache = cache_use(requests)
        open_requests = Coverage(requests.replica, requests.sent, requests.ended)
        others_open = open_requests.at(requests.replica, requests.sent)
        self.expected = expect(requests, self.cache, others_open)
        self.delays = Delays(requests, self.expected)
        self.crowding = Crowding(requests, self.expected, open_requests)
        self.replica: Rows = requests.replica[self.delays.rows]

    def of_delayed(self, name: str) -> Floats:
        return self.requests.number(name)[self.delays.rows]

    @cached_property
    def on_time(self) -> Rows:
        """A sample of the requests that were not delayed."""
        return evenly(np.flatnonzero(~self.delays.delayed), _MOST_COMPARED)

    @cached_property
    def paces(self) -> Paces:
        return Paces(self.requests, self.expected, self.delays, self.crowding)

    @cached_property
    def is_provider(self) -> bool:
        """One address that tells nothing of itself."""
        requests = self.requests
        inside = ("engine_running", "kv_usage", "queue_ms")
        if not requests.has("replica") or any(requests.has(name) for name in inside):
            return False
        versioned = requests.flags(pl.col("replica_labels").str.contains("engine_version")).any()
        never_probed = requests.has("inflight") and not requests.has("replica_age_s")
        public = requests.flags(pl.col("replica").str.ends_with(":443")).all()
        return not versioned and (requests.replicas == 1 or bool(never_probed and public))
