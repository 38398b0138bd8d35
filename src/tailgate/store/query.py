"""What is asked of a store, in the SQL that both databases speak.

Parameters are written `:name`, and times are given as `format_time` writes them.
"""

import bisect
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from tailgate.config.schema import RecordSettings
from tailgate.record import format_time
from tailgate.store.schema import RECORDS, storable

log = logging.getLogger("tailgate")

MOST_MATCHES = 1000
BY_ANY_ID = "request_id = :id OR upstream_request_id = :id OR record_id = :id OR trace_id = :id"

_DAY_S = 86_400
_DEFAULT_RETENTION_S = int(RecordSettings().retention)
_LONGEST_RETENTION_DAYS = 3650  # that is inferred from the records of a store
_APPLY_EVERY_S = 60.0
_WARN_EVERY_S = 3600.0
_FORGOTTEN_AFTER = timedelta(days=1)
# After a weekend or an outage, every gateway looks gone to the first one that is back.
_WAITS_FOR_OTHERS_S = 600.0

Condition = tuple[str, dict[str, str]]
Execute = Callable[[str, Mapping[str, Any]], Any]  # runs a statement, and returns its cursor


class Reading(NamedTuple):
    """A connection to a store. Each question is a transaction of its own."""

    ask: Callable[[str, Mapping[str, Any]], list[dict[str, Any]]]
    is_current: bool  # A store that is not has only records and fleet events.


@dataclass(frozen=True, kw_only=True)
class Selection:
    """By `started_at`, from `since` up to but not including `until`, and by equal values."""

    since: datetime | None = None
    until: datetime | None = None
    model: str | None = None
    app: str | None = None
    template: str | None = None
    replica: str | None = None
    run: str | None = None
    pool: str | None = None
    user: str | None = None  # as stored: a fingerprint, unless it was imported
    session: str | None = None

    @property
    def equal(self) -> dict[str, str]:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in given.items() if isinstance(value, str)}


def between(column: str, since: datetime | None, until: datetime | None) -> Condition:
    tests, values = ["true"], {}
    for name, test, moment in (("since", ">=", since), ("until", "<", until)):
        if moment is not None:
            tests.append(f"{column} {test} :{name}")
            values[name] = format_time(moment)
    return " AND ".join(tests), values


def matching(selection: Selection) -> Condition:
    where, values = between("started_at", selection.since, selection.until)
    where += "".join(f' AND "{name}" = :{name}' for name in selection.equal)
    return where, values | {name: storable(value) for name, value in selection.equal.items()}


def drop_digests(execute: Execute, first: str, last: str) -> None:
    """For whatever deletes or changes the records that started from `first` to `last`."""
    hours = {"first": f"{first[: len('2026-01-01T00')]}:00:00.000000Z", "last": last}
    execute("DELETE FROM tailgate_digests WHERE hour >= :first AND hour <= :last", hours)


def take_lease(execute: Execute, job: str, holder: str, seconds: float) -> bool:
    """Takes or renews the right to do a job alone, unless another holds it."""
    now = datetime.now(UTC)
    until = format_time(now + timedelta(seconds=seconds))
    taken = execute(
        "INSERT INTO tailgate_leases AS old VALUES (:job, :holder, :until) ON CONFLICT (job) "
        "DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until "
        "WHERE old.holder = excluded.holder OR old.held_until <= :now",
        {"job": job, "holder": holder, "until": until, "now": format_time(now)},
    )
    return bool(taken.rowcount)


class Retention:
    """How long one gateway keeps the records of one store.

    Each gateway leaves the retention that it asks for in the store, and the longest one holds. So
    no one gateway decides it, and one without the setting takes the store's.
    """

    def __init__(self, gateway: str, setting_s: float | None, follows_others: bool = False) -> None:
        """Without a setting it keeps what it kept before, or with `follows_others` what they do."""
        self.setting_s = setting_s
        self._follows_others = follows_others
        self._gateway = gateway
        self._kept_s: float = _DEFAULT_RETENTION_S
        self._logged = (0.0, 0.0)
        self._asking_since: float | None = None
        self._due_at = self._warn_at = 0.0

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
        # It stays None if a statement below fails, so the wait for the others begins again.
        since, self._asking_since = self._asking_since or clock, None
        asked = dict(map(tuple, execute("SELECT gateway, seconds FROM tailgate_retention", {})))
        if self._follows_others and len(asked) > 1:
            asked.pop(self._gateway, None)
        own_s = (
            self.setting_s
            or asked.get(self._gateway)
            or max(asked.values(), default=None)
            or _inferred_retention_s(execute, now)
        )
        execute(
            "INSERT INTO tailgate_retention VALUES (:gateway, :seconds, :now) ON CONFLICT (gateway)"
            " DO UPDATE SET seconds = excluded.seconds, asked_at = excluded.asked_at",
            {"gateway": self._gateway, "seconds": own_s, "now": format_time(now)},
        )
        if clock - since >= _WAITS_FOR_OTHERS_S:
            gone = {"before": format_time(now - _FORGOTTEN_AFTER)}
            execute("DELETE FROM tailgate_retention WHERE asked_at < :before", gone)
        self._asking_since = since
        self._take_longest(asked | {self._gateway: own_s})
        return now - timedelta(seconds=self._kept_s)

    def warn_of_size(self, store: str, fits_since: datetime) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY_S
            log.warning(
                "records: %s has reached its tailgate.max_size, so those before %s make room",
                *(store, format_time(fits_since)),
            )

    def _take_longest(self, asked: Mapping[str, float]) -> None:
        gateway = max(asked, key=lambda name: (asked[name], name == self._gateway))
        self._kept_s = asked[gateway]
        expected_s = self.setting_s or _DEFAULT_RETENTION_S
        if self._kept_s != expected_s and self._logged != (self._kept_s, expected_s):
            why = "the store remembers" if gateway == self._gateway else f"{gateway} has asked"
            log.info("records: kept for %g days, as %s", round(self._kept_s / _DAY_S, 3), why)
        self._logged = (self._kept_s, expected_s)


def _inferred_retention_s(execute: Execute, now: datetime) -> float:
    """For a store that remembers none. If its records go further back, someone wanted them."""

    def covers_all(days: int) -> bool:
        older = f"SELECT 1 FROM records WHERE started_at < :before AND {RECORDS.expires} LIMIT 1"
        return not execute(older, {"before": format_time(now - timedelta(days=days))}).fetchall()

    if covers_all(_DEFAULT_RETENTION_S // _DAY_S + 1):  # a day more, if a gateway was stopped
        return _DEFAULT_RETENTION_S
    return bisect.bisect_left(range(_LONGEST_RETENTION_DAYS), True, key=covers_all) * _DAY_S
