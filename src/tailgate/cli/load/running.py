"""Runs a load test until it ends or is interrupted, and writes out its results."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import typer
import uvloop

from tailgate.cli.load.common import Common, seconds, share
from tailgate.cli.output_files import check_outputs, write_output
from tailgate.config import ConfigError, Sources, check_proxy, load_settings
from tailgate.fleet.origin import Origin
from tailgate.gateway.transport.egress import proxy_for
from tailgate.load.experiments.base import Experiment
from tailgate.load.load_test import Choices, LoadTest
from tailgate.load.process import prepared_for_load
from tailgate.load.target import Target
from tailgate.views.load.progress import ProgressBar
from tailgate.views.load.terminal import print_results
from tailgate.views.load.wording import plan_in_words
from tailgate.views.text import plain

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
    from tailgate.views.load.page import load_page

    write_output(path, load_page(document))
    print(f"Wrote {plain(path)}", file=sys.stderr)
