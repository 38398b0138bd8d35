"""Every query of docs/queries.sql gives the right answer on each database that it is meant for."""

import re
from datetime import UTC, datetime, timedelta

from tailgate.record import FailedAttempt, FleetEvent
from tailgate.store.location import is_postgres
from tailgate.store.records import RecordStore
from tests.real.postgres import sql
from tests.store.test_store import query
from tests.support.records import record
from tests.test_docs import ROOT, page

START = datetime(2026, 3, 1, 10, 10, tzinfo=UTC)

ANSWERS = {
    "Percentiles": [("m", 100, 1049, 1089, 6098)],
    "Workload or system": [
        ("m", "rest", 1000, 101, 100, 10),
        ("m", "slowest tenth", 1000, 101, 600, 55),
    ],
    "Replicas side by side": [
        ("m", "a", "n1", 91, 1, 2, 90, 10, 0),
        ("m", "b", "n2", 10, 0, 3, 590, 55, 10),
    ],
    "Slow requests over time": [("2026-03-01 10:00", 52, 0), ("2026-03-01 11:00", 50, 20)],
    "Cache hit rate by template": [("chat", 50, 64, 100, 600), ("faq", 49, 80, 100, None)],
    "Failed attempts": [("b", "reset", 2, 50), ("a", "429", 1, 5)],
    "Client retries": [("r0", 2, 1300, 1)],
    "Fleet events": [("b", "restarted", 3, 2), ("b", "ejected", 1, 1)],
}


def fleet():
    """A request a minute. The last ten go to a slow replica and miss the cache."""
    for n in range(100):
        slow = n >= 90
        yield record(
            request_id=f"r{n}",
            started_at=START + timedelta(minutes=n),
            replica="b" if slow else "a",
            replica_labels={"node": "n2" if slow else "n1"},
            template="faq" if n < 50 else "chat",
            input_tokens=1000,
            output_tokens=101,
            cached_tokens=None if n == 0 else 0 if slow else 800,
            cache="unknown" if n == 0 else "miss" if slow else "hit",
            ttft_ms=600 if slow else 100,
            upstream_ttft_ms=590 if slow else 90,
            tpot_ms=55 if slow else 10,
            total_ms=n + (6000 if slow else 1000),
            inflight=3 if slow else 2,
            stalls=int(slow),
            failed_attempts={
                1: [FailedAttempt("b", "reset", 20)],
                2: [FailedAttempt("b", "reset", 30), FailedAttempt("a", "429", 5)],
            }.get(n),
        )
    cancelled = {"outcome": "cancelled", "replica": "a", "replica_labels": {"node": "n1"}}
    yield record(request_id="r0", started_at=START, total_ms=300, **cancelled)
    yield record(started_at=START, outcome="rejected", replica=None)
    for n, kind in enumerate(["restarted"] * 3 + ["ejected", "joined"]):
        yield FleetEvent(event_id=str(n), at=START, gateway=f"g{n % 2}", kind=kind, replica="b")


def test_each_query_gives_its_answer(store_url):
    RecordStore(store_url).add(list(fleet()))
    name, ask = ("PostgreSQL", sql) if is_postgres(store_url) else ("SQLite", query)
    sections = re.split(r"^-- # ", (ROOT / "docs/queries.sql").read_text(), flags=re.M)[1:]
    answers = {}
    for section in sections:
        queries = re.findall(r"-- For (.*?):\n(.*?;)", section, re.S)
        (text,) = [text for meant_for, text in queries if name in meant_for]
        answers[section.partition("\n")[0]] = ask(store_url, text)
    assert answers == ANSWERS


def test_the_last_hour_is_the_last_hour(store_url):
    now = datetime.now(UTC)
    RecordStore(store_url).add([record(started_at=now - timedelta(minutes=m)) for m in (50, 70)])
    in_postgres, in_sqlite = re.search(r"last hour \| `(.*)` \| `(.*)`", page("record")).groups()
    test, ask = (in_postgres, sql) if is_postgres(store_url) else (in_sqlite, query)
    assert ask(store_url, f"SELECT count(*) FROM records WHERE {test}") == [(1,)]
