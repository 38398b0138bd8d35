"""The `tailgate` command."""

import os
import pkgutil
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tailgate import __version__
from tailgate.config import ConfigError
from tailgate.errors import StoreError

# A command's module is imported when it is asked for, so that `serve` loads no analysis library.
_COMMANDS = {
    "serve": "serving:serve",
    "check": "serving:check",
    "demo": "serving:demo",
    "find": "analysis:find",
    "explain": "analysis:explain",
    "report": "analysis:report",
    "ui": "analysis:ui",
    "compare": "analysis:compare",
    "export": "analysis:export",
    "warm": "serving:warm",
    "simulate": "serving:simulate",
    "import": "importing:import_records",
    "load": "load:load",
}
_HEAVY = ("report", "ui", "export", "import", "compare")
_NICENESS = 10


def give_way(command: str | None) -> None:
    """Before any thread starts, as on Linux each has its own priority. It can't be undone."""
    if command in _HEAVY:
        with suppress(OSError):  # a sandbox may forbid it
            os.nice(max(0, _NICENESS - os.nice(0)))


_OWNER_ALONE = 0o077  # for every file and folder that a command or a library of its creates


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        command = pkgutil.resolve_name(f"tailgate.cli.{_COMMANDS[cmd_name]}")
        holder = typer.Typer(rich_markup_mode=None)
        if isinstance(command, typer.Typer):
            holder.add_typer(command, name=cmd_name)
        else:
            holder.command(cmd_name)(command)
        return typer.main.get_group(holder).commands[cmd_name]


app = typer.Typer(
    cls=_Commands,
    help="A drop-in gateway for LLM serving that tells you why a request was slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so keys
    rich_markup_mode=None,
)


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
