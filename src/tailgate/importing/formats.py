"""The files that benchmark tools and proxies write, each as one declaration.

A tool's names can't be taken at face value. LiteLLM's `response_time` is the first token's, and
vLLM's `queue_times` are the client's. So a format's measures come only from its declaration,
which was checked against the tool's source.

Declarations point into a row with paths. In `a.b | c`, `a.b` is tried first. A path ignores case
and underscores, and enters JSON that is kept as text. `^` is the run or trace around the row, and
`^list` the name of the list that the row is in. A step with `*` sums the keys that it matches,
and the steps of `_FUNCTIONS` compute something.
"""

import heapq
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate, chain, islice
from typing import Any
from urllib.parse import urlsplit

from tailgate.importing.columns import (
    DURATIONS,
    MOMENTS,
    UNIT_WORDS,
    Column,
    LogError,
    listed,
    meaning_of,
    name_key,
)
from tailgate.importing.spans import holds_spans, operation_of
from tailgate.importing.tables import Remarks, Row, Wanted, flattened, plain_value

Json = dict[str, Any]

# What a file of a known format may also say in columns of its own, such as a fork's `has_error`.
ADDED_BY_NAME = {"model", "replica", "app", "pool", "run", "status", "outcome", "error"}
ADDED_BY_NAME |= {"input_tokens", "output_tokens"}

_KEY = "\0{}"  # of the table's column for a declared field
_WRAPPERS = ("records", "requests", "data", "results", "rows", "items", "entries", "logs")
_MEASURES = {"total_ms", "ttft_ms", "input_tokens", "output_tokens", "started_at", "ended_at"}
_DEEPEST_LIST = 4
_ABSENT: Any = object()
_MALFORMED = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)

# Seconds since a machine booted would date a request in 1970, which marks times that are made up.
_FIRST_UNIX_TIME = 10**9
_DAY_OF_BOOT = 1_262_304_000  # 2010-01-01
_GAPS_KEPT = 8  # as the gateway keeps
_SAME_INSTANT_S = 1e-4

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "first": lambda items: items[0],
    "host": lambda url: urlsplit(url).netloc.rpartition("@")[2],  # the rest may hold a key
    "operation": operation_of,
    "cancelled": lambda _: "cancelled",  # no function is reached from a false value
}
_TEXT_CHUNK = re.compile(r'"(?:content|text|reasoning|reasoning_content|text_output)": ?"[^"]')
_ERROR_CHUNK = re.compile(r'"error": ?[{"]|"object": ?"error"')


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    marks: str  # paths that a file's first object has all of; `|` separates other such sets
    fields: dict[str, str] = field(default_factory=dict)  # the path of each
    unit: str = "s"  # of its durations
    unit_at: str = ""  # where a file may name another
    runs: str = ""  # the path from an object of the file to its runs, if it isn't one itself
    rows: str = ""  # paths from a run to its lists of requests, or "[]" for arrays side by side
    run_name: str | None = None  # words, each left out if its {path} has no value
    requests_at: str = ""  # where a run counts its requests, of which it may list only a sample
    amend: Callable[[Json], Json] | None = None  # gives a row what no path can
    left_out: tuple[str, str, str] | None = None  # a path, a pattern of its values, and a noun
    summary_marks: str = ""  # of the tool's other files, which hold no requests
    to_save_requests: str = ""


def _from_token_gaps(row: Json) -> Json:
    """vLLM's and SGLang's benchmarks keep the gaps between a request's tokens."""
    ttft, gaps, run = row.get("ttfts") or 0, row.get("itls") or [], row["^"]
    if gaps and abs(gaps[0] - ttft) < _SAME_INSTANT_S:
        gaps = gaps[1:]  # until August 2024 the first token was listed as a gap too
    # A server that gives no reason for a failure leaves its error empty.
    added: Json = {"no tokens": not (ttft or row.get("output_lens"))}
    if "itls" in row:  # people drop them to save space, and the TTFT alone is no total
        added["ttfts + itls"] = ttft + sum(gaps)
    if gaps:
        timed = zip(gaps, accumulate(gaps, initial=ttft), strict=False)
        longest = heapq.nlargest(_GAPS_KEPT, timed)
        added["gaps"] = {
            "chunks": len(gaps) + 1,
            "median": statistics.median(gaps),
            "max": max(gaps),
            "longest": [[round(at * 1000, 3), round(gap * 1000, 3)] for gap, at in longest],
        }
    with suppress(*_MALFORMED):  # the starts count from the machine's boot; the date is the end's
        ended = datetime.strptime(run["date"], "%Y%m%d-%H%M%S")  # noqa: DTZ007
        before_end = run["duration"] - (row["start_times"] - run["start_times"][0])
        added["date + start_times"] = (ended - timedelta(seconds=before_end)).isoformat()
    return added


def _from_raw_responses(row: Json) -> Json:
    """GenAI-Perf keeps each response as it came, and counts the tokens only in its summary."""
    # Its first releases kept each chunk's bare text.
    outputs = (o if isinstance(o, dict) else {"text": o} for o in row.get("response_outputs") or ())
    texts = [output.get("response") or json.dumps(output) for output in outputs]
    times = [ns / 1e9 for ns in row["response_timestamps"]]
    chunks = [len(_TEXT_CHUNK.findall(text)) for text in texts]
    with_text = [at for at, count in zip(times, chunks, strict=False) if count] or times
    whole = "".join(texts)
    usage = dict(re.findall(r'"(prompt_tokens|completion_tokens)": ?(\d+)', whole))
    return {
        "timestamp": row["timestamp"] / 1e9,
        "responses": {"first": min(with_text, default=None), "last": max(with_text, default=None)},
        "usage": usage,
        "count of chunks": sum(chunks) if len(times) > 1 else None,
        "error": not times or bool(_ERROR_CHUNK.search(whole)),
    }


_VLLM_BENCH = Format(
    name="vllm bench serve",
    marks="ttfts input_lens | completed total_input_tokens request_throughput",
    rows="[]",
    run_name="{^.label|^.tag} {^.date} rate-{^.request_rate} concurrency-{^.max_concurrency}",
    amend=_from_token_gaps,
    fields={
        "started_at": "date + start_times | start_times",
        "model": "^.model_id | ^.server_info.served_model_name | ^.server_info.model_path",
        "input_tokens": "input_lens",
        "output_tokens": "output_lens",
        "ttft_ms": "ttfts",
        "total_ms": "latencies | ttfts + itls",
        "chunks": "gaps.chunks",
        "median_gap_ms": "gaps.median",
        "max_gap_ms": "gaps.max",
        "gaps": "gaps.longest",
        "cached_tokens": "cached_tokens",
        "error": "no tokens",
    },
    to_save_requests="run it with --save-result --save-detailed",
)
_LANGFUSE = Format(
    name="Langfuse",
    marks="type start_time trace_id level | start_time trace_id usage_details "
    "| start_time trace_id completion_start_time prompt_name",
    left_out=("type", "(?!generation$|none$)", "observation{s} other than generations"),
    fields={
        "request_id": "id",
        "trace_id": "trace_id | ^.id | ^.trace.id",
        # Its latencies are seconds in one export and milliseconds in another. Its times are not.
        "started_at": "start_time",
        "first_token_at": "completion_start_time",
        "ended_at": "end_time",
        "model": "provided_model_name | model",
        "app": "trace_name | ^.name | ^.trace.name",
        "user": "user_id | ^.user_id | ^.trace.user_id",
        "session": "session_id | ^.session_id | ^.trace.session_id",
        "outcome": "level",
        # It counts each token under one key, so that `input` leaves out the cached ones.
        "input_tokens": "usage_details.*input* | usage_details.prompt_tokens | input_usage "
        "| usage.input | prompt_tokens",
        "output_tokens": "usage_details.*output* | usage_details.completion_tokens | output_usage "
        "| usage.output | completion_tokens",
        "cache_write_tokens": "usage_details.input_cache_creation "
        "| usage_details.cache_creation_input_tokens",
        "max_tokens": "model_parameters.max_tokens | model_parameters.max_completion_tokens",
        "cached_tokens": "usage_details.input_cached* | usage_details.input_cache_read* "
        "| usage_details.cache_read_input*",
        "reasoning_tokens": "usage_details.output_reasoning*",
    },
    summary_marks="html_path timestamp | bookmarked timestamp tags",
    to_save_requests="export the observations, not the traces",
)
FORMATS = (
    replace(
        _VLLM_BENCH,
        name="SGLang's bench_serving",
        marks="total_output_tokens_retokenized",
        to_save_requests="run it with --output-details",
    ),
    _VLLM_BENCH,
    Format(
        name="GuideLLM",
        marks="benchmarks.first.requests",
        runs="benchmarks",
        rows="requests.successful requests.errored requests.incomplete",
        run_name="{^.config.strategy.type|^.scheduler.strategy.type|^.args.strategy.type} "
        "{^.config.strategy.streams|^.scheduler.strategy.streams|^.args.strategy.streams} "
        "{^.config.strategy.rate|^.scheduler.strategy.rate|^.args.strategy.rate}",
        requests_at="metrics.request_totals.total | request_totals.total",
        unit="ms",
        fields={
            "request_id": "request_id",
            "started_at": "request_start_time | start_time",
            "ended_at": "request_end_time | end_time",
            "ttft_ms": "time_to_first_token_ms",
            "model": "^.config.backend.model | ^.benchmarker.backend.model "
            "| ^.worker.backend_model",
            "input_tokens": "prompt_tokens",
            "cached_tokens": "cached_tokens",
            "output_tokens": "output_tokens",
            "outcome": "^list",
            "error": "info.error",
        },
        summary_marks="run_id run_index profile | run_id successful_requests_per_second_mean",
        to_save_requests="import its JSON report, benchmarks.json",
    ),
    Format(
        name="GuideLLM 0.1",
        marks="benchmarks.first.benchmarks",
        runs="benchmarks.benchmarks",
        rows="results errors",
        run_name="{^.mode} {^.rate}",
        fields={
            "started_at": "start_time",
            "ended_at": "end_time",
            "ttft_ms": "first_token_time",  # a duration here, and a time in later releases
            "input_tokens": "prompt_token_count",
            "output_tokens": "output_token_count",
            "error": "message",
        },
    ),
    Format(
        name="AIPerf",
        marks="metadata.request_start_ns metrics",
        left_out=("metadata.benchmark_phase", "warmup", "warm-up request{s}"),
        unit="ms",
        fields={
            "request_id": "metadata.x_request_id",
            "started_at": "metadata.request_start_ns",
            "total_ms": "metrics.request_latency",
            "ttft_ms": "metrics.time_to_first_token | metrics.ttft",
            "input_tokens": "metrics.input_sequence_length | metrics.error_isl",
            "output_tokens": "metrics.output_sequence_length | metrics.output_token_count",
            "error": "error.code | error.type | error",
            "outcome": "metadata.was_cancelled.cancelled",
            "cached_tokens": "metrics.usage_prompt_cache_read_tokens",
        },
        summary_marks="aiperf_version | metric avg p99 | request_latency.avg request_count",
        to_save_requests="import AIPerf's profile_export.jsonl or GenAI-Perf's profile_export.json",
    ),
    Format(
        name="GenAI-Perf",
        marks="experiments.first.requests",
        runs="experiments",
        rows="requests",
        run_name="{^.experiment.mode} {^.experiment.value}",
        amend=_from_raw_responses,
        fields={
            "started_at": "timestamp",
            "first_token_at": "responses.first",
            "ended_at": "responses.last",
            "model": "request_inputs.payload.model",
            "input_tokens": "usage.prompt_tokens",
            "output_tokens": "usage.completion_tokens | count of chunks",
        },
        summary_marks="request_latency.avg request_throughput",
        to_save_requests="import profile_export.json, which lies beside it",
    ),
    Format(
        name="inference-perf",
        marks="start_time end_time info error | start_time end_time info.output_token_times "
        "| start_time end_time computed_metrics",
        fields={
            "started_at": "start_time",
            "first_token_at": "info.response_metrics.output_token_times.first "
            "| info.response_info.output_token_times.first | info.output_token_times.first",
            "ended_at": "end_time",
            "ttft_ms": "computed_metrics.time_to_first_token",
            "model": "request.model",
            "input_tokens": "info.input_tokens | info.request_metrics.text.input_tokens "
            "| computed_metrics.input_tokens",
            "output_tokens": "info.response_metrics.output_tokens "
            "| info.response_info.output_tokens | info.output_tokens "
            "| computed_metrics.output_tokens",
            "cached_tokens": "info.response_metrics.server_usage.prompt_tokens_details."
            "cached_tokens",
            "error": "error.error_type",
        },
        summary_marks="load_summary successes failures",
        to_save_requests="set report.request_lifecycle.per_request: true, and import "
        "per_request_lifecycle_metrics.json",
    ),
    Format(
        name="llmperf",
        marks="end_to_end_latency_s number_output_tokens",
        fields={
            "input_tokens": "number_input_tokens",
            "output_tokens": "number_output_tokens",
            "ttft_ms": "ttft_s",
            "total_ms": "end_to_end_latency_s",
        },
        summary_marks="results_end_to_end_latency_s_mean",
        to_save_requests="import the file beside it that ends in individual_responses.json",
    ),
    Format(
        name="genai-bench",
        marks="aggregated_metrics.num_concurrency | individual_request_metrics",
        rows="individual_request_metrics",
        run_name="{^.aggregated_metrics.scenario} "
        "concurrency-{^.aggregated_metrics.num_concurrency}",
        unit_at="^._time_unit",
        fields={
            "input_tokens": "num_input_tokens",
            "output_tokens": "num_output_tokens",
            "reasoning_tokens": "num_reasoning_tokens",
            "ttft_ms": "ttft",
            "total_ms": "e2e_latency",
        },
        summary_marks="benchmark_version traffic_scenario",
        to_save_requests="import one of the experiment's files that has individual_request_metrics",
    ),
    Format(
        name="LMBench",
        marks="ttft generation_time generation_tokens launch_time finish_time",
        fields={
            "started_at": "launch_time",
            "ended_at": "finish_time",  # its generation_time begins at the first token
            "ttft_ms": "ttft",
            "session": "user_id",
            "input_tokens": "prompt_tokens",
            "output_tokens": "generation_tokens",
        },
    ),
    _LANGFUSE,
    replace(
        _LANGFUSE,
        marks="observations.first.start_time observations.first.type",
        rows="observations",
    ),
    Format(
        name="LiteLLM",  # its logging payloads and its spend logs
        marks="call_type start_time end_time prompt_tokens "
        "| api_base start_time end_time completion_start_time",
        left_out=("cache_hit", "true|t$", "answer{s} from LiteLLM's own cache"),
        fields={
            "request_id": "request_id | id",
            "trace_id": "trace_id",
            "started_at": "start_time",
            "first_token_at": "completion_start_time",  # the end, unless it was streamed
            "ended_at": "end_time",
            "pool": "model_group",
            "replica": "api_base.host",
            "model": "model",
            "operation": "call_type.operation",
            "app": "metadata.user_api_key_alias | metadata.user_api_key_team_alias",
            "user": "end_user",
            "max_tokens": "model_parameters.max_tokens | model_parameters.max_completion_tokens",
            "finish_reason": "response.choices.first.finish_reason",
            "status": "status | metadata.status",
            "error": "error_information.error_code | metadata.error_information.error_code",
            "input_tokens": "prompt_tokens",
            "output_tokens": "completion_tokens",
            "cached_tokens": "metadata.usage_object.prompt_tokens_details.cached_tokens "
            "| metadata.additional_usage_values.prompt_tokens_details.cached_tokens "
            "| response.usage.prompt_tokens_details.cached_tokens",
            "reasoning_tokens": "metadata.usage_object.completion_tokens_details.reasoning_tokens",
            "cost": "response_cost | spend",
        },
    ),
)


class Reading:
    """Turns a file's objects into one row for each request, with the declared fields added."""

    def __init__(self, form: Format, remarks: Remarks, run: str | None) -> None:
        self.format = form
        self.runs: list[str] = []
        self._remarks, self._run = remarks, run
        self._unit = form.unit
        self._paths: dict[str, dict[str, None]] = defaultdict(dict)  # that gave each field a value

    def rows(self, objects: Iterator[Row]) -> Iterator[Row]:
        """Raises LogError if the file holds only summaries."""
        form, count = self.format, 0
        for line, found in objects:
            for run in _objects_at(found, form.runs):
                before = count
                for count, row in enumerate(_requests_of(run, form.rows), before + 1):
                    if form.rows:
                        self._remarks.place = "request"
                    if form.name:
                        _nest(row)
                    if count == before + 1:
                        self._begin_run(row)
                    if self._is_kept(row) and self._complete(row, count if form.rows else line):
                        yield count if form.rows else line, row
                self._end_run(run, count - before)
        if not count:
            raise _only_summaries(form)

    def columns(self) -> list[Column]:
        """Those of the declared fields that the rows had."""
        return [
            Column(
                name,
                " or ".join(path.replace("^.", "").replace("^list", "its list") for path in paths),
                self._unit if name in DURATIONS else None,
                by_format=True,
                keys=(_KEY.format(name),),
            )
            for name, paths in self._paths.items()
        ]

    def _begin_run(self, row: Json) -> None:
        if self.format.unit_at:
            self._unit = UNIT_WORDS.get(str(_find(row, self.format.unit_at)[1]), self.format.unit)
        if self.format.run_name is None:
            return
        # The name of a run can't depend on later ones, which a tool may append to the file.
        number = len(self.runs) + 1
        if self._run:
            self.runs.append(f"{self._run}-{number}" if self.runs else self._run)
            return
        words = [str(number)]
        for label, path in re.findall(r"([\w-]*)\{(.*?)\}", self.format.run_name):
            if (value := _find(row, path)[1]) is not None:
                words.append(label + (f"{value:.4g}" if type(value) is float else str(value)))
        self.runs.append(re.sub(r"[^\w.]+", "-", "-".join(words)).strip("-"))

    def _end_run(self, run: Json, listed: int) -> None:
        made = _find(run, self.format.requests_at)[1] if self.format.requests_at else None
        if not listed and self.format.run_name is not None:
            self._remarks.left_out["run{s} saved without requests"] += 1
        elif isinstance(made, int) and made > listed:
            self._remarks.note(
                f"Run {self.runs[-1]} lists only a sample, {listed:,} of its {made:,} requests, so "
                "its rates and its share of failures are not the run's."
            )

    def _is_kept(self, row: Json) -> bool:
        if self.format.left_out is None:
            return True
        path, pattern, noun = self.format.left_out
        matches = bool(re.match(pattern, name_key(str(_find(row, path)[1]))))
        self._remarks.left_out[noun] += matches
        return not matches

    def _complete(self, row: Json, place: int) -> bool:
        try:
            row |= self.format.amend(row) if self.format.amend else {}
        except _MALFORMED:
            self._remarks.bad(place, f"this is not as {self.format.name} writes a request")
            return False
        declared = {}
        for name, paths in self.format.fields.items():
            path, value = _find(row, paths)
            if value is None:
                continue
            if name in MOMENTS and type(value) in (int, float) and 0 <= value < _FIRST_UNIX_TIME:
                value += _DAY_OF_BOOT
                self._remarks.note(
                    "The file's clock has no date, so it was taken to start on 2010-01-01. The "
                    "times between requests are true."
                )
            self._paths[name][path] = None
            declared[_KEY.format(name)] = value
        if self.runs:
            self._paths["run"]["--set run" if self._run else "its settings"] = None
            declared[_KEY.format("run")] = self.runs[-1]
        row.pop("^", None)
        row |= declared
        return True


def is_declared(name: str) -> bool:
    return name.startswith(_KEY.format(""))


def unwrapped(rows: Iterator[Row], remarks: Remarks) -> tuple[list[Json], Iterator[Row]]:
    """The first two objects, and all of them, out of a wrapper such as an API's {"data": [...]}."""
    head = list(islice(rows, 2))
    first = head[0][1] if head else {}
    keys = [key for key in _WRAPPERS if isinstance(first.get(key), list)]
    if isinstance(first.get("spans"), list) and not holds_spans(first):
        keys += ["spans"] * any(isinstance(s, dict) and holds_spans(s) for s in first["spans"][:1])
    # Among several objects, one that has measures of its own is a request and no page of them.
    if not keys or (len(head) > 1 and _measures_in(first)) or _known_format(first):
        return [row for _, row in head], chain(head, rows)

    def inner() -> Iterator[Row]:
        remarks.place = "record"
        items = (_as_list(page.get(keys[0])) for _, page in chain(head, rows))
        for number, item in enumerate(chain.from_iterable(items), 1):
            if isinstance(item, dict):
                yield number, item
            else:
                remarks.bad(number, "this is not a JSON object")

    rest = inner()
    start = list(islice(rest, 2))
    return [row for _, row in start], chain(start, rest)


def format_of(head: Sequence[Json], wanted: Wanted) -> Format | None:
    """From a file's first objects. None if each is simply a request. Raises LogError."""
    if not head:
        return None
    if known := next(filter(None, map(_known_format, head)), None):
        return known
    for form in FORMATS:
        if form.summary_marks and _has_marks(head[0], form.summary_marks):
            raise _only_summaries(form)
    return _unknown_layout(head[0], wanted, is_alone=len(head) == 1)


def _known_format(first: Json) -> Format | None:
    return next((form for form in FORMATS if _has_marks(first, form.marks)), None)


def _has_marks(first: Json, marks: str) -> bool:
    sets = (paths.split() for paths in marks.split("|"))
    return any(all(_follow(first, path) is not _ABSENT for path in paths) for paths in sets)


def _only_summaries(form: Format) -> LogError:
    advice = f"; {form.to_save_requests}" if form.to_save_requests else ""
    return LogError(f"is from {form.name or 'a tool'}, but lists no single requests{advice}")


def _unknown_layout(first: Json, wanted: Wanted, is_alone: bool) -> Format | None:
    """Some other program's arrays side by side or nested rows, whose columns go by their names."""
    run_name = None if is_alone else ""
    arrays = [key for key, value in first.items() if wanted(key) and _is_numbers(value)]
    if len(arrays) >= 2 and len({len(first[key]) for key in arrays}) == 1:
        return Format(name="", marks="", rows="[]", run_name=run_name)
    # A summary may stand beside the requests, but a request may also list its own attempts.
    enough = max(2, _measures_in(first) + (not is_alone))
    found = [(lists, row) for lists, row in _lists_in(first) if _measures_in(row) >= enough]
    if len(found) > 1:
        names = listed(".".join(lists) for lists, _ in found)
        raise LogError(f"has several lists of requests: {names}. Save one alone, as with jq")
    if not found:
        return None
    (*outer, rows), row = found[0]
    if (known := _known_format(row)) and not known.rows:  # a tool's rows, in a script's wrapping
        return replace(known, runs=".".join(outer), rows=rows)
    return Format(
        name="", marks="", runs=".".join(outer), rows=rows, run_name="" if outer else run_name
    )


def _lists_in(holder: Json, path: str = "", depth: int = 1) -> Iterator[tuple[list[str], Json]]:
    """Each list of objects, as the paths of the lists that lead to it, and its first object."""
    for key, value in holder.items() if depth <= _DEEPEST_LIST else ():
        if isinstance(value, dict):
            yield from _lists_in(value, f"{path}{key}.", depth + 1)
        elif (
            isinstance(value, list) and value and isinstance(value[0], dict) and key.isidentifier()
        ):
            inner = [*_lists_in(value[0], depth=depth + 1)]
            deeper = [found for found in inner if _measures_in(found[1]) >= _measures_in(value[0])]
            yield from (([path + key, *lists], row) for lists, row in deeper)
            if not deeper:
                yield [path + key], value[0]


def _measures_in(row: Json) -> int:
    meanings = map(meaning_of, flattened(row, lambda _: False))
    return len({meaning.field for meaning in meanings if meaning} & _MEASURES)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and any(type(item) in (int, float) for item in value)


def _requests_of(run: Json, rows: str) -> Iterator[Json]:
    if not rows:
        yield run
    elif rows == "[]":
        arrays = {key: value for key, value in run.items() if isinstance(value, list)}
        lengths = [len(array) for array in arrays.values() if _is_numbers(array)]
        length = statistics.mode(lengths or [0])
        for key in ("ttfts", "itls", "input_lens", "output_lens", "errors"):
            if len(arrays.get(key, range(length))) != length:
                raise LogError(f"{key} has {len(arrays[key]):,} values, and others have {length:,}")
        arrays = {key: array for key, array in arrays.items() if len(array) == length}
        # A summary has arrays too, such as its percentiles, but none that measures a request.
        if "ttfts" in arrays or "total_input_tokens" not in run:
            for values in zip(*arrays.values(), strict=True):
                yield dict(zip(arrays, values, strict=True)) | {"^": run}
    else:
        for path in rows.split():
            around = {"^": run, "^list": path.rpartition(".")[2]}
            yield from (row | around for row in _objects_at(run, path))


def _nest(row: Json) -> None:
    """Lets paths find what a table has in columns such as `metadata.status`."""
    for name in [name for name, value in row.items() if "." in name and value not in ("", None)]:
        *steps, last = name.split(".")
        holder = row
        with suppress(*_MALFORMED):  # a step may have a value of its own
            for step in steps:
                holder[step] = holder.get(step) or {}
                holder = holder[step]
            holder[last] = row[name]


def _objects_at(holder: Json, path: str) -> list[Json]:
    """Goes through every item of each list on the way."""
    found = [holder]
    for step in filter(None, path.split(".")):
        values = (_follow(one, step) for one in found)
        found = [item for value in values for item in _as_list(value) if isinstance(item, dict)]
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _find(row: Json, paths: str) -> tuple[str, Any]:
    """The first of the paths that has a value, and that value."""
    for path in map(str.strip, paths.split("|")):
        value = _follow(row, path)
        if value is not _ABSENT and value is not None and value != "":
            return path, plain_value(value)
    return "", None


def _follow(value: Any, path: str) -> Any:
    for step in path.split("."):
        if isinstance(value, dict):
            value = _step(value, step)
        elif step in _FUNCTIONS and value and value is not _ABSENT:
            try:
                value = _FUNCTIONS[step](value)
            except _MALFORMED:
                return _ABSENT
        else:
            return _ABSENT
        if isinstance(value, str) and value.startswith(("{", "[", '"')):
            value = _decoded(value)
    return value


def _step(holder: Json, step: str) -> Any:
    if step in holder:
        return holder[step]
    if "*" in step:
        counts = [count for key, count in holder.items() if fnmatchcase(key, step)]
        with suppress(*_MALFORMED):
            return sum(int(float(count)) for count in counts) if counts else _ABSENT
    key = None if "^" in step else _by_name_key(tuple(holder)).get(name_key(step))
    return _ABSENT if key is None else holder[key]


@lru_cache(maxsize=256)
def _by_name_key(keys: tuple[str, ...]) -> dict[str, str]:
    return {name_key(key): key for key in keys}


@lru_cache(maxsize=4)  # a row's paths enter the same text again and again
def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
