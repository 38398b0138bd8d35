"""What `prompt_parts` gives, for a large prompt, in steps of a few milliseconds at most."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Raw

from tailgate.wire import prompt
from tailgate.wire.large_request import LARGEST_LIGHT, MOST_COMMAS, MOST_CONTAINERS, is_light
from tailgate.wire.outline import Steps, Unbalanced, count_parts, is_one_member, runs_of, trimmed
from tailgate.wire.prompt import MAX_BYTES, MAX_DECODED, MAX_ITEMS, UNREADABLE, Part

_decode_items = msgspec.json.Decoder(list[Raw]).decode


def large_prompt_parts(dialect: str, fields: Mapping[str, Raw]) -> Steps[list[Part]]:
    parts: dict[str, list[bytes]] = {}
    for name, kind in prompt.KINDS.get(dialect, ()):
        if (raw := fields.get(name)) is None or raw == prompt.NULL:
            continue
        value = memoryview(raw)
        yield
        if (
            kind == "messages"
            and len(raw) <= LARGEST_LIGHT
            and (plain := prompt.plain_messages(raw))
        ):
            parts[kind] = plain
        elif is_light(value):
            parts[kind] = prompt.items_of(kind, raw)
        elif kind in ("messages", "tools") and bytes(value[:1]) == b"[":
            parts[kind] = yield from _list(kind, value)
        elif (yield from _is_decodable(value)):
            parts[kind] = prompt.items_of(kind, raw)
        else:
            parts[kind] = [_undecoded(raw)]
        yield
    return prompt.in_order(parts)


def _list(kind: str, value: memoryview) -> Steps[list[bytes]]:
    items: list[bytes] = []
    room = MAX_BYTES
    for item in _members(value):
        if item is not None:
            room -= len(item)
            if kind == "tools" and len(value) > MAX_DECODED:
                items.append(prompt.verbatim(item))
            elif not (yield from _is_decodable(memoryview(item))):
                items.append(_undecoded(item))
            else:
                items.append(prompt.one_item(kind, item))
            if room <= 0 or len(items) == MAX_ITEMS:
                break
        yield
    return items


def _members(array: memoryview) -> Iterator[Raw | None]:
    with suppress(Unbalanced, *UNREADABLE):
        for run in runs_of(array):
            if run is None:
                yield None
            elif is_one_member(run):
                yield Raw(trimmed(run))
            else:
                yield from _short_members(b"[%b]" % bytes(run))


def _short_members(array: bytes) -> list[Raw]:
    try:
        return _decode_items(array)
    except ValueError:  # as `split_fields` is lenient
        return [Raw(json.dumps(item).encode()) for item in json.loads(array)[:MAX_ITEMS]]


def _is_decodable(value: memoryview) -> Steps[bool]:
    if len(value) > MAX_DECODED:
        return False
    if is_light(value):
        return True
    containers, commas = yield from count_parts(value)  # those in its strings cost nothing
    return containers <= MOST_CONTAINERS and commas <= MOST_COMMAS


def _undecoded(raw: Raw) -> bytes:
    """Token IDs, the usual case, read the same as in a shorter prompt."""
    if len(raw) <= MAX_DECODED:
        with suppress(*UNREADABLE):
            compact: bytes = msgspec.json.format(raw, indent=-1)
            is_wrapped = compact.startswith(b"[[") and compact.count(b"[") == 2
            return compact[1:-1] if is_wrapped else compact
    return prompt.verbatim(raw)
