"""The flags of `tailgate plan`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tailgate.cli import flags
from tailgate.cli.flags import Filters, StoreFlags, check_outputs, with_flag_groups, write_output
from tailgate.report.plan import SETTINGS, Question
from tailgate.text import plain


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


@with_flag_groups
def plan(
    *,
    source: StoreFlags,
    replicas: Annotated[
        list[str] | None, _option("N", "So many replicas. [default: as there were]")
    ] = None,
    traffic: Annotated[
        list[str] | None, _option("FACTOR", "2 is twice as many requests a second.")
    ] = None,
    without: Annotated[
        list[str] | None, _option("APP", "Leave out this app. Repeat for several.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        _option("NAME=VALUE", f"Change one of {', '.join(SETTINGS)}. Repeat for several.", "--set"),
    ] = None,
    slo: Annotated[
        list[str] | None,
        _option("LIMITS", "Such as ttft=2s,tpot=80ms,target=99%. [default: the settings' slos]"),
    ] = None,
    had_replicas: Annotated[
        list[str] | None, _option("N", "How many there were, if the records don't say.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    html: Annotated[Path | None, _option("FILE", "Also write it as one page, with plots.")] = None,
    since: flags.Since = None,
    until: flags.Until = None,
    tz: flags.Zone = None,
    model: flags.Model = None,
    run: flags.Run = None,
) -> None:
    """Say what fewer replicas, more traffic or another setting would do, before anyone tries it."""
    given = {"replicas": replicas, "traffic": traffic, "without": without, "set": settings}
    given |= {"slo": slo, "had-replicas": had_replicas}
    question = Question.parse({name: texts or () for name, texts in given.items()}, "--")
    filters = Filters(since=since, until=until, tz=tz, model=model, run=run)
    selection = filters.selection()
    check_outputs({"--html": html}, source.files)

    from tailgate.plan.planner import make_plan
    from tailgate.report.contents import as_builtin
    from tailgate.views import plan as words
    from tailgate.views.html import render

    found = make_plan(source.store, selection, question, source.settings)
    if html:
        write_output(html, render("plan.html", plan=found, about=words, zone=filters.zone))
    if as_json:
        print(json.dumps(as_builtin(found), indent=2, allow_nan=False))
    else:
        words.print_plan(found, filters.zone)
    sys.stdout.flush()
    if html:
        print(f"Wrote {plain(html)}", file=sys.stderr)
