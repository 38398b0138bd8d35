"""The results in a terminal."""

from rich.table import Table

from tailgate.views.load.tables import tables
from tailgate.views.load.wording import Json, facts, headline
from tailgate.views.terminal import plain_console
from tailgate.views.text import plain


def print_results(document: Json) -> None:
    console = plain_console()
    console.print(f"\n{headline(document)}\n", style="bold")
    for table in tables(document):
        drawn = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
        for position, column in enumerate(table.columns):
            heading = "\n".join(column.rsplit(" ", 1))
            drawn.add_column(heading, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*row)
        console.print(drawn, "")
    listing = Table.grid(padding=(0, 2))
    listing.add_column(style="dim", no_wrap=True)
    listing.add_column(overflow="fold")
    for name, words in facts(document):
        listing.add_row(name, words)
    for warning in document["warnings"]:
        listing.add_row("Note", plain(warning), style="yellow")
    console.print(listing)
