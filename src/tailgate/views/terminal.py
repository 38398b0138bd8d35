"""What all output to a terminal shares."""

from collections.abc import Container, Sequence

from rich.console import Console


def plain_console(soft_wrap: bool = False) -> Console:
    """It takes nothing in a user's names for markup."""
    return Console(highlight=False, markup=False, emoji=False, soft_wrap=soft_wrap)


def aligned(rows: Sequence[Sequence[str]], to_the_right: Container[int] = ()) -> list[str]:
    """A table that never crops or folds a cell, so that IDs and names can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if place in to_the_right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
