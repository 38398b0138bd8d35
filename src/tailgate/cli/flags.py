"""The flags that several commands share.

A group of flags is declared once, as the fields of a dataclass, and `with_flag_groups` hands it to
a command whole. A bad value is reported with the flag that gave it.
"""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tailgate.config import ConfigError, Settings, Sources, load_secrets, load_settings
from tailgate.gateway.headers import Pseudonyms
from tailgate.record import LONGEST_LABEL
from tailgate.store.location import fingerprint_key_beside, is_postgres, local_store, store_path
from tailgate.store.query import Selection
from tailgate.store.schema import storable
from tailgate.times import parse_period, parse_zone

if TYPE_CHECKING:
    from tailgate.store.records import RecordStore


INTERRUPTED = 130  # the exit code after Ctrl-C
_OWNER_ONLY = 0o600

Upstreams = Annotated[
    list[str] | None,
    typer.Option(
        "--upstream", metavar="URL", help="A replica, with or without /v1. Repeat for several."
    ),
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]
Records = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH_OR_URL", help="A SQLite file or a PostgreSQL URL. [default: tailgate.db]"
    ),
]
ManyRecords = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH_OR_URL",
        help="A SQLite file or a PostgreSQL URL. Repeat to read several. [default: tailgate.db]",
    ),
]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="From then: 2h (ago), 10:40, 2026-03-01T10:40.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Up to then.")]
Zone = Annotated[
    str | None,
    typer.Option("--tz", metavar="ZONE", help="Of times given and shown. [default: the machine's]"),
]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")]
App = Annotated[str | None, typer.Option(metavar="NAME", help="Only this app.")]
Template = Annotated[str | None, typer.Option(metavar="NAME", help="Only this template.")]
Replica = Annotated[str | None, typer.Option(metavar="NAME", help="Only this replica.")]
Run = Annotated[str | None, typer.Option(metavar="NAME", help="Only this run.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a dataclass parameter as its fields, and the command gets the dataclass."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[parameter.name] = group
            flags += inspect.signature(group).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def wrapped(**given: Any) -> None:
        gathered = {
            name: group(**{field.name: given.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**given, **gathered)

    flags.sort(key=lambda flag: flag.default is not flag.empty)  # --help lists required ones first
    by_keyword = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    vars(wrapped)["__signature__"] = inspect.Signature(by_keyword)
    return wrapped


@contextmanager
def reading_flag(flag: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{flag}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Filters:
    """The flags that choose records."""

    since: Since = None
    until: Until = None
    tz: Zone = None
    model: Model = None
    app: App = None
    template: Template = None
    replica: Replica = None
    run: Run = None

    @property
    def zone(self) -> tzinfo:
        return zone_of(self.tz)

    def selection(self) -> Selection:
        names = ("--since", "--until")
        since, until = parse_period(self.since, self.until, self.zone, datetime.now(UTC), names)
        return Selection(
            since=since,
            until=until,
            model=self.model,
            app=self.app,
            template=self.template,
            replica=self.replica,
            run=self.run,
        )


def zone_of(tz: str | None) -> tzinfo:
    with reading_flag("--tz"):
        return parse_zone(tz)


@dataclass(frozen=True)
class StoreFlags:
    """The flags that name the stores to read."""

    records: ManyRecords = None
    config: Config = None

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
        from tailgate.store.records import RecordStore  # it loads Polars

        return RecordStore(*(settings.records.url for settings in self.each))

    @property
    def files(self) -> list[Path | None]:
        """The files that no output may overwrite."""
        paths = [store_path(s.records.url) for s in self.each if not is_postgres(s.records.url)]
        endings = ("", "-wal", "-shm", ".key")
        return [self.config, *(Path(f"{path}{ending}") for path in paths for ending in endings)]

    def explain_command(self, record_id: str, tz: str | None) -> str:
        records = self.records and self.store.names  # a URL may hold a password
        return command_line("explain", record_id, records=records, config=self.config, tz=tz)


def only_store(records: list[str] | None) -> str | None:
    if records and len(records) > 1:
        raise ConfigError("--records: this command writes to one store, so give it once")
    return records[0] if records else None


def fingerprints_of(stores: Iterable[Settings], name: str) -> Iterator[str | None]:
    """A user's or session's name as each store has it. A missing key raises ConfigError last."""
    missing = None
    for settings in stores:
        try:
            yield fingerprinter(settings, _existing_key_beside)(name)
        except ConfigError as error:
            missing = error
    if missing:
        raise missing


def fingerprinter(
    settings: Settings, key_beside: Callable[[Path], bytes] = fingerprint_key_beside
) -> Callable[[str], str | None]:
    """Turns a name into its fingerprint. By default a missing key is made, as the gateway would."""
    only_the_key = Settings(fingerprint_key_env=settings.fingerprint_key_env)
    key = load_secrets(only_the_key, os.environ).fingerprint_key
    names = Pseudonyms(key or key_beside(local_store(settings.records)))
    return lambda name: names.of(storable(name[:LONGEST_LABEL]))


def _existing_key_beside(store: Path) -> bytes:
    path = store.with_name(store.name + ".key")
    try:
        key, problem = path.read_bytes().strip(), "is empty"
    except OSError as error:
        key, problem = b"", f"cannot be read ({error.strerror})"
    if not key:
        raise ConfigError(
            f"users and sessions are stored as fingerprints, and their key {path} {problem}; copy "
            "it from the gateway, set fingerprint_key_env as the gateway does, or give the "
            "fingerprint"
        )
    return key


def command_line(command: str, *arguments: str, **flags: object) -> str:
    """A command that is ready to paste. A flag that is None is left out, and a list repeats it."""
    given = []
    for name, value in flags.items():
        for one in value if isinstance(value, list) else [value]:
            given += [f"--{name}", str(one)] if one else []
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["tailgate", command, *given, "--", *arguments])
    return shlex.join(["tailgate", command, *arguments, *given])


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Called before the work, so that no work is lost and no input is overwritten by mistake."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if path.name.startswith("--"):
            raise ConfigError(f"{flag} needs a file name, and got {path}")
        if os.path.realpath(path) in taken:
            raise ConfigError(f"{flag} {path}: this command already uses that file; name another")
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            raise ConfigError(f"{flag} {path}: is a folder; name a file in it")
        if not os.access(path if os.access(path, os.F_OK) else path.parent, os.W_OK):
            raise ConfigError(f"{flag} {path}: cannot be written; name a file in a writable folder")
        taken.add(os.path.realpath(path))


def write_output(path: Path, text: str, private: bool = False) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            if private and path.is_file():  # a file that existed has kept its mode
                path.chmod(_OWNER_ONLY)
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
