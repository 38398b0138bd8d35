"""The flags of the commands that run or call servers: serve, check, warm, demo and simulate.

Each imports what it runs when it runs, so that the gateway's process holds neither the simulator
nor the demo's analysis libraries, and the simulator's holds no gateway.
"""

import asyncio
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from tailgate.cli.flags import (
    INTERRUPTED,
    Config,
    Records,
    Upstreams,
    only_store,
    reading_flag,
    with_flag_groups,
)
from tailgate.config import ConfigError, Sources
from tailgate.config.units import parse_duration
from tailgate.demo.scenarios import CAUSES
from tailgate.store.location import is_postgres, store_path

_SHORTEST_DEMO_S, _LONGEST_DEMO_S = 5, 600
_LONGEST_QUOTE = 60  # characters of a bad value
_PORTS = 65536
_VLLM_EXTRAS = ("per_request_metrics", "prompt_tokens_details", "request_id_headers")


@dataclass(frozen=True)
class GatewayFlags:
    upstream: Upstreams = None
    config: Config = None
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For clients. [default: 127.0.0.1:8080]")
    ] = None
    admin_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For metrics and records. [default: 127.0.0.1:9464]"
        ),
    ] = None
    records: Records = None
    access_log: Annotated[
        bool | None,
        typer.Option(
            "--access-log/--no-access-log", help="A JSON line per request on standard output."
        ),
    ] = None

    @property
    def sources(self) -> Sources:
        upstreams, records = tuple(self.upstream or ()), only_store(self.records)
        return Sources(
            self.config, upstreams, self.listen, self.admin_listen, records, self.access_log
        )


@with_flag_groups
def serve(flags: GatewayFlags) -> None:
    """Run the gateway."""
    from tailgate.runtime.process import run_gateway

    run_gateway(flags.sources)


@with_flag_groups
def check(flags: GatewayFlags) -> None:
    """Check the settings and the replicas.

    Also names the engine flags that would add measurements, and every outbound destination.
    """
    from tailgate.runtime.check import report

    if not asyncio.run(report(flags.sources)):
        raise typer.Exit(1)


def warm(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Request bodies, as JSON Lines.")],
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The gateway. [default: http://127.0.0.1:8080]"),
    ] = None,
    admin_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Its admin port. [default: port 9464 there]")
    ] = None,
    upstream: Upstreams = None,
    config: Config = None,
    pool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this pool. A provider's is warmed only if named."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of the models in the file.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with the key to send.")
    ] = None,
    admin_token_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with the admin token.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="For each request.")] = "2m",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Put prompts into every replica's cache, and verify the hit.

    Goes through a running gateway, or with --upstream or --config straight to the replicas.
    Exits 1 if a replica did not warm.
    """
    from tailgate.runtime.warm import Plan, run_plan

    plan = Plan(
        file=file,
        sources=Sources(config, tuple(upstream or ())),
        url=url,
        admin_url=admin_url,
        pools=tuple(pool or ()),
        model=model,
        api_key_env=api_key_env,
        admin_token_env=admin_token_env,
        timeout=timeout,
        as_json=as_json,
    )
    if not asyncio.run(run_plan(plan)):
        raise typer.Exit(1)


def demo(
    fault: Annotated[
        str, typer.Option(metavar="CAUSE", help=f"What to hide: {', '.join(CAUSES)}.")
    ] = "slow_replica",
    html: Annotated[Path, typer.Option(metavar="FILE", help="The report.")] = Path(
        "tailgate-demo.html"
    ),
    records: Annotated[
        str, typer.Option(metavar="PATH", help="The store to keep. Only a demo's is replaced.")
    ] = "tailgate-demo.db",
    seed: Annotated[int, typer.Option(metavar="N", help="Sets the traffic and the victim.")] = 0,
    duration: Annotated[str, typer.Option(metavar="TIME", help="Of the traffic.")] = "45s",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Hide a fault in a simulated fleet, and diagnose it."""
    cause = fault.strip().lower().replace("-", "_")
    if cause not in CAUSES:
        raise ConfigError(f"--fault: {fault[:_LONGEST_QUOTE]!r} is none of {', '.join(CAUSES)}")
    with reading_flag("--duration"):
        seconds = parse_duration(duration)
    if not _SHORTEST_DEMO_S <= seconds <= _LONGEST_DEMO_S:
        raise ConfigError(
            f"--duration: must be from {_SHORTEST_DEMO_S}s to {_LONGEST_DEMO_S // 60}m"
        )
    if is_postgres(records):
        raise ConfigError("--records: the demo keeps a store of its own; name a new file")
    try:
        from tailgate.demo.run import run_demo

        run_demo(cause, seconds, seed, store_path(records), html.expanduser(), as_json)
    except KeyboardInterrupt:
        print("\ntailgate: the demo was stopped", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def _setting(panel: str, default: str, text: str) -> Any:
    """An engine setting. It is None unless given, so that it can override --flat and --stock."""
    return typer.Option(help=text, show_default=default, rich_help_panel=panel)


def simulate(
    context: typer.Context,
    replicas: Annotated[int, typer.Option(help="How many, on consecutive ports.")] = 1,
    port: Annotated[int, typer.Option(help="The first port; 0 for any free ports.")] = 8000,
    model: Annotated[str, typer.Option(help="The model name they serve.")] = "sim",
    seed: Annotated[int, typer.Option(help="Seeds answer lengths, jitter and faults.")] = 0,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            help="Such as slow:replica=1,at=10s,for=1m,factor=3. Kinds: slow, freeze, crash, "
            "core_crash, restart, reject, buffer. May be repeated."
        ),
    ] = None,
    flat: Annotated[
        bool, typer.Option("--flat", help="Constant step time, ample capacity, no prefix cache.")
    ] = False,
    stock: Annotated[
        bool, typer.Option("--stock", help="Report only what vLLM does without extra flags.")
    ] = False,
    provider: Annotated[
        bool,
        typer.Option(
            "--provider",
            help="Act as a provider: OpenAI's and Anthropic's routes and cache rules, a cache TTL "
            "of 300 s, ample capacity, no /metrics.",
        ),
    ] = False,
    ttft_ms: Annotated[
        float | None, _setting("Speed", "20", "First token of a tiny prompt when idle.")
    ] = None,
    tpot_ms: Annotated[
        float | None, _setting("Speed", "10", "A step that decodes one short sequence.")
    ] = None,
    tokenize_ms: Annotated[
        float | None, _setting("Speed", "0", "Added before the queue per 1,000 prompt tokens.")
    ] = None,
    batch_ms: Annotated[
        float | None, _setting("Speed", "0.1", "Added to a step by each further sequence.")
    ] = None,
    context_ms: Annotated[
        float | None, _setting("Speed", "0.04", "Added per 1,000 tokens of context in the batch.")
    ] = None,
    prefill_ms: Annotated[
        float | None, _setting("Speed", "40", "Added per 1,000 prompt tokens computed.")
    ] = None,
    attention_ms: Annotated[
        float | None, _setting("Speed", "0.6", "Added for those, per 1,000 tokens before them.")
    ] = None,
    free_tokens: Annotated[
        float | None, _setting("Speed", "0", "So many of a step's tokens cost no prefill.")
    ] = None,
    jitter: Annotated[
        float | None, _setting("Speed", "0", "Sigma of a log-normal factor on each step.")
    ] = None,
    slots: Annotated[
        int | None, _setting("Capacity", "256", "Requests that a rank runs at once.")
    ] = None,
    chunk_tokens: Annotated[
        int | None, _setting("Capacity", "8192", "Tokens that a rank computes in one step.")
    ] = None,
    kv_tokens: Annotated[int | None, _setting("Capacity", "400000", "A rank's KV cache.")] = None,
    block_size: Annotated[int | None, _setting("Capacity", "16", "Tokens in a KV block.")] = None,
    max_model_len: Annotated[
        int | None, _setting("Capacity", "131072", "Most tokens of prompt plus answer.")
    ] = None,
    max_queued: Annotated[
        int | None, _setting("Capacity", "no limit", "Open requests above which it answers 503.")
    ] = None,
    prefix_caching: Annotated[
        bool | None, _setting("Capacity", "on", "Reuse the blocks of equal prefixes.")
    ] = None,
    cache_ttl_s: Annotated[
        float | None, _setting("Capacity", "no limit", "Seconds that an unused block stays cached.")
    ] = None,
    ranks: Annotated[
        int | None, _setting("Capacity", "1", "Data-parallel ranks behind each port.")
    ] = None,
    lockstep: Annotated[
        bool | None, _setting("Capacity", "on", "Ranks wait for each other at every step.")
    ] = None,
    answer_tokens: Annotated[
        int | None, _setting("Answers", "200", "Median answer length.")
    ] = None,
    reasoning_tokens: Annotated[
        int | None, _setting("Answers", "400", "Median reasoning length at medium effort.")
    ] = None,
    length_spread: Annotated[
        float | None, _setting("Answers", "0.8", "Log-normal sigma of both lengths.")
    ] = None,
    thinking: Annotated[
        bool | None, _setting("Answers", "off", "Reason when the request doesn't say.")
    ] = None,
    per_request_metrics: Annotated[
        bool | None, _setting("Answers", "on", "Report queue and prefill time beside usage.")
    ] = None,
    prompt_tokens_details: Annotated[
        bool | None, _setting("Answers", "on", "Report cached tokens in usage.")
    ] = None,
    request_id_headers: Annotated[
        bool | None, _setting("Answers", "on", "Answer with an x-request-id header.")
    ] = None,
    min_cache_tokens: Annotated[
        int | None, _setting("With --provider", "1024", "A shorter prefix is never cached.")
    ] = None,
    long_cache_ttl_s: Annotated[
        float | None, _setting("With --provider", "3600", "Seconds for a breakpoint with ttl 1h.")
    ] = None,
    spill_rpm: Annotated[
        float | None,
        _setting(
            "With --provider", "no limit", "Calls a minute that one machine takes of a prefix."
        ),
    ] = None,
    machines: Annotated[
        int | None, _setting("With --provider", "16", "Most machines that a prefix spills over.")
    ] = None,
) -> None:
    """Run simulated vLLM replicas, or a provider, on loopback until interrupted."""
    from tailgate.sim import EngineConfig, Fault, ProviderConfig, SettingError
    from tailgate.sim.http import serve_until_signalled

    if replicas < 1:
        _refuse(f"--replicas must be 1 or more, not {replicas}")
    if not 0 <= port <= _PORTS - replicas:
        _refuse(f"--port must be from 0 to {_PORTS - replicas}, not {port}")
    faults = []
    for text in fault or ():
        try:
            faults.append(Fault.parse(text))
        except ValueError as error:
            _refuse(f"--fault {text}: {error}")

    settings: dict[str, Any] = dict.fromkeys(_VLLM_EXTRAS, False) if stock else {}
    kind = ProviderConfig if provider else EngineConfig
    for field in fields(ProviderConfig):
        if context.params[field.name] is None:
            continue
        if field.name not in kind.__dataclass_fields__:
            _refuse(f"--{field.name.replace('_', '-')} needs --provider")
        settings[field.name] = context.params[field.name]
    try:
        config = kind.flat(**settings) if flat else kind(**settings)
        serve_until_signalled(replicas, config, port=port, seed=seed, faults=faults)
    except SettingError as error:
        _refuse(f"--{error.name.replace('_', '-')} {error.problem}")
    except ValueError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.strerror}; choose another --port, or 0 for any free one")


def _refuse(message: str) -> NoReturn:
    typer.echo(f"tailgate simulate: {message}", err=True)
    raise typer.Exit(2)
