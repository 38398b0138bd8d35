"""Two frames of requests, cut into slices of time."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.comparison.blocks import Pair, cut
from tailgate.diagnosis.comparison.percentiles import Percentiles
from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.frame import SECONDS

TOKENS = ("input_tokens", "output_tokens")


@dataclass(frozen=True)
class Sides:
    """Both frames are in order of time, and have the columns `at_s` and `slice`."""

    a: pl.DataFrame
    b: pl.DataFrame
    paired: bool

    @classmethod
    def of(cls, a: pl.DataFrame, b: pl.DataFrame) -> "Sides":
        a, b = (
            f.sort("started_at", maintain_order=True).with_columns(at_s=SECONDS) for f in (a, b)
        )
        times = a["at_s"].to_numpy(), b["at_s"].to_numpy()
        slices, paired = cut(times, has_real_times(a) and has_real_times(b))
        return cls(a.with_columns(slice=slices[0]), b.with_columns(slice=slices[1]), paired)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return iter((self.a, self.b))

    @property
    def fewest(self) -> int:
        return min(self.a.height, self.b.height)

    def where(self, *tests: pl.Expr) -> "Sides":
        return Sides(self.a.filter(*tests), self.b.filter(*tests), self.paired)

    def arrays(self, column: str | pl.Expr) -> Pair:
        a, b = (frame.select(column).to_series().to_numpy() for frame in self)
        return a, b

    def percentiles(self, column: str, at_equal_tokens: bool = False) -> Percentiles:
        known = [name for name in TOKENS if all(f[name].count() > 0.9 * f.height for f in self)]
        work = None
        if at_equal_tokens and known:
            a, b = (
                f.select(known).cast(pl.Float64).fill_null(strategy="mean").to_numpy() for f in self
            )
            work = a, b
        return Percentiles(self.arrays(column), self.arrays("slice"), self.paired, work)


def has_real_times(frame: pl.DataFrame) -> bool:
    return not is_made_up(frame["started_at"][0])
