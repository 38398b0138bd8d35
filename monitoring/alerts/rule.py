"""What a rule is made of. Managed Prometheus accepts no other fields."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

# One Prometheus may watch several installations whose pools have the same names. Managed
# Prometheus also puts these four labels on every recorded series, so a sum that dropped one
# would match no recorded series.
SITE = "project_id, location, cluster, namespace"
POOL = f"{SITE}, pool"
REPLICA = f"{POOL}, replica"

PLACEHOLDER = re.compile(r"<(\w+)>")
PERCENT = "{{ $value | humanizePercentage }}"
COUNT = '{{ $value | printf "%.0f" }}'


def lines(*parts: str) -> str:
    return "\n".join(parts)


@dataclass(frozen=True)
class Recording:
    name: str
    expr: str

    def as_rule(self) -> dict[str, Any]:
        return {"record": self.name, "expr": self.expr}


@dataclass(frozen=True)
class Alert:
    """In `summary` and `command`, <name> stands for the value of that label."""

    name: str
    severity: Literal["ticket", "page"]
    expr: str
    hold: str
    summary: str
    meaning: str
    command: str
    steps: tuple[str, ...]
    annotations: dict[str, str] = field(default_factory=dict)

    def as_rule(self) -> dict[str, Any]:
        annotations = {
            "summary": PLACEHOLDER.sub(r"{{ $labels.\1 }}", self.summary),
            "description": self.meaning,
            "command": PLACEHOLDER.sub(_as_shell_word, self.command),
            "runbook": f"docs/alerts.md#{self.name.lower()}",
        }
        return {
            "alert": self.name,
            "expr": self.expr,
            "for": self.hold,
            "labels": {"severity": self.severity},
            "annotations": annotations | self.annotations,
        }


def _as_shell_word(label: re.Match[str]) -> str:
    """Clients choose the names of templates, and people paste the command into a shell."""
    return "'{{ reReplaceAll `'` `'\\''` $labels." + label[1] + " }}'"
