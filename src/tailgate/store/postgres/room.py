"""Which records fit PostgreSQL's `tailgate.max_size`.

On a full disk PostgreSQL can't even delete, so the oldest must go before that. Its files don't
shrink, and a vacuum hands the space of deleted rows to new ones. So what counts is the size of the
rows that are left. The server holds the bound, so that all gateways come to the same answer.
"""

from datetime import datetime

from tailgate.store.errors import StoreError
from tailgate.store.postgres.database import Connection
from tailgate.store.postgres.reader import utc_text
from tailgate.store.rows import RECORDS

_SMALLEST_BOUND = 1 << 20  # Less is a number without its unit, and would delete everything.
_SAMPLED_PAGES = 1000
_INDEX_BYTES_A_RECORD = 600

_SIZES = """
    SELECT pg_size_bytes(nullif(current_setting('tailgate.max_size', true), '')),
        pg_total_relation_size('records'),
        pg_relation_size('records') / current_setting('block_size')::integer
"""
# The sample is always of the same pages, so they stay cached. It is materialized, or the sort
# would carry whole rows and need the disk. Imported records are counted first.
_NEWEST_THAT_DOES_NOT_FIT = f"""
    WITH sample AS MATERIALIZED (
        SELECT started_at, {RECORDS.expires} AS expires,
            pg_column_size(records.*) + {_INDEX_BYTES_A_RECORD} AS bytes
        FROM records TABLESAMPLE SYSTEM (%(percent)s) REPEATABLE (0)
    )
    SELECT {utc_text("max(started_at)")}
    FROM (SELECT *, sum(bytes) OVER (ORDER BY expires, started_at DESC) FROM sample) AS running
    WHERE expires AND sum > %(bytes)s
"""


def fits_since(db: Connection) -> datetime | None:
    """The records from this time on fit. None if all do, or if the server sets no bound."""
    ((bound, file_bytes, pages),) = db.execute(_SIZES)
    if bound is not None and bound < _SMALLEST_BOUND:
        raise StoreError("PostgreSQL's tailgate.max_size is under 1MB; write a size such as 25GB")
    if bound is None or file_bytes <= bound:
        return None
    share = _SAMPLED_PAGES / max(pages, _SAMPLED_PAGES)
    sample = {"percent": 100 * share, "bytes": bound * share}
    ((since,),) = db.execute(_NEWEST_THAT_DOES_NOT_FIT, sample)
    return datetime.fromisoformat(since) if since else None
