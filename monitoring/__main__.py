"""Writes every generated file."""

from pathlib import Path

from monitoring.alerts import GROUPS
from monitoring.dashboards import cache, replicas, workload
from monitoring.rule import rule_file, runbooks

ROOT = Path(__file__).parents[1]
CHART_FILES = Path("deploy/helm/tailgate/files")


def generated() -> dict[Path, str]:
    """The text of each, by its path in the repository."""
    page = (ROOT / "monitoring/alerts.md.in").read_text()
    files = {
        CHART_FILES / "alerts.yaml": rule_file(GROUPS),
        Path("docs/alerts.md"): page.replace("RUNBOOKS", runbooks(GROUPS)),
    }
    dashboards = {"workload-or-system": workload, "which-replica": replicas, "cache": cache}
    for name, dashboard in dashboards.items():
        # The chart gets copies, because Helm reads no file outside it.
        for folder in (Path("grafana"), CHART_FILES / "dashboards"):
            files[folder / f"{name}.json"] = dashboard.build()
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text)
        print(path)
