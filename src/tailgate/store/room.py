"""The room on a store's disk.

SQLite needs space in its log even to delete. So a store that had taken the last byte could never
apply its retention, and would stay full for ever.
"""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_RESERVE_BYTES = 64 << 20  # twice the log of a retention step that changes a page for each entry
_NEEDED_TO_OPEN_BYTES = 1 << 20
_PAGE_BYTES = 4096
_MOST_PAGES_A_RECORD = 12  # four of its own, and one for each index that has to split a page


def is_disk_full(store: Path) -> bool:
    return shutil.disk_usage(store.parent).free < _NEEDED_TO_OPEN_BYTES


def lacks_pages(db: sqlite3.Connection, records: int) -> bool:
    """If so many would fit the file's free pages, it is the log that is short: deleting is vain."""
    ((free_pages,),) = db.execute("PRAGMA freelist_count")
    return bool(free_pages < records * _MOST_PAGES_A_RECORD)


def rows_that_fit_the_log(store: Path) -> int:
    """A log that had taken the last byte would leave the file no room to take the log in."""
    return shutil.disk_usage(store.parent).free // (_MOST_PAGES_A_RECORD * _PAGE_BYTES)


@contextmanager
def leaving_room(db: sqlite3.Connection, store: Path) -> Iterator[None]:
    """Within it, growth into the reserve fails as on a full disk. Freed pages are still used."""
    available = _RESERVE_BYTES * 2
    with suppress(OSError):
        available = shutil.disk_usage(store.parent).free
    if available >= _RESERVE_BYTES * 2:
        yield
        return
    for file in (store, Path(f"{store}-wal")):
        with suppress(OSError):
            available += file.stat().st_size
    ((page_bytes,),) = db.execute("PRAGMA page_size")
    ((unlimited,),) = db.execute("PRAGMA max_page_count")
    allowed = max(available - _RESERVE_BYTES, available // 2)
    db.execute(f"PRAGMA max_page_count = {max(1, allowed // page_bytes)}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA max_page_count = {unlimited}")
