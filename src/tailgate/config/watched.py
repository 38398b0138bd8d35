"""Keys and certificates, which are replaced on disk while the gateway runs."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from tailgate.config.errors import ConfigError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Watched(Generic[T]):
    """What `read` makes of some files. Only its first ConfigError is fatal."""

    def __init__(self, read: Callable[[], T], files: Iterable[Path | None] = ()) -> None:
        self._read = read
        self._files = [file for file in files if file is not None]
        self._versions = [_version(file) for file in self._files]
        self._value = read()

    def current(self) -> T:
        if self._files and (versions := [_version(f) for f in self._files]) != self._versions:
            self._versions = versions
            try:
                self._value = self._read()
            except ConfigError as error:
                log.warning("%s. What was read before stays in use", error)
        return self._value


def _version(file: Path) -> tuple[int, int, int] | None:
    """Of the file that a link leads to, since Kubernetes updates a Secret by swapping a link."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
