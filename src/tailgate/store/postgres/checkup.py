"""Whether a gateway could use a database, found out without changing it."""

from tailgate.store.errors import StoreError
from tailgate.store.postgres.database import Database, deadline
from tailgate.store.postgres.schema import NEEDS_OWNER, VERSION, stored_version
from tailgate.store.rows import TABLES

_ANSWER_WITHIN_S = 5.0
_MAY_MIGRATE = (
    "SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE') "
    "FROM pg_class WHERE oid = 'records'::regclass"
)


def check_database(database: Database) -> str:
    """Its state in a few words. Raises StoreError if records could not go there."""
    with database.connected() as db, deadline(db, _ANSWER_WITHIN_S):
        version = stored_version(db, database.name)
        rights = "has_schema_privilege(current_schema(), 'CREATE')"
        lack = "this user may not create tables there; grant it CREATE on a schema"
        if version:
            rights = " AND ".join(
                f"has_table_privilege('{table.name}', '{right}')"
                for table in TABLES
                for right in ("SELECT", "INSERT")
            )
            lack = "this user lacks SELECT or INSERT on records and fleet_events"
        ((allowed, read_only),) = db.execute(
            f"SELECT {rights}, current_setting('transaction_read_only')::boolean"
        )
        if read_only or not allowed:
            why = "is read-only; give the primary's address" if read_only else lack
            raise StoreError(f"{database.name}: {why}")
        tables = f"store version {version}" if version else "`serve` will create the tables"
        upgrade = ""
        if 0 < version < VERSION:
            ((may_migrate,),) = db.execute(_MAY_MIGRATE)
            upgrade = ", which `serve` will migrate" if may_migrate else f": {NEEDS_OWNER}"
        encryption = "TLS" if db.pgconn.ssl_in_use else "no TLS"
        return f"PostgreSQL {db.info.server_version // 10000}, {encryption}, {tables}{upgrade}"
