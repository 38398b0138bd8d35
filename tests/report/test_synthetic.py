"""Load tests and warm-ups among the users' requests."""

import html

import pytest
from msgspec.structs import replace

from benchmarks.trials import run_trial
from tests.report.command import as_json, flowed, run
from tests.report.stores import story, write_store
from tests.support.ui import visiting

COUNTS = {"load_requests": 45, "warmup_requests": 2, "runs": ["sweep-1", "tiny"]}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """150 requests of users on healthy replicas, and a load test that alone met the slow one."""
    records = [replace(record, cost=1.0) for record in story()[:400]]
    slow = [record for record in records if record.replica == "pod-3"]
    healthy = [record for record in records if record.replica != "pod-3"]
    tests = [replace(record, source="load", run="sweep-1") for record in slow[:40]]
    tests += [replace(record, source="load", run="tiny") for record in healthy[150:155]]
    tests += [replace(record, source="warmup", run=None) for record in healthy[155:157]]
    return write_store(tmp_path_factory.mktemp("tests"), [*healthy[:150], *tests])


def test_beside_real_traffic_they_are_left_out_and_the_report_says_so(store, tmp_path):
    text = flowed(run(store, "--html", tmp_path / "r.html"))
    for form in (text, html.unescape((tmp_path / "r.html").read_text())):
        assert "Left out: 45 load-test requests and 2 warm-up requests." in form
        assert "--with-tests" in form
        assert "sweep-1 or tiny" in form


def test_they_are_shown_when_asked_for(store):
    found = as_json(store, "--with-tests")
    assert found["synthetic"] == COUNTS | {"left_out": False}
    assert (found["requests"], found["cost"]["total"], found["verdict"]) == (197, 197, "system")


def test_a_few_stray_calls_do_not_hide_a_load_test(tmp_path):
    tests = [replace(record, source="load") for record in story()[3:200]]
    found = as_json(write_store(tmp_path, [*story()[:3], *tests]))
    assert (found["requests"], found["synthetic"]["left_out"]) == (200, False)
    assert found["cache"]["requests"] == 200


@pytest.mark.parametrize("flags", [(), ("--without-tests",)])
def test_they_are_left_out_of_every_figure(store, flags):
    found = as_json(store, *flags)
    assert found["synthetic"] == COUNTS | {"left_out": True}
    assert (found["requests"], found["cost"]["total"], found["verdict"]) == (150, 150, "workload")
    change = found["models"][0]["details"]["change"]
    assert change["before"]["requests"] + change["after"]["requests"] == 150
    nothing = flowed(run(store, "--without-tests", "--replica", "pod-3"))
    assert nothing.startswith("No request is left without the load tests")
    assert "Left out: 40 load-test requests." in nothing


def test_they_are_left_out_of_the_period_before_too(tmp_path):
    records = story()[:200]
    tests = [replace(record, source="load") for record in records[50:100]]
    store = write_store(tmp_path, [*records[:50], *tests, *records[100:]])
    period = ("--since", "2026-03-02T09:01:40", "--until", "2026-03-02T09:03:20")
    details = as_json(store, *period, "--without-tests")["models"][0]["details"]
    assert details["change"]["before"]["requests"] == pytest.approx(50, abs=2)


def test_no_remark_on_a_selected_run_and_no_real_name_outside(store):
    assert as_json(store, "--run", "sweep-1")["synthetic"] is None
    assert as_json(store, "--aggregate-only")["synthetic"]["runs"] == ["run#2"]


async def test_the_ui_can_leave_them_out(store):
    async with visiting(store) as http:
        assert "Left out: 45 load-test requests" in (await http.get("/?tests=without")).text
        assert "This includes 45" in (await http.get("/?tests=with")).text
        assert (await http.get("/?tests=no")).status_code == 400


def test_a_test_that_slowed_real_users_is_named(tmp_path):
    trial = run_trial("prefill_interference", 0)
    records = [replace(r, source="load") if r.app == "archive" else r for r in trial.records]
    found = as_json(write_store(tmp_path, records))
    assert found["requests"] == sum(record.source != "load" for record in records)
    top = found["findings"][0]
    assert (top["cause"], top["where"]["app"]) == ("prefill_interference", "archive")
