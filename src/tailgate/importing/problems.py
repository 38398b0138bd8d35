"""What can be wrong with a log, and what its reader should be told."""

from collections import Counter
from dataclasses import dataclass, field

_LONGEST_SHOWN = 40


class LogError(Exception):
    """The file cannot be read as asked. Skipping rows would not help."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


@dataclass
class Remarks:
    place: str = "line"  # what rows are counted in
    bad_rows: int = 0
    first_bad: tuple[int, str] | None = None
    passed_over: Counter[str] = field(default_factory=Counter)  # rows that are no requests, by kind
    notes: list[str] = field(default_factory=list)

    def bad(self, line: int, cause: str, rows: int = 1) -> None:
        self.bad_rows += rows
        self.first_bad = min(self.first_bad or (line, cause), (line, cause))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def shown(value: object) -> str:
    """A long value may be a prompt that slipped into the wrong column, so it is never quoted."""
    text = str(value)
    if len(text) > _LONGEST_SHOWN or len(text.split()) > 6:
        return f"a text of {len(text):,} characters"
    return repr(text)
