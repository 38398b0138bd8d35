"""The flags that name a store, and the commands that are suggested on it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tailgate.cli import options
from tailgate.config import Settings, Sources, load_settings
from tailgate.store.location import is_postgres, store_path

if TYPE_CHECKING:
    from tailgate.store.records import RecordStore


@dataclass(frozen=True)
class StoreFlags:
    records: options.ManyRecords = None
    config: options.Config = None

    @cached_property
    def each(self) -> list[Settings]:
        """The settings, once with each store."""
        given: Sequence[str | None] = self.records or [None]
        return [load_settings(Sources(self.config, records=url), need_pools=False) for url in given]

    @property
    def settings(self) -> Settings:
        return self.each[0]

    @cached_property
    def store(self) -> "RecordStore":
        from tailgate.store.records import RecordStore

        return RecordStore(*(settings.records.url for settings in self.each))

    @property
    def files(self) -> list[Path | None]:
        """Those that no output may overwrite."""
        paths = [store_path(s.records.url) for s in self.each if not is_postgres(s.records.url)]
        endings = ("", "-wal", "-shm", ".key")
        return [self.config, *(Path(f"{path}{ending}") for path in paths for ending in endings)]

    def explain_command(self, record_id: str, tz: str | None) -> str:
        records = self.records and self.store.names  # a URL may hold a password
        return command_line("explain", record_id, records=records, config=self.config, tz=tz)


def command_line(command: str, *arguments: str, **flags: object) -> str:
    """One to suggest, ready to paste. A flag that is None is left out, and a list repeats one."""
    given = []
    for name, value in flags.items():
        for one in value if isinstance(value, list) else [value]:
            given += [f"--{name}", str(one)] if one else []
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["tailgate", command, *given, "--", *arguments])
    return shlex.join(["tailgate", command, *arguments, *given])
