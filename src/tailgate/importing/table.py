"""A file's rows before their meaning is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BytesIO

import polars as pl

LINE = "\0line"  # the column of each row's place in the file
ROWS_AT_ONCE = 10_000

Wanted = Callable[[str], bool]


class Chunks:
    """Frames, kept compressed so that a whole log can be checked before any of it is stored."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []

    def append(self, frame: pl.DataFrame) -> None:
        if frame.height:
            frame.write_ipc(buffer := BytesIO(), compression="zstd")
            self._packed.append(buffer.getvalue())

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(pl.read_ipc, self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def drain(self) -> Iterator[pl.DataFrame]:
        while self._packed:
            yield pl.read_ipc(self._packed.pop(0))


@dataclass
class Table:
    names: dict[str, None] = field(default_factory=dict)  # of all columns, in order
    chunks: Chunks = field(default_factory=Chunks)  # of the wanted columns only, and LINE
    delimiter: str | None = None  # None for JSON and Parquet
    is_spans: bool = False
