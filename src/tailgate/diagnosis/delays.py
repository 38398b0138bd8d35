"""Which requests took longer than their work explains, and in which stage."""

from enum import IntEnum

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Floats, Rows, known, mostly_around, typical
from tailgate.diagnosis.expected import Expected
from tailgate.diagnosis.fitting import spread
from tailgate.diagnosis.requests import Requests

# These times are absolute, as they are about people and not about engines.
NOTICED_MS = 50.0
LONG_SILENCE_MS = 1000.0

_TWICE = 2.0
_MOST_USUAL = 1.3  # above that, what is usual is itself a fault
_LONG_GAP_STEPS = 6
_GAPS_KEPT = 8
_SPELL = 100  # requests in a row


class Symptom(IntEnum):
    """Where most of a request's excess lies. Up to WHOLE, the columns of `Delays.parts`."""

    OWN = 0  # the gateway's work
    CLIENT = 1
    WAIT = 2  # in the admission queue
    RETRY = 3
    CACHE = 4  # computing what should have been cached
    LATE = 5  # before the first token
    GAP = 6  # in a few long gaps between tokens
    PACE = 7  # over all tokens
    WHOLE = 8  # somewhere in a call that wasn't streamed
    BUNCHED = 9


class Delays:
    """The flags and `excess` cover all requests; `parts` and what follows, only those in `rows`."""

    def __init__(self, requests: Requests, expected: Expected) -> None:
        self._requests, self._expected = requests, expected
        self._usual = {
            name: typical(requests.number(name), 0.3, 0)
            for name in ("upload_ms", "gateway_ms", "connect_ms")
        }
        # Tokens that were made out of sight come before the first one that is seen.
        missing = known(expected.decode - requests.decode).clip(0)
        self._unseen = np.minimum(missing, 1.2 * requests.unseen_tokens * expected.pace)
        self._unseen[requests.bunched] = 0
        before = sum(self._usual.values()) + expected.start - expected.lost_prefill
        self.expected_ttft = before + self._unseen
        self.expected_total = np.maximum(before + expected.decode, 1e-3)
        self.excess = requests.total - self.expected_total
        self._flag()
        self.rows = np.flatnonzero(self.delayed)
        self._read_gaps()
        self._split()

    def _flag(self) -> None:
        requests, expected = self._requests, self.expected_total
        ratios = requests.total / expected
        usual = float(np.clip(typical(ratios[requests.ok], 0.5, 1), 1, _MOST_USUAL))
        # Where healthy requests scatter widely, twice the line is not yet unusual.
        bar = usual * max(_TWICE, np.exp(2.8 * spread(ratios[requests.ok])))
        noticed = self.excess >= NOTICED_MS
        retried = requests.number("client_retry") > 0
        # A starved gateway doubles no long stream, and if it always is, the line includes that.
        starved = requests.starved(NOTICED_MS / 2)  # a request waits for two turns at least
        self.starved: Flags = starved & requests.ok & mostly_around(starved, _SPELL)
        self.doubled: Flags = (noticed & (ratios >= bar)) | requests.failed | retried | self.starved

        waited = known(requests.ttft, requests.first_token - requests.began)
        late_by = waited - self.expected_ttft
        starts = waited / np.maximum(self.expected_ttft, 1e-3)
        unusual = starts >= max(3, np.exp(3 * spread(starts[requests.ok])))
        least = np.where(requests.bunched, NOTICED_MS, np.maximum(2 * NOTICED_MS, 0.3 * expected))
        # A delay that was measured as such is no scatter, so it needs less to count.
        measured = known(requests.number("wait_ms")) + self._expected.lost_prefill
        accounted = (starts >= 1.75) & (measured >= np.maximum(0.7 * late_by, 0.5 * expected))
        self.late: Flags = (unusual | accounted) & (late_by >= least)
        gap = requests.number("max_gap_ms")
        long_gap = gap >= np.maximum(LONG_SILENCE_MS, 30 * self._expected.pace)
        long_gap &= (requests.number("stalls") > 0) | (gap >= 0.4 * expected)
        long_gap &= requests.decode - self._expected.decode >= 0.6 * gap
        self.silent: Flags = long_gap | (unusual & (late_by >= LONG_SILENCE_MS))
        somewhat = noticed & (ratios >= 0.75 * bar)
        self.delayed: Flags = self.doubled | self.late | self.silent | somewhat

    def _read_gaps(self) -> None:
        """When each of the long gaps began and ended. The longest comes first."""
        requests, rows = self._requests, self.rows
        lists = requests.frame["gaps"].gather(rows).str.json_decode(pl.List(pl.List(pl.Float64)))
        at, length = np.full((2, len(rows), _GAPS_KEPT), np.nan)
        for number in range(_GAPS_KEPT):
            gap = lists.list.get(number, null_on_oob=True)
            at[:, number], length[:, number] = (
                gap.list.get(part, null_on_oob=True).to_numpy() for part in (0, 1)
            )
        length[:, 0] = known(length[:, 0], requests.number("max_gap_ms")[rows])
        order = np.argsort(-known(length), axis=1)
        at, length = (np.take_along_axis(each, order, axis=1) for each in (at, length))
        # Beside its own other gaps too: an event may hold several tokens, or all may be slow.
        own = np.where(requests.number("chunks") >= 5, requests.number("median_gap_ms"), np.nan)
        step = self._expected.pace[rows] * requests.tokens_per_event
        is_long = length >= np.fmax(_LONG_GAP_STEPS * step, 4 * own[rows])[:, None]
        self.gap_ms: Floats = np.where(is_long, length, 0)
        # NaN where only the gap's length is known.
        self.gap_starts: Floats = requests.began[rows, None] + at

    def _split(self) -> None:
        requests, expected, rows = self._requests, self._expected, self.rows

        def above_usual(name: str) -> Floats:
            return known(requests.number(name)[rows]) - self._usual.get(name, 0)

        start = requests.start[rows] - expected.start[rows] - self._unseen[rows]
        decode = known(requests.decode[rows] - expected.decode[rows]).clip(0)
        in_gaps = np.minimum(decode, self.gap_ms.sum(axis=1))
        # Many gaps of one size are a slow pace.
        stands_out = self.gap_ms[:, 0] >= 0.25 * decode
        in_gaps = np.where(stands_out | (requests.number("stalls")[rows] > 0), in_gaps, 0)
        unstreamed = np.isnan(requests.start[rows])
        whole = np.where(unstreamed, requests.engine[rows] - expected.engine[rows], 0).clip(0)
        queue = np.minimum(whole, above_usual("queue_ms"))
        parts = {
            Symptom.OWN: above_usual("gateway_ms"),
            Symptom.CLIENT: above_usual("upload_ms") + above_usual("client_blocked_ms"),
            Symptom.WAIT: above_usual("wait_ms"),
            Symptom.RETRY: above_usual("retry_ms"),
            Symptom.CACHE: expected.lost_prefill[rows],
            Symptom.LATE: known(start, queue) + above_usual("connect_ms"),
            Symptom.GAP: in_gaps,
            Symptom.PACE: decode - in_gaps,
            Symptom.WHOLE: whole - queue,
        }
        self.parts: Floats = np.column_stack(list(parts.values())).clip(0)
        self.symptom: Rows = self.parts.argmax(axis=1)
        self.size: Floats = self.parts.max(axis=1)  # of that part
        held_back = requests.bunched[rows] & np.isin(self.symptom, (Symptom.LATE, Symptom.GAP))
        # Where such a request is slow in all as well, its stages say nothing about why.
        self.symptom[held_back] = np.where(
            self.excess[rows] < 0.6 * self.size, Symptom.BUNCHED, Symptom.WHOLE
        )[held_back]
        self._find_intervals()

    def _find_intervals(self) -> None:
        """From when until when each was held up."""
        requests, rows, symptom = self._requests, self.rows, self.symptom
        sent, ended = requests.sent[rows], requests.ended[rows]
        first = known(requests.first_token[rows], sent)
        gap = self.gap_starts[:, 0]
        cases = (
            (symptom == Symptom.WAIT, requests.began[rows], sent),
            (symptom == Symptom.RETRY, requests.began[rows], sent),
            (symptom == Symptom.LATE, sent, np.minimum(ended, sent + self.size)),
            (symptom == Symptom.CACHE, sent, np.minimum(ended, sent + self.size)),
            ((symptom == Symptom.GAP) & ~np.isnan(gap), gap, gap + self.gap_ms[:, 0]),
        )
        self.since: Floats = first
        self.until: Floats = ended
        for which, since, until in cases:
            self.since[which], self.until[which] = since[which], until[which]

    def shows(self, *symptoms: Symptom) -> Flags:
        return np.isin(self.symptom, symptoms)
