"""The `tailgate` command. Each subcommand imports what it needs when it runs."""

import os
import sys
from typing import Annotated

import typer

from tailgate import __version__
from tailgate.cli.check import check
from tailgate.cli.compare import compare
from tailgate.cli.demo import demo
from tailgate.cli.explain import explain
from tailgate.cli.export import export
from tailgate.cli.find import find
from tailgate.cli.importing import import_records
from tailgate.cli.load import load
from tailgate.cli.priority import give_way
from tailgate.cli.report import report
from tailgate.cli.serve import serve
from tailgate.cli.simulate import simulate
from tailgate.cli.ui import ui
from tailgate.cli.warm import warm
from tailgate.config import ConfigError
from tailgate.store.errors import StoreError

_OWNER_ALONE = 0o077  # for every file and folder that a command or a library of its creates

app = typer.Typer(
    help="A drop-in gateway for LLM serving that tells you why a request was slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so keys
    rich_markup_mode=None,
)
for command in (serve, check, demo, find, explain, report, ui, compare, export, warm, simulate):
    app.command()(command)
app.command("import")(import_records)
app.add_typer(load, name="load")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tailgate {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    os.umask(_OWNER_ALONE)
    give_way(sys.argv[1] if sys.argv[1:] else None)
    try:
        app(prog_name="tailgate")
    except (ConfigError, StoreError) as error:
        print(f"tailgate: {error}", file=sys.stderr)
        sys.exit(2)
