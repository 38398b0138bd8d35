"""A load test from start to end, and the stored records that a replay is made from.

`tailgate.load` knows neither stores nor terminals. Here it is joined to both.
"""

import asyncio
import secrets
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import polars as pl
import uvloop

from tailgate.config import ConfigError
from tailgate.diagnosis.results import HAS_REAL_TIME, is_made_up
from tailgate.frame import SYNTHETIC
from tailgate.importing.importer import Hints, read_log
from tailgate.load.experiments import Bench, Experiment
from tailgate.load.results import Result, caveats, record_of, summarise
from tailgate.load.sender import Limits, LoadRun, prepared_for_load
from tailgate.load.target import LoadError, Target, Trial, try_target, with_admin_token
from tailgate.load.workloads import (
    NEEDED_COLUMNS,
    Bounds,
    Scale,
    Shape,
    Workload,
    can_be_replayed,
    figures_of,
    workload_from_records,
)
from tailgate.record import format_time
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore, merged_frames
from tailgate.store.schema import from_row
from tailgate.views.load import ProgressBar
from tailgate.wire.json_values import Json

_REDRAW_S = 0.5
_SLOW_TRIAL_S = 10.0
_SALT_BYTES = 5
_SHORT_ANSWERS = 0.8  # below this share of the tokens asked for, answers get a warning
_COUNTED_AS_REAL = (
    "Without its admin token, the gateway counts this run as real traffic, also in its SLOs. "
    "Name the variable that holds the token with --admin-token-env."
)

_EXPORTS = (".parquet", ".csv", ".jsonl", ".ndjson", ".json", ".gz")
# An earlier replay is in the same store and isn't production's traffic, nor are made-up arrivals.
_PREFERRED = (~SYNTHETIC & HAS_REAL_TIME, ~SYNTHETIC)
_LONGEST_PERIOD_S = 1e9  # it keeps a period's end within the years that a datetime can hold

_Read = Callable[[Selection, tuple[str, ...]], pl.DataFrame]


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user chose, whichever the experiment."""

    label: str | None
    api_is_a_guess: bool
    ignore_eos: bool | None
    timeout_s: float
    in_flight: int
    hit_rate: float | None
    chain_steps: int
    settings_token: str | None = field(default=None, repr=False)  # sent only to a gateway


class LoadTest:
    """An experiment against a target, from the trial request to the document of results."""

    def __init__(self, experiment: Experiment, target: Target, choices: Choices) -> None:
        self._experiment = experiment
        self._choices = choices
        self._trial = Trial(target)
        self._salt = secrets.token_hex(_SALT_BYTES)
        self._label = f"{experiment.name}-{self._salt}" if choices.label is None else choices.label
        self._started_at = datetime.now(UTC)
        self._run = self._new_run(target)  # refuses a bad URL, key or label
        self._finished = False

    def plan(self) -> Json:
        target = self._trial.target
        return {
            "test": self._experiment.name,
            "description": self._experiment.description,
            "run": self._label,
            "url": target.shown_url,
            "model": target.model,
            "api": target.api,
            "planned": self._experiment.volume(),
        }

    def run(self) -> Json:
        """Returns whatever was measured, also after Ctrl-C or SIGTERM. Raises LoadError."""
        with prepared_for_load(), ProgressBar(len(self._experiment.requests)) as bar:
            uvloop.run(self._until_signalled(bar))
        return self._document()

    async def _until_signalled(self, bar: ProgressBar) -> None:
        sending = asyncio.create_task(self._send(lambda ended: bar.count(ended.error is not None)))
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError, RuntimeError):  # only the main thread may handle signals
                asyncio.get_running_loop().add_signal_handler(number, sending.cancel)
        while not sending.done():
            bar.draw(sent=len(self._run.results))
            await asyncio.wait([sending], timeout=_REDRAW_S)
        if not sending.cancelled():
            sending.result()

    async def _send(self, on_result: Callable[[Result], None]) -> None:
        experiment, choices = self._experiment, self._choices
        reminder = asyncio.get_running_loop().call_later(
            _SLOW_TRIAL_S,
            _note,
            f"The trial request has had no answer for {_SLOW_TRIAL_S:g} s. "
            "Waiting until --timeout; Ctrl-C stops.",
        )
        target, counts_as_real = await with_admin_token(self._trial.target, choices.settings_token)
        if counts_as_real:
            _note(f"Note: {_COUNTED_AS_REAL}")  # now, while the user can still stop
        self._trial = trial = await try_target(
            target,
            lambda target: msgspec.json.encode(experiment.trial.body(target, self._salt)),
            run=f"{self._label}-trial",
            timeout_s=choices.timeout_s,
            api_is_a_guess=choices.api_is_a_guess,
            ignore_eos=choices.ignore_eos,
        )
        reminder.cancel()
        self._run = self._new_run(trial.target, on_result)
        try:
            await experiment.run(Bench(self._run, trial.target, self._salt, trial.took_s))
        except* LoadError as group:
            raise group.exceptions[0] from None
        self._finished = True

    def _document(self) -> Json:
        experiment, choices, results = self._experiment, self._choices, self._run.results
        hits = experiment.hits(results)
        hit_rate = experiment.usual_hit_rate if choices.hit_rate is None else choices.hit_rate
        summary = summarise(results, hits, hit_rate, choices.chain_steps)
        findings, own_warnings = experiment.findings(results, hits)
        warnings = [
            self._cut_short(),
            self._run.fell_behind(),
            *self._trial.warnings,
            *own_warnings,
            self._short_answers(),
            *caveats(summary),
        ]
        labels = {"run": self._label, "salt": self._salt, "model": self._trial.target.model}
        return {
            **self.plan(),
            "started_at": format_time(self._started_at),
            "interrupted": not self._finished,
            **findings,
            **summary,
            "warnings": list(filter(None, warnings)),
            "records": [record_of(result, hits, **labels) for result in results],
        }

    def _new_run(
        self, target: Target, on_result: Callable[[Result], None] | None = None
    ) -> LoadRun:
        limits = Limits(
            requests=len(self._experiment.requests),
            duration_s=self._experiment.duration_s,
            request_timeout_s=self._choices.timeout_s,
            in_flight=self._choices.in_flight,
        )
        return LoadRun(target, run=self._label, limits=limits, on_result=on_result)

    def _cut_short(self) -> str | None:
        sent = f"after {len(self._run.results):,} of {len(self._experiment.requests):,} requests"
        if not self._finished:
            return f"Interrupted {sent}. Those still open count as unfinished, not as failed."
        return f"The run reached its time limit {sent}." if self._run.stopped_by else None

    def _short_answers(self) -> str | None:
        made_up = [r for r in self._experiment.requests if isinstance(r, Shape)]
        pairs = [
            (result.output_tokens, request.output_tokens)
            for result, request in zip(self._run.results, made_up, strict=False)
            if result.output_tokens is not None and not result.error
        ]
        written, asked = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        if written >= _SHORT_ANSWERS * asked:
            return None
        return (
            f"Answers had only {written / asked:.0%} of the tokens asked for, so total times are "
            "too low. An engine writes them all with --ignore-eos."
        )


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def records_workload(
    sources: Sequence[str], selection: Selection, model: str, scale: Scale, bounds: Bounds
) -> Workload:
    """Each source is a store, or a file that `tailgate export` wrote."""
    name, read = _open(sources)
    # A light reading finds the period, so that a week of fingerprints isn't read for five minutes.
    outline = read(selection, ("started_at", "source", "model"))
    if selection.model is None and (outline["model"] == model).any():
        selection = replace(selection, model=model)
        outline = outline.filter(model=model)
    wanted = next((test for test in _PREFERRED if outline.filter(test).height), pl.lit(True))
    starts = outline.filter(wanted)["started_at"]
    if starts.is_empty():
        raise ConfigError(f"{name}: no record matches, so there is nothing to replay")
    longest = timedelta(seconds=min(bounds.duration_s * scale.speed, _LONGEST_PERIOD_S))
    end = min(starts[0] + longest, starts.head(bounds.requests)[-1]) + timedelta(microseconds=1)
    period = replace(selection, since=starts[0], until=min(end, selection.until or end))
    frame = read(period, NEEDED_COLUMNS).filter(wanted)
    frame = frame.with_columns(pl.col("record_id").fill_null(""))  # a foreign log has none yet
    found = list(
        filter(can_be_replayed, map(from_row, frame.head(bounds.requests).iter_rows(named=True)))
    )
    if not found:
        raise ConfigError(
            f"{name}: the first records that match are refused calls, embeddings or of unknown "
            "size; choose others with --since"
        )
    of_model = f" of {selection.model}" if selection.model else ""
    first = found[0].started_at
    since = "" if is_made_up(first) else f" from {first:%Y-%m-%d %H:%M:%S} UTC"
    workload = workload_from_records(found, scale, f"records{of_model} in {name}{since}")
    if is_made_up(first):
        workload.warnings.append("The records have no times, so they are taken as a second apart.")
    if left_out := min(frame.height, bounds.requests) - len(found):
        workload.warnings.append(
            f"{left_out:,} records were left out: refused calls, embeddings, or of unknown size."
        )
    workload = bounds.cut(workload, len(starts) - left_out)
    return replace(workload, original=figures_of(found[: len(workload.requests)]))


def _open(sources: Sequence[str]) -> tuple[str, _Read]:
    opened = [_open_one(source) for source in sources]

    def read(selection: Selection, columns: tuple[str, ...]) -> pl.DataFrame:
        keyed = tuple(dict.fromkeys((*columns, "record_id"))) if opened[1:] else columns
        return merged_frames([one(selection, keyed) for _, one in opened]).select(columns)

    return " + ".join(name for name, _ in opened), read


def _open_one(records: str) -> tuple[str, _Read]:
    if "://" in records or not records.lower().endswith(_EXPORTS):
        store = RecordStore(records)
        return store.name, store.frame
    try:
        log = read_log(Path(records), Hints())
    except ConfigError as error:
        hint = ". Such flags are `tailgate import`'s; a public trace goes to --trace"
        raise ConfigError(f"{error}{hint if ' --' in str(error) else ''}") from None
    if log.rows and not log.has_times:
        raise ConfigError(f"{records}: has no start times, so its arrivals can't be replayed")
    return records, log.frame
