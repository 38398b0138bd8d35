"""The committed dashboards, read as Grafana would."""

import json
import re

from monitoring.__main__ import ROOT

BOARDS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "grafana").glob("*.json")}


def panels():
    for name, board in BOARDS.items():
        yield from ((name, panel) for panel in board["panels"] if panel["type"] != "row")


def filled(text, values):
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], text)
