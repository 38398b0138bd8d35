"""When a replica is suspected of being broken. A probe then decides."""

ERRORS_IN_A_ROW = 5
RECHECK_S = 1.0


class Health:
    def __init__(self) -> None:
        self.last_token_at = float("-inf")  # for any client; set on every token, so kept plain
        self.last_counter_move_at = float("-inf")
        self.ejected: str | None = None
        self.ejected_at = 0.0
        self.on_trial = False  # ejected, but given one request at a time: it can't be probed
        self.verdict: str | None = None  # of the last probe, even if it could not be ejected
        self.errors = 0
        # Since a request got no first token in time, and until a later one gets its own.
        self.stalled_since: float | None = None
        self.takes_probes = True  # as far as the last probe of a stall showed
        self._busy_since: float | None = None
        self._checked_at = float("-inf")

    @property
    def last_progress_at(self) -> float:
        return max(self.last_token_at, self.last_counter_move_at)

    def work_began(self, now: float, was_idle: bool) -> None:
        # Work that was given up on without a token keeps the clock running.
        if self._busy_since is None or (was_idle and self.last_progress_at >= self._busy_since):
            self._busy_since = now

    def work_answered(self, now_idle: bool) -> None:
        if now_idle:
            self._busy_since = None

    def request_timed_out(self, now: float) -> None:
        if self.stalled_since is None:
            self.stalled_since, self.takes_probes = now, True

    def request_started(self, sent_at: float) -> None:
        if self.stalled_since is not None and sent_at >= self.stalled_since:
            self.stalled_since = None

    def suspicion(self, now: float, busy: bool, frozen_s: float) -> str | None:
        if now - self._checked_at < RECHECK_S:
            return None
        if self.ejected and not self.on_trial:
            return self.ejected
        if self.errors >= ERRORS_IN_A_ROW:
            return "errors"
        since, progress = self._busy_since, self.last_progress_at
        if (
            since is not None
            and (busy or progress < since)
            and now - max(since, progress) > frozen_s
        ):
            return "frozen"
        return "stalled" if self.stalled_since is not None and self.takes_probes else None

    def stall_checked(self, now: float, takes_probes: bool) -> None:
        self._checked_at, self.takes_probes = now, takes_probes

    def checked(self, now: float, verdict: str | None, busy: bool) -> None:
        self._checked_at = now
        self.verdict = verdict
        self.errors = 0
        if verdict is None or not busy:
            self._busy_since = now if busy else None
