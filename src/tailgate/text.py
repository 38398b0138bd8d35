"""Numbers and users' words for a terminal and a page."""

# Persian words and joined emoji need the two joiners, and some flags need the tag characters.
_JOINERS = frozenset(map(chr, (0x200C, 0x200D, *range(0xE0020, 0xE0080))))


def plain(value: object) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in str(value))


def duration_or_dash(ms: float | None) -> str:
    return "-" if ms is None else duration(ms)


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.99 < share < 1 else f"{share:.0%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == round(value) else f"{value:.3g}"


def duration(ms: float) -> str:
    if ms >= 120_000:
        return f"{ms / 60_000:.1f} min"
    if ms >= 1000:
        return f"{ms / 1000:.2f} s"
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:.1f} ms"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def times(ratio: float) -> str:
    return f"{ratio:.0f} times" if ratio >= 10 else f"{ratio:.1f} times"


def describe_change(part: str, offset: int | None) -> str:
    """A Record's `changed_part` and `changed_offset` in words."""
    if part == "tools reordered":
        return part
    name = "system prompt" if part == "system" else part
    if offset is None:
        return (
            f"{name} added or removed" if part in ("system", "tools") else f"the {part} parameter"
        )
    if offset <= 16:
        return f"{name}, at the start"
    rounded = round(offset, min(-1, 2 - len(str(offset))))
    return f"{name}, about {rounded:,} bytes in"
