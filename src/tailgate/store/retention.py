"""How long a store keeps its records. The store remembers that, so no one gateway decides it.

Each gateway leaves the retention that it asks for in the store, and the longest one holds. A
gateway without the setting takes the store's.
"""

import bisect
import logging
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from tailgate.config.schema import RecordSettings
from tailgate.record import format_time
from tailgate.store.rows import RECORDS

log = logging.getLogger("tailgate")

Execute = Callable[[str, Mapping[str, Any]], Any]  # runs SQL that has `:name` parameters

_DAY_S = 86_400
_DEFAULT_S = int(RecordSettings().retention)
_MOST_DAYS = 3650
_APPLY_EVERY_S = 60.0
_FORGOTTEN_AFTER = timedelta(days=1)
# After a weekend or an outage, every gateway looks gone to the first one that is back.
_WAITS_FOR_OTHERS_S = 600.0

_ASK = (
    "INSERT INTO tailgate_retention VALUES (:gateway, :seconds, :now) ON CONFLICT (gateway) "
    "DO UPDATE SET seconds = excluded.seconds, asked_at = excluded.asked_at"
)
_FORGET = "DELETE FROM tailgate_retention WHERE asked_at < :since"
_HAS_OLDER = f"SELECT 1 FROM records WHERE started_at < :before AND {RECORDS.expires} LIMIT 1"


class Retention:
    """One gateway's, in one store."""

    def __init__(self, gateway: str, setting_s: float | None) -> None:
        self.setting_s = setting_s
        self._gateway = gateway
        self._kept_s: float = _DEFAULT_S
        self._told = (0.0, 0.0)
        self._asking_since: float | None = None
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def again_soon(self) -> None:
        """For when more is left to delete."""
        self._due_at = 0.0

    def reconnected(self) -> None:
        self._asking_since = None

    def cutoff(self, execute: Execute) -> datetime:
        """Asks the store for this gateway's retention. What is older than the answer may go."""
        clock, now = time.monotonic(), datetime.now(UTC)
        self._due_at = clock + min(_APPLY_EVERY_S, (self.setting_s or self._kept_s) / 2)
        since, self._asking_since = self._asking_since or clock, None
        asked = dict(map(tuple, execute("SELECT gateway, seconds FROM tailgate_retention", {})))
        own_s = (
            self.setting_s
            or asked.get(self._gateway)
            or max(asked.values(), default=None)
            or _as_found_s(execute, now)
        )
        execute(_ASK, {"gateway": self._gateway, "seconds": own_s, "now": format_time(now)})
        if clock - since >= _WAITS_FOR_OTHERS_S:
            execute(_FORGET, {"since": format_time(now - _FORGOTTEN_AFTER)})
        self._asking_since = since
        self._take_longest(asked | {self._gateway: own_s})
        return now - timedelta(seconds=self._kept_s)

    def _take_longest(self, asked: Mapping[str, float]) -> None:
        gateway = max(asked, key=lambda name: (asked[name], name == self._gateway))
        self._kept_s = asked[gateway]
        expected_s = self.setting_s or _DEFAULT_S
        if self._kept_s != expected_s and self._told != (self._kept_s, expected_s):
            why = "the store remembers" if gateway == self._gateway else f"{gateway} has asked"
            log.info("records: kept for %g days, as %s", round(self._kept_s / _DAY_S, 3), why)
        self._told = (self._kept_s, expected_s)


def _as_found_s(execute: Execute, now: datetime) -> float:
    """For a store that remembers none. If its records go further back, someone wanted them."""

    def holds_all(days: int) -> bool:
        before = format_time(now - timedelta(days=days))
        return not execute(_HAS_OLDER, {"before": before}).fetchall()

    if holds_all(_DEFAULT_S // _DAY_S + 1):  # a day's grace for a gateway that was stopped
        return _DEFAULT_S
    return bisect.bisect_left(range(_MOST_DAYS), True, key=holds_all) * _DAY_S
