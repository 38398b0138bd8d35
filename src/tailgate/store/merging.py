"""Several stores read as one. Of a record that is in two, the first store's copy counts."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeVar

import polars as pl

from tailgate.record import FleetEvent, Record

Item = TypeVar("Item", Record, FleetEvent)


def merged_items(lists: Iterable[Sequence[Item]], key: str, time: str) -> list[Item]:
    found: dict[str, Item] = {}
    for items in lists:
        for item in items:
            found.setdefault(getattr(item, key), item)
    return sorted(found.values(), key=attrgetter(time))


def merged_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Each is oldest first, and so is the result."""
    if len(frames) == 1:
        return frames[0]
    key = pl.col("record_id")  # null in a foreign log that is read without importing it
    once = pl.concat(frames).filter(key.is_first_distinct() | key.is_null())
    return once.sort("started_at", maintain_order=True).rechunk()


def merged_batches(streams: Sequence[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Holds about one batch of each stream. No batch is empty."""
    if len(streams) == 1:
        yield from streams[0]
        return
    held = {n: batch for n, s in enumerate(streams) if (batch := next(s, None)) is not None}
    unfinished = set(held)
    while unfinished:
        # No stream has anything older left than the one that is furthest behind.
        behind = min(unfinished, key=lambda n: held[n]["started_at"][-1])
        is_older = pl.col("started_at") < held[behind]["started_at"][-1]
        if (ready := merged_frames([frame.filter(is_older) for frame in held.values()])).height:
            yield ready
        held = {n: frame.filter(~is_older) for n, frame in held.items()}
        if (batch := next(streams[behind], None)) is None:
            unfinished.remove(behind)
        else:
            held[behind] = pl.concat([held[behind], batch]).sort("started_at", maintain_order=True)
    if held:
        yield merged_frames([*held.values()])
