"""The flags that name a store, and the commands that are suggested on it."""

import shlex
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
    records: options.Records = None
    config: options.Config = None

    @cached_property
    def settings(self) -> Settings:
        return load_settings(Sources(self.config, records=self.records), need_pools=False)

    @cached_property
    def store(self) -> "RecordStore":
        from tailgate.store.records import RecordStore

        return RecordStore(self.settings.records.url)

    @property
    def files(self) -> list[Path | None]:
        """Those that no output may overwrite."""
        if is_postgres(url := self.settings.records.url):
            return [self.config]
        endings = ("", "-wal", "-shm", ".key")
        return [self.config, *(Path(f"{store_path(url)}{ending}") for ending in endings)]

    def explain_command(self, record_id: str, tz: str | None) -> str:
        records = self.records and self.store.name  # a URL may hold a password
        return command_line("explain", record_id, records=records, config=self.config, tz=tz)


def command_line(command: str, *arguments: str, **flags: object) -> str:
    """One to suggest, ready to paste. Flags that are None are left out."""
    given = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["tailgate", command, *given, "--", *arguments])
    return shlex.join(["tailgate", command, *arguments, *given])
