"""What every framer shares: cutting a byte stream into events while holding a bounded amount."""

from abc import ABC, abstractmethod

from tailgate.wire.excerpt import Excerpt

MAX_HELD_BYTES = 1024 * 1024
END_MARKER = b"[DONE]"

# The bytes exactly as they came, and the data they carry, if any. An event too large to hold
# passes as several frames, and the last of them carries an excerpt.
Frame = tuple[bytes, bytes | Excerpt | None]


class Framer(ABC):
    """Frames' bytes, followed by `held`, always equal the bytes that were fed."""

    __slots__ = ("_excerpt", "_held", "_max_held")

    def __init__(self, max_held: int = MAX_HELD_BYTES) -> None:
        self._max_held = max_held
        self._held = bytearray()
        self._excerpt: Excerpt | None = None

    @abstractmethod
    def feed(self, data: bytes) -> list[Frame]: ...

    @abstractmethod
    def payload(self, event: bytes) -> bytes | None:
        """The data that a whole event carries."""

    @property
    def held(self) -> bytes:
        return bytes(self._held)

    @property
    def mid_event(self) -> bool:
        """Part of an unfinished event has been let through."""
        return self._excerpt is not None

    def _close_event(self, ending: bytes) -> Frame:
        if self._excerpt is not None:
            excerpt, self._excerpt = self._excerpt, None
            excerpt.add(ending)
            return ending, excerpt
        if self._held:
            ending = bytes(self._held) + ending
            self._held.clear()
        return ending, self.payload(ending)

    def _hold(self, unfinished: bytes, frames: list[Frame]) -> None:
        if not unfinished:
            return
        if self._excerpt is not None:
            self._excerpt.add(unfinished)
            frames.append((unfinished, None))
            return
        self._held += unfinished
        if len(self._held) > self._max_held:
            start = self.held
            self._held.clear()
            self._excerpt = Excerpt(start)
            frames.append((start, None))
