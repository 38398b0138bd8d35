"""Made-up series, and `promtool test rules` to run the committed rules on them."""

import json
import subprocess
from dataclasses import dataclass, field
from itertools import accumulate

import yaml

from monitoring.__main__ import CHART_FILES, ROOT
from tests.real.parts import program

HOUR, DAY = 60, 24 * 60
SITE = {"cluster": "serving", "namespace": "llm"}
# Managed Prometheus puts these on every scraped series, and on the result of every rule.
MANAGED = SITE | {"project_id": "bank", "location": "europe-west2"}
STALE = "stale"  # the marker that Prometheus writes when a series ends
GATEWAYS = ("tailgate-0", "tailgate-1")
GROUPS = yaml.safe_load((ROOT / CHART_FILES / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}


def changes(before, at, after, until=float("inf")):
    return lambda minute: after if at <= minute < until else before


def value_at(value, minute):
    return value(minute) if callable(value) else value


@dataclass
class Series:
    """A number or a function of the minute: a gauge's value, or a counter's rise per minute."""

    name: str
    value: object
    labels: dict

    def as_input(self, minutes, step, added):
        values = [value_at(self.value, minute) for minute in range(0, minutes + 1, step)]
        if self.name.endswith(("_total", "_sum", "_count", "_bucket")):
            values = accumulate((value * step for value in values[:-1]), initial=0)
        text = " ".join({None: "_", STALE: STALE}.get(one) or f"{one:.4f}" for one in values)
        return {"series": selector(self.name, added | self.labels), "values": text}


def selector(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def series(name, value, gateways=GATEWAYS[:1], **labels):
    return [Series(name, value, SITE | labels | {"instance": gateway}) for gateway in gateways]


def engine(signal, value, replica="a"):
    return series(f"tailgate_engine_{signal}", value, GATEWAYS, pool="qwen", replica=replica)


@dataclass
class Case:
    """With a `summary`, the alert fires at the end with those `labels`. Without, it never does."""

    alert: str
    story: str
    inputs: list
    summary: str | None = None
    labels: dict = field(default_factory=dict)
    annotations: dict = field(default_factory=dict)
    minutes: int = 30
    not_before: int = 1
    step: int = 1
    has_site: bool = True
    resolves: bool = False  # it fired, but no longer does
    only_in: range | None = None  # the minutes in which it fires, as one and the same alert

    def __str__(self):
        return f"{self.alert}: {self.story}"

    def as_test(self, added):
        fired = selector("ALERTS", {"alertname": self.alert, "alertstate": "firing"})
        quiet = self.not_before if self.summary else self.minutes
        ever = f"count(max_over_time({fired}[30d]))"
        counts = [(f"absent({ever}) or {fired}" if self.resolves else ever, quiet, 0)]
        if self.only_in:
            counts += [(f"count({fired})", m, int(m in self.only_in)) for m in range(self.minutes)]
            counts.append((ever, self.minutes, 1))
        return {
            "interval": f"{self.step}m",
            "input_series": [one.as_input(self.minutes, self.step, added) for one in self.inputs],
            "promql_expr_test": [
                {"expr": expr, "eval_time": f"{minute}m", "exp_samples": [{"value": 1}] * count}
                for expr, minute, count in counts
            ],
            "alert_rule_test": [self._firing(added)] if self.summary else [],
        }

    def _firing(self, added):
        rule = ALERTS[self.alert]
        alert = {
            "exp_labels": (SITE if self.has_site else {}) | added | rule["labels"] | self.labels,
            "exp_annotations": rule["annotations"] | {"summary": self.summary} | self.annotations,
        }
        last = self.only_in[-1] if self.only_in else self.minutes
        return {"alertname": self.alert, "eval_time": f"{last}m", "exp_alerts": [alert]}

    def _rules_needed(self, added):
        """Others only cost time. What an alert needs must come before it, in its group."""
        alert = ALERTS[self.alert]
        (rules,) = (group["rules"] for group in GROUPS if alert in group["rules"])
        needed, used = [alert], str(alert) if self.summary else alert["expr"]
        for rule in reversed(rules[: rules.index(alert)]):
            if "record" in rule and rule["record"] in used:
                needed.insert(0, rule)
                used += rule["expr"]
        labelled = [rule | {"labels": rule.get("labels", {}) | added} for rule in needed]
        return {"groups": [{"name": "needed", "rules": labelled}]}

    def check(self, folder, added):
        """`added` are the labels that Prometheus adds to all inputs and results."""
        (folder / "rules.yaml").write_text(json.dumps(self._rules_needed(added)))
        tests = {
            "rule_files": ["rules.yaml"],
            "evaluation_interval": f"{self.step}m",
            "tests": [self.as_test(added)],
        }
        (folder / "test.yaml").write_text(json.dumps(tests))
        promtool("test", "rules", folder / "test.yaml")


def promtool(*arguments):
    command = [program("promtool", "apt-get install prometheus"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
