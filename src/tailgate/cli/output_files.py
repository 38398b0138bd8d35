"""Files that a command writes its results to."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tailgate.config import ConfigError


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Before the work, so that it isn't lost, and a slip of the hand overwrites no input."""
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
            if private and path.is_file():  # one that was there has kept its mode
                path.chmod(0o600)
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
