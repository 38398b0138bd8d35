"""Cache writes that were paid for and that no later request read."""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.sections.cost import Prices
from tailgate.diagnosis.sections.measures import fingerprints
from tailgate.frame import SECONDS

MOST_REQUESTS = 30_000  # the latest; fingerprints are compared one by one
_LONGEST_PENDING_S = 300
_SLACK = 0.04  # of a prompt: bytes map to tokens only roughly


@dataclass(frozen=True, kw_only=True)
class UnreadWrites:
    requests: int  # that were looked at
    writes: int
    unread: int
    unread_tokens: int
    wasted_money: float | None  # the premium paid for them
    template: str | None  # with most of the unread tokens


def unread_writes(known: pl.DataFrame, prices: Prices, floor: int) -> UnreadWrites | None:
    """Writes at the very end are left out: their read may be yet to come."""
    rows = known.tail(MOST_REQUESTS).with_columns(pl.col("cache_write_tokens").fill_null(0))
    dearer = [model for model, price in prices.items() if price.write_premium > 0]
    billed = pl.col("model").is_in(pl.Series(dearer, dtype=pl.String).implode())
    billed |= pl.col("dialect") == "anthropic"  # it charges for writes, known price or not
    is_paid_write = billed & (pl.col("cache_write_tokens") > 0)
    if not rows.select(is_paid_write.any()).item():
        return None
    rows = rows.with_columns(was_read=_was_read(rows))
    pending = pl.min_horizontal(_LONGEST_PENDING_S, (SECONDS.max() - SECONDS.min()) / 10)
    writes = rows.filter(is_paid_write, SECONDS.max() - pending >= SECONDS)
    if writes.height < floor:
        return None
    unread = writes.filter(~pl.col("was_read"))
    groups = unread.group_by("model", "template").agg(pl.len(), pl.sum("cache_write_tokens"))
    groups = groups.sort("cache_write_tokens", "template", descending=True)
    premiums = [
        tokens * prices[model].write_premium / 1e6
        for model, _, _, tokens in groups.iter_rows()
        if model in prices
    ]
    return UnreadWrites(
        requests=rows.height,
        writes=writes.height,
        unread=unread.height,
        unread_tokens=int(unread["cache_write_tokens"].sum()) if unread.height >= floor else 0,
        wasted_money=sum(premiums) if premiums and unread.height >= floor else None,
        template=groups["template"][0] if groups.height and groups["len"][0] >= floor else None,
    )


def _was_read(rows: pl.DataFrame) -> pl.Series:
    """From the last request back. A write is known by the fingerprint at its middle."""
    read_later: set[object] = set()
    answers = []
    counts = rows.select("model", "template", "input_tokens", "cached_tokens", "cache_write_tokens")
    requests = list(zip(counts.iter_rows(), fingerprints(rows), strict=True))
    for (model, template, sent, cached, written), marks in reversed(requests):
        if not marks:  # as in an import: any hit of the template has to count
            key: object = (model, template)
            reads = [key] if cached else []
        else:
            per_token = marks[-1][0] / sent
            middle = (cached + written / 2) * per_token
            key = next((mark for offset, mark in marks if offset >= middle), marks[-1][1])
            reach = (cached + _SLACK * sent) * per_token if cached else 0
            reads = [mark for offset, mark in marks if offset <= reach]
        answers.append(key in read_later)
        if written:
            read_later.discard(key)  # an earlier write of it had been lost by now
        read_later.update(reads)
    return pl.Series(answers[::-1], dtype=pl.Boolean)
