"""`tailgate export`."""

from pathlib import Path
from typing import Annotated

import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.store_flags import StoreFlags
from tailgate.store.selection import Selection
from tailgate.views.text import counted, plain


@with_flag_groups
def export(
    *,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Ends in .parquet, .csv or .jsonl (also .gz).")
    ],
    source: StoreFlags,
    filters: Filters,
) -> None:
    """Write records to a Parquet, CSV or JSON Lines file."""
    from tailgate.store.exporting import export_records

    selection, store = filters.selection(), source.store
    count = export_records(store.batches(selection), file)
    if count:
        print(plain(f"Exported {counted(count, 'record')} to {file}"))
    else:
        why = "yet" if selection == Selection() else "that match the filters"
        print(plain(f"Exported no records to {file}: {store.name} has none {why}"))
