"""One copy of a model."""

from typing import TYPE_CHECKING, Literal

from tailgate.fleet.health import Health
from tailgate.fleet.server import Server
from tailgate.fleet.signals import Signals
from tailgate.fleet.slots import DeferralWatch, SlotDetector

if TYPE_CHECKING:
    from tailgate.fleet.lease import Lease

FRESH_S = 10.0  # older signals are recorded with their age, but decide nothing
_TOKENS_IN_SERVICE = 10_000  # more than probes and warm-ups make an engine write


class Replica:
    def __init__(self, server: Server, now: float, rank: str | None = None) -> None:
        self.server = server
        self.rank = rank
        self.name = server.name if rank is None else f"{server.name}/{rank}"
        self.labels: dict[str, str] = {}
        self.born_at = now
        self.superseded = False  # by one replica per rank
        self.excluded = False
        self.warmup: Literal["due", "running", "done", "failed"] | None = None
        self._expect_warmup()
        self.health = Health()
        self.avoid_until = float("-inf")  # others are preferred
        self.retry_after = float("-inf")  # and no retry goes to it

        self.leases: set[Lease] = set()
        self.limit: int | None = None
        self.prefill_tokens = 0.0  # uncached, of our requests that have no token yet
        self.dispatches = 0  # the pool's count when it last got a request

        self.signals: Signals | None = None
        self.signals_at = float("-inf")
        self.gpu_usage: float | None = None
        self.slot_detector = SlotDetector()
        self.deferrals = DeferralWatch()
        self.relabel()

    @property
    def inflight(self) -> int:
        return len(self.leases)

    @property
    def is_leaving(self) -> bool:
        return self.superseded or self.server.departed or self.server.endpoint.terminating

    @property
    def is_warming(self) -> bool:
        """Kept from traffic meanwhile, unless it is in service and only this gateway is new."""
        generated = self.signals.generated_tokens if self.signals else None
        return self.warmup in ("due", "running") and (generated or 0) < _TOKENS_IN_SERVICE

    @property
    def state(self) -> str:
        if self.is_leaving:
            return "terminating"
        if self.excluded:
            return "excluded"
        if self.server.down:
            return "starting" if self.server.down == "starting" else "down"
        if self.health.ejected:
            return "ejected"
        if self.is_warming:
            return "warming"
        return "failing" if self.health.verdict else "healthy"

    def is_willing(self, now: float) -> bool:
        """If not, it gets requests only while no other replica is willing either."""
        if self.avoid_until > now:
            return False
        since = self.health.stalled_since
        if since is None:
            return True
        # A probe shows when a stall is over. Failing that, one real request at a time does.
        if self.health.takes_probes and not self.server.is_opaque:
            return False
        return not any(each.granted_at >= since and each.demand.generates for each in self.leases)

    def slots(self, now: float) -> int | None:
        return self.server.stated_slots or self.slot_detector.cap(now)

    def fresh_signals(self, now: float) -> Signals | None:
        return self.signals if now - self.signals_at < FRESH_S else None

    def relabel(self) -> None:
        """A new dict each time: records that are waiting to be written share the old one."""
        capacity = self.signals.kv_capacity_tokens if self.signals else None
        found = {"rank": self.rank, "engine_version": self.server.version, "kv_capacity": capacity}
        known = {name: str(value) for name, value in found.items() if value is not None}
        self.labels = known | self.server.endpoint.labels

    def take_signals(self, signals: Signals, now: float) -> None:
        before, elapsed_s = self.signals, now - self.signals_at
        self.signals, self.signals_at = signals, now
        if before is not None and _moved(before, signals):
            self.health.last_counter_move_at = now
        if before is None or before.kv_capacity_tokens != signals.kv_capacity_tokens:
            self.relabel()
        self.slot_detector.observe(before, signals, elapsed_s, now)
        for lease in self.leases:
            lease.see(signals)

    def restart(self, now: float) -> None:
        self.born_at = now
        self.signals, self.signals_at = None, float("-inf")
        self.slot_detector = SlotDetector()
        self._expect_warmup()

    def _expect_warmup(self) -> None:
        self.warmup = "due" if self.server.pool.warmup else None


def counters_reset(before: Signals | None, after: Signals) -> bool:
    return before is not None and any(new < old for old, new in _counters(before, after))


def _moved(before: Signals, after: Signals) -> bool:
    # A long prompt fills KV memory for a while before it gives a token.
    filling = (after.kv_usage or 0) > (before.kv_usage or 0)
    return filling or any(new > old for old, new in _counters(before, after))


def _counters(before: Signals, after: Signals) -> list[tuple[int, int]]:
    pairs = (
        (before.generated_tokens, after.generated_tokens),
        (before.prompt_tokens, after.prompt_tokens),
        (before.steps, after.steps),
    )
    return [(old, new) for old, new in pairs if old is not None and new is not None]
