"""Telling that a name is meant for one of our own models, though no pool of ours serves it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

_FROM_SIZE = re.compile(r"[-_:]\d+(\.\d+)?b\b.*")
_SEPARATORS = ("", "-", "_", ":", ".", "@")
_NAMES_CACHED = 65_536


def is_meant_for(own: Iterable[str], model: str, pattern: str) -> bool:
    """Whether a model that a provider's `pattern` matches is one of the `own` names or globs.

    Letter case and a publisher's prefix don't count. Where the pattern is so wide that it covers
    one of ours, that model's family is ours too: other sizes, and adapters named after it.
    """
    asked = _plain(model)
    for given in own:
        name, family = _name_and_family(given)
        in_family = asked.startswith(family) and asked[len(family) :][:1] in _SEPARATORS
        is_related = in_family or ("*" in name and fnmatchcase(asked, name))
        if asked == name or (is_related and fnmatchcase(name, _plain(pattern))):
            return True
    return False


def _plain(name: str) -> str:
    return name.strip().casefold().rpartition("/")[2]


@lru_cache(_NAMES_CACHED)
def _name_and_family(given: str) -> tuple[str, str]:
    name = _plain(given)
    return name, _FROM_SIZE.sub("", name)
