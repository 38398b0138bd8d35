"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Upstreams = Annotated[
    list[str] | None,
    typer.Option(
        "--upstream", metavar="URL", help="A replica, with or without /v1. Repeat for several."
    ),
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]
Records = Annotated[
    str | None,
    typer.Option(
        metavar="PATH_OR_URL", help="A SQLite file or a PostgreSQL URL. [default: tailgate.db]"
    ),
]
