"""The flags of `tailgate load cold`, `ttl`, `replay` and `sweep`."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tailgate.cli import flags
from tailgate.cli.flags import (
    Filters,
    StoreFlags,
    check_outputs,
    reading_flag,
    with_flag_groups,
    write_output,
)
from tailgate.config import ConfigError, Sources, check_proxy, load_settings
from tailgate.config.units import parse_duration
from tailgate.load.experiments import Cold, Experiment, Mode, Replay, Sweep, Ttl, requests_at
from tailgate.load.target import Api, Target, api_named_in
from tailgate.load.workloads import (
    LONGEST_RUN_S,
    MOST_REQUESTS,
    Bounds,
    Lengths,
    PromptFile,
    Scale,
    Slice,
    Workload,
    trace_workload,
    zipf_workload,
)
from tailgate.net.transport import Origin, proxy_for
from tailgate.runtime.load import Choices, LoadTest, records_workload
from tailgate.text import plain
from tailgate.views.load import plan_in_words, print_results

# Defaults. The prefix is above the 1,024 tokens that providers need, and fits a context of 2,048.
_PREFIX_TOKENS = 1500
_COLD_PREFIXES = 100
_ZIPF_S = 30.0
_MADE_UP_OUTPUT_TOKENS = 64
_PROMPTS_OUTPUT_TOKENS = 1024
_SWEEP_UP_TO = 64

# Bounds on what a flag may say.
_MOST_TOKENS = 2_000_000
_MOST_LISTED = 100
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-6, 1e6
_LARGEST_SCALE = 100
_LARGEST_EXPONENT = 10

# The flags that only some of a test's sources take. The last source needs no flag of its own.
_RECORDED = ("speed", "input_scale", "output_scale")
_FILTERS = ("config", "since", "until", "tz", "from_model", "app", "template", "replica", "run")
_ZIPF = ("prefixes", "zipf", "prefix_tokens", "question_tokens")
_OF_RECORDED = {"--records": (*_RECORDED, *_FILTERS), "--trace": (*_RECORDED, "part")}
_SWEEP_SOURCES = _OF_RECORDED | {
    "--prompts": ("output_tokens",),
    "made-up prompts": ("prefix_tokens", "question_tokens", "output_tokens"),
}
_REPLAY_SOURCES = _OF_RECORDED | {
    "--prompts": ("rate", "seed", "output_tokens"),
    "Zipf traffic": ("rate", "seed", "output_tokens", *_ZIPF),
}


def _text_option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _number(text: str) -> Any:
    return _text_option("NUMBER", text)


def _count_option(text: str, least: int = 1, most: int = MOST_REQUESTS) -> Any:
    return typer.Option(metavar="N", min=least, max=most, help=text)


def _tokens_option(text: str, least: int = 1) -> Any:
    return _count_option(text, least, _MOST_TOKENS)


PrefixTokens = Annotated[int, _tokens_option("The length of a prefix, sent as the system prompt.")]
QuestionTokens = Annotated[int, _tokens_option("The part of a prompt that is new each time.")]
OutputTokens = Annotated[int, _tokens_option("The length of an answer.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For arrival times. The text is always new.")]


@dataclass(frozen=True, kw_only=True)
class Common:
    """The flags that all four tests take."""

    url: Annotated[
        str, _text_option("URL", "The target's address, or its whole base URL.", "--url")
    ]
    model: Annotated[str, _text_option("NAME", "The model to ask for.")]
    api: Annotated[
        Api | None,
        typer.Option(help="Its style. [default: as the URL looks, or whichever answers]"),
    ] = None
    api_key_env: Annotated[str | None, _text_option("NAME", "The variable with its key.")] = None
    admin_token_env: Annotated[
        str | None, _text_option("NAME", "The variable with a gateway's admin token.")
    ] = None
    proxy: Annotated[
        str | None, _text_option("URL", "Or env. [default: env for a public https:// target]")
    ] = None
    label: Annotated[str | None, _text_option("NAME", "The `run` of its records.")] = None
    timeout: Annotated[str, _text_option("TIME", "For one request.")] = "5m"
    max_open: Annotated[int, _count_option("A request beyond so many open ones fails.")] = 2000
    ignore_eos: Annotated[
        bool | None, typer.Option(help="Force full answers. [default: on vLLM, llama.cpp, SGLang]")
    ] = None
    hit_rate: Annotated[
        str | None,
        _text_option("SHARE", "For the blend and the chain. [default: 90%; replay's own]"),
    ] = None
    chain_steps: Annotated[int, _count_option("Calls in an agent's chain.")] = 10
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False
    html: Annotated[Path | None, _text_option("FILE", "Also write a page with plots.")] = None
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="State the volume, and send nothing.")
    ] = False

    def known_api(self) -> Api | None:
        named = api_named_in(self.url)  # refuses a bad URL in any case
        return self.api or named


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where `replay` and `sweep` take their requests from."""

    records: Annotated[
        list[str] | None,
        _text_option("PATH_OR_URL", "Take a store of records, or an export. Repeat for several."),
    ] = None
    trace: Annotated[Path | None, _text_option("FILE", "Or a Mooncake or Azure trace.")] = None
    prompts: Annotated[
        Path | None, _text_option("FILE", "Or your own requests, as JSON Lines. Else made-up ones.")
    ] = None
    part: Annotated[
        str | None,
        _text_option("FROM-TO", "Trace: only this part, such as 10m-15m, or 10m- .", "--slice"),
    ] = None
    input_scale: Annotated[float, _number("Records, trace: a factor on prompts.")] = 1.0
    output_scale: Annotated[float, _number("Records, trace: a factor on answers.")] = 1.0
    config: flags.Config = None
    since: flags.Since = None
    until: flags.Until = None
    tz: flags.Zone = None
    from_model: Annotated[
        str | None, _text_option("NAME", "Only this model. [default: --model's, if it has records]")
    ] = None
    app: flags.App = None
    template: flags.Template = None
    replica: flags.Replica = None
    run: flags.Run = None

    @property
    def files(self) -> list[Path | None]:
        stores = StoreFlags(self.records, self.config).files if self.records or self.config else []
        return [self.trace, self.prompts, *stores]

    @property
    def slice(self) -> Slice | None:
        if self.part is None:
            return None
        since, dash, until = (text.strip() for text in self.part.partition("-"))
        if not dash or not (since or until):
            raise ConfigError(f"--slice: {self.part!r} is not FROM-TO; write 10m-15m, or 10m-")
        if since.strip("0.")[-1:].isdigit() and until[-1:].isalpha():  # 10-15m would begin at 10 s
            raise ConfigError(f"--slice: give both ends of {self.part!r} a unit, as in 10m-15m")
        with reading_flag("--slice"):
            part = Slice(parse_duration(since or 0), parse_duration(until) if until else math.inf)
        if part.until_s <= part.since_s:
            raise ConfigError(f"--slice: {self.part!r} must end after it begins")
        return part

    def check(self, context: typer.Context, flags_of: dict[str, tuple[str, ...]]) -> None:
        """A flag that does nothing would leave its user with another test than they think."""
        given = {"--records": self.records or self.config, "--trace": self.trace}
        given |= {"--prompts": self.prompts}
        chosen, *others = [flag for flag, value in given.items() if value] or [*flags_of][-1:]
        if others:
            raise ConfigError(f"give only one of {chosen} and {others[0]}")
        for parameter in context.command.params:
            name = parameter.name or ""
            homes = [source for source, names in flags_of.items() if name in names]
            if homes and chosen not in homes and context.params[name] != parameter.default:
                flag = parameter.opts[0]
                raise ConfigError(f"{flag} is for {' or '.join(homes)}, not for {chosen}")

    def recorded(self, model: str, bounds: Bounds, speed: float = 1.0) -> Workload | None:
        """Of the records or the trace, if one is given."""
        scale = Scale(
            speed,
            _positive("--input-scale", self.input_scale, most=_LARGEST_SCALE),
            _positive("--output-scale", self.output_scale, most=_LARGEST_SCALE),
        )
        if self.trace:
            return trace_workload(self.trace, scale, bounds, self.slice)
        if not (self.records or self.config):
            return None
        names = {name: getattr(self, name) for name in ("app", "template", "replica", "run", "tz")}
        chosen = Filters(since=self.since, until=self.until, model=self.from_model, **names)
        urls = [settings.records.url for settings in StoreFlags(self.records, self.config).each]
        return records_workload(urls, chosen.selection(), model, scale, bounds)


def cold(
    *,
    requests: Annotated[int | None, _count_option("How many prefixes. [default: 100]")] = None,
    warm: Annotated[
        bool, typer.Option("--warm", help="Send each a second time, to show the gap.")
    ] = False,
    interval: Annotated[
        str | None, _text_option("TIME", "Between requests. [default: 1.5 times a trial request]")
    ] = None,
    duration: Annotated[
        str | None,
        _text_option("TIME", "Stop sending after this. [default: 2m; 1h with --requests]"),
    ] = None,
    prefix_tokens: PrefixTokens = _PREFIX_TOKENS,
    question_tokens: QuestionTokens = 32,
    output_tokens: OutputTokens = 8,
    common: Common,
) -> None:
    """The uncached floor: each prefix once, spaced out."""
    prefixes = requests or _COLD_PREFIXES
    _within_most_requests(prefixes * (1 + warm), "lower --requests")
    experiment = Cold(
        prefixes=prefixes,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
        interval_s=_seconds("--interval", interval) if interval else None,
        warm=warm,
        duration_s=_seconds("--duration", duration or ("1h" if requests else "2m")),
    )
    _run(experiment, common)


def ttl(
    *,
    intervals: Annotated[str, _text_option("TIMES", "Idle times to try.")] = "1s,30s,2m,4m,6m",
    repeats: Annotated[int, _count_option("Probes for each.", most=1000)] = 3,
    prefix_tokens: PrefixTokens = _PREFIX_TOKENS,
    question_tokens: QuestionTokens = 32,
    output_tokens: OutputTokens = 4,
    common: Common,
) -> None:
    """How long an idle prefix stays cached."""
    experiment = Ttl(
        intervals_s=_listed("--intervals", intervals, partial(_seconds, or_zero=True)),
        repeats=repeats,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
    )
    _run(experiment, common)


def sweep(
    *,
    context: typer.Context,
    up_to: Annotated[
        int | None, _count_option("Double the load up to so many at once. [default: 64]", 2, 10_000)
    ] = None,
    rates: Annotated[str | None, _text_option("LIST", "Or these requests a second.")] = None,
    concurrency: Annotated[
        str | None, _text_option("LIST", "Or hold exactly so many open, in a closed loop.")
    ] = None,
    requests: Annotated[
        int | None, _count_option("In each step. [default: 8 for each at once, or 10 s of a rate]")
    ] = None,
    duration: Annotated[str, _text_option("TIME", "Stop sending after this.")] = "10m",
    prefix_tokens: Annotated[int, _tokens_option("A system prompt that all share.", least=0)] = 0,
    question_tokens: QuestionTokens = 256,
    output_tokens: Annotated[
        int | None, _tokens_option("Of an answer [default: 64]. Prompts: a limit [1024].")
    ] = None,
    source: Source,
    seed: Seed = 0,
    common: Common,
) -> None:
    """Throughput against P99 as concurrency grows, and the knee."""
    source.check(context, _SWEEP_SOURCES)
    if sum(choice is not None for choice in (up_to, rates, concurrency)) > 1:
        raise ConfigError("give only one of --up-to, --rates and --concurrency")
    mode: Mode
    if rates is not None:
        mode, levels = "rates", _listed("--rates", rates, _positive)
    elif concurrency is not None:
        mode, levels = "concurrency", _listed("--concurrency", concurrency, _positive)
        if any(level % 1 or level > common.max_open for level in levels):
            raise ConfigError(
                f"--concurrency: give whole numbers up to --max-open {common.max_open}"
            )
        if requests and requests < max(levels):
            raise ConfigError(f"--requests {requests} cannot keep {max(levels):g} open; raise it")
    else:
        top = up_to or _SWEEP_UP_TO
        mode, levels = "doubling", [*(2**power for power in range(top.bit_length())), top]
    total = sum(requests or requests_at(mode, level) for level in set(levels))
    _within_most_requests(total, "lower --requests")
    prompts: Lengths | Workload | None
    if source.prompts:
        limit = output_tokens or _PROMPTS_OUTPUT_TOKENS
        file = PromptFile(source.prompts, common.known_api(), limit)
        common = replace(common, api=file.api)
        prompts = file.workload(min(total, len(file.bodies)), 1, seed)
        prompts = replace(prompts, source=source.prompts.name)
    else:
        prompts = source.recorded(common.model, Bounds(total, math.inf, math.inf))
    lengths = Lengths(prefix_tokens, question_tokens, output_tokens or _MADE_UP_OUTPUT_TOKENS)
    experiment = Sweep(
        mode=mode,
        levels=levels,
        requests_per_step=requests,
        prompts=prompts or lengths,
        duration_s=_seconds("--duration", duration),
        seed=seed,
    )
    _run(experiment, common, source.files)


def replay(
    *,
    context: typer.Context,
    source: Source,
    requests: Annotated[int | None, _count_option("Send at most so many.")] = None,
    duration: Annotated[
        str | None,
        _text_option(
            "TIME", "Send for so long. [default: Zipf 30s; others up to 5m or 10M tokens]"
        ),
    ] = None,
    speed: Annotated[float, _number("Records, trace: 2 is twice as fast.")] = 1.0,
    rate: Annotated[float, _number("Zipf, prompts: requests a second.")] = 5.0,
    prefixes: Annotated[int, _count_option("Zipf: how many prefixes.")] = 20,
    zipf: Annotated[float, _number("Zipf: the exponent; 0 is even.")] = 1.0,
    prefix_tokens: PrefixTokens = _PREFIX_TOKENS,
    question_tokens: QuestionTokens = 100,
    output_tokens: Annotated[
        int | None,
        _tokens_option("Zipf: of an answer [default: 64]. Prompts: a limit [1024]."),
    ] = None,
    seed: Seed = 0,
    common: Common,
) -> None:
    """Open-loop traffic shaped like production."""
    source.check(context, _REPLAY_SOURCES)
    duration_s = _seconds("--duration", duration) if duration else None
    speed = _positive("--speed", speed)
    rate = _positive("--rate", rate)

    def count(usually: float) -> int:
        limits = [limit for limit in (requests, duration_s and duration_s * rate) if limit]
        return _within_most_requests(min(limits, default=usually), "lower --rate or --duration")

    if (part := source.slice) and part.until_s < math.inf:  # It is a bound, like --duration.
        duration_s = duration_s or min((part.until_s - part.since_s) / speed, LONGEST_RUN_S)
    if recorded := source.recorded(common.model, Bounds.of(requests, duration_s), speed):
        workload = recorded
    elif source.prompts:
        limit = output_tokens or _PROMPTS_OUTPUT_TOKENS
        file = PromptFile(source.prompts, common.known_api(), limit)
        common = replace(common, api=file.api)
        workload = file.workload(count(len(file.bodies)), rate, seed)
        workload = Bounds.of(requests, duration_s).cut(workload, len(workload.requests))
    else:
        workload = zipf_workload(
            requests=count(_ZIPF_S * rate),
            per_s=rate,
            prefixes=prefixes,
            exponent=zipf and _positive("--zipf", zipf, most=_LARGEST_EXPONENT),
            lengths=Lengths(
                prefix_tokens, question_tokens, output_tokens or _MADE_UP_OUTPUT_TOKENS
            ),
            seed=seed,
        )
        if workload.requests[-1].at_s > LONGEST_RUN_S:
            raise ConfigError("a run may last 24h; raise --rate or lower --requests")
    _run(Replay(workload), common, source.files)


def _run(experiment: Experiment, common: Common, inputs: Iterable[Path | None] = ()) -> None:
    test = LoadTest(experiment, _target(common), _choices(common))
    check_outputs({"--html": common.html}, inputs)
    print(plan_in_words(plan := test.plan()), file=sys.stderr, flush=True)
    if common.dry_run:
        if common.as_json:
            print(json.dumps(plan, indent=2))
        return
    document = test.run()
    if common.as_json:
        print(json.dumps(document, indent=2), flush=True)
        for warning in document["warnings"]:
            print(f"Note: {plain(warning)}", file=sys.stderr)
    else:
        print_results(document)
    if common.html:
        from tailgate.views.load_page import load_page  # Matplotlib is slow to import

        write_output(common.html, load_page(document))
        print(f"Wrote {plain(common.html)}", file=sys.stderr)
    if document["interrupted"] or not document["ok"]:
        raise typer.Exit(flags.INTERRUPTED if document["interrupted"] else 1)


def _target(common: Common) -> Target:
    api = common.known_api() or "openai"
    if not common.model.strip() or not common.model.isprintable():
        raise ConfigError("--model: give the name that the target knows its model by")
    key = _secret("--api-key-env", common.api_key_env)
    token = _secret("--admin-token-env", common.admin_token_env)
    with reading_flag("--proxy"):
        named = check_proxy(common.proxy) if common.proxy else None
    proxy = proxy_for(Origin.parse(common.url.strip()), os.environ, named)
    return Target(
        url=common.url, model=common.model, api=api, key=key, admin_token=token, proxy=proxy
    )


def _choices(common: Common) -> Choices:
    return Choices(
        label=common.label,
        api_is_a_guess=common.known_api() is None,
        ignore_eos=common.ignore_eos,
        timeout_s=_seconds("--timeout", common.timeout),
        in_flight=common.max_open,
        hit_rate=None if common.hit_rate is None else _share("--hit-rate", common.hit_rate),
        chain_steps=common.chain_steps,
        settings_token=_token_of_settings(),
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
    """The admin token that TAILGATE_CONFIG leads to, as it does in a gateway's own pod."""
    variable = load_settings(Sources(), need_pools=False).admin_token_env
    return os.environ.get(variable or "") or None


def _seconds(flag: str, text: str, or_zero: bool = False) -> float:
    with reading_flag(flag):
        value = parse_duration(text)
    if not (0 < value <= LONGEST_RUN_S or (or_zero and value == 0)):
        raise ConfigError(f"{flag}: {text!r} must be above zero and at most 24h")
    return value


def _positive(flag: str, text: str | float, most: float = _LARGEST_NUMBER) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not _SMALLEST_NUMBER <= value <= most:
        raise ConfigError(f"{flag}: {text!r} is not a number above 0 and up to {most:,.0f}")
    return value


def _listed(flag: str, text: str, read: Callable[[str, str], float]) -> list[float]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not 0 < len(items) <= _MOST_LISTED:
        raise ConfigError(f"{flag}: give 1 to {_MOST_LISTED} values, with commas between them")
    return [read(flag, item) for item in items]


def _share(flag: str, text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ConfigError(f"{flag}: {text!r} is not a share; write 0.9 or 90%")
    return value


def _within_most_requests(count: float, fix: str) -> int:
    if count > MOST_REQUESTS:
        raise ConfigError(f"a run may send {MOST_REQUESTS:,} requests, not {count:,.0f}; {fix}")
    return max(1, round(count))


load = typer.Typer(
    help="Load tests of an OpenAI- or Anthropic-style URL, with or without the gateway.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (cold, ttl, replay, sweep):
    load.command()(with_flag_groups(command))
