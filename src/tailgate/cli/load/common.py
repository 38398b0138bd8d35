"""The flags that all load tests take, and the reading of their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tailgate.cli.flag_errors import reading_flag
from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.load.bounds import LONGEST_RUN_S, MOST_REQUESTS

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
        from tailgate.load.api import api_named_in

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
