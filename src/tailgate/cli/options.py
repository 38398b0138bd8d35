"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tailgate.config import ConfigError

Upstreams = Annotated[
    list[str] | None,
    typer.Option(
        "--upstream", metavar="URL", help="A replica, with or without /v1. Repeat for several."
    ),
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]
Records = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH_OR_URL", help="A SQLite file or a PostgreSQL URL. [default: tailgate.db]"
    ),
]
ManyRecords = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH_OR_URL",
        help="A SQLite file or a PostgreSQL URL. Repeat to read several. [default: tailgate.db]",
    ),
]


def only_store(records: list[str] | None) -> str | None:
    if records and len(records) > 1:
        raise ConfigError("--records: this command writes to one store, so give it once")
    return records[0] if records else None
