"""The report as JSON values."""

import math
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.diagnosis.results import Finding
from tailgate.record import format_time
from tailgate.views.report.contents import Report

_PUBLIC = {"since": "from", "until": "to"}  # as in a finding's `where`


def report_json(report: Report) -> dict[str, Any]:
    document: dict[str, Any] = _builtin(report)
    return document


def _builtin(value: Any) -> Any:
    if isinstance(value, Finding):
        return _builtin(value.to_json())
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.metadata.get("json", True))
        return {_PUBLIC.get(name, name): _builtin(getattr(value, name)) for name in shown}
    if isinstance(value, dict):
        return {key: _builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_builtin(item) for item in value]
    if isinstance(value, datetime):
        return None if is_made_up(value) else format_time(value)
    if isinstance(value, float):
        return float(f"{value:.8g}") if math.isfinite(value) else None
    return value.item() if hasattr(value, "item") else value  # a numpy scalar
