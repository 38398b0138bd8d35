"""What `find` found, in the terminal."""

from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from tailgate.views.clock import day_and_time, time_of_day
from tailgate.views.find import Found
from tailgate.views.text import duration, plain

_HEADINGS = ("started", "total", "TTFT", "tokens", "replica", "request")
_NUMBERS = range(1, 4)


def print_found(found: Found, explain_command: Callable[[str], str]) -> None:
    """Aligned by hand: a table would crop or fold the IDs, which are there to be copied."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(plain(found.summary))
    if not found.matches:
        return
    rows = _cells(found)
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]

    def aligned(cells: tuple[str, ...]) -> str:
        return "  ".join(
            cell.rjust(width) if place in _NUMBERS else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()

    console.print(Text("\n" + aligned(_HEADINGS), "dim"))
    for match, cells in zip(found.matches, rows, strict=True):
        console.print(aligned(cells))
        if match.marks:
            app = f" (app {plain(match.record.app)})" if match.record.app else ""
            indent = " " * (widths[0] + 2)
            console.print(Text.assemble(indent, (plain(", ".join(match.marks)), "yellow"), app))
    command = explain_command(found.matches[0].record.record_id)
    console.print(Text.assemble("\nWhy the slowest was slow:\n  ", (plain(command), "bold")))


def _cells(found: Found) -> list[tuple[str, ...]]:
    records = [match.record for match in found.matches]
    one_day = len({record.started_at.astimezone(found.zone).date() for record in records}) == 1
    short = one_day and found.searched and (found.searched.end - found.searched.start).days < 1
    return [
        (
            (time_of_day if short else day_and_time)(r.started_at, found.zone),
            *("-" if ms is None else duration(ms) for ms in (r.total_ms, r.ttft_ms)),
            "-" if r.output_tokens is None else f"{r.output_tokens:,}",
            plain(r.replica or "-"),
            plain(r.request_id or r.record_id),
        )
        for r in records
    ]
