"""Replaces every name in the records, before anything is said about them.

Text survives only if it is one of tailgate's own words, so a new column is hidden by default.
The diagnosis only asks whether two names are equal, and no two names get one alias. So it finds the
same causes, and no real name can reach its sentences.
"""

import json
import re
from collections.abc import Iterable
from functools import partial
from typing import get_args

import msgspec
import polars as pl

from tailgate.reason import Reason
from tailgate.record import FleetEvent, MissReason, Outcome

_OWN_WORDS = {
    "source": "gateway import load warmup",
    "operation": "chat text_completion embeddings generate_content other",
    "dialect": "chat completions responses embeddings anthropic gemini",
    "request_class": "interactive batch",
    "template": "none",
    "thinking": "off on none minimal low medium high xhigh max adaptive",
    "finish_reason": "stop length tool_calls function_call content_filter abort error end_turn "
    "max_tokens stop_sequence tool_use pause_turn refusal completed incomplete max_output_tokens "
    "safety",
    "outcome": " ".join(get_args(Outcome)),
    "cache": "hit miss unknown",
    "miss_reason": " ".join(get_args(MissReason)),
    "changed_part": "system tools cache_salt chat_template chat_template_kwargs reasoning_effort "
    "reasoning thinking tool_choice",
    "engine": "vllm llamacpp sglang provider",
    "mode": "throughput latency hybrid",
    "error_reason": " ".join(Reason),
    "label": "node zone gpu revision rank engine_version kv_capacity",
    "event": "joined left terminating restarted ejected readmitted failing slots_detected "
    "discovery_failed discovery_recovered settings_reloaded settings_rejected warming warmed "
    "warmup_failed requests_deferred",
}
_OWN_FORMS = {
    "changed_part": r"tools reordered|message \d{1,6}",
    "error_reason": r"status_\d{3}",
    "kv_capacity": r"\d{1,9}",
}
# A release of vLLM, SGLang or llama.cpp, and then what a private build added, which may be a name.
_VERSION = re.compile(
    r"(v?\d{1,3}\.\d{1,3}\.\d{1,3}(?:(?:rc|\.post|\.dev)\d{1,4})*|b\d{1,6})([+-].*)?"
)
_INITIALS = {"replica": "R", "app": "A", "template": "T", "model": "M", "user": "U", "pool": "P"}
_DROPPED = ("request_id", "upstream_request_id", "trace_id")
_NUMBERS_ONLY = ("gaps", "prefix")  # and fingerprints, which no report shows


class Pseudonyms:
    def __init__(self) -> None:
        self._given: dict[str, dict[str, str]] = {}  # by kind, then by real name

    @property
    def key(self) -> dict[str, str]:
        given = (pair for names in self._given.values() for pair in names.items())
        return {alias: name for name, alias in given}

    def of(self, kind: str, name: str) -> str:
        if _is_own_word(kind, name):
            return name
        names = self._given.setdefault(kind, {})
        return names.setdefault(name, f"{_INITIALS.get(kind, kind)}#{len(names) + 1}")

    def frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        texts = frame.select(pl.col(pl.String, pl.Categorical, pl.Enum)).cast(pl.String)
        return frame.with_columns(self._column(column) for column in texts)

    def events(self, events: Iterable[FleetEvent]) -> list[FleetEvent]:
        return [
            FleetEvent(
                event_id=str(number),
                at=event.at,
                gateway=self.of("gateway", event.gateway),
                kind=self.of("event", event.kind),
                pool=event.pool and self.of("pool", event.pool),
                replica=event.replica and self.of("replica", event.replica),
                reason=event.reason
                if event.kind == "slots_detected" and (event.reason or "").isdigit()
                else None,
            )
            for number, event in enumerate(events)
        ]

    def _column(self, column: pl.Series) -> pl.Series:
        kind = column.name
        if kind in _NUMBERS_ONLY or not column.count():
            return column
        if kind in _DROPPED:
            return column.clear(len(column))
        if kind == "record_id":
            return pl.int_range(len(column), eager=True).cast(pl.String).alias(kind)
        if kind == "session":  # too many for a key
            return column.rank("dense").cast(pl.String)
        # The busiest gets number 1: the order of the alphabet would say something of the names.
        counts = column.to_frame("name").drop_nulls().group_by("name", maintain_order=True).len()
        names = counts.sort("len", descending=True, maintain_order=True)["name"]
        in_json = {"replica_labels": self._labels, "failed_attempts": self._attempts}
        aliases = pl.Series(map(in_json.get(kind, partial(self.of, kind)), names))
        return column if aliases.equals(names) else column.replace_strict(names, aliases)

    def _labels(self, text: str) -> str:
        labels = {}
        for name, value in (json.loads(text) or {}).items():
            label = self.of("label", name)
            kind = name if label == name else "value"
            version = _VERSION.fullmatch(str(value)) if kind == "engine_version" else None
            if version:
                labels[label] = version[1] + (f"+{self.of('build', value)}" if version[2] else "")
            else:
                labels[label] = self.of(kind, str(value))
        return json.dumps(labels, separators=(",", ":"))

    def _attempts(self, text: str) -> str:
        attempts = [
            {
                "replica": self.of("replica", attempt["replica"]),
                "reason": self.of("error_reason", attempt["reason"]),
                "ms": attempt["ms"],
                "status": attempt.get("status"),
            }
            for attempt in msgspec.json.decode(text) or ()
        ]
        return msgspec.json.encode(attempts).decode()


def _is_own_word(kind: str, name: str) -> bool:
    form = _OWN_FORMS.get(kind)
    return name.lower() in _OWN_WORDS.get(kind, "").split() or bool(
        form and re.fullmatch(form, name)
    )
