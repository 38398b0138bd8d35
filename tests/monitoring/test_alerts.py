"""The committed rules, on made-up series."""

import pytest

from monitoring.__main__ import CHART_FILES, ROOT
from tests.monitoring import cache_cases, fleet_cases, incident_cases, slo_cases
from tests.monitoring.scenarios import ALERTS, MANAGED, promtool

CASES = [*incident_cases.CASES, *cache_cases.CASES, *fleet_cases.CASES, *slo_cases.CASES]


def test_each_alert_has_a_firing_and_a_quiet_case():
    assert {case.alert for case in CASES if case.summary} == ALERTS.keys()
    assert {case.alert for case in CASES if not case.summary} == ALERTS.keys()


@pytest.mark.real
def test_promtool_has_no_complaint():
    promtool("check", "rules", "--lint-fatal", ROOT / CHART_FILES / "alerts.yaml")


@pytest.mark.real
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("added", [{}, MANAGED], ids=["plain", "managed"])
def test_case(case, added, tmp_path):
    case.check(tmp_path, added)
