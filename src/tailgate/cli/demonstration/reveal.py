"""The hidden fault, and whether the diagnosis found it."""

from dataclasses import dataclass
from pathlib import Path

from tailgate.cli.demonstration.scenarios import Scenario, replica_name
from tailgate.cli.store_flags import command_line
from tailgate.views.report import Report


@dataclass(frozen=True)
class Reveal:
    cause: str
    replica: str | None
    story: str
    found: bool
    judgement: str


def reveal(cause: str, scenario: Scenario, report: Report) -> Reveal:
    """Found means that the first finding has the right cause, and the right replica if any."""
    replica = None if scenario.victim is None else replica_name(scenario.victim)
    named = [(finding.cause, finding.where.replica) for finding in report.findings]
    right = [what == cause and replica in (None, where) for what, where in named]
    first = " on ".join(filter(None, named[0])) if named else "no cause"
    if report.verdict == "insufficient_data":
        found, judgement = False, "Missed: there were too few requests for a verdict."
    elif cause == "none":
        found = report.verdict == "workload"
        judgement = "Right: the system was not blamed." if found else f"Wrong: it named {first}."
    elif found := any(right[:1]):
        judgement = f"Found: the first finding is {first}."
    elif any(right):
        judgement = f"Partly found: it is named, but after {first}."
    else:
        judgement = f"Missed: the diagnosis named {first}."
    if not found and first == "gateway_overload":
        judgement += " That one wasn't staged: this machine was too busy. Try again when it's idle."
    return Reveal(cause, replica, scenario.story, found, judgement)


def next_commands(report: Report, store: Path) -> list[str]:
    """About a request that the first finding covers, or else the slowest."""
    cause = report.findings[0].cause if report.findings else None
    commands = []
    for point in sorted(report.slowest, key=lambda point: point.cause != cause)[:1]:
        minute = f"{point.started_at.astimezone(report.zone):%H:%M}"
        commands.append(command_line("explain", point.request_id or point.record_id, records=store))
        commands.append(command_line("find", around=minute, user="alice", records=store))
    other = "cache_miss" if cause == "kv_pressure" else "kv_pressure"
    return [*commands, command_line("ui", records=store), command_line("demo", fault=other)]
