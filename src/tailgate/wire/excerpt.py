"""The two ends of a JSON document too large to keep, and the facts that can be read from them."""

import json
import re

from tailgate.wire.values import Json

EDGE_BYTES = 64 * 1024

# Inside a JSON string every quote is escaped, so these match real keys only.
_FIRST = re.compile(rb'"(type|id|status|model|responseId|modelVersion)"\s*:\s*"([^"\\]{1,256})"')
_LAST = re.compile(rb'"(finish_reason|stop_reason|finishReason)"\s*:\s*"([^"\\]{1,40})"')
_OBJECT = re.compile(rb'"(usage|usageMetadata|metrics|timings)"\s*:\s*(?=\{)')
_EVENT_NAME = re.compile(rb"event: ?([\w.]{1,80})")
_LARGEST_OBJECT = 4096
_MOST_OBJECTS = 8


class Excerpt:
    __slots__ = ("_head", "_tail")

    def __init__(self, start: bytes) -> None:
        self._head = start[:EDGE_BYTES]
        self._tail = start[-EDGE_BYTES:]

    def add(self, data: bytes) -> None:
        self._tail = (self._tail + data[-EDGE_BYTES:])[-EDGE_BYTES:]

    def fields(self) -> Json:
        """Identity, finish reason and usage, at whatever depth they stand."""
        found: Json = {}
        if name := _EVENT_NAME.match(self._head):
            found["type"] = name[1].decode()
        for key, value in _FIRST.findall(self._head):
            found.setdefault(key.decode(), value.decode(errors="replace"))
        for edge in (self._head, self._tail):
            for key, value in _LAST.findall(edge):
                found[key.decode()] = value.decode(errors="replace")
            for match in list(_OBJECT.finditer(edge))[-_MOST_OBJECTS:]:
                source = edge[match.end() : match.end() + _LARGEST_OBJECT].decode(errors="replace")
                try:
                    found[match[1].decode()] = json.JSONDecoder().raw_decode(source)[0]
                except (ValueError, RecursionError):
                    continue
        return found
