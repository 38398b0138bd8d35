"""An experiment against a target, from the trial request to the document of results."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from tailgate.load.admin_token import COUNTED_AS_REAL, with_admin_token
from tailgate.load.api import LoadError, route_url, without_query
from tailgate.load.experiments.base import Bench, Experiment
from tailgate.load.result import Result
from tailgate.load.result_records import record_of
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.summary import caveats, summarise
from tailgate.load.target import Target
from tailgate.load.trial import Trial, try_target
from tailgate.load.workloads.shape import Shape
from tailgate.record import format_time
from tailgate.wire.values import Json

_SHORT_ANSWERS = 0.8  # of the tokens asked for


@dataclass(frozen=True, kw_only=True)
class Choices:
    label: str | None
    api_is_a_guess: bool
    ignore_eos: bool | None
    timeout_s: float
    in_flight: int
    hit_rate: float | None
    chain_steps: int
    settings_token: str | None = field(default=None, repr=False)  # sent only to a gateway


class LoadTest:
    """Raises LoadError. `document` holds whatever was measured, also after a cancel."""

    def __init__(self, experiment: Experiment, target: Target, choices: Choices) -> None:
        self._experiment = experiment
        self._choices = choices
        self._trial = Trial(target)
        self._salt = secrets.token_hex(5)
        self._label = f"{experiment.name}-{self._salt}" if choices.label is None else choices.label
        self._started_at = datetime.now(UTC)
        self._run = self._new_run(target)  # refuses a bad URL, key or label
        self._finished = False
        self.target_answered = False

    @property
    def results(self) -> list[Result]:
        return self._run.results

    def plan(self) -> Json:
        target = self._trial.target
        return {
            "test": self._experiment.name,
            "description": self._experiment.description,
            "run": self._label,
            "url": without_query(route_url(target.url, target.api)),
            "model": target.model,
            "api": target.api,
            "planned": self._experiment.volume(),
        }

    async def run(self, on_result: Callable[[Result], None], warn: Callable[[str], None]) -> None:
        experiment, choices = self._experiment, self._choices
        target, counts_as_real = await with_admin_token(self._trial.target, choices.settings_token)
        if counts_as_real:
            warn(COUNTED_AS_REAL)  # now, while the user can still stop
        self._trial = trial = await try_target(
            target,
            lambda target: msgspec.json.encode(experiment.trial.body(target, self._salt)),
            run=f"{self._label}-trial",
            timeout_s=choices.timeout_s,
            api_is_a_guess=choices.api_is_a_guess,
            ignore_eos=choices.ignore_eos,
        )
        self.target_answered = True
        self._run = self._new_run(trial.target, on_result)
        try:
            await experiment.run(Bench(self._run, trial.target, self._salt, trial.took_s))
        except* LoadError as group:
            raise group.exceptions[0] from None
        self._finished = True

    def document(self) -> Json:
        experiment, choices, results = self._experiment, self._choices, self.results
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
        return LoadRun(
            target.url,
            run=self._label,
            limits=limits,
            api_key=target.key,
            on_result=on_result,
            api=target.api,
            bearer=target.bearer,
            proxy=target.proxy,
            admin_token=target.admin_token,
        )

    def _cut_short(self) -> str | None:
        sent = f"after {len(self.results):,} of {len(self._experiment.requests):,} requests"
        if not self._finished:
            return f"Interrupted {sent}. Those still open count as unfinished, not as failed."
        return f"The run reached its time limit {sent}." if self._run.stopped_by else None

    def _short_answers(self) -> str | None:
        made_up = [r for r in self._experiment.requests if isinstance(r, Shape)]
        pairs = [
            (result.output_tokens, request.output_tokens)
            for result, request in zip(self.results, made_up, strict=False)
            if result.output_tokens is not None and not result.error
        ]
        written, asked = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        if written >= _SHORT_ANSWERS * asked:
            return None
        return (
            f"Answers had only {written / asked:.0%} of the tokens asked for, so total times are "
            "too low. An engine writes them all with --ignore-eos."
        )
