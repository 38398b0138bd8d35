"""The `tailgate` command.

A command's module is imported only when that command is asked for. So `--help` is quick, and
`serve` loads no analysis library.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tailgate import __version__
from tailgate.config import ConfigError
from tailgate.errors import StoreError

# Each command's function in this package, and its line in `tailgate --help`.
_COMMANDS = {
    "serve": ("serving:serve", "Run the gateway."),
    "check": ("serving:check", "Check the settings and the replicas."),
    "demo": ("serving:demo", "Hide a fault in a simulated fleet, and diagnose it."),
    "find": ("analysis:find", "List the requests that were open around a time."),
    "explain": ("analysis:explain", "Show where one request's time went, and why."),
    "report": ("analysis:report", "Say why a period's slow requests were slow."),
    "ui": ("analysis:ui", "Serve the report in a browser, with filters and search."),
    "watch": ("watch:watch", "Diagnose all the time: incidents, alerts and the UI."),
    "compare": ("analysis:compare", "Say whether B is slower than A, beyond chance."),
    "plan": ("plan:plan", "Say what fewer replicas or more traffic would do."),
    "export": ("analysis:export", "Write records to a Parquet, CSV or JSON Lines file."),
    "import": ("importing:import_records", "Add a log, an export or spans to the records."),
    "warm": ("serving:warm", "Put prompts into every replica's cache, and verify the hit."),
    "load": ("load:load", "Run a load test, with or without the gateway."),
    "simulate": ("serving:simulate", "Run simulated vLLM replicas, or a provider."),
}
_HEAVY = ("report", "ui", "watch", "export", "import", "compare", "plan")
_NICENESS = 10
_OWNER_ALONE = 0o077  # the umask, for every file and folder that a command or a library creates


class _LazyCommands(Mapping[str, Any]):
    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)

    def __getitem__(self, name: str) -> Any:
        command = pkgutil.resolve_name(f"tailgate.cli.{_COMMANDS[name][0]}")
        holder = typer.Typer(rich_markup_mode=None)
        if isinstance(command, typer.Typer):
            holder.add_typer(command, name=name)
        else:
            holder.command(name)(command)
        return typer.main.get_group(holder).commands[name]


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands: Any = _LazyCommands()

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


app = typer.Typer(
    cls=_Group,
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


def give_way(command: str | None) -> None:
    """Lowers a heavy command's priority, so that it doesn't slow a gateway on the same machine.

    This must come before any thread starts, because on Linux each thread has its own priority.
    """
    if command in _HEAVY:
        with suppress(OSError):  # a sandbox may forbid it
            os.nice(max(0, _NICENESS - os.nice(0)))


def main() -> None:
    os.umask(_OWNER_ALONE)
    give_way(sys.argv[1] if sys.argv[1:] else None)
    try:
        app(prog_name="tailgate")
    except (ConfigError, StoreError) as error:
        print(f"tailgate: {error}", file=sys.stderr)
        sys.exit(2)
