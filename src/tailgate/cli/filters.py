"""The flags that choose records."""

from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Annotated

import typer

from tailgate.cli.flag_errors import reading_flag
from tailgate.store.moments import parse_period, parse_zone
from tailgate.store.selection import Selection

Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="From then: 2h (ago), 10:40, 2026-03-01T10:40.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Up to then.")]
Zone = Annotated[
    str | None,
    typer.Option("--tz", metavar="ZONE", help="Of times given and shown. [default: the machine's]"),
]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")]
App = Annotated[str | None, typer.Option(metavar="NAME", help="Only this app.")]
Template = Annotated[str | None, typer.Option(metavar="NAME", help="Only this template.")]
Replica = Annotated[str | None, typer.Option(metavar="NAME", help="Only this replica.")]
Run = Annotated[str | None, typer.Option(metavar="NAME", help="Only this run.")]


@dataclass(frozen=True, kw_only=True)
class Filters:
    since: Since = None
    until: Until = None
    tz: Zone = None
    model: Model = None
    app: App = None
    template: Template = None
    replica: Replica = None
    run: Run = None

    @property
    def zone(self) -> tzinfo:
        return zone_of(self.tz)

    def selection(self) -> Selection:
        names = ("--since", "--until")
        since, until = parse_period(self.since, self.until, self.zone, datetime.now(UTC), names)
        return Selection(
            since=since,
            until=until,
            model=self.model,
            app=self.app,
            template=self.template,
            replica=self.replica,
            run=self.run,
        )


def zone_of(tz: str | None) -> tzinfo:
    with reading_flag("--tz"):
        return parse_zone(tz)
