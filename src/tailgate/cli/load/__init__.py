"""`tailgate load`."""

import typer

from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.load.replay import replay
from tailgate.cli.load.synthetic import cold, sweep, ttl

load = typer.Typer(
    help="Load tests of an OpenAI- or Anthropic-style URL, with or without the gateway.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (cold, ttl, replay, sweep):
    load.command()(with_flag_groups(command))
