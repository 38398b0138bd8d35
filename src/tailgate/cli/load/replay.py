"""`tailgate load replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tailgate.cli import filters, options
from tailgate.cli.load import common as flags
from tailgate.cli.load.common import Common, count_option, text_option
from tailgate.cli.load.synthetic import PREFIX_TOKENS
from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError
from tailgate.load.bounds import LONGEST_RUN_S, Bounds

_ZIPF_S = 30.0
_RECORDED = ("speed", "input_scale", "output_scale")
_FILTERS = ("config", "since", "until", "tz", "from_model", "app", "template", "replica", "run")
_ZIPF = ("prefixes", "zipf", "prefix_tokens", "question_tokens")
_FLAGS_BY_SOURCE = {
    "--records": (*_RECORDED, *_FILTERS),
    "--trace": _RECORDED,
    "--prompts": ("rate", "seed", "output_tokens"),
    "Zipf traffic": ("rate", "seed", "output_tokens", *_ZIPF),
}


def _number(text: str) -> Any:
    return text_option("NUMBER", text)


def replay(
    *,
    context: typer.Context,
    records: Annotated[
        list[str] | None,
        text_option("PATH_OR_URL", "Replay a store of records, or an export. Repeat for several."),
    ] = None,
    trace: Annotated[Path | None, text_option("FILE", "Or a Mooncake or Azure trace.")] = None,
    prompts: Annotated[
        Path | None, text_option("FILE", "Or your own requests, as JSON Lines. Else Zipf traffic.")
    ] = None,
    requests: Annotated[int | None, count_option("Send at most so many.")] = None,
    duration: Annotated[
        str | None,
        text_option("TIME", "Send for so long. [default: Zipf 30s; others up to 5m or 10M tokens]"),
    ] = None,
    speed: Annotated[float, _number("Records, trace: 2 is twice as fast.")] = 1.0,
    input_scale: Annotated[float, _number("Records, trace: a factor on prompts.")] = 1.0,
    output_scale: Annotated[float, _number("Records, trace: a factor on answers.")] = 1.0,
    config: options.Config = None,
    since: filters.Since = None,
    until: filters.Until = None,
    tz: filters.Zone = None,
    from_model: Annotated[
        str | None, text_option("NAME", "Only this model. [default: --model's, if it has records]")
    ] = None,
    app: filters.App = None,
    template: filters.Template = None,
    replica: filters.Replica = None,
    run: filters.Run = None,
    rate: Annotated[float, _number("Zipf, prompts: requests a second.")] = 5.0,
    prefixes: Annotated[int, count_option("Zipf: how many prefixes.")] = 20,
    zipf: Annotated[float, _number("Zipf: the exponent; 0 is even.")] = 1.0,
    prefix_tokens: flags.PrefixTokens = PREFIX_TOKENS,
    question_tokens: flags.QuestionTokens = 100,
    output_tokens: Annotated[
        int | None,
        flags.tokens_option("Zipf: of an answer [default: 64]. Prompts: a limit [1024]."),
    ] = None,
    seed: flags.Seed = 0,
    common: Common,
) -> None:
    """Open-loop traffic shaped like production."""
    from tailgate.cli.load.recorded import records_workload
    from tailgate.cli.load.running import run_test
    from tailgate.load.experiments.replay import Replay
    from tailgate.load.workloads.from_trace import trace_workload
    from tailgate.load.workloads.own_prompts import PromptFile
    from tailgate.load.workloads.planned import Scale
    from tailgate.load.workloads.shape import Lengths
    from tailgate.load.workloads.zipf import zipf_workload

    _check_flags(context, {"--records": records or config, "--trace": trace, "--prompts": prompts})
    duration_s = flags.seconds("--duration", duration) if duration else None
    scale = Scale(
        flags.positive("--speed", speed),
        flags.positive("--input-scale", input_scale, most=100),
        flags.positive("--output-scale", output_scale, most=100),
    )
    rate = flags.positive("--rate", rate)

    def count(usually: float) -> int:
        limits = [limit for limit in (requests, duration_s and duration_s * rate) if limit]
        return flags.within_most_requests(
            min(limits, default=usually), "lower --rate or --duration"
        )

    inputs = [trace, prompts]
    if records or config:
        source = StoreFlags(records, config)
        inputs += source.files
        names = {"app": app, "template": template, "replica": replica, "run": run}
        chosen = filters.Filters(since=since, until=until, tz=tz, model=from_model, **names)
        bounds = Bounds.of(requests, duration_s)
        workload = records_workload(source, chosen.selection(), common.model, scale, bounds)
    elif trace:
        workload = trace_workload(trace, scale, Bounds.of(requests, duration_s))
    elif prompts:
        file = PromptFile(prompts, common.known_api(), output_tokens or 1024)
        common = replace(common, api=file.api)
        workload = file.workload(count(len(file.bodies)), rate, seed)
        workload = Bounds.of(requests, duration_s).cut(workload, len(workload.requests))
    else:
        workload = zipf_workload(
            requests=count(_ZIPF_S * rate),
            per_s=rate,
            prefixes=prefixes,
            exponent=zipf and flags.positive("--zipf", zipf, most=10),
            lengths=Lengths(prefix_tokens, question_tokens, output_tokens or 64),
            seed=seed,
        )
        if workload.requests[-1].at_s > LONGEST_RUN_S:
            raise ConfigError("a run may last 24h; raise --rate or lower --requests")
    run_test(Replay(workload), common, inputs)


def _check_flags(context: typer.Context, sources: dict[str, object]) -> None:
    """A flag that does nothing would leave its user with another test than they think."""
    chosen, *others = [flag for flag, value in sources.items() if value] or ["Zipf traffic"]
    if others:
        raise ConfigError(f"give only one of {chosen} and {others[0]}")
    for parameter in context.command.params:
        name = parameter.name or ""
        homes = [source for source, names in _FLAGS_BY_SOURCE.items() if name in names]
        if homes and chosen not in homes and context.params[name] != parameter.default:
            raise ConfigError(f"{parameter.opts[0]} is for {' or '.join(homes)}, not for {chosen}")
