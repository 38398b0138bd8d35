"""What else each replica had to do, worked out from the records' own times."""

from functools import cached_property

import numpy as np

from tailgate.diagnosis.arrays import Flags, Floats, Rows, known, typical
from tailgate.diagnosis.expected import Expected
from tailgate.diagnosis.requests import Requests
from tailgate.diagnosis.timeline import Coverage

_LONG_PROMPT_TIMES = 4


class Crowding:
    def __init__(self, requests: Requests, expected: Expected, open_requests: Coverage) -> None:
        self._requests, self._expected, self.open = requests, expected, open_requests
        measured = known(requests.number("prefill_ms"), np.inf)
        self.prefill_ms = np.minimum(expected.prefill, known(requests.start, requests.engine))
        self.prefill_ms = np.minimum(self.prefill_ms, measured)
        # For a call that isn't streamed, as if nothing had held it up once it had begun.
        unstreamed = requests.sent + known(requests.number("queue_ms")) + expected.start
        self.first_token = np.minimum(known(requests.first_token, unstreamed), requests.ended)
        self.admitted = np.maximum(requests.sent, self.first_token - expected.start)

    def _on_replicas(self, starts: Floats, ends: Floats, weights: Floats | None = None) -> Coverage:
        return Coverage(self._requests.replica, starts, ends, weights)

    @cached_property
    def running(self) -> Coverage:
        return self._on_replicas(self.admitted, self._requests.ended)

    @cached_property
    def held_tokens(self) -> Coverage:
        """In KV memory, as if no prefix were shared."""
        requests = self._requests
        tokens = requests.input + known(requests.output) / 2
        return self._on_replicas(self.admitted, requests.ended, tokens)

    @cached_property
    def offered(self) -> Coverage:
        """The requests that would be open if none were slow. Slowness itself doesn't raise it."""
        return self._on_replicas(self._requests.began, self._requests.began + self._expected.engine)

    @cached_property
    def offered_to_all(self) -> Coverage:
        began = self._requests.began
        return Coverage(np.zeros(len(began), np.intp), began, began + self._expected.engine)

    @cached_property
    def long_prompt(self) -> Flags:
        usual = max(typical(self.prefill_ms, 0.3), 2 * typical(self._expected.pace, 0.5, 0))
        return self.prefill_ms >= _LONG_PROMPT_TIMES * max(usual, 1e-3)

    @cached_property
    def long_prefill_ms(self) -> Floats:
        """0 for other prompts. As long as it really took, as on a slow replica, within reason."""
        measured = np.minimum(self._requests.number("prefill_ms"), 4 * self.prefill_ms)
        return np.where(self.long_prompt, known(measured, self.prefill_ms), 0)

    @cached_property
    def any_prefill(self) -> Coverage:
        return self.prefills(self.prefill_ms)

    def prefills(self, work_ms: Floats, group: Rows | None = None) -> Coverage:
        group = self._requests.replica if group is None else group
        return Coverage(group, self.first_token - work_ms, self.first_token)

    @cached_property
    def unrecorded(self) -> Floats:
        """Requests on the replica that have no record here: they bypass us, or are filtered out."""
        requests = self._requests
        running = requests.number("engine_running") + known(requests.number("engine_waiting"))
        scraped = requests.sent - known(requests.number("signals_age_ms"))
        there = known(running, known(requests.number("inflight")))
        return np.maximum(0, there - self.open.at(requests.replica, scraped))
