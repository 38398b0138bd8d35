"""The manual's limits and tables are those of the code."""

import inspect
import re
import sqlite3
from contextlib import closing
from pkgutil import resolve_name

from tailgate.net.limits import REASONS
from tailgate.store.schema import POSTGRES_MIGRATIONS
from tailgate.store.sqlite import StoreWriter
from tailgate.telemetry.exporters import Batcher
from tests.test_docs import quoted, section
from tests.test_reference import rows

UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "s": 1}
CONSTANTS = {
    "Connections on the admin": "runtime.process.ADMIN_CONNECTIONS",
    "Connections that wait": "net.limits.MOST_WITHOUT_A_PLACE",
    "A TLS handshake": "net.limits.HANDSHAKE_S",
    "An idle connection": "net.server._KEEP_ALIVE_S",
    "An unused TLS": "net.connections.IDLE_TLS_CONNECTION_S",
    "Pipelined": "net.server.MOST_PIPELINED",
    "Answers that a client": "net.server.MOST_UNREAD_BYTES",
    "Discarding": "net.server.DISCARD_FOR_S",
    "A request's headers": "net.server.MAX_HEADERS",
    "A request's head": "net.server.MAX_HEAD_BYTES",
    "An ordinary head": "net.server.ORDINARY_HEAD_BYTES",
    "All large heads": "net.limits.MOST_HELD_BYTES",
    "Query parameters": "gateway.headers.MOST_PARAMETERS",
    "Characters in a label": "record.LONGEST_LABEL",
    "A body, once": "gateway.request.SMALL_BODY_BYTES",
    "The slowest upload": "gateway.request.SLOWEST_BYTES_PER_S",
    "Top-level fields": "wire.dialect.MOST_FIELDS",
    "One field": "wire.dialect._LARGEST_SETTING",
    "Prompt text": "prefix.fingerprints.MAX_BYTES",
    "Messages": "wire.prompt.MAX_ITEMS",
    "One message": "wire.prompt.MAX_DECODED",
    "Attempts": "gateway.dispatch._MOST_ATTEMPTS",
    "A response's head": "net.connections._MOST_BYTES_WITHOUT_BODY",
    "An error": "gateway.attempt._LARGEST_HELD_BODY",
    "An unfinished event": "wire.framing.MAX_HELD_BYTES",
    "An answer that is parsed": "gateway.response._LARGEST_WHOLE_BODY",
    "Bytes from": "wire.framing.MAX_INFLATED_READ",
    "Lines from": "wire.framing.MAX_INFLATED_LINES",
    "An answer to a probe": "net.client.MOST_RESPONSE_BYTES",
    "Prefixes": "prefix.tracker.DEFAULT_MAX_BYTES",
    "Request IDs": "gateway.headers._REMEMBERED_IDS",
    "Stored Responses": "fleet.fleet._REMEMBERED_RESPONSES",
    "Models or templates": "telemetry.series.MOST_VALUES",
    "Records with one ID": "store.query.MOST_MATCHES",
}


def in_the_code(limit):
    if limit.startswith("Records or log lines"):
        return inspect.signature(Batcher).parameters["capacity"].default
    start = next(start for start in CONSTANTS if limit.startswith(start))
    return resolve_name(f"tailgate.{CONSTANTS[start]}")


def as_number(text):
    digits, _, unit = text.partition(" ")
    return int(digits.replace(",", "")) * UNITS[unit]


def test_each_limit_has_the_value_of_the_code():
    stated = {limit: as_number(value) for limit, value, _ in rows(section("settings", "Limits"))}
    assert len(stated) > len(CONSTANTS)
    assert stated == {limit: in_the_code(limit) for limit in stated}


def test_every_reason_to_refuse_a_connection_is_named():
    assert set(REASONS) <= quoted("settings")


def test_every_column_of_every_table_is_described(tmp_path):
    StoreWriter(tmp_path / "t.db").close()
    columns = (
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite_%'"
    )
    with closing(sqlite3.connect(tmp_path / "t.db")) as db:
        names = {name for pair in db.execute(columns) for name in pair}
    shared = "".join(POSTGRES_MIGRATIONS)
    names |= set(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", shared))
    names |= set(
        re.findall(r"(\w+)\"? (?:text|bigint|integer|float8|jsonb|boolean|timest)", shared)
    )
    assert {"last_id", "version", "total_ms"} <= names <= quoted("record")
