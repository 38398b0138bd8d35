"""Flags that several commands take, declared once as the fields of a dataclass."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any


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
