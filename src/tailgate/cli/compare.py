"""`tailgate compare`."""

import re
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError


@with_flag_groups
def compare(
    *,
    a: Annotated[
        str,
        typer.Argument(
            metavar="A",
            help="Before: a `load --json` file, an export, or filters such as run=a, "
            "'replica!=x' or since=2h,until=1h.",
        ),
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="After, given in any of these ways.")],
    min_change: Annotated[
        str, typer.Option(metavar="PERCENT", help="The smallest change that counts.")
    ] = "5%",
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    source: StoreFlags,
    filters: Filters,
) -> None:
    """Say whether B is slower than A, beyond chance. Exits with 1 if it is worse."""
    from tailgate.cli.compare_sides import read_side
    from tailgate.diagnosis import comparison
    from tailgate.views.comparison import print_comparison

    least, shared, now = _share(min_change), filters.selection(), datetime.now(UTC)
    before, after = (read_side(text, shared, filters.zone, now, source) for text in (a, b))
    result = comparison.compare(before, after, least)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        print_comparison(result, (a, b), filters.zone)
    raise typer.Exit(int(result.verdict == "worse"))


def _share(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(%?)", text.strip())
    if not found or (not found[2] and 0 < float(found[1]) <= 1):  # 0.1 may mean 10% or 0.1%
        raise ConfigError(f"--min-change {text!r}: write a percentage, such as 10%")
    return float(found[1]) / 100
