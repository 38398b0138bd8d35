"""What `find` found, in the terminal."""

from collections.abc import Callable

from rich.text import Text

from tailgate.views.clock import day_and_time, time_of_day
from tailgate.views.find import Found
from tailgate.views.terminal import aligned, plain_console
from tailgate.views.text import duration_or_dash, plain

_HEADINGS = ("started", "total", "lost", "TTFT", "tokens", "replica", "request")
_NUMBERS = range(1, 5)


def print_found(found: Found, explain_command: Callable[[str], str]) -> None:
    console = plain_console(soft_wrap=True)
    console.print(plain(found.summary))
    if not found.matches:
        return
    rows = _cells(found)
    headings, *lines = aligned([_HEADINGS, *rows], _NUMBERS)
    indent = " " * (max(len(row[0]) for row in (_HEADINGS, *rows)) + 2)
    console.print(Text("\n" + headings, "dim"))
    for match, line in zip(found.matches, lines, strict=True):
        console.print(line)
        if match.marks or match.cause:
            app = f" (app {plain(match.record.app)})" if match.record.app else ""
            cause = (match.cause or "") + (": " if match.cause and match.marks else "")
            marks = plain(", ".join(match.marks))
            console.print(Text.assemble(indent, (cause, "bold red"), (marks, "yellow"), app))
    command = explain_command(found.matches[0].record.record_id)
    console.print(Text.assemble("\nMore on the first one:\n  ", (plain(command), "bold")))


def _cells(found: Found) -> list[tuple[str, ...]]:
    records = [match.record for match in found.matches]
    one_day = len({record.started_at.astimezone(found.zone).date() for record in records}) == 1
    short = one_day and found.searched and (found.searched.end - found.searched.start).days < 1
    return [
        (
            (time_of_day if short else day_and_time)(r.started_at, found.zone),
            *map(duration_or_dash, (r.total_ms, match.lost_ms, r.ttft_ms)),
            "-" if r.output_tokens is None else f"{r.output_tokens:,}",
            plain(r.replica or "-"),
            plain(r.request_id or r.record_id),
        )
        for match, r in zip(found.matches, records, strict=True)
    ]
