"""What a rule is made of, and how it is written for Prometheus and for the manual.

A rule has only the fields that Google's Managed Prometheus accepts.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

# One Prometheus may watch several installations whose pools have the same names. Managed
# Prometheus also puts these four labels on every recorded series, so a sum that dropped one
# would match no recorded series.
SITE = "project_id, location, cluster, namespace"
POOL = f"{SITE}, pool"
REPLICA = f"{POOL}, replica"

_PLACEHOLDER = re.compile(r"<(\w+)>")
_PAGE_WIDTH = 104
_NEVER_WRAP = 10_000  # columns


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
    hold: str | None
    summary: str
    meaning: str
    command: str
    advice: str
    annotations: dict[str, str] = field(default_factory=dict)

    def as_rule(self) -> dict[str, Any]:
        annotations = {
            "summary": _PLACEHOLDER.sub(r"{{ $labels.\1 }}", self.summary),
            "description": self.meaning,
            "command": _PLACEHOLDER.sub(_as_shell_word, self.command),
            "runbook": f"docs/alerts.md#{self.name.lower()}",
        }
        return {
            "alert": self.name,
            "expr": self.expr,
            **({"for": self.hold} if self.hold else {}),
            "labels": {"severity": self.severity},
            "annotations": annotations | self.annotations,
        }

    def as_runbook(self) -> str:
        command = _PLACEHOLDER.sub(lambda label: label[1].upper(), self.command)
        when = f"after {self.hold}" if self.hold else "at once"
        text = f"**{self.severity.title()}, {when}.** {self.meaning} Run `{command}`. {self.advice}"
        wrapped = textwrap.fill(text, _PAGE_WIDTH, break_on_hyphens=False, break_long_words=False)
        return f"### {self.name}\n\n{wrapped}"


@dataclass(frozen=True)
class Group:
    name: str
    rules: Sequence[Alert | Recording]
    interval: str = "1m"


def lines(*parts: str) -> str:
    return "\n".join(parts)


def look_up(query: str, labels: str, part: str, otherwise: str = "") -> str:
    """For an annotation: a `part` of the series in `query` that has the alert's `labels`.

    `query` has {} in place of its matchers. What is looked up is no label of the alert, so it may
    be long, and it may change without ending the alert.
    """
    names = labels.split(", ")
    selector = "{" + ",".join(f"{name}=%q" for name in names) + "}"
    values = " ".join(f"$labels.{name}" for name in names)
    found = f'printf "{query.format(selector)}" {values} | query'
    if_found = "{{ with " + found + " }}{{ . | first | " + part + " }}"
    return if_found + "{{ else }}" + otherwise + "{{ end }}"


def _as_shell_word(label: re.Match[str]) -> str:
    """Clients choose the names of templates, and people paste the command into a shell."""
    return "'{{ reReplaceAll `'` `'\\''` $labels." + label[1] + " }}'"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def rule_file(groups: Sequence[Group]) -> str:
    written = [
        {"name": each.name, "interval": each.interval, "rules": [r.as_rule() for r in each.rules]}
        for each in groups
    ]
    text = yaml.dump({"groups": written}, Dumper=_Dumper, sort_keys=False, width=_NEVER_WRAP)
    return f"# Written by `python -m monitoring`. Edit monitoring/ instead.\n{text}"


def runbooks(groups: Sequence[Group]) -> str:
    rules = (rule for group in groups for rule in group.rules)
    return "\n\n".join(rule.as_runbook() for rule in rules if isinstance(rule, Alert))
