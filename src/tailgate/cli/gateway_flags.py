"""The flags of `serve` and `check`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from tailgate.cli import options
from tailgate.config import Sources


@dataclass(frozen=True)
class GatewayFlags:
    upstream: options.Upstreams = None
    config: options.Config = None
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For clients. [default: 127.0.0.1:8080]")
    ] = None
    admin_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For metrics and records. [default: 127.0.0.1:9464]"
        ),
    ] = None
    records: options.Records = None
    access_log: Annotated[
        bool | None,
        typer.Option(
            "--access-log/--no-access-log", help="A JSON line per request on standard output."
        ),
    ] = None

    @property
    def sources(self) -> Sources:
        upstreams, records = tuple(self.upstream or ()), options.only_store(self.records)
        return Sources(
            self.config, upstreams, self.listen, self.admin_listen, records, self.access_log
        )
