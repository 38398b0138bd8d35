"""The causes, and the cause that each delayed request has so far."""

from enum import IntEnum, auto

import numpy as np

from tailgate.diagnosis.arrays import Flags


class Cause(IntEnum):
    NONE = 0
    LONG_OUTPUT = auto()
    REASONING = auto()
    LONG_PROMPT = auto()
    GATEWAY_QUEUE = auto()
    GATEWAY_OVERLOAD = auto()
    RETRY = auto()
    RATE_LIMITED = auto()
    SLOW_CLIENT = auto()
    BUFFERING = auto()
    REPLICA_OVERLOAD = auto()
    FLEET_OVERLOAD = auto()
    PROVIDER_SLOW = auto()
    KV_PRESSURE = auto()
    SLOT_LIMIT = auto()
    CACHE_MISS = auto()
    COLD_START = auto()
    PREEMPTION = auto()
    PREFILL_INTERFERENCE = auto()
    LOCKSTEP = auto()
    SLOW_REPLICA = auto()
    STALL = auto()
    UNEXPLAINED = auto()

    @property
    def public(self) -> str:
        return self.name.lower()

    @property
    def stage(self) -> str:
        return next(stage for last, stage in _STAGES if self <= last)


_STAGES = (
    (Cause.LONG_PROMPT, "workload"),
    (Cause.BUFFERING, "gateway"),
    (Cause.SLOT_LIMIT, "queue"),
    (Cause.COLD_START, "prefill"),
    (Cause.STALL, "decode"),
    (Cause.UNEXPLAINED, "unknown"),
)


class Marks:
    """In the order of `Delays.rows`. The first sign that fits a request stays."""

    def __init__(self, count: int) -> None:
        self.cause = np.zeros(count, np.int8)
        self.by_sign = self.cause  # as it was before roots took over the queueing they cause
        self.inferred: set[Cause] = set()  # named without the signal that would prove it

    @property
    def open(self) -> Flags:
        return np.asarray(self.cause == Cause.NONE)

    def are(self, *causes: Cause) -> Flags:
        return np.isin(self.cause, causes)

    def mark(self, which: Flags, cause: Cause, inferred: bool = False) -> None:
        which = which & self.open
        self.cause[which] = cause
        if inferred and which.any():
            self.inferred.add(cause)
