"""The column names that mean one thing wherever they are used."""

import re
from functools import lru_cache
from typing import NamedTuple

from tailgate.record import COLUMNS
from tailgate.spelling import name_key

MS_PER = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4, "h": 3.6e6, "days": 8.64e7}
UNIT_WORDS = {unit: unit for unit in MS_PER} | {
    word: unit
    for unit, words in {
        "ns": "nanos nanoseconds",
        "us": "\u00b5s \u03bcs usec micros microseconds",
        "ms": "msec msecs millis milliseconds",
        "s": "sec secs second seconds",
        "min": "m minutes",
    }.items()
    for word in words.split()
}
MOMENTS = ("started_at", "ended_at", "first_token_at")
PEOPLE = ("user", "session")  # only their fingerprints are kept
FIELDS = (*COLUMNS, *MOMENTS[1:], "error")  # the last three only lead to other fields
DURATIONS = tuple(name for name in COLUMNS if name.endswith(("_ms", "_s")))

# Best first. A duration's or a time's name may end in a unit.
_OTHER_NAMES = {
    "started_at": "start_time start started start_timestamp start_ts request_start request_time "
    "request_timestamp arrival_time timestamp ts datetime time_stamp time_utc timestamp_utc "
    "created_at created time date",
    "ended_at": "end_time end ended finished_at completed_at end_timestamp end_ts",
    "first_token_at": "completion_start_time",
    "total_ms": "total total_time total_latency total_duration latency duration elapsed "
    "elapsed_time response_time request_duration request_latency e2e e2e_latency e2el "
    "end_to_end_latency time_taken",
    "ttft_ms": "time_to_first_token first_token first_token_latency",
    "tpot_ms": "time_per_output_token",
    "queue_ms": "queue_time time_in_queue",
    "prefill_ms": "prefill_time",
    "decode_ms": "decode_time",
    "output_tokens": "completion_tokens generated_tokens response_tokens tokens_out out_tokens "
    "output_token_count completion_token_count num_output_tokens tokens_generated eval_count",
    "input_tokens": "prompt_tokens context_tokens request_tokens tokens_in in_tokens "
    "input_token_count prompt_token_count num_input_tokens num_prompt_tokens prompt_eval_count",
    "cached_tokens": "cache_read_input_tokens cache_read_tokens cached_input_tokens "
    "cached_prompt_tokens cached_content_token_count",
    "cache_write_tokens": "cache_creation_input_tokens cache_write_input_tokens",
    "request_id": "x_request_id req_id id",
    "model": "model_name model_id",
    "replica": "pod pod_name instance upstream_addr upstream backend",
    "app": "app_name application",
    "user": "user_id user_name end_user user_email",
    "session": "session_id conversation_id",
    "status": "status_code http_status http_status_code http_code response_code",
    "outcome": "success",
    "error": "error_message exception",
    "stream": "streaming streamed is_stream",
    "finish_reason": "stop_reason",
    "thinking": "reasoning_effort",
    "max_tokens": "max_completion_tokens max_output_tokens",
}
_ONLY_AT_THE_TOP = {"id", "total", "start", "end", "time", "date", "created", "source", "recordid"}
_CONTENT = re.compile(
    r"(system|user|assistant)?(prompt|message|content|text|completion|response|answer|question"
    r"|query|input|output|body|argument)s?(text)?"
)
_NEVER_ENTERED = {"messages", "prompt", "arguments", "content", "variables", "tools", "answer"}


class Meaning(NamedTuple):
    field: str
    unit: str | None
    rank: tuple[int, int]  # among the columns for one field, the lowest wins: depth, then name


def is_content(name: str) -> bool:
    return _CONTENT.fullmatch(name_key(name.rpartition(".")[2])) is not None


def _stems() -> dict[str, tuple[str, int]]:
    stems = {
        name_key(name): (field, rank)
        for field, names in _OTHER_NAMES.items()
        for rank, name in enumerate(names.split(), 1)
    }
    own = {field.rpartition("_")[0]: field for field in DURATIONS}
    return stems | {name_key(stem): (field, 0) for stem, field in own.items()}


_STEMS = _stems()
_OWN = {name_key(field): field for field in FIELDS}


@lru_cache(maxsize=8192)
def meaning_of(name: str) -> Meaning | None:
    """A nested name counts by its longest known ending, such as usage.prompt_tokens."""
    parts = name.split(".")
    if not _NEVER_ENTERED.isdisjoint(map(name_key, parts[:-1])):
        return None
    for depth in range(len(parts)):
        ending = ".".join(parts[depth:])
        key = name_key(ending)
        if depth and key in _ONLY_AT_THE_TOP:
            return None
        if field := _OWN.get(key):
            unit = field.rpartition("_")[2] if field in DURATIONS else None
            return Meaning(field, unit, (len(parts), -1))
        stem, unit = (key, None) if key in _STEMS else _without_unit(ending)
        field, rank = _STEMS.get(stem, (None, 0))
        if stem in ("time", "requesttime") and unit:
            return None  # as often a duration as a moment
        if field and (unit is None or field in DURATIONS + MOMENTS):
            return Meaning(field, unit, (len(parts), rank))
    return None


def unit_in(name: str) -> str | None:
    """Of a name that is otherwise unknown, where only a word of its own counts: Dauer (ms)."""
    known = meaning_of(name)
    return known.unit if known else _without_unit(name, glued=False)[1]


def _without_unit(name: str, glued: bool = True) -> tuple[str, str | None]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if len(words) > 1 and words[-1] in UNIT_WORDS and words[-1] != "m" and name[-4:] != "_min":
        stem = words[:-2] if words[-2] in ("in", "unix", "epoch") else words[:-1]
        return "".join(stem), UNIT_WORDS[words[-1]]
    key = "".join(words)
    return (key[:-2], "ms") if glued and key.endswith("ms") else (key, None)
