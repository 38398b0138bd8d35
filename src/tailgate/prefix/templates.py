"""One ID for all requests whose system prompt and tools are nearly the same."""

import zlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise

import msgspec

from tailgate.prefix.lru import Lru

NO_TEMPLATE = "none"

# A long text is compared by its clauses. A short or unpunctuated one has too few, and is compared
# by its word pairs. In between both are kept, so that one more comma can't split a template.
_MIN_CLAUSES = 16
_ENOUGH_CLAUSES = 40
_MIN_CLAUSE_BYTES = 12
# Only a text's two ends are read: they stay put when something between them grows.
_CLAUSE_WINDOW = 4096
_WORD_WINDOW = 768
# The high bytes cut scripts that have no spaces, at places that depend only on the text.
_CLAUSE_ENDS = bytes.maketrans(b".,\x82", b"\n\n\n")
_WORD_ENDS = bytes.maketrans(b'",' + bytes(range(0x80, 0x88)), b" " * 10)

_CHANGED_SHARE = 0.2
_CHANGED_FEATURES = 6  # a date and a name, in a text too short for a share to mean much
_LOOKUP_KEYS = 6
_MAX_CANDIDATES = 6
_NAMING_FEATURES = 3


class _Sketch(msgspec.Struct, frozen=True, gc=False):
    """Hashes of a text's features. They are keyed by the process and never leave memory."""

    size: int
    clauses: Sequence[int]
    word_pairs: Sequence[int]

    def resembles(self, other: "_Sketch") -> bool:
        if abs(self.size - other.size) > max(self.size, other.size) * _CHANGED_SHARE + 128:
            return False
        if self.word_pairs and other.word_pairs:
            if _mostly_same(self.word_pairs, other.word_pairs, _CHANGED_FEATURES):
                return self.size <= 2 * _WORD_WINDOW or not self._clauses_differ(other)
        elif not self.size or not other.size:
            return self.size == other.size
        return bool(self.clauses and other.clauses) and not self._clauses_differ(other)

    def _clauses_differ(self, other: "_Sketch") -> bool:
        both = self.clauses and other.clauses
        return bool(both) and not _mostly_same(self.clauses, other.clauses, 3)


class _Template(msgspec.Struct, frozen=True, gc=False):
    system: _Sketch
    tools: _Sketch
    lookup_keys: list[int]

    def resembles(self, other: "_Template") -> bool:
        # The system prompt must match by itself, however long the tools that two apps share.
        return self.system.resembles(other.system) and (
            (self.has_minor_tools() and other.has_minor_tools())
            or self.tools.resembles(other.tools)
        )

    def has_minor_tools(self) -> bool:
        return self.tools.size <= self.system.size * _CHANGED_SHARE


class Templates:
    def __init__(self, digest: Callable[[bytes], bytes], max_templates: int = 512) -> None:
        self._digest = digest
        self._max_templates = max_templates
        self._known: OrderedDict[str, _Template] = OrderedDict()
        self._by_lookup_key: dict[int, list[str]] = {}
        self._exact: Lru[str] = Lru(4 * max_templates)
        self._tool_sketches: Lru[_Sketch] = Lru(32)

    def identify(self, system: bytes, tools: Sequence[bytes]) -> str:
        if not system and not tools:
            return NO_TEMPLATE
        tools_hash = hash(frozenset(tools))
        exact_key = hash((system, tools_hash))
        name = self._exact.get(exact_key)
        if name is None:
            name = self._match_or_add(system, tools, tools_hash)
            self._exact.put(exact_key, name)
        if name in self._known:
            self._known.move_to_end(name)
        return name

    def _match_or_add(self, system: bytes, tools: Sequence[bytes], tools_hash: int) -> str:
        tools_text = b"\n".join(sorted(tools))
        tools_sketch = self._tool_sketches.get(tools_hash) or _sketch(tools_text)
        self._tool_sketches.put(tools_hash, tools_sketch)
        system_sketch = _sketch(system)
        keys = _lookup_keys(system_sketch) + _lookup_keys(tools_sketch)
        template = _Template(system_sketch, tools_sketch, keys)

        votes = Counter(name for key in keys for name in self._by_lookup_key.get(key, ()))
        for name, _ in votes.most_common(_MAX_CANDIDATES):
            if template.resembles(self._known[name]):
                return name
        name = self._new_name(system, b"" if template.has_minor_tools() else tools_text)
        self._add(name, template)
        return name

    def _new_name(self, system: bytes, tools: bytes) -> str:
        """Named after a few of its features, so that other processes mostly pick the same name."""
        from_system, from_tools = _naming_features(system), _naming_features(tools)
        for count in (_NAMING_FEATURES, 4 * _NAMING_FEATURES):
            name = self._name(b"\xff".join(from_system[:count] + from_tools[:count]))
            if name not in self._known:
                return name
        return self._name(system + b"\xfe" + tools)

    def _name(self, features: bytes) -> str:
        return "t-" + self._digest(b"\xfftemplate" + features).hex()[:10]

    def _add(self, name: str, template: _Template) -> None:
        if name in self._known:
            self._remove(name)
        elif len(self._known) >= self._max_templates:
            self._remove(next(iter(self._known)))
        self._known[name] = template
        for key in template.lookup_keys:
            names = self._by_lookup_key.setdefault(key, [])
            if len(names) < 4 * _MAX_CANDIDATES:  # a feature of so many tells none apart
                names.append(name)

    def _remove(self, name: str) -> None:
        for key in self._known.pop(name).lookup_keys:
            names = self._by_lookup_key.get(key, [])
            if name in names:
                names.remove(name)
                if not names:
                    del self._by_lookup_key[key]


def _ends(text: bytes, window: int) -> bytes:
    return text if len(text) <= 2 * window else text[:window] + b"\n" + text[-window:]


def _clauses(text: bytes) -> list[bytes]:
    pieces = _ends(text, _CLAUSE_WINDOW).translate(_CLAUSE_ENDS).split(b"\n")
    return [piece for piece in pieces if len(piece) >= _MIN_CLAUSE_BYTES]


def _word_pairs(text: bytes) -> list[tuple[bytes, bytes]]:
    words = _ends(text, _WORD_WINDOW).translate(_WORD_ENDS).split()
    return list(pairwise(words)) or [(text[:_WORD_WINDOW], b"")]


def _sketch(text: bytes) -> _Sketch:
    clauses = set(map(hash, _clauses(text)))
    pairs = set(map(hash, _word_pairs(text))) if text and len(clauses) < _ENOUGH_CLAUSES else ()
    kept_clauses = list(clauses) if len(clauses) >= _MIN_CLAUSES else []
    return _Sketch(len(text), array("q", kept_clauses), array("q", list(pairs)))


def _lookup_keys(sketch: _Sketch) -> list[int]:
    """The smallest hashes: texts that share most features share some of these."""
    return sorted(sketch.clauses)[:_LOOKUP_KEYS] + sorted(sketch.word_pairs)[:_LOOKUP_KEYS]


def _mostly_same(ours: Sequence[int], theirs: Sequence[int], always_allowed: int) -> bool:
    total = max(len(ours), len(theirs))
    changed = total - len(set(ours).intersection(theirs))
    return changed <= max(total * _CHANGED_SHARE, min(always_allowed, (total - 1) // 2))


def _naming_features(text: bytes) -> list[bytes]:
    """In an order that every process agrees on, without those that look like a date or an ID."""
    features = set(_clauses(text))
    if len(features) < _ENOUGH_CLAUSES:
        features = set(map(b" ".join, _word_pairs(text)))
    ordered = sorted(features, key=zlib.crc32)
    steady = [f for f in ordered[:64] if f.translate(None, b"0123456789") == f]
    return steady or ordered
