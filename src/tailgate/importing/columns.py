"""Which column holds which field: by `--map`, by the file's format, or else by its name.

A name is known only if it means one thing wherever it is used. Where two columns could be meant,
or none, the error asks for `--map` and nothing is guessed.
"""

import difflib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tailgate.errors import ConfigError
from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS

MOMENTS = ("started_at", "ended_at", "first_token_at")
DURATIONS = tuple(name for name in COLUMNS if name.endswith(("_ms", "_s")))
PEOPLE = ("user", "session")  # only their fingerprints are kept
FIELDS = (*COLUMNS, *MOMENTS[1:], "error")  # the last three only lead to other fields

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
# How the words for a request that went wrong begin, in a column's name or in its cells.
FAILURE = r"err(?:or|\b|_)|fail|exception|timed?_?out|abort|cancel|reject|throttl|rate_?limited"

# The best name comes first. A duration's or a time's name may end in a unit.
_OTHER_NAMES = {
    "started_at": "start_time start started start_timestamp start_ts request_start request_time "
    "request_start_time request_timestamp arrival_time timestamp ts datetime time_stamp time_utc "
    "timestamp_utc created_at created time date",
    "ended_at": "end_time end ended finished_at finish_time completed_at end_timestamp end_ts "
    "request_end request_end_time",
    "first_token_at": "completion_start_time",
    "total_ms": "total total_time total_latency total_duration latency duration elapsed "
    "elapsed_time response_time request_duration request_latency e2e e2e_latency e2el "
    "end_to_end_latency end_to_end e2e_time time_taken",
    "ttft_ms": "time_to_first_token first_token first_token_latency",
    "tpot_ms": "time_per_output_token",
    "queue_ms": "queue_time time_in_queue",
    "prefill_ms": "prefill_time",
    "decode_ms": "decode_time",
    "output_tokens": "completion_tokens generated_tokens response_tokens tokens_out out_tokens "
    "output_token_count completion_token_count num_output_tokens tokens_generated eval_count "
    "generation_tokens number_output_tokens output_sequence_length "
    "num_completion_tokens num_generated_tokens",
    "input_tokens": "prompt_tokens context_tokens request_tokens tokens_in in_tokens "
    "input_token_count prompt_token_count num_input_tokens num_prompt_tokens prompt_eval_count "
    "number_input_tokens input_sequence_length",
    "cached_tokens": "cache_read_input_tokens cache_read_tokens cached_input_tokens "
    "cached_prompt_tokens cached_content_token_count",
    "cache_write_tokens": "cache_creation_input_tokens cache_write_input_tokens",
    "request_id": "x_request_id req_id id",
    "model": "model_name model_id",
    "replica": "pod pod_name instance upstream_addr upstream backend",
    "app": "app_name application",
    "user": "user_id user_name end_user user_email",
    "session": "session_id conversation_id",
    "status": "status_code http_status http_status_code http_code response_code response_status",
    "outcome": "success is_success succeeded successful is_successful ok is_ok",
    "stream": "streaming streamed is_stream",
    "finish_reason": "stop_reason",
    "thinking": "reasoning_effort",
    "max_tokens": "max_completion_tokens max_output_tokens",
}
_ONLY_AT_THE_TOP = {"id", "total", "start", "end", "time", "date", "created", "source", "recordid"}
_ONLY_AT_THE_TOP |= {"ok"}
_NEVER_ENTERED = {"messages", "prompt", "arguments", "content", "variables", "tools", "answer"}
_CONTENT = re.compile(
    r"(system|user|assistant)?(prompt|message|content|text|completion|response|answer|question"
    r"|query|input|output|body|argument)s?(text)?"
)
# A request has failed if any column of such a name is set.
_ERROR = re.compile(
    r"(has|had|is|was|request|response|http|api)?"
    r"(err(or(ed)?)?|exception|fail(ed|ure)?|timedout|(?<=s)timeout|throttled|ratelimited|aborted)s?"
    r"(code|status|msg|message|type|str|text|class|kind|name|details?|info|reason|flag|occurred)?"
)
# The endings of names whose cells say how a request went. In the second kind, "no" is a failure.
_STATE = re.compile(r"(status|state|result|level|outcome|verdict|(?<![a-z])(code|http))_*$")
_SUCCESS = re.compile(r"(success|successful|succeeded|(?<![a-z])(ok|completed?|valid))_*$")
_SUMMARY = re.compile(r"mean|median|avg|average|std|p\d\d(?!\d)", re.I)
_FEWEST_STATISTICS = 3  # among the names of a file that is taken for a summary

_MOST_LISTED = 30
_LONGEST_NAME, _LONGEST_VALUE = 80, 40
_MOST_WORDS_SHOWN = 6


class LogError(Exception):
    """The file cannot be read as asked. Skipping rows would not help."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class Column:
    field: str
    name: str  # as it is shown; empty where `--map FIELD=` leaves the field unknown
    unit: str | None = None
    by_flag: bool = False
    by_format: bool = False
    keys: tuple[str, ...] = ()  # the table's columns, unless it is the one called `name`

    @property
    def sources(self) -> tuple[str, ...]:
        return self.keys or (self.name,)

    @property
    def flag(self) -> str:
        return f"--map {shlex.quote(f'{self.field}={self.name}')}"


class Meaning(NamedTuple):
    field: str
    unit: str | None
    depth: int
    rank: int  # in the list of other names; the record's own name has -1


@lru_cache(maxsize=8192)
def name_key(name: str) -> str:
    """The same for OutputTokens, output_tokens and Output Tokens."""
    return "".join(filter(str.isalnum, name)).lower()


_OWN = {name_key(field): field for field in FIELDS}
_STEMS = {
    name_key(name): (field, rank)
    for field, names in _OTHER_NAMES.items()
    for rank, name in enumerate(names.split(), 1)
} | {name_key(field.rpartition("_")[0]): (field, 0) for field in DURATIONS}


@lru_cache(maxsize=8192)
def meaning_of(name: str) -> Meaning | None:
    """A nested name counts by its longest known ending, such as usage.prompt_tokens."""
    parts = name.split(".")
    if not _NEVER_ENTERED.isdisjoint(map(name_key, parts[:-1])):
        return None
    for start in range(len(parts)):
        ending = ".".join(parts[start:])
        key = name_key(ending)
        if start and key in _ONLY_AT_THE_TOP:
            return None
        if field := _OWN.get(key):
            unit = field.rpartition("_")[2] if field in DURATIONS else None
            return Meaning(field, unit, len(parts), -1)
        if _ERROR.fullmatch(key):
            return Meaning("error", None, len(parts), 0)
        stem, unit = (key, None) if key in _STEMS else _without_unit(ending)
        field, rank = _STEMS.get(stem, (None, 0))
        if stem in ("time", "requesttime") and unit:
            return None  # it is as often a duration as a moment
        if field and (unit is None or field in DURATIONS + MOMENTS):
            return Meaning(field, unit, len(parts), rank)
    return None


def unit_in(name: str) -> str | None:
    """In a name that is otherwise unknown, only a word of its own counts: Dauer (ms)."""
    known = meaning_of(name)
    return known.unit if known else _without_unit(name, glued=False)[1]


def _without_unit(name: str, glued: bool = True) -> tuple[str, str | None]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    # A last word "m" could be anything, and latency_min is a minimum.
    if len(words) > 1 and words[-1] in UNIT_WORDS and words[-1] != "m" and name[-4:] != "_min":
        stem = words[:-2] if words[-2] in ("in", "unix", "epoch") else words[:-1]
        return "".join(stem), UNIT_WORDS[words[-1]]
    key = "".join(words)
    return (key[:-2], "ms") if glued and key.endswith("ms") else (key, None)


def names_a_failure(name: str) -> bool:
    is_ours = name in COLUMNS  # failed_attempts are those before the one that answered
    return not is_ours and re.search(rf"(?<![a-z])(?:{FAILURE})", _last_part(name)) is not None


def names_a_state(name: str) -> bool:
    return names_a_success(name) or _STATE.search(_last_part(name)) is not None


def names_a_success(name: str) -> bool:
    return _SUCCESS.search(_last_part(name)) is not None


def _last_part(name: str) -> str:
    """Of a nested name, as words with underscores between them."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name.rpartition(".")[2]).lower()


def could_be_used(name: str, maps: Sequence[Column]) -> bool:
    asked = {name_key(part) for column in maps for part in (column.name, *column.name.split("+"))}
    is_asked = name_key(name) in asked - {""}
    return is_asked or bool(meaning_of(name)) or names_a_failure(name) or names_a_state(name)


def parse_maps(flags: Sequence[str]) -> list[Column]:
    """Each is FIELD=COLUMN or FIELD=COLUMN:UNIT. Raises ConfigError."""
    columns: dict[str, Column] = {}
    for flag in flags:
        field, equals, name = (part.strip() for part in flag.partition("="))
        if not equals:
            raise ConfigError(f"--map {flag}: write FIELD=COLUMN, such as total_ms=latency:s")
        if field not in FIELDS or field == "source":
            close = [name] if name in FIELDS else difflib.get_close_matches(field, FIELDS, 1)
            hint = (
                f"did you mean {close[0]}=...?" if close else "the manual lists a record's fields"
            )
            raise ConfigError(f"--map {flag}: {field!r} is no field that can be mapped; {hint}")
        if field in columns:
            raise ConfigError(f"--map {flag}: {field} is mapped twice")
        before, colon, word = name.rpartition(":")
        unit = UNIT_WORDS.get(word.lower()) if colon and field in DURATIONS + MOMENTS else None
        is_content = _CONTENT.fullmatch(name_key(name.rpartition(".")[2]))
        if is_content and field in SCHEMA and SCHEMA[field].to_python() is str:
            raise ConfigError(f"--map {flag}: prompts and answers are never stored")
        columns[field] = Column(field, before if unit else name, unit, by_flag=True)
    return list(columns.values())


def choose_columns(
    names: Sequence[str], maps: Sequence[Column], known: Iterable[Column], by_name: set[str] | None
) -> dict[str, Column]:
    """By field. A flag comes first, then what the format has made `known`, then the names.

    With `by_name`, only those fields go by their names, and only if they are not nested.
    """
    mapped = {column.field for column in maps}
    chosen = {column.field: _resolve(column, names) for column in maps if column.name}
    taken = {name for column in chosen.values() for name in column.sources}
    chosen |= {column.field: column for column in known if column.field not in mapped}
    candidates: dict[str, list[tuple[Meaning, str]]] = defaultdict(list)
    errors = [chosen["error"]] if "error" in chosen else []
    for name in names:
        meaning = None if name in taken else meaning_of(name)
        if meaning and (by_name is None or (meaning.field in by_name and meaning.depth == 1)):
            candidates[meaning.field].append((meaning, name))
            if meaning.field in ("error", "error_reason", "error_status"):
                errors.append(Column("error", name))
    for field in candidates.keys() - chosen.keys() - mapped - {"error"}:
        chosen[field] = _best(field, candidates[field])
    if errors and "error" not in mapped:
        keys = tuple(key for column in errors for key in column.sources)
        chosen["error"] = Column("error", listed(column.name for column in errors), keys=keys)
    return {field: chosen[field] for field in FIELDS if field in chosen}


def require(fields: Iterable[str], names: Sequence[str], needs_tokens: bool) -> None:
    """Asks at once for all that a diagnosis can't do without."""
    found, missing = set(fields), {}
    if needs_tokens and "output_tokens" not in found:
        missing["the output tokens"] = "--map output_tokens=COLUMN"
    if "total_ms" not in found and not {"started_at", "ended_at"} <= found:
        missing["the total time"] = "--map total_ms=COLUMN:ms (or :s, for seconds)"
    if missing:
        cause = f"no column is known to hold {' or '.join(missing)}"
        advice = f"pass {' '.join(missing.values())}"
        if sum(bool(_SUMMARY.search(name)) for name in names) >= _FEWEST_STATISTICS:
            advice = f"this looks like a summary. If its rows are single requests, {advice}"
        raise LogError(f"{cause}; {advice}. The columns are {listed(names)}")


def _resolve(column: Column, names: Sequence[str]) -> Column:
    def find(asked: str) -> str:
        alike = [name for name in names if name_key(name) == name_key(asked)]
        return asked if asked in names else alike[0] if len(alike) == 1 else ""

    keys = [find(column.name)]
    if not keys[0] and column.field in MOMENTS:
        keys = [find(part) for part in column.name.split("+", 1)]  # a day, and a time of day
    if not all(keys):
        raise LogError(
            f"--map {column.field}: there is no column {column.name!r}"
            + (", or its unit is not ns, us, ms, s or min" if ":" in column.name else "")
            + f". The columns are {listed(names)}"
        )
    unit = column.unit or unit_in(keys[0])
    return Column(column.field, " + ".join(keys), unit, by_flag=True, keys=tuple(keys))


def _best(field: str, found: list[tuple[Meaning, str]]) -> Column:
    (best, name), *others = sorted(found, key=lambda p: (p[0].rank >= 0, p[0].depth, p[0].rank))
    by_key = {name_key(other): other for _, other in others}
    if name_key(name) == "time" and "date" in by_key:
        return Column(field, f"{by_key['date']} + {name}", keys=(by_key["date"], name))
    if field in DURATIONS or field.endswith("_tokens"):
        for other, rival in others:
            if other.depth == best.depth and (best.rank >= 0 or other.rank == best.rank):
                cause = f"both {name!r} and {rival!r} could be {field}"
                raise LogError(f"{cause}; choose with --map {field}=COLUMN")
    return Column(field, name, best.unit)


def listed(names: Iterable[str]) -> str:
    """A long name may be a prompt that was taken for a header, so it is never quoted."""
    names = [name if _is_short(name, _LONGEST_NAME) else "..." for name in names]
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def shown(value: object) -> str:
    """A long value may be a prompt that slipped into the wrong column, so it is never quoted."""
    text = str(value)
    if not _is_short(text, _LONGEST_VALUE):
        return f"a text of {len(text):,} characters"
    return repr(text) if isinstance(value, str) else text


def _is_short(text: str, longest: int) -> bool:
    return len(text) <= longest and len(text.split()) <= _MOST_WORDS_SHOWN
