"""docs/limits.md and docs/record.md say what the code does."""

import inspect
import re
import sqlite3
from contextlib import closing
from pkgutil import resolve_name

from tailgate.config import Settings
from tailgate.config.schema import Routing
from tailgate.net.limits import REASONS
from tailgate.store import postgres
from tailgate.store.sqlite import StoreWriter
from tailgate.telemetry.exporters import Batcher
from tests.test_docs import page, quoted

UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "s": 1, "min": 60, "days": 86400}
CONSTANTS = {
    "Open on the admin port": "gateway.server.ADMIN_CONNECTIONS",
    "Without a place": "gateway.occupancy.MOST_WITHOUT_A_PLACE",
    "A TLS handshake": "gateway.accepting.HANDSHAKE_S",
    "Taking the last bytes": "gateway.accepting._LAST_BYTES_S",
    "Idle": "gateway.listening._KEEP_ALIVE_S",
    "Pipelined": "gateway.intake.MOST_PIPELINED",
    "Unread answers": "gateway.connection.MOST_UNREAD_BYTES",
    "Discarding": "gateway.intake.DISCARD_FOR_S",
    "Its head, over": "gateway.transport.plain._MOST_BYTES_WITHOUT_BODY",
    "Its headers": "gateway.intake.MAX_HEADERS",
    "Its head": "gateway.intake.MAX_HEAD_BYTES",
    "A head that": "gateway.intake.ORDINARY_HEAD_BYTES",
    "Larger heads": "gateway.occupancy.MOST_HELD_BYTES",
    "Query parameters": "gateway.credentials.MOST_PARAMETERS",
    "A label": "record.LONGEST_LABEL",
    "A body that may": "gateway.upload.SMALL_BODY_BYTES",
    "The slowest upload": "gateway.upload.SLOWEST_BYTES_PER_S",
    "A body's top-level": "wire.request.MOST_FIELDS",
    "One field": "wire.request._LARGEST_SETTING",
    "Prompt text": "prefix.fingerprints.MAX_BYTES",
    "Messages or tools": "wire.prompt.MAX_ITEMS",
    "A message": "wire.prompt.MAX_DECODED",
    "Attempts": "gateway.dispatch._MOST_ATTEMPTS",
    "An error": "gateway.attempt._LARGEST_HELD_ANSWER",
    "An unfinished event": "wire.framing.MAX_HELD_BYTES",
    "A body that is parsed": "gateway.watch._LARGEST_WHOLE_BODY",
    "What one compressed": "wire.inflate.MAX_INFLATED_READ",
    "The lines": "wire.inflate.MAX_INFLATED_LINES",
    "An answer to a probe": "gateway.upstreams._LARGEST_REPLY",
    "Prefixes": "prefix.tracker.DEFAULT_MAX_BYTES",
    "Request IDs": "gateway.identity._REMEMBERED_IDS",
    "Replicas that made": "fleet.fleet._REMEMBERED_RESPONSES",
    "Models or templates": "telemetry.label_values.MOST_VALUES",
    "Records from": "store.reader.MOST_MATCHES",
}


def in_the_code(limit, setting):
    if key := re.fullmatch(r"`(\w+)\.(\w+)`", setting):
        return getattr(Routing() if key[1] == "routing" else getattr(Settings(), key[1]), key[2])
    if limit.startswith("Records, or log lines"):
        return inspect.signature(Batcher).parameters["capacity"].default
    start = next(start for start in CONSTANTS if limit.startswith(start))
    return resolve_name(f"tailgate.{CONSTANTS[start]}")


def test_each_limit_has_the_value_of_the_code():
    table = page("limits").partition("\n## ")[0]
    rows = re.findall(r"^\| ([A-Z][^|]*) \| ([\d,]+) ?(\w*) \| ?([^|]*?) \|", table, re.M)
    assert len(rows) == len(re.findall(r"^\| [A-Z]", table, re.M)) > len(CONSTANTS)
    stated = {limit: int(value.replace(",", "")) * UNITS[unit] for limit, value, unit, _ in rows}
    assert stated == {limit: in_the_code(limit, setting) for limit, _, _, setting in rows}


def test_every_reason_to_refuse_a_connection_is_named():
    assert set(REASONS) <= quoted("limits")


def test_every_column_of_every_table_is_described(tmp_path):
    StoreWriter(tmp_path / "t.db").close()
    columns = (
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite_%'"
    )
    with closing(sqlite3.connect(tmp_path / "t.db")) as db:
        names = {name for pair in db.execute(columns) for name in pair}
    shared = "".join(postgres.MIGRATIONS)
    names |= set(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", shared))
    names |= set(
        re.findall(r"(\w+)\"? (?:text|bigint|integer|float8|jsonb|boolean|timest)", shared)
    )
    assert {"last_id", "version", "total_ms"} <= names <= quoted("record")
