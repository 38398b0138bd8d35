"""Numbers and users' words for a terminal and a page."""

from tailgate.diagnosis.words import counted as counted
from tailgate.diagnosis.words import describe_change as describe_change
from tailgate.diagnosis.words import duration as duration


def plain(value: object) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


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
