"""Finds the earlier request that a prompt should have matched, and where the two part ways."""

from collections.abc import Sequence

import msgspec

from tailgate.prefix.fingerprints import BODY, HEAD, Fingerprints, Section
from tailgate.prefix.lru import Lru

TOOLS_REORDERED = "tools reordered"

_MAX_NEW_MESSAGES = 12  # that one turn may add and still be tied to the turn before
_MIN_ANCHOR_BYTES = 96  # "ok" and "thanks" are part of many conversations
_OUTLINE_BYTES = 1100  # measured, apart from digests and items


class Outline(msgspec.Struct, frozen=True, gc=False):
    """What is kept of a request to compare later ones with."""

    sections: tuple[Section, ...]
    digests: bytes


class Precedent(msgspec.Struct, frozen=True, gc=False):
    outline: Outline
    repeated_bytes: int  # how much of the new prompt would be cached had nothing changed


class Change(msgspec.Struct, frozen=True):
    part: str
    offset: int | None


class Precedents:
    """The latest request of each conversation and of each template."""

    def __init__(self, max_bytes: int) -> None:
        self._by_conversation: Lru[Outline] = Lru(max_bytes * 3 // 4)
        self._by_template: Lru[Outline] = Lru(max_bytes // 4)

    def find(self, model: str, template: str, prints: Fingerprints) -> Precedent | None:
        if body := prints.body:
            end = body.end
            last = len(body.item_sizes) - 1
            for position in range(last, max(last - _MAX_NEW_MESSAGES, -1), -1):
                if outline := self._by_conversation.get(_anchor(model, body, position)):
                    return Precedent(outline, end)
                end -= body.item_sizes[position] + 1
        outline = self._by_template.get((model, template))
        return Precedent(outline, prints.head_size) if outline else None

    def remember(self, model: str, template: str, prints: Fingerprints) -> None:
        outline = Outline(prints.sections, b"".join(prints.digests))
        items = sum([len(section.item_sizes) for section in prints.sections])
        weight = _OUTLINE_BYTES + len(outline.digests) + 16 * items
        self._by_template.put((model, template), outline, weight + len(model) + len(template))
        body = prints.body
        if body and sum(body.item_sizes[-2:]) >= _MIN_ANCHOR_BYTES:
            anchor = _anchor(model, body, len(body.item_sizes) - 1)
            self._by_conversation.put(anchor, outline, weight)


def _anchor(model: str, body: Section, position: int) -> int:
    """Two messages in a row identify a conversation, whatever happened to the ones before."""
    return hash((model, body.item_hashes[position], position and body.item_hashes[position - 1]))


def find_change(prints: Fingerprints, precedent: Precedent) -> Change | None:
    """The first difference inside what the prompt repeats. New content after that is no change."""
    earlier = {section.kind: section for section in precedent.outline.sections}
    kinds = {section.kind for section in prints.sections}
    for kind in earlier:
        if kind not in kinds and kind not in BODY:
            return Change(kind, None)
    for section in prints.sections:
        before = earlier.get(section.kind)
        if section.kind in BODY:
            return _changed_message(prints, precedent, section, before) if before else None
        if before is not None and before.item_hashes == section.item_hashes:
            continue
        if before is None or section.kind not in HEAD:
            return Change(section.kind, None)
        offset = _divergence(prints, precedent.outline, section.start, section.end)
        reordered = sorted(before.item_hashes) == sorted(section.item_hashes)
        return Change(TOOLS_REORDERED if reordered else section.kind, offset)
    return None


def _changed_message(
    prints: Fingerprints, precedent: Precedent, body: Section, before: Section
) -> Change | None:
    position = _common_length(body.item_hashes, before.item_hashes)
    start = body.start + sum(body.item_sizes[:position]) + position
    if start >= precedent.repeated_bytes or position == len(body.item_sizes):
        return None
    offset = _divergence(prints, precedent.outline, start, start + body.item_sizes[position])
    return Change(f"message {position + 1}", offset)


def _common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _divergence(prints: Fingerprints, outline: Outline, start: int, end: int) -> int:
    """Midway between the last checkpoint shared and the first that isn't, counted from `start`."""
    low, high = start, end
    for offset, digest in zip(prints.offsets, prints.digests, strict=True):
        if digest not in outline.digests:
            high = max(start, min(offset, end))
            break
        low = max(start, min(offset, end))
    return (low + high) // 2 - start
