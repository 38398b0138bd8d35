"""One model's requests as arrays. Unknown is NaN, and times are ms since the first request."""

from datetime import datetime, timedelta
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Floats, Rows, known, typical

_BYTES_PER_TOKEN = 4
OVERLOAD_REFUSALS = ("queue_full", "queue_timeout", "buffer_full", "no_replica")
ENDS_IN_TOOL_CALL = pl.col("finish_reason").str.contains("tool|function")


class Requests:
    """The frame is in order of `started_at`, and every row has a `total_ms`."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self.count = len(frame)
        self.epoch = cast(datetime, frame["started_at"][0])
        self._groups: dict[str, tuple[Rows, list[str | None]]] = {}

        micros = frame["started_at"].dt.epoch("us").to_numpy()
        self.began: Floats = (micros - micros[0]) / 1000
        self.total = self.number("total_ms")
        self.ended = self.began + self.total
        self.ttft = np.minimum(self.number("ttft_ms"), self.total)
        early = ("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms")
        before = np.minimum(self.numbers(pl.sum_horizontal(*early)), self.total)
        self.sent = self.began + before
        self.ok = self.flags(pl.col("outcome").fill_null("ok") == "ok")
        self.failed = ~self.ok & self.flags(pl.col("outcome") != "cancelled")

        # The replica's part, in all and split at the first token.
        self.engine = np.maximum(0, self.total - before - known(self.number("client_blocked_ms")))
        gave_nothing = ~self.ok & np.isnan(self.ttft) & self.flags(pl.col("stream"))
        self.start = np.where(gave_nothing, self.engine, np.maximum(0, self.ttft - before))
        self.decode = np.maximum(0, self.engine - self.start)
        self.first_token = self.sent + self.start
        self.input = known(self.number("input_tokens"), self._input_from_bytes())
        self.output = np.where(gave_nothing, 0, self._output())

    def number(self, name: str) -> Floats:
        return self.numbers(pl.col(name))

    def numbers(self, expression: pl.Expr) -> Floats:
        return self.frame.select(expression.cast(pl.Float64)).to_series().to_numpy()

    def flags(self, expression: pl.Expr) -> Flags:
        return self.frame.select(expression.fill_null(False)).to_series().to_numpy()

    def has(self, name: str) -> bool:
        """Whether a fair part of the requests have this field."""
        return name in self.frame and self.frame[name].null_count() < 0.8 * self.count

    def groups(self, name: str) -> tuple[Rows, list[str | None]]:
        """A number for each request, and the value that each number stands for."""
        if name not in self._groups:
            values = self.frame[name].drop_nulls().unique().sort()
            numbers = self.frame[name].cast(pl.Enum(values)).to_physical().cast(pl.Int64)
            self._groups[name] = numbers.fill_null(len(values)).to_numpy(), [*values, None]
        return self._groups[name]

    def commonest(self, name: str, rows: Rows) -> tuple[str | None, float]:
        """The value, and its share of these rows."""
        counts = self.frame[name].gather(rows).drop_nulls().value_counts(name="_n")
        if counts.is_empty():
            return None, 0.0
        value, count = counts.sort("_n", name, descending=[True, False]).row(0)
        return str(value), count / len(rows)

    def shared_by(self, rows: Rows, *keys: str) -> dict[str, str]:
        """Of these fields, the values that most of the rows have."""
        found = {key: self.commonest(key, rows) for key in keys}
        return {
            key: value
            for key, (value, share) in found.items()
            if value and value != "none" and share >= 0.7
        }

    @property
    def replica(self) -> Rows:
        return self.groups("replica")[0]

    @property
    def replicas(self) -> int:
        return max(1, len(self.groups("replica")[1]) - 1)

    @cached_property
    def on_llama_cpp(self) -> Flags:
        """Its versions are build numbers, such as b9222."""
        return self.flags(pl.col("replica_labels").str.contains(r'"engine_version": ?"b\d'))

    @cached_property
    def tokens_per_event(self) -> float:
        events = pl.when(pl.col("chunks") >= 5).then("chunks")
        return max(1, typical(self.numbers(pl.col("output_tokens") / events), 0.3, 1))

    @cached_property
    def unseen_tokens(self) -> Floats:
        """Output with no event of its own: hidden reasoning, or a tool call in one piece."""
        events = self.number("chunks") / known(self.number("choices"), 1).clip(1)
        return known(self.output - events, known(self.number("reasoning_tokens"))).clip(0)

    @cached_property
    def bunched(self) -> Flags:
        """Many tokens in one read, for no reason of the model's."""
        chunks, reads = pl.col("chunks"), pl.col("reads")
        no_reasoning = (pl.col("reasoning_tokens") == 0) | (pl.col("thinking") == "off")
        merged = (chunks <= 2) & (pl.col("output_tokens") >= 10) & no_reasoning
        merged &= ~pl.col("has_tools").fill_null(False)
        tool_call = ENDS_IN_TOOL_CALL | (pl.col("held_ms") > 0)
        many = (chunks >= 5) & (chunks >= 4 * reads)
        return self.flags(many | merged) & ~self.flags(tool_call)

    def starved(self, least_lag_ms: float) -> Flags:
        """Those whose reads were as far apart as the gateway's loop lagged."""
        lag, reads = pl.col("loop_lag_ms"), pl.col("reads").fill_null(1)
        piled_up = (pl.col("chunks") >= 2 * reads).fill_null(True) | (reads == 1)
        return self.flags(
            (lag >= least_lag_ms) & piled_up & (2 * lag * reads >= pl.col("total_ms"))
        )

    def chosen(self, rows: Rows) -> Flags:
        flags = np.zeros(self.count, bool)
        flags[rows] = True
        return flags

    def moment(self, ms: float) -> datetime:
        return self.epoch + timedelta(milliseconds=float(ms))

    def _input_from_bytes(self) -> Floats:
        size = self.number("prompt_bytes")
        per_token = typical(size / self.number("input_tokens").clip(1), 0.5, _BYTES_PER_TOKEN)
        return known(size / max(per_token, 1))

    def _output(self) -> Floats:
        """Of one choice. Without usage, from the events that were counted."""
        output = known(self.number("output_tokens"), self.number("chunks") * self.tokens_per_event)
        output = output / known(self.number("choices"), 1).clip(1)
        return np.where(self.flags(pl.col("operation") == "embeddings"), 0, output)
