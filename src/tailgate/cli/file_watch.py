"""Noticing that the settings file has changed."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from tailgate.config.file import MAX_FILE_BYTES

POLL_S = 0.5


def contents(path: Path) -> bytes | None:
    """None unless it is a plain file: a pipe can be read only once."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError:
        return None


async def watch_file(path: Path, applied: bytes | None, on_change: Callable[[], None]) -> None:
    """By its contents: a ConfigMap swaps a symbolic link, which file events and times can miss."""
    seen = applied
    while True:
        await asyncio.sleep(POLL_S)
        before, seen = seen, await asyncio.to_thread(contents, path)
        if seen == before != applied:  # twice the same, so it isn't half written
            applied = seen
            on_change()
