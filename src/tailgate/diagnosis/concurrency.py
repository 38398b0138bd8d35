"""What else each replica had to do, worked out from the records' own times."""

from functools import cached_property

import numpy as np

from tailgate.diagnosis.features import Features
from tailgate.diagnosis.intervals import Coverage, merged
from tailgate.diagnosis.statistics import Floats, Rows, known, split_by


class ConcurrentLoad:
    """Given what a request's start and its prompt cost, which only a first fit can tell."""

    def __init__(self, features: Features, fixed_ms: float, prefill_ms: Floats) -> None:
        self._features = features
        replica, ended = features.replica, features.ended
        computed = features.ok | ~np.isnan(features.ttft)
        longest = known(features.start_ms, features.engine_ms)
        self.prefill_ms = np.minimum(prefill_ms, longest) * computed

        in_turn = self._first_tokens_in_turn() + fixed_ms
        first = features.sent + features.start_ms
        guessed = np.fmin(np.minimum(in_turn, ended), first)
        self.first_token: Floats = np.where(features.streamed & ~features.bunched, first, guessed)
        self.admitted = np.maximum(features.sent, self.first_token - fixed_ms - self.prefill_ms)
        self.prefill_end = self._one_prompt_at_a_time()
        self.context = features.input + known(features.output) / 2

        decoding = replica, self.first_token, ended
        # Rounded, or the fit would read a load into what subtraction leaves of a lone request.
        self.others = np.maximum(0, Coverage(*decoding).mean(*decoding) - 1).round(3)
        contexts = Coverage(*decoding, self.context).mean(*decoding)
        self.others_context = np.maximum(0, contexts - self.context).round(1)
        self.unrecorded = features.unrecorded.mean(*decoding)

    @cached_property
    def running(self) -> Coverage:
        return Coverage(self._features.replica, self.admitted, self._features.ended)

    @cached_property
    def held_tokens(self) -> Coverage:
        """In KV memory, as if no prefix were shared."""
        return Coverage(self._features.replica, self.admitted, self._features.ended, self.context)

    @cached_property
    def met_in_all(self) -> tuple[Floats, Floats]:
        return self.met(self.prefill_ms, self._features.replica)

    def prefills(self, work_ms: Floats, group: Rows) -> Coverage:
        """When that part of each prompt was computed."""
        ends = self.prefill_end[work_ms > 0]
        spans = group[work_ms > 0], ends - work_ms[work_ms > 0], ends
        # Ranks that step together compute theirs side by side, so the time counts once.
        return Coverage(*merged(*spans)) if group is self._features.fleet else Coverage(*spans)

    def met(self, work_ms: Floats, group: Rows) -> tuple[Floats, Floats]:
        """How much of others' work each request met, before its first token and after it."""
        features, work = self._features, self.prefills(work_ms, group)
        # Prompts that share a step get their first tokens together, in any order.
        split = np.minimum(self.first_token + 1, features.ended)
        before = work.during(group, features.sent, split) - work_ms
        return np.maximum(0, before), work.during(group, split, features.ended)

    def _first_tokens_in_turn(self) -> Floats:
        """For a first token that wasn't seen: an engine computes prompts in order of arrival."""
        features, done = self._features, np.zeros(self._features.count)
        ready = features.sent + features.ms("queue_ms")
        for rows in split_by(features.replica, np.argsort(ready, kind="stable")):
            work = np.cumsum(self.prefill_ms[rows])
            done[rows] = work + np.maximum.accumulate(ready[rows] - work + self.prefill_ms[rows])
        return np.where(features.has("replica"), done, ready + self.prefill_ms)

    def _one_prompt_at_a_time(self) -> Floats:
        """Prompts that share a step end together, but were computed one after the other."""
        features, ends = self._features, self.first_token.copy()
        latest_first = np.argsort(ends, kind="stable")[::-1]
        for rows in split_by(features.replica, latest_first) if features.has("replica") else ():
            later_work = np.cumsum(self.prefill_ms[rows]) - self.prefill_ms[rows]
            ends[rows] = np.minimum.accumulate(ends[rows] + later_work) - later_work
        return np.asarray(np.maximum(ends, features.sent + self.prefill_ms))
