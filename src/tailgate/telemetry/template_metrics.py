"""Counters by template: whose prompts hit the cache, why others miss, and what they cost."""

from typing import get_args

from tailgate.record import MissReason, Record
from tailgate.telemetry.series import Family, Labels

_LABELS = ("pool", "template", "model")
_MOST_EXPECTED = 500


def _counter(name: str, doc: str, *more_labels: str) -> Family:
    return Family("counter", f"tailgate_template_{name}_total", doc, (*_LABELS, *more_labels))


class TemplateMetrics:
    def __init__(self) -> None:
        self._requests = _counter("requests", "Requests that a replica served.")
        self._tokens = {
            f"{kind}_tokens": _counter(
                f"{kind}_tokens", f"{title} tokens of requests whose cached count is known."
            )
            for kind, title in (
                ("input", "Input"),
                ("cached", "Cached"),
                ("cache_write", "Written"),
            )
        }
        self._prompt_bytes = _counter("prompt_bytes", "Bytes of prompt that were fingerprinted.")
        self._warm_bytes = _counter(
            "warm_bytes", "Those that their replica was sent before, and has room to hold."
        )
        self._misses = _counter(
            "cache_misses", "Requests with less than half of their input cached.", "reason"
        )
        self._cost = _counter("cost", "Cost, in the currency of the prices.")
        self._have_hit: set[Labels] = set()
        self.families = [
            *(self._requests, *self._tokens.values(), self._prompt_bytes, self._warm_bytes),
            *(self._misses, self._cost),
        ]

    def expect_misses(self) -> None:
        """Of templates that may have hit. One that never has misses all the time."""
        self._have_hit &= self._requests.series.keys()
        keys = sorted(self._have_hit)[:_MOST_EXPECTED]
        self._misses.expected = {(*key, why) for key in keys for why in get_args(MissReason)}

    def observe(self, record: Record, key: Labels) -> None:
        self._requests.add(key)
        self._cost.add(key, record.cost)
        if record.prefix and record.transient and record.transient.warm_bytes is not None:
            whole_prompt, _ = record.prefix[-1]
            self._prompt_bytes.add(key, whole_prompt)
            self._warm_bytes.add(key, record.transient.warm_bytes)
        if record.cache in ("hit", "miss"):
            for field, tokens in self._tokens.items():
                tokens.add(key, getattr(record, field))
        if record.cache == "miss" or record.miss_reason:
            self._misses.add((*key, record.miss_reason or "unknown"))
        elif record.input_tokens:
            self._have_hit.add(key)
