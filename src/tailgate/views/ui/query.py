"""A page's query string, read as the command line's flags are."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from urllib.parse import urlencode

from tailgate.config import ConfigError
from tailgate.store.moments import parse_period, parse_zone
from tailgate.store.selection import Selection

NAMES = ("model", "app", "template", "replica", "run")
FILTERS = ("since", "until", *NAMES, "tz")
OF_THE_REPORT = (*FILTERS, "tests", "refresh")
TESTS = {"": None, "with": True, "without": False}
_KNOWN = (*OF_THE_REPORT, "q", "user", "session", "window", "id", "client_ms")
_LONGEST = 512


@dataclass(frozen=True)
class Query:
    given: Mapping[str, str]
    defaults: Mapping[str, str]  # the command's own flags; an empty field overrides one

    def __getitem__(self, name: str) -> str:
        return self.given.get(name, self.defaults.get(name, "")).strip()

    def check(self) -> None:
        for name in self.given:
            if name not in _KNOWN:
                raise ConfigError(f"there is no filter {name[:40]!r}; use {', '.join(FILTERS)}")
            if len(self[name]) > _LONGEST or "\0" in self[name]:
                raise ConfigError(f"{name}: must be text of at most {_LONGEST} characters")
        if self["tests"] not in TESTS:
            raise ConfigError("tests: must be empty, `with` or `without`")

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self["tz"])

    @property
    def filters(self) -> dict[str, str]:
        """Those to carry to another page."""
        return {name: self[name] for name in FILTERS if self[name] != self.defaults.get(name, "")}

    def selection(self, *more: str) -> Selection:
        times = (self["since"] or None, self["until"] or None)
        since, until = parse_period(*times, self.zone, datetime.now(UTC), ("since", "until"))
        equal = {name: self[name] or None for name in (*NAMES, *more)}
        return Selection(since=since, until=until, **equal)

    def link(self, path: str, **more: str) -> str:
        return f"{path}?{urlencode(self.filters | more)}".rstrip("?")

    def link_to(self, any_id: str) -> str:
        return self.link("/explain", id=any_id)
