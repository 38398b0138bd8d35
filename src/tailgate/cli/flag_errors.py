"""A bad value is reported with the flag that gave it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tailgate.config import ConfigError


@contextmanager
def reading_flag(flag: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{flag}: {error}") from None
