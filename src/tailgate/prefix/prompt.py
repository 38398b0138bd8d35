"""What is left of a prompt once its text is dropped."""

from bisect import bisect_left, bisect_right

import msgspec

from tailgate.prefix.changes import Change, Precedent, find_change
from tailgate.prefix.fingerprints import Fingerprints


class Prompt(msgspec.Struct, frozen=True, gc=False):
    model: str
    template: str
    size: int  # bytes of text, on the scale of `PrefixTracker.warm`
    routing_key: int  # 64 bits, the same for each turn of a conversation and in every process
    prints: Fingerprints
    precedent: Precedent | None

    @property
    def head_key(self) -> int:
        """Like `routing_key`, for the system prompt and tools alone. There must be some."""
        return int.from_bytes(self.prints.digests[self.checkpoints(self.prints.head_size) - 1])

    def stored(self) -> list[tuple[int, str]]:
        """The Record's `prefix`."""
        return self.prints.stored()

    def checkpoints(self, length: int) -> int:
        """How many fingerprints lie within the first `length` bytes."""
        return bisect_right(self.prints.offsets, length)

    def digest_at(self, length: int) -> bytes:
        """The last fingerprint within the first `length` bytes; empty if there is none."""
        count = self.checkpoints(length)
        return self.prints.digests[count - 1] if count else b""

    def shared_bytes(self, other: "Prompt") -> int:
        """Up to the last fingerprint that both have."""
        ours, theirs = self.prints.digests, other.prints.digests
        both = range(min(len(ours), len(theirs)))
        equal = bisect_left(both, True, key=lambda depth: ours[depth] != theirs[depth])
        return self.prints.offsets[equal - 1] if equal else 0

    def change(self, share: float) -> Change | None:
        """What kept `share` of the prompt from being a prefix of an earlier one, if anything."""
        if self.precedent and self.precedent.repeated_bytes >= share * self.size:
            return find_change(self.prints, self.precedent)
        return None
