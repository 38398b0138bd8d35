"""`tailgate load cold`, `ttl` and `sweep`."""

from functools import partial
from typing import Annotated

import typer

from tailgate.cli.load import common as flags
from tailgate.cli.load.common import Common, count_option, text_option, tokens_option
from tailgate.config import ConfigError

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
    prefix_tokens: flags.PrefixTokens = PREFIX_TOKENS,
    question_tokens: flags.QuestionTokens = 32,
    output_tokens: flags.OutputTokens = 8,
    common: Common,
) -> None:
    """The uncached floor: each prefix once, spaced out."""
    from tailgate.cli.load.running import run_test
    from tailgate.load.experiments.cold import Cold
    from tailgate.load.workloads.shape import Lengths

    prefixes = requests or _COLD_PREFIXES
    flags.within_most_requests(prefixes * (1 + warm), "lower --requests")
    experiment = Cold(
        prefixes=prefixes,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
        interval_s=flags.seconds("--interval", interval) if interval else None,
        warm=warm,
        duration_s=flags.seconds("--duration", duration or ("1h" if requests else "2m")),
    )
    run_test(experiment, common)


def ttl(
    *,
    intervals: Annotated[str, text_option("TIMES", "Idle times to try.")] = "1s,30s,2m,4m,6m",
    repeats: Annotated[int, count_option("Probes for each.", most=1000)] = 3,
    prefix_tokens: flags.PrefixTokens = PREFIX_TOKENS,
    question_tokens: flags.QuestionTokens = 32,
    output_tokens: flags.OutputTokens = 4,
    common: Common,
) -> None:
    """How long an idle prefix stays cached."""
    from tailgate.cli.load.running import run_test
    from tailgate.load.experiments.ttl import Ttl
    from tailgate.load.workloads.shape import Lengths

    experiment = Ttl(
        intervals_s=flags.listed("--intervals", intervals, partial(flags.seconds, or_zero=True)),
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
    question_tokens: flags.QuestionTokens = 256,
    output_tokens: flags.OutputTokens = 64,
    seed: flags.Seed = 0,
    common: Common,
) -> None:
    """Throughput against P99 as concurrency grows, and the knee."""
    from tailgate.cli.load.running import run_test
    from tailgate.load.experiments.sweep import Mode, Sweep, requests_at
    from tailgate.load.workloads.shape import Lengths

    if sum(choice is not None for choice in (up_to, rates, concurrency)) > 1:
        raise ConfigError("give only one of --up-to, --rates and --concurrency")
    mode: Mode
    if rates is not None:
        mode, levels = "rates", flags.listed("--rates", rates, flags.positive)
    elif concurrency is not None:
        mode, levels = "concurrency", flags.listed("--concurrency", concurrency, flags.positive)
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
    flags.within_most_requests(total, "lower --requests")
    experiment = Sweep(
        mode=mode,
        levels=levels,
        requests_per_step=requests,
        lengths=Lengths(prefix_tokens, question_tokens, output_tokens),
        duration_s=flags.seconds("--duration", duration),
        seed=seed,
    )
    run_test(experiment, common)
