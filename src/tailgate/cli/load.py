"""The flags that all load tests take, and the reading of their values.

Reads the records that a replay is made from, in a store or an export.

Runs a load test until it ends or is interrupted, and writes out its results.

`tailgate load cold`, `ttl` and `sweep`.

`tailgate load replay`.

`tailgate load`.
"""

import asyncio
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
import typer
import uvloop

from tailgate.cli import flags as filters
from tailgate.cli import flags as options
from tailgate.cli.flags import (
    StoreFlags,
    check_outputs,
    reading_flag,
    with_flag_groups,
    write_output,
)
from tailgate.config import ConfigError, Sources, check_proxy, load_settings
from tailgate.config.units import parse_duration
from tailgate.diagnosis.results import HAS_REAL_TIME, is_made_up
from tailgate.frame import SYNTHETIC
from tailgate.load.experiments import Choices, Experiment, LoadTest
from tailgate.load.sender import prepared_for_load
from tailgate.load.target import Target
from tailgate.load.workloads import (
    LONGEST_RUN_S,
    MOST_REQUESTS,
    NEEDED_COLUMNS,
    Bounds,
    Scale,
    Workload,
    can_be_replayed,
    figures_of,
    workload_from_records,
)
from tailgate.net.transport import Origin, proxy_for
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore, merged_frames
from tailgate.store.schema import from_row
from tailgate.text import plain
from tailgate.views.load import ProgressBar, plan_in_words, print_results

_MOST_TOKENS = 2_000_000


def text_option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def count_option(text: str, least: int = 1, most: int = MOST_REQUESTS) -> Any:
    return typer.Option(metavar="N", min=least, max=most, help=text)


def tokens_option(text: str, least: int = 1) -> Any:
    return count_option(text, least, _MOST_TOKENS)


PrefixTokens = Annotated[int, tokens_option("The length of a prefix, sent as the system prompt.")]
QuestionTokens = Annotated[int, tokens_option("The part of a prompt that is new each time.")]
OutputTokens = Annotated[int, tokens_option("The length of an answer.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For arrival times. The text is always new.")]


@dataclass(frozen=True, kw_only=True)
class Common:
    url: Annotated[str, text_option("URL", "The target, with or without /v1.", "--url")]
    model: Annotated[str, text_option("NAME", "The model to ask for.")]
    api: Annotated[
        Literal["openai", "anthropic"] | None,
        typer.Option(help="Its style. [default: as the URL looks, or whichever answers]"),
    ] = None
    api_key_env: Annotated[str | None, text_option("NAME", "The variable with its key.")] = None
    admin_token_env: Annotated[
        str | None, text_option("NAME", "The variable with a gateway's admin token.")
    ] = None
    proxy: Annotated[
        str | None, text_option("URL", "Or env. [default: env for a public https:// target]")
    ] = None
    label: Annotated[str | None, text_option("NAME", "The `run` of its records.")] = None
    timeout: Annotated[str, text_option("TIME", "For one request.")] = "5m"
    max_open: Annotated[int, count_option("A request beyond so many open ones fails.")] = 2000
    ignore_eos: Annotated[
        bool | None, typer.Option(help="Force full answers. [default: on vLLM, llama.cpp, SGLang]")
    ] = None
    hit_rate: Annotated[
        str | None,
        text_option("SHARE", "For the blend and the chain. [default: 90%; replay's own]"),
    ] = None
    chain_steps: Annotated[int, count_option("Calls in an agent's chain.")] = 10
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False
    html: Annotated[Path | None, text_option("FILE", "Also write a page with plots.")] = None
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="State the volume, and send nothing.")
    ] = False

    def known_api(self) -> Literal["openai", "anthropic"] | None:
        from tailgate.load.target import api_named_in

        named = api_named_in(self.url)  # refuses a bad URL in any case
        return self.api or named


def seconds(flag: str, text: str, or_zero: bool = False) -> float:
    with reading_flag(flag):
        value = parse_duration(text)
    if not (0 < value <= LONGEST_RUN_S or (or_zero and value == 0)):
        raise ConfigError(f"{flag}: {text!r} must be above zero and at most 24h")
    return value


def positive(flag: str, text: str | float, most: float = 1e6) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= most:
        raise ConfigError(f"{flag}: {text!r} is not a number above 0 and up to {most:,.0f}")
    return value


def listed(flag: str, text: str, read: Callable[[str, str], float]) -> list[float]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not 0 < len(items) <= 100:
        raise ConfigError(f"{flag}: give 1 to 100 values, with commas between them")
    return [read(flag, item) for item in items]


def share(flag: str, text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ConfigError(f"{flag}: {text!r} is not a share; write 0.9 or 90%")
    return value


def within_most_requests(count: float, fix: str) -> int:
    if count > MOST_REQUESTS:
        raise ConfigError(f"a run may send {MOST_REQUESTS:,} requests, not {count:,.0f}; {fix}")
    return max(1, round(count))


_EXPORTS = (".parquet", ".csv", ".jsonl", ".ndjson", ".json", ".gz")
# An earlier replay is in the same store and isn't production's traffic, nor are made-up arrivals.
_PREFERRED = (~SYNTHETIC & HAS_REAL_TIME, ~SYNTHETIC)

_Read = Callable[[Selection, tuple[str, ...]], pl.DataFrame]


def records_workload(
    flags: StoreFlags, selection: Selection, model: str, scale: Scale, bounds: Bounds
) -> Workload:
    name, read = _open(flags)
    # A light reading finds the period, so that a week of fingerprints isn't read for five minutes.
    outline = read(selection, ("started_at", "source", "model"))
    if selection.model is None and (outline["model"] == model).any():
        selection = replace(selection, model=model)
        outline = outline.filter(model=model)
    wanted = next((test for test in _PREFERRED if outline.filter(test).height), pl.lit(True))
    starts = outline.filter(wanted)["started_at"]
    if starts.is_empty():
        raise ConfigError(f"{name}: no record matches, so there is nothing to replay")
    end = starts[0] + timedelta(seconds=min(bounds.duration_s * scale.speed, 1e9), microseconds=1)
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


def _open(flags: StoreFlags) -> tuple[str, _Read]:
    opened = [_open_one(settings.records.url) for settings in flags.each]

    def read(selection: Selection, columns: tuple[str, ...]) -> pl.DataFrame:
        keyed = tuple(dict.fromkeys((*columns, "record_id"))) if opened[1:] else columns
        return merged_frames([one(selection, keyed) for _, one in opened]).select(columns)

    return " + ".join(name for name, _ in opened), read


def _open_one(records: str) -> tuple[str, _Read]:
    if "://" in records or not records.lower().endswith(_EXPORTS):
        store = RecordStore(records)
        return store.name, store.frame

    from tailgate.importing.log import read_log
    from tailgate.importing.readers import Hints

    try:
        log = read_log(Path(records), Hints())
    except ConfigError as error:
        hint = ". Such flags are `tailgate import`'s; a public trace goes to --trace"
        raise ConfigError(f"{error}{hint if ' --' in str(error) else ''}") from None
    if log.rows and not log.has_times:
        raise ConfigError(f"{records}: has no start times, so its arrivals can't be replayed")
    return records, log.frame


_INTERRUPTED = 130
_REDRAW_S = 0.5
_SLOW_TRIAL_S = 10.0


def run_test(experiment: Experiment, common: Common, inputs: Iterable[Path | None] = ()) -> None:
    test = LoadTest(experiment, _target(common), _choices(common))
    check_outputs({"--html": common.html}, inputs)
    print(plan_in_words(plan := test.plan()), file=sys.stderr, flush=True)
    if common.dry_run:
        if common.as_json:
            print(json.dumps(plan, indent=2))
        return
    with prepared_for_load(), ProgressBar(len(experiment.requests)) as bar:
        uvloop.run(_until_signalled(test, bar))

    document = test.document()
    if common.as_json:
        print(json.dumps(document, indent=2), flush=True)
        for warning in document["warnings"]:
            print(f"Note: {plain(warning)}", file=sys.stderr)
    else:
        print_results(document)
    if common.html:
        _write_page(common.html, document)
    if document["interrupted"] or not document["ok"]:
        raise typer.Exit(_INTERRUPTED if document["interrupted"] else 1)


async def _until_signalled(test: LoadTest, bar: ProgressBar) -> None:
    running = asyncio.create_task(
        test.run(lambda result: bar.count(result.error is not None), _warn)
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(ValueError, RuntimeError):  # not the main thread
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    reminder = asyncio.get_running_loop().call_later(_SLOW_TRIAL_S, _note_slow_trial, test)
    while not running.done():
        bar.draw(sent=len(test.results))
        await asyncio.wait([running], timeout=_REDRAW_S)
    reminder.cancel()
    if not running.cancelled():
        running.result()


def _warn(warning: str) -> None:
    print(f"Note: {warning}", file=sys.stderr, flush=True)


def _note_slow_trial(test: LoadTest) -> None:
    if not test.target_answered:
        note = f"The trial request has had no answer for {_SLOW_TRIAL_S:g} s."
        print(f"{note} Waiting until --timeout; Ctrl-C stops.", file=sys.stderr, flush=True)


def _target(common: Common) -> Target:
    api = common.known_api() or "openai"
    if not common.model.strip() or not common.model.isprintable():
        raise ConfigError("--model: give the name that the target knows its model by")
    key = _secret("--api-key-env", common.api_key_env)
    token = _secret("--admin-token-env", common.admin_token_env)
    try:
        named = check_proxy(common.proxy) if common.proxy else None
    except ValueError as error:
        raise ConfigError(f"--proxy: {error}") from None
    proxy = proxy_for(Origin.parse(common.url.strip()), os.environ, named)
    return Target(
        url=common.url, model=common.model, api=api, key=key, admin_token=token, proxy=proxy
    )


def _secret(flag: str, variable: str | None) -> str | None:
    if variable is None:
        return None
    if not os.environ.get(variable):
        # A name that doesn't look like a variable's may be the key itself.
        is_name = variable.isidentifier() and variable.isupper()
        shown = f"the variable {variable}" if is_name else "the variable it names"
        raise ConfigError(f"{flag}: {shown} is unset or empty; export the key in it")
    return os.environ[variable]


def _token_of_settings() -> str | None:
    """In a gateway's own pod, TAILGATE_CONFIG leads to it."""
    variable = load_settings(Sources(), need_pools=False).admin_token_env
    return os.environ.get(variable or "") or None


def _choices(common: Common) -> Choices:
    return Choices(
        label=common.label,
        api_is_a_guess=common.known_api() is None,
        ignore_eos=common.ignore_eos,
        timeout_s=seconds("--timeout", common.timeout),
        in_flight=common.max_open,
        hit_rate=None if common.hit_rate is None else share("--hit-rate", common.hit_rate),
        chain_steps=common.chain_steps,
        settings_token=_token_of_settings(),
    )


def _write_page(path: Path, document: dict[str, object]) -> None:
    from tailgate.views.load_page import load_page

    write_output(path, load_page(document))
    print(f"Wrote {plain(path)}", file=sys.stderr)


# Above the 1,024 tokens that providers need to cache, and within a context of 2,048.
PREFIX_TOKENS = 1500
_COLD_PREFIXES = 100


def cold(
    *,
    requests: Annotated[int | None, count_option("How many prefixes. [default: 100]")] = None,
    warm: Annotated[
        bool, typer.Option("--warm", help="Send each a second time, to show the gap.")
    ] = False,
    interval: Annotated[
        str | None, text_option("TIME", "Between requests. [default: 1.5 times a trial request]")
    ] = None,
    duration: Annotated[
        str | None,
        text_option("TIME", "Stop sending after this. [default: 2m; 1h with --requests]"),
    ] = None,
    prefix_tokens: PrefixTokens = PREFIX_TOKENS,
    question_tokens: QuestionTokens = 32,
    output_tokens: OutputTokens = 8,
    common: Common,
) -> None:
    """The uncached floor: each prefix once, spaced out."""
    from tailgate.load.experiments import Cold
    from tailgate.load.workloads import Lengths

    prefixes = requests or _COLD_PREFIXES
    within_most_requests(prefixes * (1 + warm), "lower --requests")
    experiment = Cold(
        prefixes=prefixes,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
        interval_s=seconds("--interval", interval) if interval else None,
        warm=warm,
        duration_s=seconds("--duration", duration or ("1h" if requests else "2m")),
    )
    run_test(experiment, common)


def ttl(
    *,
    intervals: Annotated[str, text_option("TIMES", "Idle times to try.")] = "1s,30s,2m,4m,6m",
    repeats: Annotated[int, count_option("Probes for each.", most=1000)] = 3,
    prefix_tokens: PrefixTokens = PREFIX_TOKENS,
    question_tokens: QuestionTokens = 32,
    output_tokens: OutputTokens = 4,
    common: Common,
) -> None:
    """How long an idle prefix stays cached."""
    from tailgate.load.experiments import Ttl
    from tailgate.load.workloads import Lengths

    experiment = Ttl(
        intervals_s=listed("--intervals", intervals, partial(seconds, or_zero=True)),
        repeats=repeats,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
    )
    run_test(experiment, common)


def sweep(
    *,
    up_to: Annotated[
        int | None, count_option("Double the load up to so many at once. [default: 64]", 2, 10_000)
    ] = None,
    rates: Annotated[str | None, text_option("LIST", "Or these requests a second.")] = None,
    concurrency: Annotated[
        str | None, text_option("LIST", "Or hold exactly so many open, in a closed loop.")
    ] = None,
    requests: Annotated[
        int | None, count_option("In each step. [default: 8 for each at once, or 10 s of a rate]")
    ] = None,
    duration: Annotated[str, text_option("TIME", "Stop sending after this.")] = "10m",
    prefix_tokens: Annotated[int, tokens_option("A system prompt that all share.", least=0)] = 0,
    question_tokens: QuestionTokens = 256,
    output_tokens: OutputTokens = 64,
    seed: Seed = 0,
    common: Common,
) -> None:
    """Throughput against P99 as concurrency grows, and the knee."""
    from tailgate.load.experiments import Mode, Sweep, requests_at
    from tailgate.load.workloads import Lengths

    if sum(choice is not None for choice in (up_to, rates, concurrency)) > 1:
        raise ConfigError("give only one of --up-to, --rates and --concurrency")
    mode: Mode
    if rates is not None:
        mode, levels = "rates", listed("--rates", rates, positive)
    elif concurrency is not None:
        mode, levels = "concurrency", listed("--concurrency", concurrency, positive)
        if any(level % 1 or level > common.max_open for level in levels):
            raise ConfigError(
                f"--concurrency: give whole numbers up to --max-open {common.max_open}"
            )
        if requests and requests < max(levels):
            raise ConfigError(f"--requests {requests} cannot keep {max(levels):g} open; raise it")
    else:
        top = up_to or 64
        mode, levels = "doubling", [*(2**power for power in range(top.bit_length())), top]
    total = sum(requests or requests_at(mode, level) for level in set(levels))
    within_most_requests(total, "lower --requests")
    experiment = Sweep(
        mode=mode,
        levels=levels,
        requests_per_step=requests,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
        duration_s=seconds("--duration", duration),
        seed=seed,
    )
    run_test(experiment, common)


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
    prefix_tokens: PrefixTokens = PREFIX_TOKENS,
    question_tokens: QuestionTokens = 100,
    output_tokens: Annotated[
        int | None,
        tokens_option("Zipf: of an answer [default: 64]. Prompts: a limit [1024]."),
    ] = None,
    seed: Seed = 0,
    common: Common,
) -> None:
    """Open-loop traffic shaped like production."""
    from tailgate.load.experiments import Replay
    from tailgate.load.workloads import Lengths, PromptFile, Scale, trace_workload, zipf_workload

    _check_flags(context, {"--records": records or config, "--trace": trace, "--prompts": prompts})
    duration_s = seconds("--duration", duration) if duration else None
    scale = Scale(
        positive("--speed", speed),
        positive("--input-scale", input_scale, most=100),
        positive("--output-scale", output_scale, most=100),
    )
    rate = positive("--rate", rate)

    def count(usually: float) -> int:
        limits = [limit for limit in (requests, duration_s and duration_s * rate) if limit]
        return within_most_requests(min(limits, default=usually), "lower --rate or --duration")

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
            exponent=zipf and positive("--zipf", zipf, most=10),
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


load = typer.Typer(
    help="Load tests of an OpenAI- or Anthropic-style URL, with or without the gateway.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (cold, ttl, replay, sweep):
    load.command()(with_flag_groups(command))
