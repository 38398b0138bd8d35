"""The demo from start to end."""

import asyncio
import json
import signal
import tempfile
from collections.abc import Coroutine
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uvloop
from rich.text import Text

from tailgate.cli.demonstration import kept_files
from tailgate.cli.demonstration.progress import Progress
from tailgate.cli.demonstration.reveal import Reveal, next_commands, reveal
from tailgate.cli.demonstration.scenarios import scenario_for
from tailgate.cli.demonstration.staging import play
from tailgate.config import ConfigError
from tailgate.load.sender import LoadError
from tailgate.store.moments import parse_zone
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.report import load_report, print_report, report_html, report_json
from tailgate.views.terminal import plain_console
from tailgate.views.text import plain


def run_demo(cause: str, seconds: float, seed: int, store: Path, page: Path, as_json: bool) -> None:
    kept_files.check_store(store)
    kept_files.check_page(page, store)
    scenario = scenario_for(cause, seconds, seed)
    progress = Progress(scenario)
    try:
        with tempfile.TemporaryDirectory(prefix="tailgate-demo-") as folder:
            draft = Path(folder) / "tailgate.db"
            kept_files.borrow_key(store, draft)
            _run(play(scenario, seed, draft, progress.started, progress.answered))
            kept_files.keep(draft, store)
        report = load_report(RecordStore(str(store)), Selection(), parse_zone(None))
        page.write_text(report_html(report), encoding="utf-8")
    except (OSError, LoadError) as error:
        raise ConfigError(f"the demo could not finish: {error}") from None
    revealed = reveal(cause, scenario, report)
    if as_json:
        about = asdict(revealed) | {"seed": seed, "records": str(store), "html": str(page)}
        print(json.dumps(report_json(report) | {"demo": about}, indent=2))
    else:
        print_report(report)
        _print_ending(revealed, page, next_commands(report, store))


def _run(staging: Coroutine[Any, Any, None]) -> None:
    """Any signal to stop unwinds it, which ends the gateway, and then acts as Ctrl-C does."""

    async def until_signalled() -> None:
        task = asyncio.create_task(staging)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    try:
        uvloop.run(until_signalled())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


def _print_ending(revealed: Reveal, page: Path, commands: list[str]) -> None:
    console = plain_console(soft_wrap=True)
    console.print(
        Text.assemble((f"\nHidden fault: {revealed.cause}", "bold"), f"\n{revealed.story}.")
    )
    console.print(Text(revealed.judgement, "bold green" if revealed.found else "bold red"))
    console.print(f"\nThe report with its charts is in {plain(page)}. Try next:")
    for command in commands:
        console.print(f"  {plain(command)}")
