"""What every discovery source yields, and the interface that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str  # unique within one published set
    url: str
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    terminating: bool = False  # takes no new request, but may finish its streams
    uid: str = ""  # changes when another pod takes over the name


Publish = Callable[[list[Endpoint]], None]
Trouble = Callable[[str | None], None]


class DiscoveryError(Exception):
    """Its message names the cause and the fix, and holds no credential."""


class Discovery(Protocol):
    @property
    def destination(self) -> str:
        """What this source connects to."""

    async def list_once(self) -> list[Endpoint]:
        """The current set, or DiscoveryError."""

    async def run(self, publish: Publish, trouble: Trouble) -> None:
        """Until cancelled, publish the whole set, sorted by name, whenever it changes.

        A failure publishes nothing. `trouble` gets a sentence about it, and None once it is over.
        """
